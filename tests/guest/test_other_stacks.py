# SPDX-License-Identifier: GPL-2.0
"""The library against peers that share no code with it: Debian's rping over rdma_cm, and our C module."""

import pytest
from scripted import SIZE, Raw, message, play

with_rping = pytest.mark.parametrize(
    ("fabric", "network"),
    [
        pytest.param("roce", "192.0.2.", marks=pytest.mark.debug_too),
        ("roce", "2001:db8::"),
        pytest.param("ib", "192.0.2.", marks=[pytest.mark.soak, pytest.mark.lab(cables=2)]),
        ("iwarp", "192.0.2."),
        pytest.param("iwarp", "2001:db8::", marks=pytest.mark.soak),
    ],
)


@with_rping
def test_rping_passes_as_our_client(node1, node2, user_verbs, ip_network, fabric, network):
    node2.insmod("rdma_rping", address="::" * ((fabric, network) == ("iwarp", "2001:db8::")))
    for size, rounds in ((64, 5), (65535, 2)):
        client = node1.run(f"rping -c -V -v -S {size} -C {rounds} -a {network}2")
        assert client.output.count("ping data: rdma-ping-") == rounds
        assert "mismatch" not in client.output
        node2.wait_for_log(f"client gone after {rounds} rounds")
    assert f"request from {network}1" in node2.dmesg()


@with_rping
@pytest.mark.debug_soak
def test_rping_passes_as_our_server(node1, node2, user_verbs, ip_network, network):
    server = node2.start(f"exec rping -s -V -v -a {network}2")
    node2.wait_until(lambda: "LISTEN" in node2.run("rdma resource show cm_id").output, "rping to listen")
    node1.insmod("rdma_rping", peer=f"{network}2")
    node1.wait_for_log("all 10 rounds came back")
    node1.rmmod("rdma_rping")
    output = server.wait().output
    assert output.count("server ping data: ") == 10
    assert "server ping data: jklmnopqrstuvwxyzabc" in output


@pytest.mark.lab(fabric="ib", cables=2)
def test_the_sample_is_both_ends_of_rping_on_infiniband(node1, node2, ip_network):
    node2.insmod("rdma_rping")
    node1.insmod("rdma_rping", peer="192.0.2.2")
    node1.wait_for_log("all 10 rounds came back")
    node1.rmmod("rdma_rping")
    node2.wait_for_log("client gone after 10 rounds")


@pytest.mark.debug_too
def test_the_c_module_connects_to_the_library(node1, node2):
    messages, grant = [message(number) for number in range(3)], (8).to_bytes(4, "little")
    peer = play(node2, *map(Raw, [grant, *messages]), eager=1)
    node1.insmod(
        "verbs_peer", role="client", local="192.0.2.1", peer="192.0.2.2", service=7470, mode="ping", size=SIZE, count=3
    )
    assert peer.heard("frame", 3) == messages
    assert int(node1.read("/sys/module/verbs_peer/parameters/elapsed_ns")) > 0
    node1.rmmod("verbs_peer")
    node2.wait_for_log("closed: DREQ from the peer")


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_the_library_connects_to_the_c_module(node1, node2):
    node2.insmod("verbs_peer", role="server", local="192.0.2.2", service=7470, mode="ping", size=SIZE, count=3)
    messages = [message(number) for number in range(3)]
    peer = play(node1, *map(Raw, messages), peer="192.0.2.2", eager=0)
    # The first is its grant of credit.
    assert peer.heard("frame", 4)[1:] == messages
    assert node2.read("/sys/module/verbs_peer/parameters/served") == "3"
