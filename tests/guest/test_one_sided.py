# SPDX-License-Identifier: GPL-2.0
"""RDMA READ and WRITE: in the library, and as `mode=read` and `mode=write`."""

import re

import pytest
from endpoint import Endpoint
from situations import (
    INFINIBAND,
    INFINIBAND_IN_SOAK,
    ROCE,
    load_primary,
    load_secondary,
    netem,
    on_all_fabrics_and_kernels,
)

from tandem_lab.kernel_log import ABANDONED_READ

ACCESS_VIOLATIONS = [
    "one byte beyond",
    "one byte before",
    "revoked key",
    "invalidated key",
    "old key",
    "read only",
    "write only",
]
REFUSALS = {
    "foreign region": "another PD",
    "foreign buffer": "another PD",
    "more rights": "remote_access lacks those rights",
    "hidden region": "not exposed",
    "exposed twice": "revoke it first",
    "short buffer": "40001 bytes of the buffer, but 0 to 40000 fit",
    "four segments": "4 segments, but 1 to",
    "part beyond": "40002 bytes of remote memory",
    "copy beyond": "bytes of the region, but 0 to 40001 fit",
}


@on_all_fabrics_and_kernels
def test_the_library_allows_what_was_exposed_and_nothing_else(lab, node1, fabric):
    node1.insmod("rdma_one_sided")
    lab.fabric.remove_device(node1)
    node1.rmmod("rdma_one_sided")

    said = dict(re.findall(r"rdma_one_sided: ([a-z ]+): (.*)", node1.dmesg()))
    assert said["segments"] == ("1" if fabric == "ib-small" else "3")
    for step in ("write", "read", "remote invalidation", "fresh key", "after refusals", "memory at unload"):
        assert (step, said[step]) == (step, "true")
    assert said["write with immediate"] == f"Written {{ immediate: 1020304, len: {40001:x} }}, true"
    assert said["send with immediate"] == "Immediate(77), 5 bytes"
    for violation in ACCESS_VIOLATIONS:
        assert re.fullmatch("unchanged true: sending: .*REM_ACCESS_ERR.*", said[violation]), violation
    for mistake, complaint in REFUSALS.items():
        assert complaint in said[mistake]
    assert f"but 1 to {512 * node1.page_size()} fit" in said["huge region"]


def check(primary, mode, size, count, depth=64):
    primary.check(mode=mode, size=size, count=count, depth=depth)
    stats, direction = primary.stats(), "rx" if mode == "read" else "tx"
    assert (stats[f"{direction}_messages"], stats[f"{direction}_bytes"]) == (count, count * size)
    assert stats["elapsed_ns"] > 0


@pytest.fixture
def primary(lab, node1, node2):
    load_secondary(lab)
    primary = load_primary(lab, mode="write", count=1)
    primary.wait_for_pass()
    return primary


@pytest.mark.parametrize("fabric", ["ib-small", pytest.param("roce", marks=pytest.mark.soak), INFINIBAND_IN_SOAK])
def test_every_size_is_verified(lab, node2):
    load_secondary(lab)
    # On a busy host Soft-RoCE can lose part of a long READ, and the default here would wait 8 s for it.
    primary = load_primary(lab, mode="write", count=1, ack_timeout=18, retry_count=7)
    primary.wait_for_pass()
    work = [(0, 200), (1, 200), (4097, 70), (150_001, 5), (1 << 20, 2)]
    for mode in ("read", "write"):
        for size, count in work:
            check(primary, mode, size, count)
        check(primary, mode, 40_000, 20, depth=1)
    assert Endpoint(node2).stat("errors") == 0


@pytest.mark.parametrize("fabric", [ROCE, INFINIBAND])
@pytest.mark.debug_soak
def test_a_secondary_grants_one_right_and_can_go_during_transfers(primary, node2):
    secondary = Endpoint(node2)
    for mode in ("read", "write"):
        check(primary, mode, 33_000, 2)
        assert secondary.read("qp/access") == mode
    primary.start(mode="read", count=0)
    primary.wait_for_traffic()
    secondary.remove()
    primary.wait_for_failure("disconnected")


def test_empty_reads_can_be_sent_again(lab, node2):
    retries = {"ack_timeout": 14, "retry_count": 7}
    with netem("loss 10%", node2):
        load_secondary(lab, **retries)
        load_primary(lab, mode="read", size=0, count=100, **retries).wait_for_pass()
        assert int(node2.read("/sys/class/infiniband/rxe0/ports/1/hw_counters/duplicate_request")) > 0
        node2.rmmod("ib_tandem")


@pytest.mark.soak
def test_a_read_that_soft_roce_abandons_is_no_success(lab, node1, node2):
    """An ACK that arrives among a READ's responses makes the driver complete the READ, and stop the QP."""
    node1.expected_warning = ABANDONED_READ
    retries = {"ack_timeout": 14, "retry_count": 7}
    load_secondary(lab, **retries)
    primary = load_primary(lab, mode="read", count=1, **retries)
    primary.wait_for_pass()
    with netem("delay 3ms reorder 50%", node2):
        for _ in range(8):
            primary.start(mode="read", size=9000, count=0)
            primary.wait_for_failure("transport")
