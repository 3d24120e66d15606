# SPDX-License-Identifier: GPL-2.0
"""The channel's Rust API, and the key-value sample that is built on it."""

import pytest
from channel import User, both_fabrics, connect, fails_with, towards, wait_for_connection
from endpoint import Endpoint

ENTRIES = "/sys/kernel/config/tandem_kv/entries"


def put(node, *lines):
    for line in lines:
        node.write(ENTRIES, line + "\n")


def wait_for_entries(node, *lines):
    node.wait_for(ENTRIES, "\n".join(lines))


@both_fabrics
@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_the_sample_replicates_through_outages_and_restarts(lab, node1, node2):
    primary, secondary = connect(lab)
    node1.insmod("tandem_kv", role="primary")
    put(node1, "colour=red", "size=a = b", "colour=blue")
    node2.insmod("tandem_kv", role="secondary")
    wait_for_entries(node2, "colour=blue", "size=a = b")
    node1.wait_for_log("the changes have arrived")
    assert "in use by: tandem_kv" in node1.try_rmmod("ib_tandem").output

    lab.cables[0].drop_packets()
    put(node1, "shape=round", "colour=")
    lab.cables[0].plug()
    wait_for_entries(node2, "size=a = b", "shape=round")

    # The secondary loses first only its store, and then its channel too.
    for modules in (["tandem_kv"], ["tandem_kv", "ib_tandem"]):
        node2.rmmod(*modules)
        if "ib_tandem" in modules:
            Endpoint.load(node2, role="secondary", mode="channel")
        node2.insmod("tandem_kv", role="secondary")
        wait_for_entries(node2, "size=a = b", "shape=round")
    node1.wait_for_log("tandem_kv: .*ECONNRESET")
    assert (primary.read("channel/generation"), secondary.read("channel/generation")) == ("2", "1")


def test_the_sample_refuses_bad_input(node1):
    Endpoint.load(node1, role="loopback", mode="channel")
    assert node1.try_insmod("tandem_kv", role="tertiary").status
    node1.wait_for_log("expected role=primary or role=secondary")
    node1.insmod("tandem_kv", role="primary")
    for line in ("bare", "=value", "a=1\nb=2", "k=" + "x" * 119):
        with fails_with("EINVAL"):
            put(node1, line)
    lines = [f"{number:02}=" + "x" * 117 for number in range(32)]
    put(node1, *lines)
    with fails_with("ENOSPC"):
        put(node1, "one=more")
    assert node1.read(ENTRIES).splitlines() == lines


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_a_module_meets_each_error_and_shares_the_channel_with_files(lab, node1):
    node1.insmod("tandem_kv", role="secondary", endpoint="kv")
    node1.wait_for_log("tandem_kv: .*ENOENT")
    with fails_with("EROFS"):
        put(node1, "a=1")
    secondary = Endpoint.create(node1, "kv", role="secondary")
    node1.wait_for_log("tandem_kv: .*EOPNOTSUPP")
    secondary.configure(enable=0, mode="channel")
    secondary.configure(enable=1)
    primary = Endpoint.create(node1, "file", **towards(lab, node1), mode="channel")
    wait_for_connection(primary, secondary)

    user = User(node1)
    file = user.open(primary)
    assert file.read() == b"all"
    file.write(b"\x05from=a file")
    wait_for_entries(node1, "from=a file")
    rival = user.open(secondary)
    with fails_with("EBUSY"):
        rival.read()

    # A message that does not fit stays whole for the next reader.
    file.write(bytes(122))
    node1.wait_for_log("tandem_kv: .*EMSGSIZE")
    node1.rmmod("tandem_kv")
    assert (rival.read(), file.read()) == (bytes(122), b"")
    rival.close()

    node1.insmod("tandem_kv", role="secondary", endpoint="kv")
    assert file.read() == b"all"
    file.write(b"\x00a=1")
    wait_for_entries(node1, "a=1")
    secondary.remove()
    node1.wait_for_log("tandem_kv: .*ENODEV")


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_shutdown_wakes_a_module_that_waits_for_its_peer(node1):
    Endpoint.load(node1, role="secondary", mode="channel")
    node1.insmod("tandem_kv", role="primary")
    # One job waits in `recv`, and the other in `send`.
    waiting = "grep -ls tandem_kv /proc/[0-9]*/stack | wc -l"
    node1.wait_until(lambda: node1.run(waiting).output == "2\n", "both jobs to wait")
    node1.rmmod("tandem_kv")
    assert "trying again" not in node1.dmesg()


def test_a_module_can_abort_its_transfer(loop, node1):
    node1.insmod("channel_abort")
    reader = loop.user.open(loop.far)
    assert reader.read() == b"half"
    with fails_with("ECONNABORTED"):
        reader.read()
    assert (reader.read(), reader.read()) == (b"whole", b"")
