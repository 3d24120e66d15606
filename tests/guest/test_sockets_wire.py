# SPDX-License-Identifier: GPL-2.0
"""The sockets' bytes on the wire, and what a node makes of a scripted client that lies."""

import re
import struct
from ipaddress import IPv6Address
from pathlib import Path

import pytest
import sockets
from scripted import BYTES, END, HELLO, OPEN, SOCKETS, STOP, Hello, hello, play, refusal, segments

pytestmark = pytest.mark.debug_too

SERVER = Path(__file__).parent / "programs/socket_reporter.py"
CLIENT, OWN, LOOPBACK = "::ffff:192.0.2.1", "::ffff:192.0.2.2", "::ffff:127.0.0.1"
ROOM = 1 << 20


@pytest.fixture
def server(node2):
    sockets.load(node2)
    job = node2.start_python(SERVER)
    sockets.wait_for_listener(node2, 7000)
    return job


def request(client=CLIENT, kind=0, port=7000):
    address = IPv6Address(client).packed
    return (OPEN, 3, 0), 9, struct.pack("<BBHH2x", 1, kind, 4242, port), address[:8], address[8:]


def connect(node, *frames, to=OWN, **changes):
    fields = {"mode": SOCKETS, "count": 0, "size": 0, "name": IPv6Address(to).packed.hex().encode()} | changes
    return play(node, *frames, peer="192.0.2.2", service=7469, hello=hello(**fields))


def first_segments(peer):
    """The words of the first frame that has more than a header."""
    found = peer.node.wait_until(
        lambda: re.search(r"heard frame \w{48}(\w+)\w{16}\b", peer.node.dmesg(peer.since)), "a segment"
    )
    return bytes.fromhex(found[1])


def words(*content):
    return segments(*content)[24:]


def test_a_request_is_answered_and_its_data_arrives(node1, server):
    data = segments((BYTES, 3, 16), 5, b"hello\0\0\0", (END, 3, 0), sequence=1, limit=ROOM)
    peer = connect(node1, segments(*request(), limit=ROOM), data)
    assert first_segments(peer).startswith(words((OPEN, 0, 0), 1, 2, 3, 9))
    node1.wait_until(lambda: f"got ('{CLIENT}', 4242) b'hello'" in server.output, "the data")


def test_a_bad_length_resets_its_connection_and_not_the_channel(node1, node2, server):
    data = segments((BYTES, 3, 8), 2**63, sequence=1, limit=ROOM)
    connect(node1, segments(*request(), limit=ROOM), data)
    node1.wait_until(lambda: "reset" in server.output, "the reset")
    assert [node2.read(f"{it.folder}/state") for it in sockets.channels(node2)] == ["connected"]


def test_requests_that_lie_are_refused(node1, node2, server):
    lies = {
        "from a loopback address": request(LOOPBACK),
        "from the server's own address": request(OWN),
        "from another family": request("2001:db8::1"),
        "from a group": request("::ffff:224.0.0.1"),
        "of an unknown type": request(kind=2),
        "with data before the answer": (*request(), (BYTES, 3, 8), 0),
        "that answers nothing": ((OPEN, 3, 0), 9, 2, 2**64 - 1, 1),
    }
    for number, (what, content) in enumerate(lies.items(), 1):
        peer = connect(node1, segments(*content, limit=ROOM), incarnation=number)
        assert first_segments(peer) == words((STOP, 3, 0), 9, 0), what
    assert server.output == ""
    assert node2.read(f"{sockets.status(node2).folder}/connection_count") == "0"


def test_requests_for_no_channel_are_rejected(node1, node2, server):
    cases = [({"name": b"tandem0"}, 3), ({"resumes": 5}, 11), ({"resumes": 5, "count": 1}, 11), ({"mode": 1}, 9)]
    cases += [({"to": address}, 19) for address in (LOOPBACK, "::1", "::ffff:192.0.2.9")]
    for changes, reason in cases:
        (private_data,) = connect(node1, **changes).heard("REJ")
        assert private_data.startswith(refusal(1, reason)), changes
    assert sockets.channels(node2) == []


def test_a_peer_cannot_pose_as_this_node_with_an_incarnation_that_it_was_sent(node1, node2, server):
    listener = play(node1, service=7469, hello=hello(mode=SOCKETS, count=0, size=0), refusal=refusal(1, 8).hex())
    node2.start(["python3", "-ISc", "import socket\nwhile 1: socket.socket(2, 1, 253).connect_ex(('192.0.2.1', 1))"])
    (private_data,) = listener.heard("REQ")
    incarnation = Hello(*HELLO.unpack_from(private_data)).incarnation
    (answer,) = connect(node1, to=LOOPBACK, incarnation=incarnation).heard("REJ")
    assert answer.startswith(refusal(1, 19))
