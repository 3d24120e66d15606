# SPDX-License-Identifier: GPL-2.0
"""A channel between two nodes delivers each message once and in order, whatever happens to the link."""

import contextlib
import time

import pytest
from channel import MIB, Traffic, both_fabrics, connect, counts, device, open_both, towards, users
from endpoint import Endpoint
from situations import assert_qp1_works, netem


def short_timeout(lab):
    """Settings that detect a dead link quickly. A busy host may cause extra reconnects, which the tests allow."""
    return {"peer_timeout_ms": 4000 if lab.config.kernel == "debug" else 600}


@contextlib.contextmanager
def outage(lab, primary, pull=True):
    """The link is dead inside the block, and the primary has noticed. After it, the channel has resumed."""
    primary.wait_for_state("connected")
    reconnects = primary.stat("reconnects")
    lab.cables[0].pull() if pull else lab.cables[0].drop_packets()
    primary.wait_for_state("connecting", "waiting")
    yield
    lab.cables[0].plug()
    primary.node.wait_until(lambda: primary.stat("reconnects") > reconnects, "a reconnect")


def assert_never_reset(*ends):
    assert [end.read("channel/generation") for end in ends] == ["1"] * len(ends)


@counts("pulls", 2, 20)
@pytest.mark.parametrize("fabric", ["roce", pytest.param("ib", marks=pytest.mark.lab(cables=2))])
def test_cat_copies_files_both_ways_while_the_cable_is_pulled(lab, pulls):
    primary, secondary = ends = connect(lab, peer_timeout_ms=2000)
    readers = [end.node.start(f"cat {device(end)} | cksum") for end in ends]
    # The source goes on until the last pull, so every pull hits traffic.
    source = "until [ -e /tmp/$$ ]; do head -c 1000003 /dev/urandom; done"
    writers = [
        end.node.start(f"set -o pipefail; {{ {source} | tee /dev/fd/3 | cat >{device(end)}; }} 3>&1 | cksum")
        for end in ends
    ]
    for _ in range(pulls):
        for end in ends:
            end.wait_for_traffic()
        with outage(lab, primary):
            secondary.node.wait_until(lambda: not secondary.connections(), "the secondary to notice")
    for end, writer in zip(ends, writers, strict=True):
        end.node.write(f"/tmp/{writer.pid}", "")
    assert [job.wait().output for job in readers] == [job.wait().output for job in reversed(writers)]
    assert primary.stat("tx_bytes") == secondary.stat("rx_bytes") == int(writers[0].output.split()[1]) > 0
    assert_never_reset(*ends)
    assert_qp1_works(*lab.nodes)


@pytest.mark.debug_too
@counts("disconnects", 2, 1000)
@both_fabrics
def test_forced_disconnects_lose_repeat_and_reorder_nothing(lab, disconnects):
    primary, secondary = connect(lab, **short_timeout(lab))
    traffic = Traffic(primary, secondary)
    for _ in range(disconnects):
        traffic.wait_for_progress()
        with outage(lab, primary, pull=False):
            pass
    traffic.wait_for_progress()
    traffic.finish()
    assert min(primary.stat("reconnects"), secondary.stat("reconnects")) >= disconnects
    assert_never_reset(primary, secondary)


@counts("messages", 48, 3000)
@both_fabrics
def test_loss_reordering_and_duplication_change_nothing(lab, messages):
    ends = connect(lab, ack_timeout=12, peer_timeout_ms=5000)
    with netem("delay 1ms loss 5% reorder 5% duplicate 5%", *lab.nodes):
        assert Traffic(*ends, count=messages).finish(timeout=60 + messages) == [messages, messages]
        for node in lab.nodes:
            assert "(dropped 0," not in node.run("tc -s qdisc show dev eth0").output
    assert_never_reset(*ends)


@pytest.mark.debug_too
@both_fabrics
@pytest.mark.debug_soak
def test_the_channel_resumes_when_either_device_comes_back(lab):
    primary, _ = ends = connect(lab)
    traffic = Traffic(*ends)
    for end in ends:
        traffic.wait_for_progress()
        reconnects = primary.stat("reconnects")
        lab.fabric.stop_managers(end.node)
        lab.fabric.remove_device(end.node)
        end.wait_for_error("no_device")
        lab.fabric.bring_up(end.node)
        primary.node.wait_until(lambda before=reconnects: primary.stat("reconnects") > before, "a reconnect")
    traffic.wait_for_progress()
    traffic.finish()
    assert_never_reset(*ends)


@pytest.mark.parametrize(
    "depth",
    [1, pytest.param(2, marks=pytest.mark.soak), pytest.param(64, marks=[pytest.mark.soak, pytest.mark.debug_too])],
)
@both_fabrics
def test_both_ends_stream_past_one_slow_reader(lab, depth):
    # With rnr_retry=0, a single send that found no receive would end the connection.
    primary, secondary = ends = connect(lab, depth=depth, rnr_retry=0)
    sizes, count = (100_000, 9, 50_001), 60
    writers, readers = [], []
    for user, end in zip(users(lab), ends, strict=True):
        readers.append(user.open(end))
        writers.append(user.open(end).start("send", sizes, count))
    # One direction runs to its end while the other is stuck.
    assert readers[0].call("receive", sizes) == writers[1].result() == count
    writers[0].blocked()
    primary.node.wait_until(lambda: primary.stat("credit_stalls"), "a stall")
    assert readers[1].call("receive", sizes, 0.005) == writers[0].result() == count
    assert [end.stat(name) for end in ends for name in ("errors", "reconnects")] == [0] * 4
    assert secondary.stat("rx_bytes") == sum(sizes) * count // len(sizes)


@both_fabrics
def test_a_reader_that_stands_still_causes_no_timeout(lab, node1, node2):
    primary, secondary = connect(lab, peer_timeout_ms=2000, rnr_retry=0)
    sender, receiver = users(lab)
    writing = sender.open(primary).start("send", [MIB], 3)
    node1.wait_until(lambda: primary.stat("tx_messages") and writing.blocked(), "the buffers to fill")
    start = time.monotonic()
    while time.monotonic() - start < 2.5:
        assert (primary.read("state"), secondary.stat("rx_messages") <= 1) == ("connected", True)
        time.sleep(0.2)
    assert receiver.open(secondary).call("receive", [MIB]) == writing.result() == 3
    assert primary.stat("errors") == secondary.stat("errors") == 0


@both_fabrics
def test_heartbeats_find_a_silent_peer_and_writes_are_kept_meanwhile(lab, node1, node2):
    # With ack_timeout=0 the adapter never times out, so only the missing heartbeats reveal the dead link.
    primary, secondary = connect(lab, ack_timeout=0, **short_timeout(lab))
    writer, reader = open_both(users(lab), primary, secondary)
    reading = reader.start("os.read", 99)
    with outage(lab, primary, pull=False):
        for node in lab.nodes:
            node.wait_for_log(r"peer_timeout: .*silent for \d+ ms")
        writer.write(b"kept")
        syncing = writer.start("os.fsync").blocked()
        # Losing the link is no end of file.
        reading.blocked()
    syncing.result()
    assert secondary.stat("rx_messages") == 1
    assert reading.result() == b"kept"


@both_fabrics
def test_another_primary_is_refused_also_during_an_outage(lab, node2):
    primary, secondary = connect(lab, **short_timeout(lab))
    traffic = Traffic(primary, secondary)

    def assert_a_rival_is_refused():
        # The rival runs on the secondary's node, so it can connect during the outage.
        since, rival = node2.mark(), Endpoint.create(node2, "rival", **towards(lab, node2), mode="channel")
        assert "in use by another primary" in rival.wait_for_error("rejected")
        node2.wait_for_log("tandem0: rejected: refused a REQ from .*in use by another primary", since)
        rival.remove()

    assert_a_rival_is_refused()
    traffic.wait_for_progress()
    with outage(lab, primary, pull=False):
        node2.wait_until(lambda: not secondary.connections(), "the secondary to notice")
        assert_a_rival_is_refused()
    traffic.wait_for_progress()
    traffic.finish()
    assert_never_reset(primary, secondary)
