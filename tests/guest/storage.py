# SPDX-License-Identifier: GPL-2.0
"""The NVMe target of the samples, its disks, and load from Linux's host."""

import contextlib
import json
import re

from nvme_host import TARGET

from tandem_lab import nvme

MODULE = "rdma_nvme_target"
QUICK_RECONNECT = {"reconnect_delay": 1, "nr_io_queues": 1, "queue_size": 16}


def load(node, path=nvme.RAM_DISK, address=TARGET, **parameters):
    node.insmod(MODULE, path=path, address=address, **parameters)


def owned(node):
    """How many QPs, MRs, CQs, PDs and connected IDs the target has."""
    script = "for kind in qp mr cq pd cm_id; do rdma resource show $kind; done"
    return sum(MODULE in line and "LISTEN" not in line for line in node.run(script).output.splitlines())


def assert_nothing_is_left(node):
    node.wait_until(lambda: not owned(node), "the target's objects to go")


@contextlib.contextmanager
def mapped(node, table):
    """A device-mapper disk over the RAM disk. In `table`, {} stands for the RAM disk."""
    node.modprobe("dm_flakey", "dm_delay")
    dmsetup = "dmsetup --noudevsync"
    node.run(f"{dmsetup} create test --table '0 32768 {table.format(nvme.RAM_DISK)}'")
    try:
        yield "/dev/dm-0"
    finally:
        remap(node, "linear {} 0")
        if MODULE in node.loaded_modules():
            node.rmmod(MODULE)
        node.run(f"{dmsetup} remove --retry test")


def remap(node, table):
    """Changes the `mapped` disk's table, under whoever has it open."""
    node.run(f"dmsetup reload test --table '0 32768 {table.format(nvme.RAM_DISK)}'; dmsetup --noudevsync resume test")


def delayed_bios(node):
    """How many bios the `mapped` disk holds back."""
    return sum(map(int, node.run("dmsetup status --noflush test").output.split()[3:]))


def block_statistic(node, disk, name):
    fields = node.read(f"/sys/block/{disk.removeprefix('/dev/')}/stat").split()
    return int(fields[{"writes": 4, "flushes": 15}[name]])


def fio_command(target, size="8M", options=""):
    """Writes random blocks of mixed sizes, and verifies each."""
    return (
        f"exec fio --name=test --filename={target} --size={size} --rw=randwrite --bsrange=512-320k --direct=1"
        " --ioengine=libaio --iodepth=8 --verify=crc32c --verify_state_save=0 --verify_fatal=1"
        f" --output-format=json {options}"
    )


def assert_verified(job, timeout=None):
    output = job.wait(timeout).output
    (result,) = json.loads(output[re.search(r"^\{", output, re.MULTILINE).start() :])["jobs"]
    assert result["error"] == 0
    assert result["read"]["io_bytes"] >= result["write"]["io_bytes"] > 0
