# SPDX-License-Identifier: GPL-2.0
"""`depth` is the number of sends, READs or WRITEs in flight."""

import pytest
from channel import MIB, device
from shared_lab import rmmod_when_unused
from situations import (
    INFINIBAND_IN_SOAK,
    assert_no_qp_is_left,
    assert_qp1_works,
    dropping,
    load_primary,
    load_secondary,
)

FRAME_PAYLOAD = 32728
PIECE = 128 << 10
TRACING = "/sys/kernel/tracing"


@pytest.fixture
def lost(node1, node2):
    """Node 2 gets no SEND, WRITE or READ, so whatever node 1 posts stays in flight. Counts their packets."""
    with dropping(node2, "match u8 17 0xff at 9 match u8 0 0xf0 at 28") as count:
        yield count
        # A CM message that node 2 sent while the filter is removed would stop its QP1.
        rmmod_when_unused(node1, "ib_tandem")
        assert_no_qp_is_left(node2)
        node2.rmmod("ib_tandem")
    assert_qp1_works(node2)


def test_that_many_are_in_flight_when_nothing_completes(lab, node1, lost):
    load_secondary(lab)
    # With ack_timeout=0 nothing is sent twice.
    primary = load_primary(lab, count=0, ack_timeout=0)
    primary.wait_for_traffic()

    def run_until(counter, expected, **settings):
        primary.write("run", 0)
        before = lost()
        primary.start(**settings)
        count = (lambda: lost() - before) if counter == "packets" else (lambda: primary.stat(counter))
        node1.wait_until(lambda: count() >= expected, f"{expected} {counter} with {settings}")
        primary.write("run", 0)
        assert primary.stat("effective_depth") == settings["depth"]
        return count()

    for depth in (1, 21, 64, 1024):
        assert run_until("tx_messages", depth, mode="stream", size=FRAME_PAYLOAD, depth=depth) == depth
    # Soft-RoCE has at most 128 packets on the wire, and each of its READs takes two.
    assert run_until("packets", 100, mode="write", size=64, depth=100) == 100
    assert run_until("packets", 128, mode="read", size=64, depth=64) == 128
    # The other sends are frames that report the progress.
    for size, depth, writes in ((64, 1024, 1023), (PIECE, 64, 57)):
        assert run_until("tx_messages", writes, mode="write", size=size, depth=depth) == writes


def test_a_channel_has_that_many_frames_in_flight(lab, node1, lost):
    load_secondary(lab, mode="channel")
    node1.write(f"{TRACING}/trace", "\n")
    node1.write(f"{TRACING}/events/tandem/tandem_frame_sent/enable", 1)
    try:
        primary = load_primary(lab, mode="channel", depth=33, ack_timeout=0)
        primary.wait_for_state("connected")
        writer = node1.start(["dd", "if=/dev/zero", f"of={device(primary)}", "bs=64k"])
        node1.wait_until(lambda: primary.stat("credit_stalls"), "the credits to run out")
    finally:
        node1.write(f"{TRACING}/events/tandem/tandem_frame_sent/enable", 0)
    assert node1.read(f"{TRACING}/trace").count("tandem_frame_sent") == primary.stat("effective_depth") == 33
    primary.write("run", 0)
    writer.wait(check=False)


@pytest.mark.parametrize("fabric", ["roce", INFINIBAND_IN_SOAK])
@pytest.mark.parametrize(
    "work",
    [
        pytest.param([(128, 8, 140)], id="brief"),
        pytest.param([(1024, 8, 2100), (1024, 64 << 10, 1100), (64, MIB, 10)], id="deepest", marks=pytest.mark.soak),
    ],
)
def test_deep_checks_pass(lab, work):
    """Each goes round all the secondary's regions."""
    secondary, primary = load_secondary(lab), load_primary(lab, ack_timeout=19, retry_count=7)
    primary.wait_for_pass()
    for depth, size, count in work:
        for mode in ("stream", "read", "write"):
            primary.start(mode=mode, depth=depth, size=size, count=count)
            primary.wait_for_pass(timeout=300)
    assert secondary.stat("errors") == 0


@pytest.mark.parametrize("fabric", ["ib-small"])
def test_a_depth_that_the_adapter_lowers_is_shown_and_logged(lab, node1):
    load_secondary(lab)
    primary = load_primary(lab, mode="write", depth=100)
    primary.wait_for_pass()
    limit = int(primary.read("adapter/queue_depth"))
    assert primary.stat("effective_depth") == limit < 100
    assert f"depth=100 is lowered to {limit}: the adapter's send queue holds no more" in node1.dmesg()
