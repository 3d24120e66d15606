# SPDX-License-Identifier: GPL-2.0
"""The library under misuse from safe code, and its handshake when CM messages are lost."""

import json
import re

import pytest
from situations import losing, on_all_fabrics_and_kernels

HANDLERS = ["client handler", "listen handler", "active handler", "passive handler", "query's closure"]


def resources(node):
    (device,) = json.loads(node.run(["rdma", "-j", "resource"]).output)
    return {kind: device[kind] for kind in ("pd", "cq", "qp")}


def assert_all_dropped(node):
    log = node.dmesg()
    assert [handler for handler in HANDLERS if f"dropped the {handler}" not in log] == []


@on_all_fabrics_and_kernels
@pytest.mark.leaks("the module forgets its handles; what they stand for must still go")
@pytest.mark.parametrize("case", ["leak", "leak_and_fail"])
def test_unloading_destroys_what_was_leaked(node1, case):
    before = resources(node1)
    loaded = node1.insmod("rdma_misuse", case=case, check=False)
    if case == "leak":
        assert loaded.status == 0
        assert resources(node1)["qp"] == before["qp"] + 3
        node1.rmmod("rdma_misuse")
    else:
        assert "Input/output error" in loaded.output
    assert_all_dropped(node1)
    assert resources(node1) == before


@on_all_fabrics_and_kernels
def test_objects_can_be_closed_in_their_own_callbacks(lab, node1):
    before = resources(node1)
    node1.insmod("rdma_misuse", case="callback")
    node1.wait_for_log("passive handler: ECONNRESET: DREQ from the peer")
    node1.wait_for_log("dropped the active handler")
    for attempt in ("nesting", "locking", "waiting", "allocating"):
        assert re.search(f"{attempt} in a callback: EDEADLK: .*defer it", node1.dmesg())
    assert "closed the listener in its callback" in node1.dmesg()
    assert resources(node1)["qp"] == before["qp"] + 1

    lab.fabric.remove_device(node1)
    assert "closed the client in its callback" in node1.dmesg()
    node1.rmmod("rdma_misuse")
    assert_all_dropped(node1)


@on_all_fabrics_and_kernels
def test_handles_kept_past_removal_give_enodev(lab, node1):
    node1.insmod("rdma_misuse", case="keep")
    lab.fabric.remove_device(node1)
    node1.rmmod("rdma_misuse")
    outcomes = dict(re.findall(r"kept (\w+): (\w+)", node1.dmesg()))
    assert outcomes == dict.fromkeys(["port", "device", "PD", "query", "connection", "handler", "ID", "QP"], "ENODEV")
    assert_all_dropped(node1)


@pytest.mark.debug_too
@pytest.mark.leaks("the borrower forgets a handle")
@pytest.mark.parametrize("leak", ["", "qp", "listener"])
def test_a_borrowed_device_never_calls_into_an_unloaded_module(node1, leak):
    before = resources(node1)
    node1.insmod("rdma_borrower", leak=leak or "nothing")
    node1.rmmod("rdma_borrower")
    assert node1.dmesg().count("dropped a handler") == 2
    assert ("the lender lost its device" in node1.dmesg()) == bool(leak)
    assert resources(node1) == before


def test_limits_are_named(node1, each_fabric):
    node1.insmod("rdma_misuse", case="limits")
    for line in [
        r"no sends: EINVAL: creating the QP: 0 sends, but 1 to \d+ fit",
        r"huge queue: EINVAL: creating the QP: \d+ receives, but 1 to \d+ fit",
        r"huge buffers: EINVAL: .* but 1 to 1048576 fit",
        r"long private data: EINVAL: sending the REQ: 93 bytes of private data, but 0 to 92 fit",
        r"second listener: EADDRINUSE: listening: service 0x1060009 already has a listener",
        r"long message: EINVAL: sending: 65 bytes, but 0 to 64 fit",
        r"fifth send: EAGAIN: sending: the send queue is full",
    ]:
        assert re.search(line, node1.dmesg()), line


@on_all_fabrics_and_kernels
def test_a_disconnect_is_answered(node1):
    node1.insmod("rdma_misuse", case="disconnect")
    node1.wait_for_log("passive handler: ECONNRESET: DREQ from the peer")
    node1.wait_for_log("active handler: ECONNRESET: DREP from the peer")


def test_a_path_that_has_lost_its_gid_is_named(lab, node1):
    node1.insmod("rdma_misuse", case="keep")
    node1.run("ip address delete 192.0.2.1/24 dev eth0")
    gids = "/sys/class/infiniband/rxe0/ports/1/gids"
    node1.wait_until(lambda: not any("c000:0201" in node1.read(f"{gids}/{n}") for n in range(8)), "the GID to go")
    node1.rmmod("rdma_misuse")
    assert "kept QP: EADDRNOTAVAIL: sending the REQ: the port no longer has GID 192.0.2.1" in node1.dmesg()
    # A DREQ without a route has cost Soft-RoCE its QP1.
    lab.fabric.remove_device(node1)


def start_echo(lab):
    node1, node2 = lab.nodes
    node2.insmod("rdma_echo")
    node1.insmod("rdma_echo", peer=lab.fabric.address(node2))


def test_the_echo_sample(lab, node1, node2, each_fabric):
    start_echo(lab)
    node1.wait_for_log("all 3 words came back")
    node1.rmmod("rdma_echo")
    node2.wait_for_log("client gone: .*the connection was closed")


def test_data_stands_in_for_a_lost_rtu(lab, node1, node2, each_fabric):
    with losing(lab, node2, "RTU") as dropped:
        start_echo(lab)
        node1.wait_for_log("all 3 words came back")
        assert dropped() >= 1


@pytest.mark.soak
def test_both_ends_give_up_when_every_rep_is_lost(lab, node1, node2):
    with losing(lab, node1, "REP"):
        start_echo(lab)
        node1.wait_for_log("server gone: waiting for the REP: no answer from the peer")
        node2.wait_for_log("client gone: (waiting for the RTU: no answer|connecting: REJ)")
