# SPDX-License-Identifier: GPL-2.0
"""What goes wrong around a check: settings, devices, peers and teardown."""

import contextlib
import time

import pytest
from endpoint import Endpoint
from situations import (
    ENDLESS,
    INFINIBAND_IN_SOAK,
    ROCE,
    assert_no_qp_is_left,
    load_primary,
    losing,
    on_all_fabrics_and_kernels,
    wait_until_idle,
    within,
)

PEER = "192.0.2.2"
ADD_DEVICE = ["rdma", "link", "add", "rxe0", "type", "rxe", "netdev", "eth0"]
DELETE_DEVICE = ["rdma", "link", "delete", "rxe0"]


def unload(node):
    with within(node, 5):
        node.rmmod("ib_tandem")
    assert_no_qp_is_left(node)


def remove_device(lab, node):
    with within(node, 5):
        lab.fabric.remove_device(node)


def test_a_bad_parameter_fails_the_load_and_is_named(node1):
    """One bad value and one conflict. rust/protocol/tests/settings.rs has the other cases."""
    cases = [
        ({"role": "primary"}, "role=primary needs peer="),
        ({"role": "secondary", "allow": f"{PEER},nobody"}, f"allow={PEER},nobody: nobody: expected a LID"),
    ]
    for parameters, line in cases:
        since = node1.mark()
        job = node1.try_insmod("ib_tandem", **parameters)
        assert job.status and "Invalid parameters" in job.output, parameters
        assert line in node1.dmesg(since)
    Endpoint.load(node1, role="loopback", count=10).wait_for_pass()


@pytest.mark.debug_too
def test_a_failed_load_leaves_nothing(node1):
    assert node1.try_insmod("ib_tandem", role="loopback", size="2M").status
    assert not node1.exists("/sys/class/tandem")


def test_both_roles_wait_for_a_device(lab, node1, node2):
    for node in lab.nodes:
        node.run(DELETE_DEVICE)
    primary, secondary = load_primary(lab), Endpoint.load(node2, role="secondary")
    for endpoint in (primary, secondary):
        assert (endpoint.read("state"), endpoint.read("error_code")) == ("waiting", "no_device")
        assert "those that exist: none" in endpoint.read("last_error")
    for node in lab.nodes:
        node.run(ADD_DEVICE)
    primary.wait_for_pass()
    assert (secondary.read("state"), secondary.read("error_code")) == ("listening", "none")


@pytest.mark.parametrize("appears", ["added", "renamed"])
def test_a_named_device_is_awaited(lab, node1, node2, appears):
    Endpoint.load(node2, role="secondary")
    primary = load_primary(lab, device="nosuch")
    assert (primary.read("state"), primary.read("error_code")) == ("waiting", "no_device")
    assert primary.read("last_error") == "device=nosuch matches no RDMA port; those that exist: rxe0/1"
    if appears == "added":
        node1.run("rdma link delete rxe0 && rdma link add nosuch type rxe netdev eth0")
    else:
        node1.run("rdma dev set rxe0 name nosuch")
    try:
        primary.wait_for_pass()
        assert primary.read("path/device") == "nosuch"
    finally:
        node1.run("rdma dev set nosuch name rxe0")


def test_an_early_primary_connects_once_its_service_has_a_listener(lab, node1, node2):
    with within(node1, 5):
        primary = load_primary(lab, service=99)
    assert "REJ 8" in primary.wait_for_error("no_listener")
    Endpoint.create(node2, "other", role="secondary")
    # Four seconds take the back-off to its longest pause.
    start = time.monotonic()
    while time.monotonic() - start < 4:
        assert (primary.read("state"), primary.read("result")) == ("connecting", "running")
        time.sleep(0.5)
    assert "service 99: " in primary.read("last_error")
    assert "the peer has no listener on that service" in primary.read("last_error")
    assert node1.dmesg().count("no_listener") == node1.dmesg().count("REQ sent") == 1

    Endpoint.create(node2, "wanted", role="secondary", service=99)
    primary.wait_for_pass(timeout=5)
    assert (primary.read("error_code"), primary.read("last_error")) == ("none", "")


def test_nobody_at_the_address(node1):
    patient = Endpoint.create(node1, "patient", role="primary", peer="192.0.2.77")
    hasty = Endpoint.create(node1, "hasty", enable=False, role="primary", peer="192.0.2.77", connect_timeout_ms=1000)
    start = time.monotonic()
    hasty.configure(enable=1)
    error = hasty.wait_for_failure("no_path")
    assert 1 <= time.monotonic() - start < 2
    assert "within 1000 ms (connect_timeout_ms)" in error
    assert "nobody answers at 192.0.2.77" in error
    assert "nobody answers at 192.0.2.77" in patient.wait_for_error("no_path")
    assert patient.read("result") == "running"


def test_a_peer_without_a_device_gives_no_answer(lab, node1, node2):
    node2.run(DELETE_DEVICE)
    assert "no answer from the peer" in load_primary(lab, connect_timeout_ms=1000).wait_for_failure("no_answer")


@pytest.mark.parametrize("fabric", [ROCE, INFINIBAND_IN_SOAK])
@pytest.mark.parametrize("victim", ["secondary", "primary"])
def test_a_frozen_peer_is_lost_in_time(lab, node1, node2, kernel, victim):
    seconds = 2 if kernel == "stock" else 8
    secondary = Endpoint.load(node2, role="secondary", peer_timeout_ms=seconds * 1000)
    primary = load_primary(lab, count=0, peer_timeout_ms=seconds * 1000)
    secondary.wait_for_traffic()
    survivor, frozen = (primary, node2) if victim == "secondary" else (secondary, node1)
    frozen.freeze()
    with within(node1, seconds + 1):
        if survivor is primary:
            error = primary.wait_for_failure("peer_timeout")
        else:
            error = secondary.wait_for_error("peer_timeout")
            wait_until_idle(secondary)
    assert "the peer stopped answering" in error or "the peer has been silent" in error
    assert_no_qp_is_left(survivor.node)

    frozen.thaw()
    assert primary.wait_for_result() == "fail"
    primary.check(count=10)


@pytest.mark.debug_too
def test_rmmod_without_a_connection(lab, node1, node2):
    for settings, state in [({"device": "nosuch"}, "waiting"), ({"peer": "192.0.2.77"}, "connecting")]:
        assert load_primary(lab, **settings).read("state") == state
        unload(node1)
    load_primary(lab).wait_for_error("no_listener")
    unload(node1)

    assert Endpoint.load(node2, role="secondary", device="nosuch").read("state") == "waiting"
    unload(node2)
    Endpoint.load(node2, role="secondary")
    load_primary(lab).wait_for_pass()
    unload(node1)
    unload(node2)


@contextlib.contextmanager
def half_open(lab, primary, secondary):
    """The REQ of a new check has arrived, but no REP does."""
    primary.wait_for_pass()
    since = secondary.node.mark()
    with losing(lab, primary.node, "REP"):
        primary.start()
        secondary.node.wait_for_log("REP sent", since)
        assert primary.read("state") == "connecting"
        yield


@on_all_fabrics_and_kernels
def test_rmmod_during_the_handshake(lab, node1, node2):
    secondary = Endpoint.load(node2, role="secondary")
    with half_open(lab, load_primary(lab), secondary):
        unload(node2)
        unload(node1)


@on_all_fabrics_and_kernels
def test_rmmod_while_streaming(lab, node1, node2):
    secondary = Endpoint.load(node2, role="secondary")
    load_primary(lab, **ENDLESS)
    secondary.wait_for_traffic()
    unload(node1)
    wait_until_idle(secondary)
    assert secondary.read("error_code") == "none"

    primary = load_primary(lab, **ENDLESS)
    secondary.wait_for_traffic()
    unload(node2)
    assert "the connection was closed" in primary.wait_for_failure("disconnected")


@on_all_fabrics_and_kernels
@pytest.mark.parametrize("survivor", ["primary", "secondary"])
def test_rmmod_with_a_frozen_peer(lab, node1, node2, survivor):
    """A stream at this depth keeps the primary's send queue full."""
    secondary = Endpoint.load(node2, role="secondary")
    load_primary(lab, depth=2, **ENDLESS)
    secondary.wait_for_traffic()
    leaving, frozen = (node1, node2) if survivor == "primary" else (node2, node1)
    frozen.freeze()
    unload(leaving)


@on_all_fabrics_and_kernels
def test_the_secondarys_device_is_deleted(lab, node1, node2):
    secondary = Endpoint.load(node2, role="secondary")

    def lose_device():
        remove_device(lab, node2)
        secondary.wait_for_state("waiting")
        secondary.wait_for_error("no_device")
        wait_until_idle(secondary)
        lab.fabric.bring_up(node2)
        secondary.wait_for_state("listening")

    lose_device()
    primary = load_primary(lab, **ENDLESS)
    secondary.wait_for_traffic()
    lose_device()
    primary.wait_for_failure("disconnected")
    primary.check(count=10)


@on_all_fabrics_and_kernels
def test_the_primarys_device_is_deleted(lab, node1, node2):
    secondary = Endpoint.load(node2, role="secondary")
    primary = load_primary(lab)
    with half_open(lab, primary, secondary):
        remove_device(lab, node1)
        primary.wait_for_state("waiting")
    lab.fabric.bring_up(node1)
    primary.wait_for_pass()

    primary.start(**ENDLESS)
    secondary.wait_for_traffic()
    remove_device(lab, node1)
    assert "the device was removed" in primary.wait_for_failure("no_device")
    assert primary.files("path")["device"] == lab.fabric.device()[0]
    assert primary.files("qp")["qpn"]
    lab.fabric.bring_up(node1)
    primary.check(count=10)


def test_allow_admits_only_those_listed(node1, node2):
    secondary = Endpoint.load(node2, role="secondary", allow="192.0.2.9,2001:DB8::1")
    reason = "not in the secondary's allow list"
    assert reason in Endpoint.create(node1, "v4", role="primary", peer=PEER).wait_for_failure("rejected")
    assert reason in node1.dmesg()
    node2.wait_for_log(f"refused a REQ from 192.0.2.1: .*{reason}")
    assert (secondary.read("state"), secondary.read("error_code")) == ("listening", "rejected")
    Endpoint.create(node1, "v6", role="primary", peer="2001:db8::2", count=10).wait_for_pass()


def test_a_second_secondary_waits_for_the_service(lab, node1, node2):
    first = Endpoint.create(node2, "first", role="secondary")
    second = Endpoint.create(node2, "second", role="secondary")
    assert (second.read("state"), second.read("error_code")) == ("waiting", "service_in_use")
    first.remove()
    second.wait_for_state("listening")
    load_primary(lab).wait_for_pass()
