# SPDX-License-Identifier: GPL-2.0
"""`rdma::io`, `rdma::cma` and the block devices of the support crate, on each fabric and each kind of adapter."""

import re
import subprocess

import pytest
from nvme_host import TARGET, assert_pages_cross, play, start
from situations import assert_no_qp_is_left, assert_qp1_works
from storage import load, mapped

from tandem_lab import nvme
from tandem_lab.config import PROFILES
from tandem_lab.waiting import in_parallel

INFINIBAND = pytest.param("ib", marks=[pytest.mark.lab(cables=2), pytest.mark.debug_soak])
IWARP = pytest.param("iwarp", marks=pytest.mark.debug_soak)


def assert_checks_pass(node, count, **parameters):
    since = node.mark()
    node.insmod("rdma_io_check", **parameters)
    node.rmmod("rdma_io_check")
    log = node.dmesg(since)
    assert "FAILED" not in log
    assert len(re.findall(r"rdma_io_check: ok: ", log)) == count


@pytest.mark.debug_too
@pytest.mark.parametrize("fabric", ["roce", INFINIBAND, IWARP])
def test_the_queue_keeps_its_promises(node1, ip_network, fabric):
    assert_checks_pass(node1, 23 + (fabric == "iwarp"), address="192.0.2.1")


@pytest.mark.debug_too
@pytest.mark.leaks("the handles, on purpose")
def test_unloading_destroys_what_a_module_has_leaked(node1):
    assert_checks_pass(node1, 24, address="192.0.2.1", leak="true")
    assert "rdma_io_check" not in node1.run("rdma resource show cm_id; rdma resource show pd").output


@pytest.mark.debug_too
@pytest.mark.parametrize("leak", ["false", pytest.param("true", marks=pytest.mark.leaks("the handle, on purpose"))])
def test_bios_are_checked_and_outlive_no_module(node1, leak):
    nvme.make_ram_disk(node1)
    with mapped(node1, "delay {} 0 300") as disk:
        assert_checks_pass(node1, 8, disk=disk, leak=leak)


@pytest.mark.debug_too
@pytest.mark.parametrize("fabric", ["roce", INFINIBAND, IWARP])
def test_a_host_moves_its_own_pages_through_linuxs_target(node1, node2, ip_network):
    with nvme.linux_target(node2, nvme.make_ram_disk(node2), TARGET):
        assert_pages_cross(node1, largest=512 << 10)
    # The last blocks that it wrote, with the fourth seed and the third command.
    expected = bytes((6 + at + at // 251) % 256 for at in range(4096))
    stored = node2.run(f"od -An -v -tx1 -j {2064 * 512} -N 4096 {nvme.RAM_DISK}").output
    assert bytes.fromhex(stored) == expected


@pytest.mark.lab(fabric="ib-small")
def test_the_queue_keeps_its_promises_on_the_small_adapter(node1):
    """IPoIB does not fit that adapter, so rdma_cm has no address there."""
    assert_checks_pass(node1, 19, lid=1)


@pytest.mark.lab(fabric="ib", nodes=1, strict_dma=True)
@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_both_roles_map_and_sync_all_that_they_move(node1, ip_network):
    nvme.make_ram_disk(node1)
    slots = "/sys/kernel/debug/swiotlb/io_tlb_used"
    load(node1, address="192.0.2.1")
    assert_pages_cross(node1, peer="192.0.2.1")
    assert_no_qp_is_left(node1)
    before = int(node1.read(slots))
    assert_checks_pass(node1, 23, address="192.0.2.1")
    assert_pages_cross(node1, peer="192.0.2.1", largest=256 << 10)
    # IPoIB's own mappings come and go with its packets.
    node1.wait_until(lambda: int(node1.read(slots)) <= before, "the mappings to end")


@pytest.mark.lab(fabric="ib", cables=2)
@pytest.mark.soak
@pytest.mark.parametrize("driver", PROFILES)
def test_both_roles_work_on_a_drivers_profile(lab, node1, node2, driver):
    in_parallel(lambda node: lab.fabric.imitate(node, driver), lab.nodes)
    in_parallel(lab.fabric.wait_until_ready, lab.nodes)
    if driver == "erdma":
        # IPoIB does not fit this profile, so rdma_cm has no address.
        assert_checks_pass(node1, 19, lid=1)
        return
    in_parallel(lab.fabric.start_ip, lab.nodes)
    nvme.make_ram_disk(node2)
    load(node2)
    assert_pages_cross(node1, largest=256 << 10)
    assert_checks_pass(node1, 23, address="192.0.2.1")
    in_parallel(lab.fabric.stop_ip, lab.nodes)


@pytest.mark.parametrize("fabric", ["roce", "iwarp"])
def test_a_failed_connection_names_its_cause(node1):
    cases = {
        (TARGET, ""): "connecting: REJ 8 .* no listener",
        ("203.0.113.1", ""): "resolving the route: no path to 203.0.113.1",
        (TARGET, "192.0.2.77"): "no RDMA device has the address 192.0.2.77",
        (TARGET, "2001:db8::1"): "one address is IPv4, and the other IPv6",
        ("fe80::1", ""): "a link-local address needs its interface",
    }
    for (peer, source), line in cases.items():
        since = node1.mark()
        with pytest.raises(OSError):
            play(node1, *start(), peer=peer, source=source)
        assert re.search(line, node1.dmesg(since))


@pytest.mark.debug_too
def test_a_listener_follows_its_address(node1, node2):
    nvme.make_ram_disk(node2)
    address = "192.0.2.50"
    node2.run(f"ip address add {address}/24 dev eth0")
    node2.wait_until(
        lambda: "c000:0232" in node2.run("cat /sys/class/infiniband/rxe0/ports/1/gids/[0-7]").output, "GID"
    )
    load(node2, address=address)
    play(node1, *start(), peer=address, stay=True)

    node2.run(f"ip address delete {address}/24 dev eth0")
    node2.wait_for_log(f"not listening on {address}:4420 until it is back")
    node2.wait_for_log("controller 1 has ended: .*the local address was removed")
    node1.rmmod("nvme_host")
    node2.run(f"ip address add {address}/24 dev eth0")
    node2.wait_for_log(f"listening on {address}:4420 again")
    assert_pages_cross(node1, peer=address)
    assert_qp1_works(node1, node2)

    # The IDs whose source has gone can never send their DREQ, so they wait for the device's removal.
    node2.run(f"rdma link delete rxe0; ip address delete {address}/24 dev eth0")


def test_the_library_loads_without_rdma_cm(modules):
    needed = subprocess.check_output(["modinfo", "-F", "depends", modules / "rust_rdma.ko"], text=True)
    assert set(needed.strip().split(",")) == {"rust_rdma_support", "ib_core", "ib_cm"}
