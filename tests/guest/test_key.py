# SPDX-License-Identifier: GPL-2.0
"""With a `key`, only a peer that holds the same secret gets a check or a channel."""

import hmac
import ipaddress
import struct

import pytest
from channel import Traffic, assert_it_carries, both_fabrics, connect, counts, device, fails_with, towards
from endpoint import Endpoint, add_key
from scripted import CHANNEL, HELLO, WRITE, hello, play, refusal, segments, transfer
from situations import queue_pairs

SECRET = "the right secret"
NONCE, PROOF = 1, 2
RESTARTED, WRONG_KEY = 11, 16
MAX_UNPROVEN = 16


def message(kind, value, refused=bytes(12), incarnation=0):
    return struct.pack("<B3x12sQ32s", kind, refused, incarnation, value)


DENIAL = message(PROOF, b"", refusal(1, WRONG_KEY))


def primarys_proof(nonces, hellos):
    """Built from the protocol's description, for a primary on node 1 and a secondary on node 2."""
    gids = b"".join(ipaddress.ip_address(f"::ffff:192.0.2.{number}").packed for number in (1, 2))
    transcript = b"tandem primary  " + b"".join(nonces) + b"".join(hellos) + gids + message(PROOF, b"")
    return message(PROOF, hmac.digest(SECRET.encode(), transcript, "sha256"))


@pytest.fixture
def key(lab):
    """The description of a key that both nodes have. One has it as a `user` key, and with a newline."""
    add_key(lab.nodes[0], SECRET + "\n", kind="user")
    yield add_key(lab.nodes[1], SECRET)
    for node in lab.nodes:
        node.run(["keyctl", "clear", "@u"])


def assert_untouched(secondary, unread="0"):
    assert (secondary.read("channel/generation"), secondary.read("channel/unread")) == ("1", unread)
    assert secondary.stat("reconnects") == 0


@pytest.mark.debug_too
@both_fabrics
def test_holders_of_the_key_get_every_check_and_the_channel(lab, node1, node2, key):
    primary, secondary = connect(lab, key=key, depth=1)
    check = Endpoint.create(node1, "check", **towards(lab, node2), count=3, key=key)
    check.wait_for_pass()
    for mode in ("stream", "read", "write"):
        check.check(mode=mode)
    assert_it_carries(primary, secondary)

    # The refusal that resets a channel, and the one that does not, come after the proof.
    secondary.write("run", 0)
    primary.wait_for("channel/generation", "2")
    assert_it_carries(secondary, primary)
    rival = Endpoint.create(node1, "rival", **towards(lab, node2), mode="channel", key=key)
    assert "in use by another primary" in rival.wait_for_error("rejected")
    primary.write("run", 0)
    secondary.wait_for("channel/generation", "3")

    for node in lab.nodes:
        shown = node.run("grep -rs . /sys/class/tandem/*/ /sys/module/ib_tandem /sys/kernel/config/tandem; true").output
        assert f"key={key}" in node.dmesg() and key in shown
        assert SECRET not in shown + node.dmesg()


def test_a_wrong_key_and_a_missing_key_fail_at_both_ends(lab, node1, node2, key):
    primary, secondary = connect(lab, key=key)
    node2.run(f"echo for the primary >{device(secondary)}")
    node1.run(f"echo for the secondary >{device(primary)}")
    keyless = Endpoint.create(node2, "keyless", role="secondary", mode="channel", service=1)
    cases = [
        ({"key": add_key(node1, "another secret", "tandem:other")}, secondary, "do not hold the same key"),
        ({}, secondary, "the primary has none"),
        ({"key": key, "service": 1}, keyless, "the secondary has none"),
    ]
    for settings, target, reason in cases:
        for mode in ("write", "channel"):
            since = node2.mark()
            stranger = Endpoint.create(node1, "stranger", **towards(lab, node2), mode=mode, **settings)
            assert reason in stranger.wait_for_error("auth_failed")
            if mode == "write":
                stranger.wait_for_failure("auth_failed")
            node2.wait_for_log(f"{target.name}: auth_failed: .*{reason}", since)
            assert stranger.stat("tx_messages") == 0
            stranger.remove()
    assert_untouched(secondary, unread="1")
    assert node1.run(["cat", device(primary)]).output == "for the primary\n"


def test_a_key_that_cannot_be_used_is_named_as_the_cause(node1, key):
    endpoint = Endpoint.create(node1, "typo", enable=False, role="secondary", key="tandem:tset")
    with fails_with("ENOKEY"):
        endpoint.configure(enable=1)
    node1.wait_for_log("typo: key=tandem:tset: no logon or user key has this description")
    endpoint.configure(key=add_key(node1, " \n", "tandem:blank"))
    with fails_with("ENODATA"):
        endpoint.configure(enable=1)
    node1.wait_for_log("typo: key=tandem:blank: the secret is blank")
    endpoint.configure(key=add_key(node1, SECRET, "tandem:old"))
    node1.run("keyctl timeout %logon:tandem:old 1")
    node1.wait_until(lambda: "expd" in node1.run("grep tandem:old /proc/keys").output, "the key to expire")
    with fails_with("ENOKEY"):
        endpoint.configure(enable=1)
    node1.wait_for_log("typo: key=tandem:old: .* or it has expired")


def test_a_manual_connection_proves_the_key_too(lab, node1, node2, key):
    other = add_key(node1, "another secret", "tandem:other")
    secondary = Endpoint.load(node2, role="secondary", connect="manual", key=key)
    for name, expected in ((key, "none"), (other, "auth_failed")):
        primary = Endpoint.create(node1, "manual", role="primary", connect="manual", count=3, key=name)
        line = secondary.read("local_info")
        secondary.write("remote_info", primary.read("local_info"))
        primary.write("remote_info", line)
        primary.wait_for_result()
        assert primary.read("error_code") == expected
        primary.remove()
        node2.wait_until(lambda line=line: secondary.read("local_info") not in (line, ""), "the next QP")


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_a_replayed_or_reflected_proof_opens_nothing(lab, node1, node2, key):
    primary, secondary = connect(lab, key=key)
    guid = int(node1.read("/sys/class/infiniband/rxe0/node_guid").replace(":", ""), 16)
    # With the primary's identity and a new incarnation, an admitted request would reset the channel.
    hellos = [hello(mode=CHANNEL, has_key=1, node=guid, name=b"tandem0"), hello(mode=WRITE, has_key=1)]
    nonce = message(NONCE, b"the same nonce")
    for ours in hellos:
        # A real connection gives what a listener could have recorded: the proof that is right for it.
        recorder = play(node1, nonce, peer="192.0.2.2", hello=ours)
        theirs, challenge = recorder.heard("REP")[0][: HELLO.size], recorder.heard_frames(1)[0]
        recorded = primarys_proof([nonce[-32:], challenge[-32:]], [bytes.fromhex(ours), theirs])
        for second in (recorded, challenge, segments(*transfer(b"forged"))):
            since = node2.mark()
            sent = play(node1, nonce, second, peer="192.0.2.2", hello=ours).heard_frames(2)
            node2.wait_for_log("auth_failed: .*do not hold the same key", since)
            assert sent[0][0] == NONCE and sent[0] != challenge and sent[1] == DENIAL
    assert "mrn" not in node2.run("rdma resource show mr").output
    assert_untouched(secondary)
    assert_it_carries(primary, secondary)


def test_a_primary_proves_the_documented_transcript_and_believes_no_impostor(lab, node1, node2, key):
    primary, secondary = connect(lab, key=key)
    secondary.remove()
    node1.run(f"exec 3>{device(primary)}; echo private >&3; kill -9 $$", check=False)

    # Without a proof, the refusal that resets a channel counts for nothing.
    play(node2, refusal=refusal(1, RESTARTED).hex())
    primary.wait_for_error("auth_failed")

    ours = hello(mode=CHANNEL, has_key=1, count=1000, size=64)
    nonce = message(NONCE, b"the impostor's nonce")
    impostor = play(node2, nonce, message(PROOF, b"", refusal(1, RESTARTED)), hello=ours)
    theirs = impostor.heard("REQ")[0][: HELLO.size]
    challenge, proof, again = (frame[:-8] for frame in impostor.heard("frame", 3))
    assert proof == primarys_proof([challenge[-32:], nonce[-32:]], [theirs, bytes.fromhex(ours)])
    assert again[0] == NONCE and again != challenge
    assert (primary.read("channel/generation"), primary.read("channel/undelivered")) == ("1", "1")
    assert b"private".hex() not in node2.dmesg()


@counts("attempts", 32, 5000)
def test_a_flood_of_requests_without_the_key_leaves_a_channel_alone(lab, node1, node2, key, attempts):
    primary, secondary = connect(lab, key=key)
    traffic = Traffic(primary, secondary)
    for claim in (0, 1):
        script = hello(mode=CHANNEL, has_key=claim)
        flood = node1.start(f"insmod $MODULES/scripted_peer.ko peer=192.0.2.2 hello={script} attempts={attempts}")
        while flood.running:
            assert queue_pairs(node2) <= 1 + claim * (MAX_UNPROVEN + 1)
        flood.wait()
        node1.rmmod("scripted_peer")
    assert f"0 of {attempts} attempts were accepted" in node1.dmesg()
    traffic.finish()
    assert_untouched(secondary)
