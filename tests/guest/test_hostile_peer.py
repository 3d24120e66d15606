# SPDX-License-Identifier: GPL-2.0
"""A peer that sends what Tandem never would ends its own connection, and no other."""

import random
import struct

import pytest
from channel import MIB, counts, device, kernel_memory
from endpoint import Endpoint
from scripted import BYTES, CHANNEL, CORRUPT, echo, frame, hello, message, opening, ping, play, sealed, segments
from situations import losing, queue_pairs

from tandem_lab.leaks import uptime

PEER = "192.0.2.2"
FREE, ALTERNATE = 1, 4
GRANT = 4

pytestmark = pytest.mark.debug_too


def first(content=b"x", **fields):
    return frame(fields.pop("sequence", 0), fields.pop("acknowledged", 0), content, **{"credits": 0} | fields)


def with_length(bytes_, length):
    return bytes_[:24] + struct.pack("<I", length) + bytes_[28:]


BAD_IN_A_CHECK = [
    (ping(0), {"length": 0, "code": "transport"}, "seal is wrong"),
    (ping(0)[:23], {}, "shorter than its header"),
    (ping(0), {"length": 32769, "code": "transport"}, "a message was too large"),
    (with_length(ping(0), 0xFFFFFFFF), {}, "longer than its frame"),
    (first(kind=99), {}, "of an unknown kind"),
    (first(flags=0x8000), {}, "unknown flags"),
    (first(message(0) + b"?"), {}, "has the wrong length"),
    (first(message(0), credits=0xFFFF), {}, "more credits came back"),
    (first(message(0), flags=FREE), {}, "needs a credit spent none"),
    (first(message(0), sequence=2**64 - 1), {}, "wrong sequence number"),
    (first(message(0), acknowledged=2**64 - 1), {}, "acknowledged before it was sent"),
    (first(bytes(14), kind=CORRUPT), {}, "report of corruption is malformed"),
    (first(bytes(16), kind=GRANT), {}, "does not belong to this mode"),
    (first(flags=ALTERNATE), {}, "alternate path is malformed"),
]
BAD_ON_A_CHANNEL = [
    (segments((BYTES, 0, 4000)), "longer than its frame"),
    (segments((BYTES, 0, 8), 0), "belongs to no open stream"),
    (segments(*opening(), (BYTES, 0, 8), 0), "empty or too long"),
    (segments(*opening(slot=1024)), "slot is taken or does not exist"),
    (segments(*opening(), *opening(slot=1, number=2)), "overlap"),
    (segments(*opening(), sequence=1), "wrong sequence number"),
    (segments(acknowledged=1), "acknowledged before it was sent"),
]


def some(cases, node):
    """Use only the first cases on the debug kernel, where loading scripted_peer.ko is slow."""
    return cases if node.config.kernel == "stock" else cases[:4]


@pytest.fixture
def secondary(node1, node2):
    """A secondary that also serves a well-behaved primary, whose check must still pass after the test."""
    secondary = Endpoint.load(node2, role="secondary", mode="channel")
    good = Endpoint.load(node1, role="primary", peer=PEER, count=0)
    secondary.wait_for_traffic()
    yield secondary
    good.wait_for_traffic()
    good.write("run", 0)
    good.wait_for_pass()


def assert_ended(secondary, node1, *frames, code, reason, **script):
    errors = secondary.stat("errors")
    play(node1, *frames, peer=PEER, **script)
    secondary.node.wait_until(lambda: secondary.stat("errors") > errors, f"an error for: {reason}")
    assert reason in secondary.read("last_error")
    assert (secondary.read("error_code"), secondary.stat("errors")) == (code, errors + 1)
    secondary.node.wait_until(lambda: len(secondary.connections()) == 1, "that connection to go")


def test_bad_frames_in_a_check(node1, secondary):
    for bad, options, reason in some(BAD_IN_A_CHECK, node1):
        assert_ended(secondary, node1, bad, hello=hello(), reason=reason, **{"code": "protocol"} | options)


@pytest.mark.debug_soak
def test_bad_frames_and_incarnations_on_a_channel(node1, node2, secondary):
    for incarnation, (bad, reason) in enumerate(some(BAD_ON_A_CHANNEL, node1), 1):
        secondary.write("run", 0)
        script = hello(mode=CHANNEL, incarnation=incarnation)
        assert_ended(secondary, node1, bad, hello=script, code="protocol", reason=reason)
    for lie, reason in [({"resumes": 7}, "cannot resume"), ({"incarnation": 0}, "out of range")]:
        assert_ended(secondary, node1, hello=hello(mode=CHANNEL, **lie), code="rejected", reason=reason)
    assert secondary.read("channel/unread") == "0"
    reading = node2.run(["dd", f"if={device(secondary)}", "iflag=nonblock"], check=False)
    assert reading.status and "0+0 records in" in reading.output


@pytest.mark.stock_only
def test_a_piece_that_arrives_twice_ends_the_connection(node1, secondary):
    twice = sealed(0, segments(*opening(), (BYTES, 0, 8), 100))
    script = {"hello": hello(mode=CHANNEL), "code": "transport", "reason": "seal is wrong"}
    # The secondary's first frame makes the script send its second.
    assert_ended(secondary, node1, twice, twice, **script)


@pytest.fixture
def no_rtu(lab, node2):
    """Drops RTUs. Request it before `secondary`: changing the qdisc drops packets, which is fatal to Soft-RoCE."""
    with losing(lab, node2, "RTU"):
        yield


@pytest.mark.stock_only
def test_a_request_that_is_never_followed_up(no_rtu, node1, secondary):
    # The peer's CM answers each repeated REP with an RTU, but the filter drops them all.
    assert_ended(secondary, node1, hello=hello(), code="no_answer", reason="connection 2 from 192.0.2.1")


@pytest.mark.debug_soak
def test_a_primary_refuses_bad_frames_too(node1, node2):
    primary = None
    for bad, reason in [(echo(1), "acknowledged before it was sent"), (echo(0)[:30], "longer than its frame")]:
        play(node2, bad, hello=hello())
        if primary:
            primary.start()
        else:
            primary = Endpoint.load(node1, role="primary", peer=PEER, count=3, size=len(message(0)))
        assert reason in primary.wait_for_failure("protocol")


@counts("attempts", 64, 10_000)
def test_a_flood_of_requests_takes_bounded_memory_and_log_lines(node1, node2, secondary, attempts):
    junk = random.Random(attempts).randbytes(92).hex()
    before, start = kernel_memory(node2), uptime(node2)
    for private_data, count, accepted in [(junk, attempts, 0), (hello(), attempts // 4, attempts // 4)]:
        node1.insmod("scripted_peer", peer=PEER, hello=private_data, attempts=count, timeout=120 + count)
        node1.rmmod("scripted_peer")
        assert f"{accepted} of {count} attempts were accepted" in node1.dmesg()
        if not accepted:
            assert secondary.stat("errors") == attempts
            assert "the handshake is not Tandem's" in secondary.read("last_error")
    node2.wait_until(lambda: queue_pairs(node2) == 1, "only the good QP to be left")
    if node2.config.kernel == "stock":
        node2.wait_until(lambda: kernel_memory(node2) - before < 4 * MIB, "the memory to come back")
    periods = 2 + (uptime(node2) - start) // 5
    assert node2.dmesg().count("refused a REQ") <= min(20 * periods, attempts - 1)
    assert node2.dmesg().count("tandem0:") <= 70 * periods
