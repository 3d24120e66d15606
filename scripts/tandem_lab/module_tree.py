# SPDX-License-Identifier: GPL-2.0
"""The guests' /lib/modules: the kernel's modules and the built ones, so that modprobe finds both."""

import lzma
import shutil
import subprocess
from pathlib import Path

BOOT_MODULES = ["virtio_net", "9pnet_virtio", "9p", "configfs"]
"""What the initramfs loads."""
COMMON_MODULES = [
    *("rdma_rxe", "rdma_ucm", "ib_umad", "ib_ipoib", "nvme_rdma", "nvmet_rdma", "brd"),
    *("veth", "8021q", "sch_netem", "sch_ingress", "cls_u32", "act_gact"),
    *("ext4", "null_blk", "dm_flakey", "dm_delay"),
]
"""The kernel's modules that the fabrics and the tests load. Any other module works too, but loads more slowly."""


def module_files(root: Path, names: list[str]) -> list[Path]:
    """The files under root/lib/modules of these modules and their dependencies, in an order to load them in."""
    (release,) = (root / "lib/modules").iterdir()
    command = ["modprobe", "-d", str(root), "-S", release.name, "--quiet", "--show-depends", "--all", *names]
    # It fails if the kernel lacks one of the modules, as the debug kernel does, but still lists the others.
    plan = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    return list(dict.fromkeys(Path(line.split()[1]) for line in plan.splitlines() if line.startswith("insmod")))


def unpack(module: Path, target: Path, objcopy: Path) -> None:
    """An emulated CPU is slow to decompress a module, verify its signature and parse its BTF. Drop all three."""
    target.write_bytes(lzma.decompress(module.read_bytes()))
    subprocess.run([objcopy, "--remove-section=.BTF", "--remove-section=.BTF.base", target], check=True)


def make_module_tree(kernel: Path, built: Path, names: list[str], objcopy: Path) -> None:
    """Make built/lib/modules, mostly out of links. depmod is slow, so it runs only if a dependency has changed."""
    (original,) = (kernel / "lib/modules").iterdir()
    files = [built / f"{name}.ko" for name in names] + list(kernel.glob("siw/siw.ko"))
    depends = subprocess.check_output(["modinfo", "-F", "depends", *files], text=True)
    key = f"{Path(f'{kernel}.key').read_text()}{names + BOOT_MODULES + COMMON_MODULES}\n{depends}"
    stamp, tree = built / "lib/modules.key", built / "lib/modules" / original.name
    if stamp.exists() and stamp.read_text() == key:
        return
    shutil.rmtree(built / "lib", ignore_errors=True)
    (tree / "updates").mkdir(parents=True)
    for entry in original.iterdir():
        if entry.name.startswith("modules."):
            shutil.copy(entry, tree)
        else:
            (tree / entry.name).symlink_to(entry)
    # depmod prefers what is in updates/.
    for file in files:
        (tree / "updates" / file.name).symlink_to(file)
    for file in module_files(kernel, BOOT_MODULES + COMMON_MODULES):
        if file.suffix == ".xz":
            unpack(file, tree / "updates" / file.stem, objcopy)
    # depmod warns about the lists that Debian's modules package lacks.
    subprocess.run(["depmod", "-b", built, original.name], check=True, stderr=subprocess.DEVNULL)
    stamp.write_text(key)
