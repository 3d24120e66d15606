# SPDX-License-Identifier: GPL-2.0
"""The NVMe target of the samples, while the network, the disk, the host or its own allocations fail."""

import contextlib
import re

import pytest
from nvme_host import ENABLE, TARGET, after_start, assert_pages_cross, connect, io, play, start
from situations import assert_no_qp_is_left, assert_qp1_works, dropping, netem, resources, within
from storage import (
    MODULE,
    QUICK_RECONNECT,
    assert_nothing_is_left,
    assert_verified,
    block_statistic,
    delayed_bios,
    fio_command,
    load,
    mapped,
    owned,
    remap,
)
from test_failed_calls import Allocator, sweep

from tandem_lab import nvme
from tandem_lab.infiniband import PARAMETERS
from tandem_lab.kernel_log import ABANDONED_READ

pytestmark = pytest.mark.debug_too

INFINIBAND = pytest.param("ib", marks=[pytest.mark.lab(cables=2), pytest.mark.soak])
IWARP = pytest.param("iwarp", marks=pytest.mark.soak)
on_three_fabrics = pytest.mark.parametrize("fabric", ["roce", INFINIBAND, IWARP])


@pytest.fixture(autouse=True)
def ram_disk(lab, ip_network):
    nvme.make_ram_disk(lab.nodes[-1])
    yield
    lab.nodes[0].kill_jobs()
    nvme.disconnect(lab.nodes[0])


def connect_linux(node, **options):
    """The debug kernel is too slow for the default keep-alive timeout, of 5 seconds."""
    patience = {"keep_alive_tmo": 60} if node.config.kernel == "debug" else {}
    return nvme.connect(node, TARGET, **QUICK_RECONNECT | patience | options)


def wait_for_writes(node, disk, job):
    goal = block_statistic(node, disk, "writes") + 20
    node.wait_until(lambda: block_statistic(node, disk, "writes") > goal or not job.running, "more writes")
    assert job.running, job.output


@on_three_fabrics
@pytest.mark.soak
@pytest.mark.linux_nvme_host
def test_fio_verifies_through_packet_loss(lab, node1, node2):
    node2.expected_warning = ABANDONED_READ
    load(node2)
    disk = connect_linux(node1)
    with netem("loss 1%", *lab.nodes):
        assert_verified(node1.start(fio_command(disk, "16M")), timeout=900)
        for node in lab.nodes:
            assert int(re.search(r"dropped (\d+)", node.run("tc -s qdisc show dev eth0").output)[1]) > 10


@pytest.mark.soak
@pytest.mark.linux_nvme_host
def test_on_soft_roce_a_write_waits_for_the_read_after_its_data(node1, node2):
    """That driver can report success for half a READ; see test_one_sided.py."""
    load(node2)
    disk = connect_linux(node1)
    is_blank = f"dd if={nvme.RAM_DISK} bs=64k count=1 iflag=direct | cmp -n 65536 /dev/zero"
    # The opcode of a READ request, and the length in its RETH.
    with dropping(node1, "match u8 0x0c 0xff at 28 match u32 1 0xffffffff at 52") as dropped:
        job = node1.start(f"dd if=/dev/urandom of={disk} bs=64k count=1 iflag=fullblock oflag=direct")
        node1.wait_until(lambda: dropped() >= 2, "the READ of one byte to be sent again")
        node2.run(is_blank)
    job.wait()
    node2.run(f"! {is_blank}")


@on_three_fabrics
@pytest.mark.debug_soak
@pytest.mark.linux_nvme_host
def test_fio_verifies_through_a_reload_and_the_devices_removal(lab, node1, node2):
    # The linear mapping counts the writes, which brd does not.
    with mapped(node2, "linear {} 0") as backing:
        load(node2, backing)
        disk = connect_linux(node1)
        job = node1.start(fio_command(disk, "12M", "--bsrange=512-64k --rate_iops=100,10000"))
        wait_for_writes(node2, backing, job)
        node2.rmmod(MODULE)
        load(node2, backing)
        wait_for_writes(node2, backing, job)

        lab.fabric.remove_device(node2)
        lab.fabric.stop_managers(node2)
        node2.wait_for_log("not listening on 192.0.2.2:4420 until it is back")
        lab.fabric.restore_device(node2)
        assert_verified(job, timeout=600)
        assert node1.dmesg().count("Successfully reconnected") >= 2
        nvme.disconnect(node1)


def test_a_failing_disk_gives_errors_and_no_stale_data(node1, node2):
    with mapped(node2, "flakey {} 0 0 100") as backing:
        load(node2, backing)
        answers = after_start(node1, io("w", 0, 65536, count=4), io("c", 0, 512), io("r", 0, 65536))
        assert [answer.status for answer in answers] == [0x280] * 5 + [0x281]
        assert answers[-1].data == "untouched"
        remap(node2, "linear {} 0")
        assert_pages_cross(node1)


def stall(node1, node2, disk):
    """Returns two reads and two writes, one in its capsule, which the `mapped` disk holds back."""
    # This waits for the search for partitions.
    node1.run(["blockdev", "--rereadpt", disk])
    remap(node2, "delay {} 0 600000")
    jobs = [
        node1.start(f"exec dd {way} count=1 bs={size} seek={seek} skip={seek}")
        for seek, size in enumerate(["4k", "128k"], 1)
        for way in (f"if=/dev/zero of={disk} oflag=direct", f"if={disk} of=/dev/null iflag=direct")
    ]
    node2.wait_until(lambda: delayed_bios(node2) == 4, "the disk to have the bios")
    return jobs


@pytest.mark.parametrize("ending", ["unload", pytest.param("removal", marks=pytest.mark.soak)])
@on_three_fabrics
@pytest.mark.linux_nvme_host
def test_a_stalled_disk_keeps_its_pages_when_the_connection_ends(lab, node1, node2, ending):
    with mapped(node2, "linear {} 0") as backing:
        load(node2, backing)
        jobs = stall(node1, node2, connect_linux(node1, ctrl_loss_tmo=0))
        if ending == "unload":
            unloading = node2.start(["rmmod", MODULE])
        else:
            lab.fabric.remove_device(node2)
            lab.fabric.stop_managers(node2)
            lab.fabric.restore_device(node2)
        assert all("error" in job.wait(check=False).output for job in jobs)
        assert_nothing_is_left(node2)
        assert delayed_bios(node2) == 4
        if ending == "unload":
            assert unloading.running
            # Suspending a delayed disk lets its bios go.
            remap(node2, "linear {} 0")
            unloading.wait()


@on_three_fabrics
@pytest.mark.linux_nvme_host
def test_a_hosts_next_controller_waits_for_the_writes_that_it_gave_up(node1, node2):
    with mapped(node2, "linear {} 0") as backing:
        load(node2, backing)
        jobs = stall(node1, node2, connect_linux(node1))
        reset = node1.start(f"echo 1 >{nvme.controllers(node1)[0]}/reset_controller")
        node2.wait_for_log("controller 2 serves")
        # Another host is not held back.
        assert play(node1, connect(0), *ENABLE)[-1].result == 1
        assert (reset.running, delayed_bios(node2)) == (True, 4)
        remap(node2, "linear {} 0")
        for job in (reset, *jobs):
            job.wait()
        nvme.disconnect(node1)


@pytest.mark.parametrize("how", ["drop_packets", pytest.param("pull", marks=pytest.mark.soak)])
@on_three_fabrics
@pytest.mark.debug_soak
def test_a_vanished_host_is_freed_when_its_keep_alive_expires(lab, node1, node2, how):
    load(node2)
    keep_alive = 10 if node1.config.kernel == "debug" else 2
    play(node1, *start(keep_alive_ms=1000 * keep_alive), io("w", 0, 65536), stay=True)
    getattr(lab.cables[0], how)()
    assert owned(node2)
    with within(node2, keep_alive + 2):
        node2.wait_for_log("queue 0 of 192.0.2.1: its keep-alive has expired")
        assert_no_qp_is_left(node2)
    node1.rmmod("nvme_host")
    lab.cables[0].plug()
    lab.fabric.wait_until_ready(node1)
    assert_nothing_is_left(node2)
    if lab.config.fabric == "roce":
        assert_qp1_works(node1, node2)
        assert_pages_cross(node1)


def use_once(node, **parameters):
    """Connect, and move data in each way. Whatever fails, no command may succeed with the wrong data."""
    steps = [io("w", 0, 16384, 1), io("r", 0, 16384, 1), io("c", 64, 512, 2), io("R", 64, 512, 2)]
    with contextlib.suppress(OSError):
        answers = play(node, *start(entries=2), *steps, size=2, **parameters)[4:]
        for write, read in zip(answers[::2], answers[1::2], strict=False):
            assert write.status or read.status or read.data == "pattern"
        return [answer.status for answer in answers] == [0] * 4
    return False


@pytest.mark.debug_only
@pytest.mark.parametrize(
    ("allocator", "stride"),
    [("failslab", 60), *(pytest.param(name, 1, marks=pytest.mark.soak) for name in ("failslab", "fail_page_alloc"))],
)
@pytest.mark.parametrize("fabric", ["roce", IWARP])
@pytest.mark.parametrize("role", ["target", pytest.param("host", marks=pytest.mark.soak)])
def test_allocations_fail_in_turn(node1, node2, fabric, role, allocator, stride):
    allocator, outcomes = Allocator(node2 if role == "target" else node1, allocator), set()
    if fabric == "iwarp":
        # Its own error paths leak and free twice; see Documentation/developer/safety.rst.
        allocator.spare("siw")
    load(node2)

    def attempt():
        outcomes.add(use_once(node1))
        assert_nothing_is_left(node2)

    assert sweep(allocator, attempt, stride, recover=lambda: None) > 1
    assert False in outcomes or allocator.is_retried
    assert use_once(node1)
    assert_nothing_is_left(node2)


@pytest.mark.soak
@pytest.mark.debug_only
@pytest.mark.parametrize(("fabric", "stride"), [("roce", 1), ("iwarp", 30)])
def test_allocations_fail_while_the_target_loads(node1, node2, stride):
    """To listen, iw_cm and siw allocate hundreds of work entries, all alike."""

    def attempt():
        with contextlib.suppress(OSError):
            load(node2)
            node2.rmmod(MODULE)

    assert sweep(Allocator(node2, "failslab"), attempt, stride, recover=lambda: None) > 1
    load(node2)
    assert use_once(node1)
    assert_nothing_is_left(node2)


@pytest.mark.soak
@pytest.mark.lab(fabric="ib", cables=2)
@pytest.mark.parametrize("countdown", ["fail_verb", "fail_post"])
@pytest.mark.parametrize("role", ["target", "host"])
def test_verbs_fail_in_turn(node1, node2, role, countdown):
    """Up to the teardown, whose failures test_failed_teardown.py has."""
    node, countdown = node2 if role == "target" else node1, f"{PARAMETERS}/{countdown}"
    load(node2)
    assert use_once(node1)
    assert_nothing_is_left(node2)
    idle = resources(node)
    for nth in range(1, 400):
        node.write(countdown, nth)
        use_once(node1, stay=True)
        has_failed = node.read(countdown) == "0"
        node.write(countdown, 0)
        if "nvme_host" in node1.loaded_modules():
            node1.rmmod("nvme_host")
        node.wait_until(lambda: resources(node) == idle, "the connections to be destroyed")
        if not has_failed:
            break
    assert 8 < nth < 399
    assert use_once(node1)
