# SPDX-License-Identifier: GPL-2.0
"""Tandem's bytes on the wire, against a scripted peer."""

import pytest
from channel import device
from endpoint import Endpoint
from scripted import (
    CHANNEL,
    CORRUPT,
    HELLO,
    OLD_CHANNEL,
    OTHER_VERSION,
    OURS,
    SIZE,
    STREAM,
    Hello,
    complaint,
    echo,
    frame,
    hello,
    ping,
    play,
    refusal,
    report,
    segments,
    transfer,
)


def their_hello(peer, what):
    (private_data,) = peer.heard(what)
    theirs = Hello(*HELLO.unpack_from(private_data))
    assert theirs.incarnation and not any(private_data[HELLO.size :])
    return theirs._replace(incarnation=1)


def tandems_hello(node, depth):
    guid = int(node.read("/sys/class/infiniband/rxe0/node_guid").replace(":", ""), 16)
    return OURS._replace(node=guid, frame_size=512, window=18, depth=depth, name=b"tandem0".ljust(32, b"\0"))


def load_primary(node, **settings):
    return Endpoint.load(node, role="primary", peer="192.0.2.2", count=3, size=SIZE, **settings)


def test_a_primary_sends_the_documented_bytes(node1, node2):
    peer = play(node2, *map(echo, range(3)), hello=hello())
    load_primary(node1).wait_for_pass()
    assert their_hello(peer, "REQ") == tandems_hello(node1, depth=1)
    assert peer.heard_frames(3) == [ping(number) for number in range(3)]


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_a_secondary_echoes_and_then_reports_a_wrong_byte(node1, node2):
    secondary = Endpoint.load(node2, role="secondary")
    peer = play(node1, ping(0), ping(1), ping(2, wrong_at=19), peer="192.0.2.2", hello=hello())
    assert their_hello(peer, "REP") == tandems_hello(node2, depth=0)
    assert peer.heard_frames(3) == [echo(0), echo(1), frame(2, 2, report(2, 19), kind=CORRUPT)]
    assert complaint(2, 19, "secondary") in secondary.wait_for_error("corrupt")
    node1.wait_for_log("closed: .*the connection was closed")
    node2.wait_until(lambda: not secondary.connections(), "the connection to go")
    assert (secondary.read("state"), secondary.stat("errors"), secondary.stat("rx_messages")) == ("listening", 1, 2)


@pytest.mark.debug_too
def test_a_wrong_byte_in_an_echo_fails_the_check(node1, node2):
    play(node2, echo(0), echo(1, wrong_at=9), hello=hello())
    primary = load_primary(node1)
    assert complaint(1, 9, "primary") in primary.wait_for_failure("corrupt")
    assert complaint(1, 9, "primary") in node1.dmesg()
    assert (primary.stat("rx_messages"), primary.stat("errors")) == (1, 1)


def test_a_wrong_byte_that_the_secondary_reports_fails_the_check(node1, node2):
    play(node2, frame(0, 2, report(2, 20), kind=CORRUPT), hello=hello(mode=STREAM))
    assert complaint(2, 20, "secondary") in load_primary(node1, mode="stream").wait_for_failure("corrupt")


def test_a_channel_takes_the_documented_bytes(node1, node2):
    secondary = Endpoint.load(node2, role="secondary", mode="channel")
    peer = play(node1, segments(*transfer(b"hello")), peer="192.0.2.2", hello=hello(mode=CHANNEL))
    assert node2.run(["cat", device(secondary)]).output == "hello"
    assert peer.heard_frames(1) == [segments(limit=1152 << 10)]


def test_a_secondary_refuses_a_bad_hello_and_keeps_listening(node1, node2):
    secondary = Endpoint.load(node2, role="secondary")
    cases = [
        ({"version": 2}, refusal(1, OTHER_VERSION, 2), "protocol version 2 was offered, but version 1 is needed"),
        ({"magic": b"NVMe"}, refusal(1, 1), "the handshake is not Tandem's"),
        ({"name": b"two\nlines"}, refusal(1, 3), "out of range"),
        ({"mode": OLD_CHANNEL}, refusal(2, OTHER_VERSION, 1), "version 2 is needed; upgrade"),
        ({"mode": 99}, refusal(1, 4), "does not know this mode"),
    ]
    for changes, answer, reason in cases:
        peer = play(node1, peer="192.0.2.2", hello=hello(**changes))
        assert peer.heard("REJ") == [answer.ljust(148, b"\0")]
        assert reason in secondary.wait_for_error("rejected")
        node2.wait_for_log(f"refused a REQ from 192.0.2.1: .*{reason}")
    load_primary(node1).wait_for_pass()
    assert secondary.stat("errors") == len(cases)


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_a_primary_names_the_versions_whichever_end_refuses(node1, node2):
    play(node2, refusal=refusal(2, OTHER_VERSION, 1).hex())
    primary = load_primary(node1)
    assert "version 1 was offered, but version 2 is needed" in primary.wait_for_failure("rejected")
    node1.wait_for_log("fail: rejected: .*version 1 was offered")

    play(node2, hello=hello(version=2))
    primary.start()
    assert "REP: protocol version 2 was offered, but version 1 is needed" in primary.wait_for_failure("rejected")
    node2.wait_for_log("closed: .*REJ 28")
