# SPDX-License-Identifier: GPL-2.0
"""make demo-nvme: Linux's NVMe host makes a file system on a disk of the sample target's, and fio verifies it."""

import sys

from . import Lab, Node, nvme
from .demo import run
from .errors import exit_status
from .fabrics import FABRICS
from .waiting import in_parallel

TARGET = "192.0.2.2"
FIO = (
    "fio --name=demo --directory=/mnt --size=16M --rw=randwrite --bsrange=4k-512k --direct=1"
    " --ioengine=libaio --iodepth=16 --verify=crc32c --verify_state_save=0"
)


def show(node: Node, command: str) -> None:
    print(f"node{node.number}# {command}", flush=True)
    print(node.run(command, timeout=300).output, end="", flush=True)


def demonstrate(lab: Lab) -> None:
    host, target = lab.nodes
    in_parallel(lab.fabric.start_ip, lab.nodes)
    lab.check_kernels(clear_logs=True)
    show(target, "modprobe brd rd_nr=1 rd_size=65536")
    print(f"node2# insmod rdma_nvme_target.ko path={nvme.RAM_DISK} address={TARGET}")
    target.insmod("rdma_nvme_target", path=nvme.RAM_DISK, address=TARGET)
    show(host, "modprobe nvme-rdma")
    show(host, f"nvme discover -t rdma -a {TARGET} -s 4420")
    show(host, f"nvme connect -t rdma -a {TARGET} -n tandem")
    disk = nvme.wait_for_disk(host)
    for command in ("nvme list", f"mkfs.ext4 -q {disk}", f"mount {disk} /mnt", FIO, "umount /mnt"):
        show(host, command)
    show(host, "nvme disconnect -n tandem")
    print("node2# rmmod rdma_nvme_target")
    target.rmmod("rdma_nvme_target")
    show(target, f"e2fsck -fn {nvme.RAM_DISK}")
    print(f"\n==> dmesg on {target}, the target\n{target.dmesg()}")
    lab.check_kernels()
    print("\n==> Passed: fio verified every block, and the target's own disk holds a sound file system")


if __name__ == "__main__":
    sys.exit(exit_status(lambda: run("demo-nvme", demonstrate, list(FABRICS))))
