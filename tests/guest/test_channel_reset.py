# SPDX-License-Identifier: GPL-2.0
"""No silent loss: when a channel cannot resume, its users are told, and a fresh one starts."""

import contextlib
import os
import random
import re
import time
from select import POLLERR, POLLHUP, POLLIN, POLLOUT

import pytest
from channel import (
    MIB,
    User,
    assert_it_carries,
    both_fabrics,
    connect,
    counts,
    device,
    fails_with,
    kernel_memory,
    open_both,
    towards,
    users,
    wait_for_connection,
)
from endpoint import LONG_TIMEOUT_MS, Endpoint
from situations import queue_pairs

pytestmark = both_fabrics


def assert_reset(file):
    for call in (file.read, lambda: file.write(b"late"), file.fsync):
        with fails_with("ECONNRESET"):
            call()
    assert file.call("poll") == POLLIN | POLLOUT | POLLERR | POLLHUP


def reload(lab, end, role):
    end.remove()
    settings = towards(lab, lab.nodes[1]) if role == "primary" else {"role": role}
    Endpoint.load(end.node, **settings, mode="channel")


@pytest.mark.debug_too
@pytest.mark.parametrize("role", ["primary", "secondary"])
@pytest.mark.debug_soak
def test_a_reloaded_peer_resets_the_channel(lab, role):
    ends = connect(lab)
    goes, stays = ends if role == "primary" else reversed(ends)
    goes.node.run(f"echo arrived >{device(goes)}")
    # The peer has room for the first message and part of the second. Its user never reads them.
    file = User(stays.node).open(stays)
    file.user(f"[os.write({file}, bytes(size)) for size in (700_000, 700_000, 1, 1)]")
    syncing = file.start("os.fsync").blocked()
    stays.node.wait_until(lambda: stays.stat("credit_stalls"), "a stall")

    reload(lab, goes, role)
    with fails_with("ECONNRESET"):
        syncing.result()
    assert (file.read(), file.read()) == (b"arrived\n", b"")
    assert_reset(file)
    assert (stays.read("channel/generation"), stays.read("channel/unacknowledged")) == ("2", "3")
    why = "was removed" if role == "primary" else "restarted or was reset"
    stays.node.wait_for_log(f"channel_reset: the {role} {why}; 3 messages were never acknowledged")
    # The old file stays open, and disturbs nothing.
    assert_it_carries(stays, goes)
    assert_it_carries(goes, stays)
    assert_reset(file)
    with fails_with("ECONNRESET"):
        file.close()


def test_a_message_that_a_reset_cuts_off_is_never_delivered_in_part(lab):
    primary, secondary = connect(lab)
    writer, reader = open_both(users(lab), primary, secondary)
    writer.user(f"[os.write({writer}, message(number, [700_000])) for number in range(2)]")
    primary.node.wait_until(lambda: primary.stat("credit_stalls") and secondary.stat("rx_messages"), "a stall")
    primary.write("run", 0)
    secondary.wait_for("channel/generation", "2")
    assert reader.user(f"os.read({reader}, MIB) == message(0, [700_000])")
    assert reader.call("fionread") == 0
    for file in (reader, writer):
        assert_reset(file)
    assert (primary.read("channel/generation"), primary.read("channel/unacknowledged")) == ("2", "1")
    assert_it_carries(primary, secondary)


@pytest.mark.soak
@pytest.mark.lab(page_pool=True)
def test_resets_under_traffic_hang_nothing(lab):
    """On these cards, Soft-RoCE can lock up if a QP enters the error state under traffic."""
    primary, secondary = ends = connect(lab)
    both, chance = users(lab), random.Random(1)
    for generation in range(2, 402):
        writer, reader = open_both(both, *ends)
        writer.user(f"[os.write({writer}, bytes(700_000)) for _ in range(2)]")
        assert reader.user(f"bool(select.select([{reader}], [], [])[0])")
        # The reset interrupts the second message at a random point.
        time.sleep(chance.uniform(0, 0.1))
        primary.write("run", 0)
        secondary.wait_for("channel/generation", str(generation))
        # What arrived outlasts the reset, and would leave no room for the next round.
        with fails_with("ECONNRESET"):
            reader.user(f"[len(os.read({reader}, MIB)) for _ in range(3)]")
        for file in (writer, reader):
            with contextlib.suppress(ConnectionResetError):
                file.close()
    assert_it_carries(primary, secondary)


def test_a_loss_while_no_file_is_open_fails_the_next_open_once(lab):
    primary, secondary = connect(lab)
    user1, user2 = users(lab)
    # Nothing is lost, so nothing is reported.
    secondary.write("run", 0)
    primary.wait_for("channel/generation", "2")
    assert_it_carries(primary, secondary)

    # The transfer is cut off after its first message.
    file = user1.open(primary)
    user1(f"[os.write({file}, bytes(700_000)) for _ in range(2)] and os.set_blocking({file}, False)")
    file.close()
    secondary.node.wait_until(lambda: secondary.stat("rx_messages") == 2, "the first message")
    secondary.write("run", 0)
    primary.wait_for("channel/generation", "3")
    with fails_with("ECONNRESET"):
        user1.open(primary)
    reader = user2.open(secondary)
    assert user2(f"len(os.read({reader}, MIB))") == 700_000
    with fails_with("ECONNRESET"):
        reader.read()
    reader.close()
    assert_it_carries(primary, secondary)


@pytest.mark.debug_too
@pytest.mark.parametrize("role", ["primary", "secondary"])
@pytest.mark.debug_soak
def test_finished_transfers_outlast_their_sender(lab, role):
    ends = connect(lab)
    goes, stays = ends if role == "primary" else reversed(ends)
    for generation, word in ((2, "precious"), (3, "more")):
        goes.node.run(f"echo {word} >{device(goes)}")
        reload(lab, goes, role)
        stays.wait_for("channel/generation", str(generation))
    assert stays.read("channel/unread_bytes") == str(len("precious\nmore\n"))
    assert [stays.node.run(["cat", device(stays)]).output for _ in range(2)] == ["precious\n", "more\n"]
    assert_it_carries(goes, stays)


@pytest.mark.parametrize("how", ["goodbye", "run", "connect_timeout_ms"])
def test_a_released_channel_goes_to_another_primary(lab, node1, node2, how):
    deadline = {"connect_timeout_ms": 1000, "peer_timeout_ms": 2000} if how == "connect_timeout_ms" else {}
    secondary = Endpoint.load(node2, role="secondary", mode="channel", **deadline)
    first = Endpoint.create(node1, "first", **towards(lab, node2), mode="channel")
    wait_for_connection(first, secondary)
    file = User(node2).open(secondary)
    second = Endpoint.create(node1, "second", **towards(lab, node2), mode="channel")
    second.wait_for_error("rejected")
    if how != "goodbye":
        lab.cables[0].drop_packets()
    first.remove()
    lab.cables[0].plug()
    if how == "run":
        secondary.write("run", 0)
    second.wait_for_state("connected")
    assert_it_carries(second, secondary)
    assert_reset(file)


def test_a_primary_hears_of_the_reset_although_another_has_taken_its_place(lab, node1, node2):
    secondary = Endpoint.load(node2, role="secondary", mode="channel")
    first = Endpoint.load(node1, **towards(lab, node2), mode="channel", peer_timeout_ms=2000)
    wait_for_connection(first, secondary)
    file = User(node1).open(first)
    lab.cables[0].drop_packets()
    secondary.write("run", 0)
    Endpoint.create(node2, "second", **towards(lab, node2), mode="channel").wait_for_state("connected")
    lab.cables[0].plug()
    assert_reset(file)
    node1.wait_for_log("in use by another primary")


@pytest.mark.soak
def test_a_primary_gives_up_after_connect_timeout_ms_and_run_starts_it_again(lab, node1, node2):
    secondary = Endpoint.load(node2, role="secondary", mode="channel")
    primary = Endpoint.load(node1, **towards(lab, node2), mode="channel", connect_timeout_ms=3000)
    wait_for_connection(primary, secondary)
    file = User(node1).open(primary, os.O_NONBLOCK)
    secondary.remove()
    file.write(b"lost")
    assert "no connection within 3000 ms" in primary.wait_for_failure("no_listener")
    assert_reset(file)
    assert (primary.read("run"), primary.read("channel/unacknowledged")) == ("0", "1")
    Endpoint.load(node2, role="secondary", mode="channel")
    primary.start()
    assert_it_carries(primary, secondary)


@pytest.mark.resets
@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_a_rebooted_primary_meets_its_stale_connection_and_then_connects(lab, node1, node2):
    # Recreate the device, so that the connection gets the same QP number as the first one after the reboot.
    lab.fabric.remove_device(node1)
    lab.fabric.bring_up(node1)
    lab.fabric.wait_until_ready(node1)
    primary, secondary = connect(lab, peer_timeout_ms=3_600_000)
    node1.run(f"echo last words >{device(primary)}")
    file = User(node2).open(secondary)

    lab.reset(node1)
    assert secondary.connections() == ["1"]
    Endpoint.load(node1, **towards(lab, node2), mode="channel")
    primary.wait_for_state("connected")
    assert len(set(re.findall(r"QP (\w+) in INIT", node1.dmesg()))) == 1
    node1.wait_for_log(r"stale_connection: .*REJ 10\b")
    assert (file.read(), file.read()) == (b"last words\n", b"")
    assert_reset(file)
    assert_it_carries(primary, secondary)


@pytest.mark.parametrize("mode", ["ping", "channel"])
@counts("reloads", 5, 200)
def test_reloading_the_primary_leaves_the_secondary_flat(lab, node1, node2, mode, reloads):
    secondary = Endpoint.load(node2, role="secondary", mode="channel")
    settings = towards(lab, node2) | {"mode": mode, "count": 10, "peer_timeout_ms": LONG_TIMEOUT_MS}
    use = {
        "ping": "while read -r result </sys/class/tandem/tandem0/result; [ $result = running ]; do :; done"
        "; [ $result = pass ]",
        # An open before the secondary has answered belongs to the same channel, so it must succeed.
        "channel": "echo hello >/dev/tandem/tandem0",
    }[mode]
    words = " ".join(f"{key}={value}" for key, value in settings.items())

    def cycle(times):
        script = (
            f"set -e; for _ in $(seq {times}); do insmod $MODULES/ib_tandem.ko {words}; {use}; rmmod ib_tandem; done"
        )
        node1.run(script, timeout=60 + 5 * times)
        node2.wait_until(lambda: not secondary.connections() and not queue_pairs(node2), "the QPs to go")

    cycle(1)
    before = kernel_memory(node2)
    cycle(reloads)
    # One connection takes 1.5 MiB, and one channel 2.6.
    node2.wait_until(lambda: kernel_memory(node2) - before < 2 * MIB, "the memory to come back")
    assert secondary.stat("rx_messages") == (reloads + 1) * (10 if mode == "ping" else 1)
    assert secondary.stat("errors") == (0 if mode == "ping" else reloads + 1)
