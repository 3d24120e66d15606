# SPDX-License-Identifier: GPL-2.0
"""What QEMU boots: the kernel, and an initramfs with busybox, guest/init and the drivers that reach the root."""

import re
import shutil
import struct
import subprocess
from pathlib import Path

from .config import Config
from .module_tree import BOOT_MODULES, module_files
from .shares import mount_list

GUEST = Path(__file__).parent / "guest"
APPLETS = ("cp", "insmod", "ip", "ln", "mkdir", "mount", "sh", "switch_root")
"""The commands of busybox that guest/init uses."""
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
FREQUENT_PROGRAMS = ("bin/bash", "bin/cat", "bin/ip", "bin/kmod", "bin/python3", "bin/rdma", "sbin/saquery", "sbin/tc")
"""Each open() of a file on 9p takes several round trips to QEMU, even if the content is cached. So guests get copies
of these programs and their libraries in memory, which are mounted over the originals."""


def make_kernel(config: Config, image: Path) -> None:
    """Decompress the kernel on the host if QEMU can boot the result, since an emulated CPU needs seconds for it."""
    packed = config.kernel_dir / "vmlinuz"
    if config.arch == "arm64":
        image.symlink_to(packed)  # QEMU decompresses it.
        return
    content = packed.read_bytes()
    # Documentation/arch/x86/boot.rst: setup_sects, payload_offset and payload_length. The last 4 bytes are the size.
    offset, length = struct.unpack_from("<II", content, 0x248)
    payload = content[(content[0x1F1] + 1) * 512 + offset :][: length - 4]
    has_pvh_entry = "\nCONFIG_PVH=y\n" in (config.kernel_dir / "build/.config").read_text()
    if has_pvh_entry and payload.startswith(ZSTD_MAGIC) and not config.icount:
        subprocess.run(["zstd", "--quiet", "--decompress", "-o", image], input=payload, check=True)
    else:
        image.symlink_to(packed)


def frequent_files(config: Config) -> set[Path]:
    root = config.root
    files = set(root.glob("etc/ld.so.cache"))
    found = {(root / "usr" / name).resolve() for name in FREQUENT_PROGRAMS}
    while found:
        files |= found
        # ldd cannot read the programs of another architecture.
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", subprocess.check_output(["readelf", "-d", *found], text=True))
        found = {(root / "usr/lib" / config.architecture.triplet / name).resolve() for name in needed} - files
    return files


def make_initramfs(config: Config, image: Path) -> None:
    tree = image.with_suffix(".d")
    for folder in ("bin", "copies", "etc", "host", "modules", "root"):
        (tree / folder).mkdir(parents=True)
    root = config.root
    shutil.copy(root / "usr/bin/busybox", tree / "bin")
    for applet in APPLETS:
        (tree / "bin" / applet).symlink_to("busybox")
    shutil.copy(GUEST / "init", tree)
    shutil.copy(GUEST / "shares.sh", tree)
    (tree / "etc/shares").write_bytes(mount_list(config.shares, root))
    mounts = (GUEST / "fstab").read_text()
    for file in [] if config.icount else frequent_files(config):
        shutil.copy(file, tree / "copies")
        mounts += f"/copies/{file.name} /root/{file.relative_to(root)} none bind\n"
    (tree / "etc/fstab").write_text(mounts)
    for order, module in enumerate(module_files(config.modules, BOOT_MODULES)):
        shutil.copy(module, tree / f"modules/{order:02}.ko")

    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    subprocess.run(["cpio", "--quiet", "-oH", "newc", "-O", str(image)], input=names, text=True, cwd=tree, check=True)
