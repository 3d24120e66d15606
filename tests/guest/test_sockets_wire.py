# SPDX-License-Identifier: GPL-2.0
"""The sockets' bytes on the wire, and what a node makes of a scripted client that lies."""

import re
import struct
from ipaddress import IPv6Address

import pytest
import sockets
from scripted import BYTES, END, OPEN, SOCKETS, STOP, hello, play, refusal, segments

pytestmark = pytest.mark.debug_too

SERVER = """
import socket
listener = socket.socket(socket.AF_INET6, socket.SOCK_STREAM, 253)
listener.bind(("::", 7000))
listener.listen()
while True:
    connection, peer = listener.accept()
    try:
        print("got", peer[:2], connection.recv(100, socket.MSG_WAITALL), flush=True)
    except ConnectionResetError:
        print("reset", peer[:2], flush=True)
"""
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
        "for a loopback address": (LOOPBACK, request()),
        "for an address of another node": ("::ffff:192.0.2.9", request()),
        "from a loopback address": (OWN, request(LOOPBACK)),
        "from the server's own address": (OWN, request(OWN)),
        "from another family": (OWN, request("2001:db8::1")),
        "from a group": (OWN, request("::ffff:224.0.0.1")),
        "of an unknown type": (OWN, request(kind=2)),
        "with data before the answer": (OWN, (*request(), (BYTES, 3, 8), 0)),
        "that answers nothing": (OWN, ((OPEN, 3, 0), 9, 2, 2**64 - 1, 1)),
    }
    for number, (what, (to, content)) in enumerate(lies.items(), 1):
        peer = connect(node1, segments(*content, limit=ROOM), to=to, incarnation=number)
        assert first_segments(peer) == words((STOP, 3, 0), 9, 0), what
    assert server.output == ""
    assert node2.read(f"{sockets.status(node2).folder}/connection_count") == "0"


def test_requests_for_no_channel_are_rejected(node1, node2, server):
    cases = [({"name": b"tandem0"}, 3), ({"resumes": 5}, 11), ({"resumes": 5, "count": 1}, 11), ({"mode": 1}, 9)]
    for changes, reason in cases:
        (private_data,) = connect(node1, **changes).heard("REJ")
        assert private_data.startswith(refusal(1, reason)), changes
    assert sockets.channels(node2) == []
