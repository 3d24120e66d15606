# SPDX-License-Identifier: GPL-2.0
"""What the tests of checks share, whatever the fabric."""

import contextlib
import json
import re
import time

import pytest
from endpoint import Endpoint

ENDLESS = {"mode": "stream", "count": 0, "size": "64k"}

# A lab is dear on the debug kernel, so these are the two that other tests boot there anyway.
ROCE = pytest.param("roce", marks=pytest.mark.debug_too)
INFINIBAND = pytest.param("ib", marks=[pytest.mark.debug_too, pytest.mark.soak, pytest.mark.lab(cables=2)])
INFINIBAND_IN_SOAK = pytest.param("ib", marks=pytest.mark.soak)
on_all_fabrics_and_kernels = pytest.mark.parametrize("fabric", [ROCE, INFINIBAND, "ib-small"])


def load_primary(lab, **settings):
    """Start a short check from node 1 to node 2, over the first cable."""
    node1, node2 = lab.nodes
    device = "{}/{}".format(*lab.fabric.device()) if len(lab.cables) > 1 else None
    defaults = {"role": "primary", "peer": lab.fabric.address(node2), "device": device, "count": 10}
    return Endpoint.load(node1, **defaults | settings)


def load_secondary(lab, **settings):
    return Endpoint.load(lab.nodes[1], role="secondary", **settings)


def wait_until_idle(secondary):
    secondary.node.wait_until(lambda: not secondary.connections(), "the connections to end")


def resources(node):
    """How many PDs, CQs and QPs the first device has."""
    device = json.loads(node.run(["rdma", "-j", "resource"]).output)[0]
    return {kind: device[kind] for kind in ("pd", "cq", "qp")}


def assert_qp1_works(*nodes):
    """Soft-RoCE stops QP1 for good when a CM message leaves through a link or an address that has gone."""
    for node in nodes:
        states = re.findall(r"GSI state (\w+)", node.run(["rdma", "resource", "show", "qp"]).output)
        assert set(states) == {"RTS"}


def assert_no_qp_is_left(node):
    """Only those for management remain."""
    node.wait_until(lambda: "type RC" not in node.run(["rdma", "resource", "show", "qp"]).output, "the QPs to go")


@contextlib.contextmanager
def within(node, seconds):
    """A deadline, which the debug kernel is too slow for."""
    start = time.monotonic()
    yield
    assert node.config.kernel == "debug" or time.monotonic() - start < seconds


@contextlib.contextmanager
def netem(settings, *nodes):
    """Delay, lose or repeat what these nodes send."""
    try:
        for node in nodes:
            node.run(f"tc qdisc add dev eth0 root netem {settings}")
        yield
    finally:
        for node in nodes:
            node.run("tc qdisc delete dev eth0 root", check=False)


CM_ATTRIBUTES = {"REP": 0x13, "RTU": 0x14}


@contextlib.contextmanager
def losing(lab, node, message):
    """Drop every CM message of one kind that comes to a node; on RoCE, over IPv4. Gives a way to count them."""
    protocol, transport = ("ip", 28) if lab.config.fabric == "roce" else ("0x88b5", 8)
    # A UD SEND, then its MAD's management class and attribute ID.
    match = f"match u8 0x64 0xff at {transport} match u8 7 0xff at {transport + 21}"
    match += f" match u16 {CM_ATTRIBUTES[message]:#x} 0xffff at {transport + 36}"
    node.run(
        f"tc qdisc add dev eth0 clsact && tc filter add dev eth0 ingress protocol {protocol} u32 {match} action drop"
    )
    try:
        yield lambda: int(node.run("tc -s filter show dev eth0 ingress").output.split("dropped ")[1].split(",")[0])
    finally:
        node.run(["tc", "qdisc", "delete", "dev", "eth0", "clsact"])


@contextlib.contextmanager
def losing_large_packets(node):
    """Drop the IPv4 packets of 1024 to 2047 bytes that come to a node, as a narrow hop would."""
    match = "match u16 0x0400 0xfc00 at 2"
    node.run(f"tc qdisc add dev eth0 clsact && tc filter add dev eth0 ingress protocol ip u32 {match} action drop")
    try:
        yield
    finally:
        node.run(["tc", "qdisc", "delete", "dev", "eth0", "clsact"])


def fail_each_verb(node, primary, idle):
    """Fail the node's first call of a connection, then its second, and so on. Yield each call's name.

    `idle` is the node's `resources` without a connection. The checks are endless,
    so that no countdown runs on into the teardown.
    """
    countdown = "/sys/module/ib_softhca/parameters/fail_verb"
    for nth in range(1, 50):
        node.wait_until(lambda: resources(node) == idle, "the last connection to be destroyed")
        since = node.mark()
        node.write(countdown, nth)
        primary.start(count=0)
        primary.node.wait_until(lambda: primary.stat("tx_messages") or primary.read("run") == "0", "traffic")
        has_failed = node.read(countdown) == "0"
        node.write(countdown, 0)
        primary.write("run", 0)
        primary.wait_for_pass()
        if not has_failed:
            return
        yield node.wait_for_log(r"failing (\w+) on request", since)[1]
    pytest.fail("the calls did not end")
