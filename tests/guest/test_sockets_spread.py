# SPDX-License-Identifier: GPL-2.0
"""With `connections`, the sockets spread over channels, completion vectors and two paths."""

import errno
from select import POLLOUT
from socket import SO_ERROR, SOCK_NONBLOCK, SOCK_STREAM

import pytest
import sockets
from cables import limited
from channel import MIB, MIXED_SIZES, counts, fails_with
from endpoint import Endpoint, add_key
from shared_lab import rmmod_when_unused
from situations import changed, within
from socket_user import INFINIBAND, Network, Process, Socket, assert_connected
from sockets import channels, table
from test_sockets_limits import max_channels, more_addresses

from tandem_lab import Lab, Node

CABLE_RATE = 8_000_000
TWO_CABLES = pytest.mark.lab(cables=2)
on_two_cables = pytest.mark.parametrize(
    "fabric", [pytest.param("roce", marks=[TWO_CABLES, pytest.mark.soak]), pytest.param("ib", marks=INFINIBAND)]
)


def load(lab: Lab, *nodes: Node, **settings: object) -> None:
    """Load with a short `peer_timeout_ms`, by default on both nodes."""
    timeout = 4000 if lab.config.kernel == "debug" else 2000
    sockets.load(*nodes or lab.nodes, **{"peer_timeout_ms": timeout} | settings)


def both_devices(lab: Lab) -> dict[str, object]:
    return {"device": lab.fabric.port(0), "alt_device": lab.fabric.port(1)}


def both_peers(lab: Lab) -> dict[str, object]:
    """Node 2's two addresses. On InfiniBand the second is a LID, which needs its port to be named."""
    peers: dict[str, object] = {"peer": "192.0.2.2", "alt_peer": lab.fabric.address(lab.nodes[1], 1)}
    return peers | ({"alt_device": lab.fabric.port(1)} if lab.config.fabric == "ib" else {})


def cable_of(lab: Lab, channel: Endpoint) -> int | None:
    port = f"{channel.read('path/device')}/{channel.read('path/port')}"
    cables = {lab.fabric.port(cable): cable for cable in range(len(lab.cables))}
    return cables.get(port) if channel.read("state") == "connected" else None


def wait_for_cables(lab: Lab, *cables: int) -> None:
    """Wait until node 1's channels, oldest first, are on these cables, and node 2 agrees."""
    client, server = lab.nodes
    client.wait_until(lambda: tuple(cable_of(lab, it) for it in channels(client)) == cables, f"cables {cables}")
    server.wait_until(
        lambda: sorted(str(cable_of(lab, it)) for it in channels(server)) == sorted(map(str, cables)),
        "the server's ends",
    )


class Flows:
    """Verified data flows both ways on each of `count` connections to one address."""

    def __init__(self, net: Network, count: int) -> None:
        self.net, listener = net, net.listen()
        self.ends = [end for _ in range(count) for end in (net.connect(listener), listener.accept())]
        self._readers = [end.start("drain") for end in self.ends]
        self._writers = [self.ends[index ^ 1].start("pour_and_end", MIXED_SIZES) for index in range(2 * count)]

    def wait_for_progress(self) -> None:
        for end, before in [(end, end.progress()) for end in self.ends]:
            end.process.node.wait_until(lambda end=end, before=before: end.progress() > before, "more data")

    def finish(self) -> None:
        for process in (self.net.client, self.net.server):
            process("stop()")
        sent = [call.result() for call in self._writers]
        assert [call.result() for call in self._readers] == sent and all(sent)


def connect_at_once(net: Network, listener: Socket, count: int) -> list[int]:
    """Start that many connects before any has an answer. Return their errors."""
    clients, name = [net.near(SOCK_STREAM | SOCK_NONBLOCK) for _ in range(count)], (net.host, listener.port)
    started = net.client(f"[opened[fd].connect_ex({name}) for fd in {[near.fd for near in clients]}]")
    assert set(started) == {errno.EINPROGRESS}
    return [near.wait_for(POLLOUT) and near.get(SO_ERROR) for near in clients]


@pytest.mark.debug_too
def test_sockets_spread_over_channels_and_vectors(lab: Lab, node1: Node, node2: Node) -> None:
    sockets.load(node1, connections=4)
    sockets.load(node2)
    net = Network(lab)
    listener = net.listen()
    assert connect_at_once(net, listener, 8) == [0] * 8
    for node in lab.nodes:
        assert [it.read("connection_count") for it in channels(node)] == ["2"] * 4
        node.wait_until(lambda node=node: all(it.read("vector") for it in channels(node)), "the vectors")
        # Soft-RoCE has a vector for each of the two CPUs.
        assert sorted(it.read("vector") for it in channels(node)) == ["0", "0", "1", "1"]
    assert [it.read("route") for it in channels(node1) + channels(node2)] == ["main"] * 4 + [""] * 4
    assert_connected(*net.pair())
    assert len(channels(node1)) == 4


@pytest.mark.debug_too
@pytest.mark.debug_soak
@counts("pulls", 1, 4)
@on_two_cables
def test_sockets_leave_a_pulled_cable_and_come_back(lab: Lab, node1: Node, ip_network: None, pulls: int) -> None:
    load(lab, connections=2, **both_devices(lab))
    flows = Flows(Network(lab), 2)
    wait_for_cables(lab, 0, 1)
    assert [it.read("route") for it in channels(node1)] == ["main", "alternate"]
    for pull in range(pulls):
        flows.wait_for_progress()
        lab.cables[pull % 2].pull()
        wait_for_cables(lab, 1 - pull % 2, 1 - pull % 2)
        flows.wait_for_progress()
        lab.cables[pull % 2].plug()
        wait_for_cables(lab, 0, 1)
    flows.wait_for_progress()
    flows.finish()


@pytest.mark.soak
@on_two_cables
@pytest.mark.parametrize("dead", [0, 1])
def test_a_cable_is_out_at_the_first_connect(lab: Lab, node1: Node, node2: Node, ip_network: None, dead: int) -> None:
    # Nobody can be told the second address over a first path that is dead.
    load(lab, node1, connections=2, **both_devices(lab) | (both_peers(lab) if dead == 0 else {}))
    load(lab, node2, **both_devices(lab))
    lab.cables[dead].pull()
    flows = Flows(Network(lab), 2)
    wait_for_cables(lab, 1 - dead, 1 - dead)
    flows.wait_for_progress()
    lab.cables[dead].plug()
    wait_for_cables(lab, 0, 1)
    flows.finish()


@pytest.mark.soak
@on_two_cables
def test_peer_and_alt_peer_need_no_setting_on_the_server(lab: Lab, node1: Node, node2: Node, ip_network: None) -> None:
    for node in lab.nodes:
        add_key(node)
    load(lab, node1, connections=4, key="tandem:test", **both_peers(lab))
    load(lab, node2, key="tandem:test")
    net = Network(lab)
    flows = Flows(net, 2)
    wait_for_cables(lab, 0, 1)
    lab.cables[0].drop_packets()
    wait_for_cables(lab, 1, 1)
    # The server takes a new channel on the second path, since it has one to the same address.
    assert_connected(*net.pair())
    wait_for_cables(lab, 1, 1, 1)
    lab.cables[0].plug()
    wait_for_cables(lab, 0, 1, 0)
    flows.finish()


@pytest.mark.soak
@TWO_CABLES
def test_the_second_network_reaches_the_first_address_only_by_consent(lab: Lab, node1: Node, node2: Node) -> None:
    load(lab, node1, connections=2, **both_peers(lab))
    load(lab, node2)
    net = Network(lab)
    listener = net.listen()
    lab.cables[0].pull()
    with fails_with("ECONNREFUSED"):
        net.connect(listener)
    node2.wait_for_log("the address is not one of the port")
    assert channels(node2) == []


@pytest.mark.soak
@TWO_CABLES
def test_the_second_address_leads_over_both_paths_too(lab: Lab, node2: Node) -> None:
    load(lab, connections=2, device="eth0", alt_device="eth1")
    net = Network(lab)
    listener = net.listen()
    net.connect_many(2, listener, lab.fabric.address(node2, 1)).result()
    wait_for_cables(lab, 1, 0)
    assert {row.local for row in table(node2, state="ESTAB")} == {f"198.51.100.2:{listener.port}"}


@pytest.mark.soak
@TWO_CABLES
def test_a_single_channel_moves_to_the_other_path(lab: Lab, node1: Node) -> None:
    load(lab, **both_devices(lab))
    flows = Flows(Network(lab), 2)
    with changed([node1], "rdma link delete rxe0", "rdma link add rxe0 type rxe netdev eth0"):
        wait_for_cables(lab, 1)
        flows.wait_for_progress()
    flows.finish()


@pytest.mark.soak
@TWO_CABLES
def test_a_path_that_allow_forbids_costs_no_connection(lab: Lab, node1: Node, node2: Node) -> None:
    load(lab, node1, connections=2, **both_devices(lab))
    load(lab, node2, allow="192.0.2.1", **both_devices(lab))
    flows = Flows(Network(lab), 2)
    node1.wait_for_log("not in the secondary's allow list")
    wait_for_cables(lab, 0, 0)
    flows.finish()
    assert [it.stat("reconnects") for it in channels(node1)] == [0, 0]


@pytest.mark.soak
def test_a_connect_that_opens_a_channel_waits_out_an_outage(lab: Lab, node1: Node) -> None:
    load(lab, connections=2)
    net = Network(lab)
    listener, late = net.listen(), net.near()
    first = net.connect(listener), listener.accept()
    lab.cables[0].drop_packets()
    connecting = late.start("connect", (net.host, listener.port))
    node1.wait_until(lambda: len(channels(node1)) == 2, "the second channel")
    channels(node1)[1].wait_for_error("no_answer", "no_path")
    lab.cables[0].plug()
    connecting.result()
    assert_connected(late, listener.accept())
    assert_connected(*first)


@pytest.mark.soak
def test_further_channels_stop_at_half_of_the_limit(lab: Lab, node1: Node, node2: Node) -> None:
    for node in lab.nodes:
        add_key(node)
    sockets.load(*lab.nodes, connections=64, key="tandem:test")
    net, half = Network(lab), max_channels(node1) // 2
    listener = net.listen(backlog=256)
    assert connect_at_once(net, listener, 64) == [0] * 64
    assert net.connect_many(64, listener).result()[1] == 0
    assert len(channels(node1)) == len(channels(node2)) == half
    with more_addresses(node2, 1):
        assert net.connect_many(2, listener, "192.0.2.100").result()[1] == 0
        assert len(channels(node1)) == half + 1


@pytest.mark.soak
def test_sockets_share_the_channels_that_a_full_server_has_taken(lab: Lab, node1: Node, node2: Node) -> None:
    sockets.load(node1, connections=4)
    sockets.load(node2)
    net, limit = Network(lab), max_channels(node2)
    listener = net.listen(backlog=256)
    # Node 2 fills its own places but one. Each user may have only a few channels to the node itself.
    users = [Process(node2, user=2000 + number) for number in range((limit - 1) // (limit // 4) + 1)]
    for number in range(limit - 1):
        users[number // (limit // 4)].socket().connect((f"127.0.0.{1 + number}", listener.port))
    with within(node1, 10):
        assert net.connect_many(8, listener).result()[1] == 0
    node1.wait_for_log(f"at its limit of {limit} connections")
    node1.wait_until(lambda: len(channels(node1)) == 1, "the refused channel to go")
    assert connect_at_once(net, listener, 4) == [0] * 4


def measure_rate(lab: Lab, *cables: int, **settings: object) -> float:
    """The verified bits per second of one connection on each channel, with the channels on these cables."""
    sockets.load(*lab.nodes, connections=len(cables), **settings)
    net = Network(lab)
    listener = net.listen()
    pairs = [(net.connect(listener), listener.accept()) for _ in cables]
    wait_for_cables(lab, *cables)
    readers = [far.start("drain") for _, far in pairs]
    writers = [near.start("pour_and_end", [1 << 16]) for near, _ in pairs]

    def reach(total: int) -> tuple[int, float]:
        """The bytes and the time, both read in the guest, once that much has arrived."""
        received = " + ".join(f"opened[{far.fd}].received" for _, far in pairs)

        def sample() -> tuple[int, float] | None:
            arrived, seconds = net.server(f"({received}, __import__('time').monotonic())")
            return (arrived, seconds) if arrived >= total else None

        return net.server.node.wait_until(sample, f"{total} bytes")

    (first, start), (last, end) = reach(MIB), reach(9 * MIB)
    net.client("stop()")
    assert [call.result() for call in readers] == [call.result() for call in writers]
    for node in lab.nodes:
        node.kill_jobs()
        rmmod_when_unused(node, "ib_tandem")
    return 8 * (last - first) / (end - start)


@pytest.mark.soak
@on_two_cables
def test_two_cables_carry_twice_as_much_as_one(lab: Lab, ip_network: None) -> None:
    with limited(lab, CABLE_RATE):
        one, two = measure_rate(lab, 0), measure_rate(lab, 0, 1, **both_devices(lab))
    print(f"one cable: {one / 1e6:.2f} Mbit/s, two cables: {two / 1e6:.2f} Mbit/s, ratio {two / one:.2f}")
    assert 0.8 * CABLE_RATE < one < CABLE_RATE, "the cable must be what limits the rate"
    assert two >= 1.8 * one
