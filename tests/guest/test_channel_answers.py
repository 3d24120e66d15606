# SPDX-License-Identifier: GPL-2.0
"""A service on the device: an answer reaches the client that asked, or nobody."""

import os

import pytest
from channel import User, both_fabrics, fails_with

pytestmark = both_fabrics


def serve(server):
    """Answer the next request, after any ends of earlier clients."""
    while True:
        try:
            if request := server.read():
                return server.write(b"answer to " + request)
        except ConnectionAbortedError:
            continue


def assert_the_next_client_is_served(loop, server):
    client = loop.user.open(loop.near)
    client.write(b"bob")
    serve(server)
    assert client.read() == b"answer to bob"
    client.close()


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_the_answer_to_a_client_that_has_gone_reaches_nobody(loop, node1):
    server = loop.user.open(loop.far)
    for number, (how, is_answered_first) in enumerate([("kill", False), ("close", False), ("close", True)], 1):
        alice = (User(node1) if how == "kill" else loop.user).open(loop.near)
        alice.write(b"alice")
        if is_answered_first:
            serve(server)
            server.fsync()
        alice.user.kill() if how == "kill" else alice.close()
        if not is_answered_first:
            serve(server)
        assert_the_next_client_is_served(loop, server)
        assert loop.near.read("channel/dropped_transfers") == str(number)
    server.close()


def test_a_late_answer_does_not_reach_the_next_client_either(loop):
    alice, server = loop.open()
    alice.write(b"alice")
    alice.close()
    assert (server.read(), server.read()) == (b"alice", b"")
    server.write(b"answer to alice")
    assert_the_next_client_is_served(loop, server)


def test_a_long_answer_to_a_client_that_has_gone_fails(loop):
    alice, server = loop.open()
    alice.write(b"alice")
    assert server.read() == b"alice"
    alice.close()
    with fails_with("EPIPE"):
        server.call("send", [100_000])
    assert_the_next_client_is_served(loop, server)


def test_a_server_can_restart_between_clients(loop):
    for _ in range(2):
        server = loop.user.open(loop.far)
        assert_the_next_client_is_served(loop, server)
        server.close()


@pytest.mark.parametrize("how", ["close", "kill"])
def test_the_read_of_a_client_ends_when_its_server_has_gone(loop, node1, how):
    client, server = loop.user.open(loop.near), (User(node1) if how == "kill" else loop.user).open(loop.far)
    client.write(b"work")
    reading = client.start("os.read", 9)
    assert server.read() == b"work"
    if how == "close":
        server.close()
        assert reading.result() == b""
    else:
        server.user.kill()
        with fails_with("ECONNABORTED"):
            reading.result()
    with fails_with("EPIPE"):
        client.write(b"more")
    client.close()
    assert_the_next_client_is_served(loop, loop.user.open(loop.far))


def test_requests_and_answers_can_come_from_separate_programs(loop):
    server = loop.user.open(loop.far)
    for name in ("alice", "bob"):
        loop.shell(f"echo {name} >$NEAR")
        serve(server)
        assert loop.shell("head -n 1 $NEAR") == [f"answer to {name}"]

    # A reader that was open beside the client inherits its answers.
    reader, client = loop.user.open(loop.near, access=os.O_RDONLY), loop.user.open(loop.near)
    client.write(b"carol")
    client.close()
    serve(server)
    assert reader.read() == b"answer to carol"
