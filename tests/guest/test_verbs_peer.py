# SPDX-License-Identifier: GPL-2.0
"""The C module that the benchmark compares with: it must really move and check the messages."""

import pytest
from scripted import message

SERVED = "/sys/module/verbs_peer/parameters/served"


@pytest.mark.parametrize(
    ("mode", "size", "count", "network"),
    [
        pytest.param("ping", 61, 140, "192.0.2.", marks=pytest.mark.debug_too),
        ("write", 9001, 100, "192.0.2."),
        ("stream", 0, 1000, "192.0.2."),
        ("stream", 5001, 300, "2001:db8::"),
    ],
)
@pytest.mark.debug_soak
def test_a_client_and_a_server(node1, node2, mode, size, count, network):
    work = {"mode": mode, "size": size, "count": count}
    node2.insmod("verbs_peer", role="server", local=f"{network}2", **work)
    node1.insmod("verbs_peer", role="client", local=f"{network}1", peer=f"{network}2", **work)
    assert node2.read(SERVED) == str(count)


def test_the_wire_carries_the_documented_pattern(lab, node1, node2):
    capture = lab.shared / "capture"
    tcpdump = node1.start(["tcpdump", "-Z", "root", "--immediate-mode", "-U", "-i", "eth0", "-w", str(capture)])
    node1.wait_until(lambda: "listening" in tcpdump.output, "tcpdump to listen")
    node2.insmod("verbs_peer", role="server", local="192.0.2.2", size=101, count=3)
    node1.insmod("verbs_peer", role="client", local="192.0.2.1", peer="192.0.2.2", size=101, count=3)
    third = message(2, size=101)
    node1.wait_until(lambda: capture.read_bytes().count(third) >= 2, "the third request and its reply")


def test_both_ends_on_one_port(node1):
    node1.insmod("verbs_peer", local="192.0.2.1", mode="stream", count=500)
    assert node1.read(SERVED) == "500"
    assert int(node1.read("/sys/module/verbs_peer/parameters/elapsed_ns")) > 0


def test_a_wrong_message_is_not_counted(node1, node2):
    node2.insmod("verbs_peer", role="server", local="192.0.2.2", size=64)
    client = node1.start("insmod $MODULES/verbs_peer.ko role=client local=192.0.2.1 peer=192.0.2.2 size=63")
    node2.wait_for_log("message 0 is wrong")
    assert node2.read(SERVED) == "0"
    node2.rmmod("verbs_peer")
    assert "Connection reset" in client.wait(check=False).output


def test_a_rejection_fails_the_load(node1, node2):
    assert node1.try_insmod("verbs_peer", role="client", local="192.0.2.1", peer="192.0.2.2").status == 1
    assert "rejected: invalid service ID (8)" in node1.dmesg()
