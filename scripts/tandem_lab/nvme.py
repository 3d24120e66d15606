# SPDX-License-Identifier: GPL-2.0
"""Both ends of NVMe over RDMA, for the demonstration, the tests and the benchmark."""

import contextlib
import re
from collections.abc import Iterator

from .node import Node

CONTROLLERS = "/sys/class/nvme"
NVMET = "/sys/kernel/config/nvmet"
RAM_DISK = "/dev/ram0"


def make_ram_disk(node: Node, mebibytes: int = 32) -> str:
    """A RAM disk of zeros."""
    if "brd" in node.loaded_modules():
        node.rmmod("brd")
    node.run(["modprobe", "brd", "rd_nr=1", f"rd_size={mebibytes << 10}"])
    return RAM_DISK


def wait_for_disk(node: Node) -> str:
    """The host's one NVMe disk, once it can be opened. With multipathing, its paths are listed too."""

    def find() -> str | None:
        disks = [name for name in node.listdir("/dev") if re.fullmatch(r"nvme\d+n\d+", name)]
        return f"/dev/{disks[0]}" if disks else None

    return node.wait_until(find, "an NVMe disk")


def controllers(node: Node) -> list[str]:
    """The folders in sysfs of the host's controllers."""
    return [f"{CONTROLLERS}/{name}" for name in node.listdir(CONTROLLERS)] if node.exists(CONTROLLERS) else []


def connect(node: Node, address: str, **options: object) -> str:
    """Connect Linux's host as `nvme connect` would, but without starting a program. Returns the disk."""
    node.modprobe("nvme_rdma")
    settings = {"transport": "rdma", "traddr": address, "trsvcid": 4420, "nqn": "tandem"} | options
    node.write("/dev/nvme-fabrics", ",".join(f"{name}={value}" for name, value in settings.items()))
    return wait_for_disk(node)


def disconnect(node: Node) -> None:
    for controller in controllers(node):
        # It may be going already.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            node.write(f"{controller}/delete_controller", 1)
    node.wait_until(lambda: not controllers(node), "the controllers to go")


@contextlib.contextmanager
def linux_target(node: Node, path: str, address: str) -> Iterator[None]:
    """The kernel's nvmet-rdma exports `path` as `tandem`."""
    subsystem, port = f"{NVMET}/subsystems/tandem", f"{NVMET}/ports/1"
    folders = [subsystem, f"{subsystem}/namespaces/1", port]
    node.modprobe("nvmet_rdma")
    for folder in folders:
        node.mkdir(folder)
    node.write(f"{subsystem}/attr_allow_any_host", 1)
    node.write(f"{subsystem}/namespaces/1/device_path", path)
    node.write(f"{subsystem}/namespaces/1/enable", 1)
    for name, value in {"trtype": "rdma", "adrfam": "ipv4", "traddr": address, "trsvcid": 4420}.items():
        node.write(f"{port}/addr_{name}", value)
    node.run(["ln", "-s", subsystem, f"{port}/subsystems/"])
    try:
        yield
    finally:
        node.run(["rm", f"{port}/subsystems/tandem"])
        for folder in reversed(folders):
            node.rmdir(folder)
