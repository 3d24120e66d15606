# SPDX-License-Identifier: GPL-2.0
"""The NVMe target of the samples, with Linux's own host and with a scripted one that does what it should not."""

import json
import re

import pytest
from nvme_host import ENABLE, TARGET, after_start, command, connect, io, play, start
from situations import changed
from storage import MODULE, assert_nothing_is_left, assert_verified, block_statistic, fio_command, load

from tandem_lab import nvme

INFINIBAND = pytest.param("ib", marks=[pytest.mark.lab(cables=2), pytest.mark.soak])
BLOCKS = 65536
"""Of the RAM disk."""


@pytest.fixture
def target(node1, node2):
    nvme.make_ram_disk(node2)
    load(node2)
    yield
    nvme.disconnect(node1)


def statuses(answers):
    return [answer.status for answer in answers]


def is_blank(node):
    return node.run(f"cmp -n {BLOCKS * 512} {nvme.RAM_DISK} /dev/zero", check=False).status == 0


@pytest.mark.debug_too
@pytest.mark.debug_soak
@pytest.mark.parametrize("fabric", ["roce", INFINIBAND, pytest.param("iwarp", marks=pytest.mark.soak)])
@pytest.mark.linux_nvme_host
def test_linux_makes_a_file_system_and_fio_verifies_it(node1, node2, ip_network, target):
    since = node1.mark()
    node1.modprobe("nvme_rdma")
    (record,) = json.loads(node1.run(f"nvme discover -t rdma -a {TARGET} -s 4420 -o json").output)["records"]
    assert (record["subnqn"], record["traddr"], record["trsvcid"]) == ("tandem", TARGET, "4420")
    node1.run(f"nvme connect -t rdma -a {TARGET} -n tandem --keep-alive-tmo 60")
    disk = nvme.wait_for_disk(node1)
    with changed([node1], f"mkfs.ext4 -q {disk}; mount {disk} /mnt", "umount /mnt"):
        assert_verified(node1.start(fio_command("/mnt/file", "4M")))
    nvme.disconnect(node1)
    assert_nothing_is_left(node2)
    node2.run(f"rmmod {MODULE}; e2fsck -fn {nvme.RAM_DISK}")
    assert not re.search("error|fail|warn", node1.dmesg(since), re.IGNORECASE)


@pytest.mark.linux_nvme_host
def test_a_disk_with_a_cache_gets_flushes_and_fua_from_interrupts(node1, node2):
    """It has 4 KiB blocks, and completes from a timer's hard interrupt."""
    folder = "/sys/kernel/config/nullb/cached"
    settings = {"size": 16, "blocksize": 4096, "memory_backed": 1, "cache_size": 8, "irqmode": 2, "power": 1}
    make = "; ".join(f"echo {value} >{folder}/{name}" for name, value in settings.items())
    with changed([node2], f"modprobe null_blk nr_devices=0; mkdir {folder}; {make}", f"rmdir {folder}"):
        load(node2, "/dev/cached")
        disk = nvme.connect(node1, TARGET, nr_io_queues=1)
        queue = f"/sys/block/{disk.removeprefix('/dev/')}/queue"
        assert [node1.read(f"{queue}/{name}") for name in ("logical_block_size", "fua")] == ["4096", "1"]
        node1.run(f"""set -e; head -c 1M /dev/urandom >/tmp/file; dd if=/tmp/file of={disk} bs=256k oflag=direct
            dd if={disk} bs=4k count=256 iflag=direct | cmp - /tmp/file""")
        flushes = block_statistic(node2, "cached", "flushes")
        node1.run(f"nvme flush {disk}")
        assert block_statistic(node2, "cached", "flushes") == flushes + 1

        # Without FUA in the disk, the block layer follows such a write with a flush.
        nvme.disconnect(node1)
        node2.run(f"rmmod {MODULE}; echo 0 >{folder}/power; echo 0 >{folder}/fua; echo 1 >{folder}/power")
        load(node2, "/dev/cached")
        for kind, fua in [("c", 0), ("c", 1), ("w", 0), ("w", 1)]:
            flushes = block_statistic(node2, "cached", "flushes")
            write = command(kind, 1, {0: 1, 4: 1, 48: fua << 30}, 4096)
            assert statuses(after_start(node1, write)) == [0]
            assert block_statistic(node2, "cached", "flushes") == flushes + fua
        node2.rmmod(MODULE)


@pytest.mark.debug_too
def test_bad_commands_get_their_status_and_move_nothing(node1, node2, target):
    reads = {
        io("r", BLOCKS, 512): 0x80,
        io("r", BLOCKS - 1, 1024): 0x80,
        io("r", 2**64 - 1, 1024): 0x80,
        io("r", 2**55, 512): 0x80,
        io("r", 0, 512, xor={4: 3}): 0x0B,
        io("r", 0, 512, xor={48: 1}): 0x0F,
        io("r", 0, 1024, xor={48: 1}): 0x0F,
        io("r", 0, 512 << 10): 0x02,
        io("r", 0, 512, xor={1: 0x40}): 0x02,
        io("r", 0, 512, xor={1: 0x01}): 0x02,
        io("R", 0, 512, xor={39: 0x70}): 0x11,
        io("R", 0, 512, xor={39: 0x41}): 0x11,
        io("r", 0, 512, xor={0: 0x80}): 0x01,
        command("r", 0, {0: 6, 40: 0x55}, 4096): 0x02,
        command("r", 0, {0: 6, 40: 1}, 512): 0x0F,
        command("r", 0, {0: 6, 4: 2}, 4096): 0x0B,
        command("r", 0, {0: 2, 40: 0x70 | 127 << 16}, 512): 0x109,
        command("r", 0, {0: 2, 40: 2 | 127 << 16, 48: 1 << 40}, 512): 0x02,
        command("r", 0, {0: 2, 40: 2 | 0xFFFFFFFF << 16}, 512): 0x02,
    }
    answers = after_start(node1, *reads)
    assert statuses(answers) == list(reads.values())
    assert {answer.data for answer in answers} == {"untouched"}

    writes = {
        io("w", BLOCKS - 1, 1024): 0x80,
        io("w", 0, 512, xor={48: 1}): 0x0F,
        io("c", BLOCKS, 512): 0x80,
        io("c", 0, 512, xor={48: 1}): 0x0F,
        # The descriptor claims more than the capsule holds, or points beyond it.
        io("c", 0, 512, xor={48: 1, 32: 0x600}): 0x0F,
        io("c", 0, 512, xor={24: 512}): 0x16,
        io("c", 0, 512, xor={24: 2**64 - 64}): 0x16,
        io("c", 0, 1024, xor={48: 1, 32: 0x600, 24: 1}): 0x02,
        command("n", 1, {0: 0, 4: 2}): 0x0B,
        command("n", 1, {0: 0x7F, 4: 4, 44: 8}): 0x01,
        command("n", 0, {0: 0x7F, 4: 4, 44: 0x40}): 0x02,
        command("n", 0, {0: 0x80}): 0x01,
        connect(1): 0x0C,
    }
    assert statuses(after_start(node1, *writes)) == list(writes.values())
    assert is_blank(node2)


@pytest.mark.debug_too
def test_connect_is_checked(node1, node2, target):
    identify = command("r", 0, {0: 6, 40: 1}, 4096)
    early = play(node1, identify, connect(0, xor={64 + 256: 1}), connect(0, xor={40: 1}), connect(0, xor={64 + 16: 1}))
    assert [answer[:2] for answer in early] == [(0x0C, 0), (0x182, 0x10100), (0x180, 0), (0x182, 0x10010)]
    node2.wait_for_log('192.0.2.1 asks for the subsystem "uandem", but this is "tandem"')
    assert statuses(play(node1, connect(0), identify, connect(1), io("r", 0, 512))) == [0, 0x0C, 0x0C, 0x0C]
    wrong = [{42: 2}, {44: 0x100}, {64 + 16: 0x4000}, {64 + 512: 1}]
    answers = play(node1, connect(0), *ENABLE, *(connect(1, xor=xor) for xor in wrong))[3:]
    assert [answer[:2] for answer in answers] == [(0x182, 42), (0x182, 44), (0x182, 0x10010), (0x182, 0x10010)]

    for request, status in [("0=01", 2), ("2=ff", 3), ("6=ff", 4), ("6=0f", 4)]:
        since = node1.mark()
        with pytest.raises(ConnectionRefusedError):
            play(node1, *start(), request=request)
        assert f"queue 1: the target says {status}" in node1.dmesg(since)
    assert_nothing_is_left(node2)


@pytest.mark.debug_too
@pytest.mark.parametrize("fabric", ["roce", pytest.param("iwarp", marks=pytest.mark.debug_soak)])
def test_a_bad_key_or_capsule_ends_only_that_connection(node1, node2, target):
    key, address = 36, 24
    steps = [
        io("w", 0, 8192, xor={key: 0x7700}),
        io("R", 0, 8192, xor={key: 0x7700}),
        io("W", 0, 8192, xor={address: 0x1000}),
        command("s", 1, {0: 2, 4: 1}, 63),
        command("c", 1, {0: 1, 4: 1, 48: 15}, 8192),
    ]
    for step in steps:
        assert after_start(node1, step) == []
    assert is_blank(node2)
    assert after_start(node1, io("r", 0, 8192)) == [(0, 0, "zeros")]
    assert_nothing_is_left(node2)


@pytest.mark.debug_too
def test_more_commands_than_the_queue_holds_end_the_connection(node1, node2, target):
    """The controller keeps an Asynchronous Event Request without an answer."""
    events = command("n", 0, {0: 0x0C}, count=5)
    assert len(play(node1, connect(0, 4), *ENABLE, events, size=4)) == 3
    node2.wait_for_log("queue 0 of 192.0.2.1: the host has sent more commands than the queue holds")


def test_a_shutdown_ends_the_io_queues_at_once(node1, node2, target):
    shut_down, status = command("n", 0, {0: 0x7F, 44: 0x14, 48: 0x464001}), ENABLE[-1]
    answers = after_start(node1, shut_down, status, io("w", 0, 512))
    assert [answer[:2] for answer in answers] in ([(0, 0), (0, 9)], [(0, 0), (0, 9), (8, 0)])
    assert is_blank(node2)


def test_a_disk_that_fills_nothing_leaks_nothing(node1, node2):
    """null_blk without memory completes a read and leaves its pages as they were."""
    with changed([node2], "rmmod null_blk 2>/dev/null || true; modprobe null_blk gb=1", "rmmod null_blk"):
        load(node2, "/dev/nullb0")
        assert statuses(after_start(node1, io("w", 0, 65536, seed=7, count=4))) == [0] * 4
        assert after_start(node1, io("r", 0, 65536, seed=7, count=4)) == [(0, 0, "zeros")] * 4
        node2.rmmod(MODULE)


def test_a_read_only_disk_is_exported_as_such(node1, node2):
    disk = nvme.make_ram_disk(node2)
    node2.run(["blockdev", "--setro", disk])
    load(node2)
    assert statuses(after_start(node1, io("w", 0, 512), io("r", 0, 512), command("n", 1, {4: 1}))) == [0x20, 0, 0]


def test_the_disk_is_held_exclusively(node2, target):
    assert "busy" in node2.run(f"mount -t ext4 {nvme.RAM_DISK} /mnt || blkdiscard {nvme.RAM_DISK}", check=False).output


def test_parameters_are_checked_and_may_be_pasted(node1, node2):
    disk = nvme.make_ram_disk(node2)
    refusals = [
        ({"address": TARGET}, "say what to export"),
        ({"path": disk}, "say where to listen"),
        ({"path": "/dev/none", "address": TARGET}, "there is no such file"),
        ({"path": "/dev/null", "address": TARGET}, "not a block device"),
        ({"path": disk, "address": f"{TARGET}:4420"}, "the port goes in port="),
        ({"path": disk, "address": "192.0.2.9"}, "no RDMA device has the address 192.0.2.9"),
        ({"path": disk, "address": "127.0.0.1"}, "a loopback address has no RDMA device"),
        ({"path": disk, "address": "fe80::1%none"}, "there is no such interface"),
        ({"path": disk, "address": TARGET, "port": 70000}, 'port="70000"'),
        ({"path": disk, "address": TARGET, "port": 0}, "the port must not be 0"),
        ({"path": disk, "address": TARGET, "nqn": "n" * 224}, "up to 223 bytes"),
    ]
    for parameters, line in refusals:
        since = node2.mark()
        with pytest.raises(OSError):
            node2.insmod(MODULE, **parameters)
        assert line in node2.dmesg(since)

    load(node2, f" {disk} ", "[2001:db8::2]", nqn=" nqn.2027-01.org.example:disk ")
    assert after_start(node1, io("r", 0, 512), peer="2001:db8::2", nqn="nqn.2027-01.org.example:disk")[0].status == 0
