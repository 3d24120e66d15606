# SPDX-License-Identifier: GPL-2.0
"""Endpoints made at run time."""

import re

import pytest
from channel import MIB, User, both_fabrics, fails_with, kernel_memory, towards, wait_for_connection
from endpoint import LONG_TIMEOUT_MS, Endpoint
from shared_lab import CONFIGFS
from situations import assert_no_qp_is_left, netem

PARAMETERS = "/sys/module/ib_tandem/parameters"


def complaint(node, since):
    """The one line that was logged, without the endpoint's name."""
    (line,) = re.findall(r"ib_tandem: [\w.-]+: (.*)", node.dmesg(since))
    return line


def test_the_attributes_are_the_parameters_with_their_defaults(node1):
    endpoint = Endpoint.create(node1, "plain", enable=False, peer_timeout_ms=None)
    parameters = {name: node1.read(f"{PARAMETERS}/{name}") for name in node1.listdir(PARAMETERS)}
    attributes = {name: node1.read(f"{endpoint.config}/{name}") for name in node1.listdir(endpoint.config)}
    assert parameters.pop("sockets") == "off"  # It concerns the whole node.
    assert attributes == parameters | {"enable": "0"}
    assert attributes["service"] == "7470"
    assert not node1.exists(endpoint.folder)

    endpoint.configure(size=" 64k ", service="99")
    endpoint.configure(service="")
    assert [node1.read(f"{endpoint.config}/{name}") for name in ("size", "service")] == ["64k", "7470"]


def test_bad_values_get_the_messages_of_the_parameters(node1):
    """One bad value and one conflict. rust/protocol/tests/settings.rs has the other cases."""
    alone, together = [{"size": "2M"}], [{"role": "secondary", "peer": "192.0.2.2"}]
    expected = []
    for settings in alone + together:
        since = node1.mark()
        assert node1.try_insmod("ib_tandem", **settings).status
        expected.append(complaint(node1, since))

    for number, settings in enumerate(alone + together):
        endpoint, since = Endpoint.create(node1, f"bad{number}", enable=False), node1.mark()
        with fails_with("EINVAL"):
            endpoint.configure(**settings, **({"enable": 1} if settings in together else {}))
        assert complaint(node1, since) == expected[number]
        assert not node1.exists(endpoint.folder)


def test_what_only_configfs_can_get_wrong_is_named(node1):
    Endpoint.load(node1, role="secondary")
    endpoint = Endpoint.create(node1, "tandem0", enable=False)
    for settings, code, line in [
        ({"enable": 1}, "EINVAL", "enable=1 needs a role: primary, secondary or loopback"),
        ({"enable": "maybe"}, "EINVAL", "enable=maybe: expected 0 or 1"),
        ({"mode": "a\x1b[2J\nb"}, "EINVAL", r"mode=a\x1b[2J\nb: expected ping"),
        ({"role": "secondary", "enable": 1}, "EEXIST", "an endpoint of this name exists"),
    ]:
        since = node1.mark()
        with fails_with(code):
            endpoint.configure(**settings)
        assert complaint(node1, since).startswith(line)
    assert (node1.read(f"{endpoint.config}/enable"), endpoint.read("state")) == ("0", "listening")

    for name, shown in (("a b", "a b"), ("x" * 33, "x" * 33), ("two\nlines", r"two\x0alines")):
        since = node1.mark()
        assert "Invalid argument" in node1.run(["mkdir", f"{CONFIGFS}/{name}"], check=False).output
        assert f"{shown}: a name is 1 to 32 letters" in node1.dmesg(since)


@both_fabrics
@pytest.mark.debug_too
def test_an_endpoint_is_enabled_changed_and_removed(lab, node1, node2):
    secondary = Endpoint.create(node2, "b", role="secondary")
    primary = Endpoint.create(node1, "a", **towards(lab, node2), count=3)
    primary.wait_for_pass()
    with fails_with("EBUSY"):
        primary.configure(count=5)
    primary.configure(enable=1)
    assert (node1.read(f"{primary.config}/enable"), primary.stat("rx_messages")) == ("1", 3)
    primary.configure(enable=0)
    assert not node1.exists(primary.folder)
    assert "in use" in node1.try_rmmod("ib_tandem").output

    primary.configure(count=0, enable=1)
    primary.wait_for_traffic()
    secondary.remove()
    primary.wait_for_failure("disconnected")
    primary.remove()
    for node in lab.nodes:
        assert_no_qp_is_left(node)
        node.rmmod("ib_tandem")


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_removal_works_while_its_files_are_held(node1):
    endpoint, user = Endpoint.create(node1, "held", role="secondary", mode="channel"), User(node1)
    paths = [f"{endpoint.config}/enable", f"{endpoint.folder}/state"]
    files = user(f"os.chdir({endpoint.config!r}) or [os.open(path, os.O_RDONLY) for path in {paths}]")
    device = user.open(endpoint)
    endpoint.remove()
    assert not node1.exists(endpoint.folder)
    for fd, code in zip([*files, device], ["ENOENT", "ENODEV", "ENODEV"], strict=True):
        with fails_with(code):
            user(f"os.read({fd}, 99)")
    assert Endpoint.create(node1, "held", role="secondary", mode="channel").read("state") == "listening"


@both_fabrics
@pytest.mark.parametrize(("depth", "mib"), [(20, 5), (1024, 6)])
def test_an_idle_channel_and_its_connection_take_bounded_memory(lab, node1, node2, depth, mib):
    def add(number):
        settings = {"mode": "channel", "service": number, "depth": depth}
        secondary = Endpoint.create(node2, f"end{number}", role="secondary", **settings)
        primary = Endpoint.create(node1, f"end{number}", **towards(lab, node2), **settings)
        wait_for_connection(primary, secondary)

    add(1)
    before = [kernel_memory(node) for node in lab.nodes]
    for number in range(2, 6):
        add(number)
    each = [(kernel_memory(node) - used) / 4 / MIB for node, used in zip(lab.nodes, before, strict=True)]
    print("MiB for each:", each)
    assert all(mib - 1 < size <= mib for size in each)


@pytest.mark.parametrize("fabric", ["roce", pytest.param("ib", marks=pytest.mark.lab(cables=2))])
@pytest.mark.soak
def test_a_secondary_holds_256_connections_and_refuses_the_next(lab, node1, node2):
    secondary = Endpoint.load(node2, role="secondary")
    node1.insmod("ib_tandem")
    settings = towards(lab, node2) | {"count": 0, "peer_timeout_ms": LONG_TIMEOUT_MS}
    writes = "; ".join(f"echo {value} >$name/{key}" for key, value in (settings | {"enable": 1}).items())
    # Endless pings hold the connections, and the delay keeps them from taking all of the CPUs.
    with netem("delay 400ms", node1):
        try:
            node1.run(f"set -e; cd {CONFIGFS}; mkdir p{{1..256}}; for name in p*; do {writes}; done", timeout=300)
            node2.wait_until(lambda: len(secondary.connections()) == 256, "256 connections", timeout=300)
            extra = Endpoint.create(node1, "extra", **towards(lab, node2), count=1)
            assert "the secondary is at its limit of 256 connections" in extra.wait_for_error("rejected")
            assert node1.run("cat /sys/class/tandem/p*/state").output == "connected\n" * 256
            Endpoint(node1, "p1").remove()
            extra.wait_for_pass()
        finally:
            node1.run(f"rmdir {CONFIGFS}/*", timeout=300, check=False)
