# SPDX-License-Identifier: GPL-2.0
"""To a socket an outage is a delay, and a peer that has lost its state is an error."""

import errno
import time
from select import POLLIN, POLLOUT
from socket import AF_INET6, IPPROTO_TCP, SO_ERROR, SO_SNDTIMEO, TCP_USER_TIMEOUT

import pytest
import sockets
from channel import both_fabrics, counts, fails_with
from endpoint import add_key
from situations import assert_no_qp_is_left, assert_qp1_works, changed, queue_pairs, within
from socket_user import INFINIBAND, Network, Traffic, assert_connected, on_both_fabrics
from sockets import address, channels, table

IDLE_SECONDS = 15


def load_impatient(lab, *nodes, **settings):
    """Load with a short `peer_timeout_ms`, by default on both nodes."""
    sockets.load(*nodes or lab.nodes, peer_timeout_ms=4000 if lab.config.kernel == "debug" else 1000, **settings)


def wait_for_outage(node):
    for channel in channels(node):
        channel.wait_for_state("connecting")


# Outages.


@pytest.mark.debug_too
@pytest.mark.debug_soak
@counts("pulls", 1, 10)
@on_both_fabrics
def test_data_survives_a_pulled_cable(lab, node1, ip_network, pulls):
    sockets.load(*lab.nodes, peer_timeout_ms=4000 if lab.config.kernel == "debug" else 2000)
    traffic = Traffic(lab)
    for _ in range(pulls):
        traffic.wait_for_progress()
        lab.cables[0].pull()
        wait_for_outage(node1)
        lab.cables[0].plug()
    traffic.wait_for_progress()
    traffic.finish()
    assert [channel.stat("reconnects") > 0 for channel in channels(node1)] == [True, True]
    assert_qp1_works(*lab.nodes)


@pytest.mark.debug_too
@counts("rounds", 1, 5)
@on_both_fabrics
def test_data_and_listeners_survive_the_removal_of_either_device(lab, node1, sockets_on, rounds):
    traffic = Traffic(lab)
    listener = traffic.network.listen()
    for node in lab.nodes * rounds:
        traffic.wait_for_progress()
        with within(node, 5):
            lab.fabric.remove_device(node)
        # Not earlier, since IPoIB would wait for the subnet manager as it leaves its multicast groups.
        lab.fabric.stop_managers(node)
        sockets.status(node).wait_for_state("waiting")
        wait_for_outage(node1)
        lab.fabric.restore_device(node)
    traffic.wait_for_progress()
    traffic.finish()
    assert_connected(traffic.network.connect(listener), listener.accept())


@pytest.mark.debug_too
@both_fabrics
def test_calls_during_an_outage_take_effect_after_it(lab, node1, ip_network):
    load_impatient(lab)
    net = Network(lab)
    listener, (near, far), late, impatient = net.listen(), net.pair(), net.near(), net.near()
    name = (net.host, listener.port)
    lab.cables[0].drop_packets()
    wait_for_outage(node1)
    near.send(b"last words")
    near.close()
    connecting = late.start("connect", name).blocked("sys_connect")
    impatient.set_timeout(SO_SNDTIMEO, 0.1)
    assert [impatient.connect_ex(name), impatient.connect_ex(name)] == [errno.EINPROGRESS, errno.EALREADY]
    assert len(table(node1, state="SYN-SENT")) == 2
    assert far.events() == POLLOUT

    lab.cables[0].plug()
    assert [far.recv(99), far.recv(99)] == [b"last words", b""]
    connecting.result()
    assert (impatient.wait_for(POLLOUT), impatient.get(SO_ERROR)) == (POLLOUT, 0)
    assert {listener.accept_from()[1][1] for _ in range(2)} == {late.port, impatient.port}


@pytest.mark.debug_too
@pytest.mark.debug_soak
@both_fabrics
def test_connect_timeout_ms_ends_the_wait_at_both_ends(lab, node1, ip_network):
    seconds = 10 if lab.config.kernel == "debug" else 2
    load_impatient(lab, connect_timeout_ms=1000 * seconds)
    net = Network(lab)
    listener, ends, late = net.listen(), net.pair(), net.near()
    calls, start = [end.start("recv", 1) for end in ends], time.monotonic()
    lab.cables[0].drop_packets()
    calls.append(late.start("connect", (net.host, listener.port)))
    with within(node1, seconds + 5):
        for call in calls:
            with fails_with("ETIMEDOUT"):
                call.result()
            assert time.monotonic() - start > seconds
    lab.cables[0].plug()
    node1.wait_until(lambda: late.connect_ex((net.host, listener.port)) == 0, "a new connection")
    assert_connected(late, listener.accept())


@pytest.mark.debug_too
@pytest.mark.debug_soak
@both_fabrics
def test_tcp_user_timeout_ends_the_wait_of_one_socket(lab, node1, ip_network):
    load_impatient(lab)
    net = Network(lab)
    listener, patient, (near, far), late = net.listen(), net.pair(), net.pair(), net.near()
    for end in (near, late):
        end.setsockopt(IPPROTO_TCP, TCP_USER_TIMEOUT, 1500)
    assert_connected(near, far)
    start = time.monotonic()
    lab.cables[0].drop_packets()
    patient[0].send(b"delayed")
    near.send(b"lost")
    with within(node1, 6):
        for call in (near.start("recv", 1), late.start("connect", (net.host, listener.port))):
            with fails_with("ETIMEDOUT"):
                call.result()
            assert time.monotonic() - start > 1.5

    lab.cables[0].plug()
    assert patient[1].recv(99) == b"delayed"
    assert_reset(far, may_have=b"lost")


# A peer that has lost its state.


def assert_reset(end, may_have=b""):
    """The end may read some data first, but it must not see a clean end."""
    with fails_with("ECONNRESET"):
        while True:
            data = end.recv(99)
            assert data and data in may_have


def client_and_server_on_node2(lab):
    """Return the processes, and node 2's ends of one connection in each direction."""
    net = Network(lab)
    first = net.pair()
    net.client, net.server = net.server, net.client
    second = net.pair()
    for pair in (first, second):
        assert_connected(*pair)
    return net, (second[0], first[1])


def assert_both_directions_work(lab):
    _, ends = client_and_server_on_node2(lab)
    assert [end.events() for end in ends] == [POLLOUT, POLLOUT]


@pytest.mark.resets
@pytest.mark.parametrize("fabric", ["roce", pytest.param("ib", marks=[INFINIBAND, pytest.mark.soak])])
def test_a_rebooted_peer_resets_its_clients_and_servers(lab, node1, node2, ip_network):
    load_impatient(lab)
    _, ends = client_and_server_on_node2(lab)
    lab.reset(node1)
    lab.fabric.start_ip(node1)
    load_impatient(lab, node1)
    with within(node2, 10):
        for end in ends:
            assert_reset(end)
    assert_both_directions_work(lab)


@pytest.mark.soak
@pytest.mark.debug_too
@pytest.mark.parametrize("then", ["reloaded", "unloaded"])
@both_fabrics
def test_a_peer_without_its_state_resets_its_clients_and_servers(lab, node1, node2, ip_network, then):
    load_impatient(lab)
    net, ends = client_and_server_on_node2(lab)
    # Otherwise the process's end would close its connections cleanly.
    lab.cables[0].drop_packets()
    wait_for_outage(node2)
    net.server.kill()
    node1.rmmod("ib_tandem")
    if then == "reloaded":
        load_impatient(lab, node1)
    assert not any(end.events() & POLLIN for end in ends)
    lab.cables[0].plug()
    with within(node2, 15):
        for end in ends:
            assert_reset(end)
    if then == "unloaded":
        load_impatient(lab, node1)
    assert_both_directions_work(lab)


# Making and closing channels.


@pytest.mark.debug_too
@pytest.mark.debug_soak
@both_fabrics
def test_an_address_that_no_rdma_port_reaches_fails_promptly(lab, node1, node2, sockets_on):
    net = Network(lab)
    port = net.listen().port

    def assert_fails(host, name, seconds=2):
        with within(node1, seconds), fails_with(name):
            net.near().connect((host, port))

    assert_fails("203.0.113.2", "ENETUNREACH")
    assert_fails("192.0.2.77", "EHOSTUNREACH", seconds=8)
    script = "ip link add plain up type veth peer name other; ip link set other up"
    with changed([node1], script + "; ip address add 203.0.113.1/24 dev plain", "ip link delete plain"):
        # TCP would reach this listener.
        tcp = net.client.socket(protocol=IPPROTO_TCP)
        tcp.bind(("203.0.113.1", port))
        tcp.listen(1)
        assert_fails("203.0.113.2", "EHOSTUNREACH")
        assert net.near().connect_ex(("203.0.113.1", port)) in (errno.EHOSTUNREACH, errno.ECONNREFUSED)
        assert tcp.events() == 0
    lab.cables[0].pull()
    node1.wait_for(f"/sys/class/net/{lab.fabric.netdev}/operstate", "down", "lowerlayerdown")
    assert_fails(net.host, "ENETUNREACH")
    lab.fabric.remove_device(node1)
    assert_fails(net.host, "ENETUNREACH")
    node1.wait_until(lambda: not channels(node1), "the channels that never connected to go")


@pytest.mark.soak
@pytest.mark.debug_too
def test_a_channel_closes_when_it_has_had_no_connection_for_a_while(lab, node1, node2, sockets_on):
    net = Network(lab)
    kept = net.pair()
    net.family = AF_INET6
    ends, start = net.pair(), time.monotonic()
    for end in ends:
        end.close()
    assert len(channels(node1)) == queue_pairs(node1) == 2
    with within(node1, IDLE_SECONDS + 5):
        for node in lab.nodes:
            node.wait_until(lambda node=node: len(channels(node)) == queue_pairs(node) == 1, "a channel to close")
    assert time.monotonic() - start > IDLE_SECONDS - 1
    assert_connected(*kept)
    assert_connected(*net.pair())

    for process in (net.client, net.server):
        process.kill()
    for node in lab.nodes:
        assert_no_qp_is_left(node)


# Settings.


def test_allow_admits_only_those_listed(lab, node1, node2):
    sockets.load(node1)
    sockets.load(node2, allow=address(node1))
    net = Network(lab)
    assert_connected(*net.pair())
    net.family = AF_INET6
    with fails_with("ECONNREFUSED"):
        net.pair()
    assert "allow list" in node1.dmesg()


@pytest.fixture
def keyrings(lab):
    yield
    for node in lab.nodes:
        node.run(["keyctl", "clear", "@u"])


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_only_a_holder_of_the_key_connects(lab, node1, node2, keyrings):
    sockets.load(node2, key=add_key(node2))
    for settings in ({}, {"key": add_key(node1, "another secret", "tandem:wrong")}):
        sockets.load(node1, **settings)
        net = Network(lab)
        listener = net.listen()
        with fails_with("ECONNREFUSED"):
            net.connect(listener)
        assert listener.events() == 0
        net.client.kill()
        node1.rmmod("ib_tandem")
    sockets.load(node1, key=add_key(node1))
    assert_connected(*Network(lab).pair())


@pytest.mark.soak
@pytest.mark.lab(cables=2)
@pytest.mark.parametrize(("confined", "error"), [(0, "EHOSTUNREACH"), (1, "ECONNREFUSED")], ids=["client", "server"])
def test_device_confines_the_sockets_to_one_port(lab, node2, confined, error):
    load_impatient(lab, lab.nodes[confined], device=lab.fabric.port(1))
    sockets.load(lab.nodes[1 - confined])
    net = Network(lab)
    listener, near = net.listen(), net.near()
    with fails_with(error):
        net.connect(listener)
    near.connect((lab.fabric.address(node2, 1), listener.port))
    assert_connected(near, listener.accept())
    assert channels(node2)[-1].read("path/device") == "rxe1"
