# SPDX-License-Identifier: GPL-2.0
"""The initramfs: busybox, guest/init, and the drivers that reach the root file system."""

import lzma
import shutil
import subprocess
from pathlib import Path

DRIVERS = ["virtio_net", "9pnet_virtio", "9p", "configfs"]


def make_initramfs(kernel_dir: Path, image: Path) -> None:
    tree = image.with_suffix(".d")
    for folder in ("bin", "modules", "root"):
        (tree / folder).mkdir(parents=True)
    shutil.copy("/usr/bin/busybox", tree / "bin")
    shutil.copy(Path(__file__).parent / "guest/init", tree)

    (release,) = (kernel_dir / "lib/modules").iterdir()
    plan = subprocess.check_output(
        ["modprobe", "-d", str(kernel_dir), "-S", release.name, "--show-depends", "--all", *DRIVERS], text=True
    )
    modules = dict.fromkeys(Path(line.split()[1]) for line in plan.splitlines() if line.startswith("insmod"))
    for order, module in enumerate(modules):
        content = module.read_bytes()
        (tree / f"modules/{order:02}.ko").write_bytes(lzma.decompress(content) if module.suffix == ".xz" else content)

    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    subprocess.run(["cpio", "--quiet", "-oH", "newc", "-O", str(image)], input=names, text=True, cwd=tree, check=True)
