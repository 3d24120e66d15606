# SPDX-License-Identifier: GPL-2.0
"""What keeps an ordinary user from harming the node or other users through the sockets."""

import contextlib
import errno
import os
import re
import signal
import subprocess
from select import POLLOUT
from socket import AF_INET, AF_INET6, SO_ERROR, SOCK_NONBLOCK, SOCK_SEQPACKET, SOCK_STREAM
from termios import FIONREAD

import pytest
import sockets
from channel import MIB, counts, fails_with
from situations import assert_no_qp_is_left, changed, queue_pairs, within
from socket_user import Network, Process, Socket, assert_connected
from sockets import PROTOCOL, TABLE, address, channels, table

CGROUPS = "/sys/fs/cgroup"
MAX_BACKLOG, MAX_CHANNELS, MAX_PER_CHANNEL, MAX_PER_NODE = 4096, 128, 16384, 65536
MEMORY_PER_CHANNEL = 32 * MIB
DELIVERY_SECONDS = 5
"""How long rmmod waits for peers to take the data of closed sockets."""
FIRST_BUFFER = 16 << 10
"""`buffer_bytes` counts only the growth beyond this."""


@contextlib.contextmanager
def sysctl(node, name, value):
    path = f"/proc/sys/net/{name}"
    old = node.read(path)
    node.write(path, value)
    try:
        yield
    finally:
        node.write(path, old)


def total_memory(node):
    return 1024 * int(re.search(r"MemTotal: +(\d+)", node.read("/proc/meminfo"))[1])


def max_channels(node):
    return min(MAX_CHANNELS, total_memory(node) // MEMORY_PER_CHANNEL)


# Who may use the sockets.


def test_a_port_below_1024_needs_the_capability(node1):
    sockets.load(node1)
    user, root = Process(node1), Process(node1, user=0)
    for family, wildcard in ((AF_INET, "0.0.0.0"), (AF_INET6, "::")):
        for kind in (SOCK_STREAM, SOCK_SEQPACKET):
            with fails_with("EACCES"):
                user.socket(family, kind).bind((wildcard, 1023))
    user.socket().bind(("0.0.0.0", 1024))
    root.socket().bind(("0.0.0.0", 1023))
    with sysctl(node1, "ipv4/ip_unprivileged_port_start", 1000):
        user.socket().bind(("0.0.0.0", 1000))


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_another_network_namespace_gets_an_error(node1):
    sockets.load(node1)
    root = Process(node1, user=0)
    # Each expression has a thread of its own, and only that thread changes its namespace.
    unshare = f"os.unshare({os.CLONE_NEWNET})"
    for family in (AF_INET, AF_INET6):
        for kind in (SOCK_STREAM, SOCK_SEQPACKET):
            with fails_with(errno.errorcode[errno.EOPNOTSUPP]):
                root(f"{unshare} or create({family:d}, {kind:d}, {PROTOCOL})")
    node1.wait_for_log("sockets: .*network namespace")
    assert root(f"{unshare} or os.path.exists('/proc/thread-self/net/tandem')") is False


def test_without_sockets_on_nothing_is_reachable(lab, node1, node2):
    net = Network(lab)

    def assert_absent():
        with fails_with("EPROTONOSUPPORT"):
            net.server.socket(AF_INET, SOCK_STREAM)
        with pytest.raises(OSError) as caught:
            net.server.socket(AF_INET6, SOCK_SEQPACKET)
        assert caught.value.errno in (errno.EPROTONOSUPPORT, errno.ESOCKTNOSUPPORT)
        assert not node2.exists(TABLE) and not node2.exists(sockets.status(node2).folder)
        with within(node1, 5), fails_with("ECONNREFUSED"):
            net.near().connect((net.host, 7000))

    sockets.load(node1)
    assert_absent()
    assert "ib_tandem" not in node2.loaded_modules()
    assert "net-pf" not in subprocess.check_output(["modinfo", lab.config.modules / "ib_tandem.ko"], text=True)
    for settings in ({}, {"sockets": "off", "role": "secondary"}):
        node2.insmod("ib_tandem", **settings)
        assert_absent()
        node2.rmmod("ib_tandem")


# Memory.


class Cgroup:
    """A new memory cgroup with one process."""

    def __init__(self, node):
        self.node, self.folder = node, f"{CGROUPS}/user"
        if not node.exists(f"{CGROUPS}/cgroup.procs"):
            node.run(["mount", "-t", "cgroup2", "none", CGROUPS])
        node.write(f"{CGROUPS}/cgroup.subtree_control", "+memory")
        node.mkdir(self.folder)
        self.process = Process(node)
        node.write(f"{self.folder}/cgroup.procs", self.process.job.pid)

    def kernel_bytes(self):
        stat = dict(map(str.split, self.node.read(f"{self.folder}/memory.stat").splitlines()))
        return int(stat["kernel"]) + int(stat["sock"])

    def remove(self):
        self.node.write(f"{self.folder}/cgroup.kill", 1)
        self.process.job.wait(check=False)
        self.node.rmdir(self.folder)


@pytest.fixture
def cgroups(lab):
    made = [Cgroup(node) for node in lab.nodes]
    yield made
    for cgroup in made:
        cgroup.remove()


@pytest.mark.debug_too
def test_each_end_is_charged_for_the_data_that_it_holds(lab, sockets_on, cgroups):
    net = Network(lab)
    # The channel itself is charged to the process that makes it.
    net.pair()
    sender, receiver = cgroups
    net.client, net.server = sender.process, receiver.process
    pairs = [net.pair() for _ in range(3)]
    # The receive window grows only for a socket that is read.
    for near, far in pairs:
        writer = near.start("pour", [MIB], 2)
        assert far.drain(2 * MIB) == writer.result()

    def fill():
        return [call.result() for call in [near.start("fill") for near, _ in pairs]]

    # On a slow node, one `fill` may end while data is still on its way.
    sender.node.wait_until(lambda: fill() and sum(far.ioctl(FIONREAD) for _, far in pairs) > MIB, "full buffers")
    sent = fill()
    unread = sum(far.ioctl(FIONREAD) for _, far in pairs)
    unsent = sum(sent) - 6 * MIB - unread
    assert unread <= 3 * MIB and MIB < unsent < 4 * MIB
    for cgroup, held in ((sender, unsent), (receiver, unread)):
        cgroup.node.wait_until(lambda cgroup=cgroup, held=held: cgroup.kernel_bytes() >= held, f"a charge of {held}")
        assert int(sockets.status(cgroup.node).read("buffer_bytes")) >= held - len(pairs) * FIRST_BUFFER

    for (near, far), total in zip(pairs, sent, strict=True):
        near.close()
        assert far.drain() == total
        far.close()
    for cgroup in cgroups:
        cgroup.node.wait_until(lambda cgroup=cgroup: cgroup.kernel_bytes() < MIB // 2, "the charge to go")


@pytest.mark.soak
@pytest.mark.debug_too
def test_a_sender_that_exceeds_its_cgroups_limit_harms_only_itself(lab, node1, sockets_on, cgroups):
    net, (cgroup, _) = Network(lab), cgroups
    bystanders = net.pair()
    net.client, listener = cgroup.process, net.listen(backlog=32)
    made, _ = net.connect_many(32, listener).result()
    limit = int(node1.read(f"{cgroup.folder}/memory.current")) + 4 * MIB
    node1.write(f"{cgroup.folder}/memory.max", limit)
    lab.check_kernels()
    net.client.start(f"[opened[fd].fill() for fd in {made}]")
    assert net.client.job.wait(check=False).status == -signal.SIGKILL
    assert int(node1.read(f"{cgroup.folder}/memory.peak")) <= limit + MIB
    # The kernel's report of the kill has a stack trace.
    node1.wait_for_log("Memory cgroup out of memory: Killed process")
    assert "out_of_memory" in node1.clear_log()
    assert_connected(*bystanders)
    listener.close()
    node1.wait_until(lambda: cgroup.kernel_bytes() < MIB // 2, "the charge to go")


@pytest.mark.soak
def test_messages_that_fill_a_users_memory_can_all_be_read(lab, node1, sockets_on):
    net, sizes, pairs = Network(lab, one_node=True), [100, MIB], []
    listener, share = net.listen(SOCK_SEQPACKET), total_memory(node1) // 4 * 3 // 4
    # While the small message is unread, the large one stays with its sender.
    with fails_with("ENOBUFS"):
        while len(pairs) * MIB < 2 * share:
            near, far = net.connect(listener, SOCK_SEQPACKET), listener.accept()
            pairs.append((far, near.pour(sizes, 2)))
    assert share - 5 * MIB < int(sockets.status(node1).read("buffer_bytes")) <= share
    for far, sent in pairs:
        assert far.drain(sent, sizes) == sent


@counts("readers", 8, 400)
def test_readers_that_have_stopped_delay_nobody(lab, node1, sockets_on, readers):
    net = Network(lab)
    listener = net.listen(backlog=readers)
    stalled = [net.connect(listener) for _ in range(readers)]
    # The others are not even accepted.
    unread = [listener.accept() for _ in range(readers // 2)]
    sent = [call.result() for call in [near.start("fill") for near in stalled]]
    assert int(sockets.status(node1).read("buffer_bytes")) <= total_memory(node1) // 8
    with within(node1, 5):
        near, far = net.pair()
        writer = near.start("pour_and_end", [MIB], 2)
        assert far.drain() == writer.result()
    assert queue_pairs(node1) == 1
    assert unread[0].drain(sent[0]) == sent[0]


# The stated limits.


def test_the_backlog_is_capped(node1):
    sockets.load(node1)
    user = Process(node1)
    for somaxconn, backlog in ((100, 100), (100_000, MAX_BACKLOG)):
        with sysctl(node1, "core/somaxconn", somaxconn):
            listener = user.socket()
            listener.listen(1 << 30)
        assert sockets.wait_for_listener(node1, listener.port).send_q == backlog


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_requests_beyond_the_backlog_wait_only_for_a_listener_that_accepts(lab, node1, node2, sockets_on):
    net = Network(lab)
    listener = net.listen(backlog=2)
    name = (net.host, listener.port)
    clients = [net.near(SOCK_STREAM | SOCK_NONBLOCK) for _ in range(12)]
    accepting = listener.start("accept_many", len(clients))
    connects = net.client(f"[opened[fd].connect_ex({name}) for fd in {[near.fd for near in clients]}]")
    assert set(connects) == {errno.EINPROGRESS}
    assert len(accepting.result()) == len(clients)
    assert {(near.wait_for(POLLOUT), near.get(SO_ERROR)) for near in clients} == {(POLLOUT, 0)}

    with within(node1, 5):
        made, error = net.connect_many(10, listener).result()
    # TCP queues one more than the backlog.
    assert (len(made), error) == (3, errno.ECONNREFUSED)
    assert table(node2, state="LISTEN")[0].recv_q == 3
    assert_connected(Socket(net.client, made[0]), listener.accept())
    net.connect(listener)


def more_addresses(node, count):
    """Give the node 192.0.2.100 and the addresses after it, inside a `with` block."""
    script = f"for n in $(seq 100 {99 + count}); do echo address %s 192.0.2.$n/24 dev eth0; done | ip -batch -"
    return changed([node], script % "add", script % "delete")


def connect_many(net, listener, host, count):
    """Make and accept that many connections. Return the client's descriptors."""
    accepting = listener.start("accept_many", count)
    made, error = net.connect_many(count, listener, host).result(timeout=600)
    assert (len(made), error) == (count, 0)
    accepting.result()
    return made


@pytest.mark.soak
def test_the_limits_on_connections(lab, node1, node2, sockets_on):
    """Both ends of each connection are on node 1, since one end alone would run out of ports first."""
    net, outsider = Network(lab, one_node=True), Process(node2)
    listener = net.listen(backlog=MAX_BACKLOG)
    first, second, spare = hosts = [f"192.0.2.{100 + number}" for number in range(3)]
    # An ordinary user gets three quarters of the node's connections, and root the rest.
    users_pairs = MAX_PER_NODE * 3 // 4 // 2
    with more_addresses(node1, len(hosts)), sysctl(node1, "ipv4/ip_local_port_range", "1024 65535"):
        for host, count in ((first, MAX_PER_CHANNEL), (second, users_pairs - MAX_PER_CHANNEL)):
            connect_many(net, listener, host, count)
            with within(node1, 1), fails_with("ENOBUFS"):
                net.near().connect((host, listener.port))
        net.client = net.server = Process(node1, user=0)
        listener = net.listen(backlog=MAX_BACKLOG)
        made = connect_many(net, listener, second, MAX_PER_NODE // 2 - users_pairs)
        assert sockets.status(node1).read("connection_count") == str(MAX_PER_NODE)
        with within(node1, 1), fails_with("ENOBUFS"):
            net.near().connect((spare, listener.port))
        near = outsider.socket()
        with within(node2, 2), fails_with("ECONNREFUSED"):
            near.connect((spare, listener.port))

        Socket(net.client, made[0]).abort()
        node2.wait_until(lambda: near.connect_ex((spare, listener.port)) == 0, "room for a connection")
        assert_connected(near, listener.accept())


@pytest.mark.soak
def test_the_limits_on_channels(lab, node1, node2, sockets_on):
    net, limit = Network(lab), max_channels(node1)
    listener = net.listen(backlog=MAX_BACKLOG)
    *hosts, spare = (f"192.0.2.{100 + number}" for number in range(limit + 1))
    with more_addresses(node2, limit + 1):
        made = [connect_many(net, listener, host, 1) for host in hosts]
        assert len(channels(node1)) == len(channels(node2)) == limit
        with within(node1, 1), fails_with("ENOBUFS"):
            net.near().connect((spare, listener.port))
        # Node 2 may still make channels, but it takes no more, even from itself.
        with within(node2, 2), fails_with("ECONNREFUSED"):
            net.far().connect((net.host, listener.port))
        back = net.near()
        back.listen(1)
        net.far().connect((address(node1), back.port))
        connect_many(net, listener, hosts[0], 1)
        assert Socket(net.client, made[0][0]).events() == POLLOUT


@pytest.mark.soak
def test_one_user_cannot_use_up_the_channels(lab, node1, sockets_on):
    net, limit = Network(lab), max_channels(node1)
    listener = net.near()
    listener.listen(limit)
    *hosts, spare = ((f"127.0.0.{1 + number}", listener.port) for number in range(limit // 4 + 1))
    for host in hosts:
        net.near().connect(host)
    with within(node1, 1), fails_with("ENOBUFS"):
        net.near().connect(spare)
    node1.wait_for_log(f"the limit of {limit // 4} local channels of one user")

    # Nobody has these addresses. One expression makes all calls, before the first channel gives up.
    share, root = limit // 2, Process(node1, user=0)
    calls = [(net.near(SOCK_STREAM | SOCK_NONBLOCK).fd, f"192.0.2.{100 + number}") for number in range(share + 1)]
    listener, bystander = net.listen(), root.socket()
    results = net.client(f"[opened[fd].connect_ex((host, 7000)) for fd, host in {calls}]")
    assert results == [errno.EINPROGRESS] * share + [errno.ENOBUFS]
    bystander.connect((net.host, listener.port))
    assert_connected(bystander, listener.accept())
    root.socket().connect(spare)


def test_connect_says_when_no_port_is_free(lab, node1, sockets_on):
    net = Network(lab)
    listener = net.listen()
    with sysctl(node1, "ipv4/ip_local_port_range", "40000 40003"):
        made, error = net.connect_many(5, listener).result()
    assert error == errno.EADDRNOTAVAIL
    assert sorted(Socket(net.client, fd).port for fd in made) == [40000, 40001, 40002, 40003]


# Unloading.


@pytest.mark.debug_too
def test_an_open_socket_holds_the_module(lab, node1, node2, sockets_on):
    net = Network(lab)
    fresh, listener = net.near(), net.listen()
    for node in lab.nodes:
        with pytest.raises(BlockingIOError):
            node.rmmod("ib_tandem")
    near, far = net.connect(listener), listener.accept()
    for end in (fresh, listener):
        end.close()
    for node in lab.nodes:
        with pytest.raises(BlockingIOError):
            node.rmmod("ib_tandem")
    assert_connected(near, far)
    for end in (near, far):
        end.close()
        end.process.node.rmmod("ib_tandem")
        assert_no_qp_is_left(end.process.node)


def close_with_data(lab, side):
    """Close one end of a connection while it is full. Return its node, the other end, and the bytes sent."""
    net = Network(lab)
    listener = net.listen()
    ends = net.connect(listener), listener.accept()
    writer, reader = ends[side], ends[1 - side]
    node, sent = writer.process.node, writer.fill()
    for each in (listener, writer):
        each.close()
    (row,) = table(node)
    assert (row.state, row.inode) == ("FIN-WAIT-1", 0) and row.send_q > 0
    return node, reader, sent


on_either_side = pytest.mark.parametrize("side", [0, pytest.param(1, marks=pytest.mark.soak)], ids=["client", "server"])


@pytest.mark.debug_too
@on_either_side
def test_unloading_waits_until_a_closed_sockets_data_is_taken(lab, sockets_on, side):
    node, reader, sent = close_with_data(lab, side)
    unloading = node.start(["rmmod", "ib_tandem"])
    node.wait_for("/sys/module/ib_tandem/initstate", "going")
    assert reader.drain() == sent
    unloading.wait()


@pytest.mark.soak
@pytest.mark.debug_too
@on_either_side
def test_unloading_resets_a_closed_socket_whose_data_is_not_taken(lab, sockets_on, side):
    node, reader, sent = close_with_data(lab, side)
    with within(node, DELIVERY_SECONDS + 3):
        node.rmmod("ib_tandem")
    assert "1 closed connections are reset" in node.dmesg()
    # A client cannot tell at once whether its server's module or only the adapter has gone.
    with within(node, 5 + side * sockets.PEER_TIMEOUT_MS / 1000), fails_with("ECONNRESET"):
        reader.drain()
    assert reader.progress() < sent
