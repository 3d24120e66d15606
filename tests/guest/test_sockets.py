# SPDX-License-Identifier: GPL-2.0
"""The sockets' calls, made by an ordinary user.

Under `soak` the tests that ask for `net` also run on TCP, which shows that what they expect is what TCP does.
"""

import errno
import ipaddress
import os
import socket
import struct
import time
from select import EPOLLIN, EPOLLOUT, EPOLLRDHUP, POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP
from socket import (
    AF_INET,
    AF_INET6,
    IPPROTO_IPV6,
    IPPROTO_TCP,
    MSG_DONTWAIT,
    MSG_NOSIGNAL,
    MSG_PEEK,
    MSG_TRUNC,
    MSG_WAITALL,
    SHUT_RD,
    SHUT_RDWR,
    SHUT_WR,
    SO_ERROR,
    SO_RCVBUF,
    SO_RCVTIMEO,
    SO_REUSEADDR,
    SO_SNDBUF,
    SO_SNDTIMEO,
    SOCK_CLOEXEC,
    SOCK_NONBLOCK,
    SOCK_SEQPACKET,
    SOCK_STREAM,
)
from termios import FIONREAD, TIOCOUTQ

import pytest
import sockets
from channel import MIB, MIXED_SIZES, fails_with
from situations import changed, queue_pairs
from socket_user import INFINIBAND, Network, Socket, Traffic, assert_connected, on_both_fabrics
from sockets import PROTOCOL, USER, Row, address, address6, channels, table

MSG_WAITFORONE = 0x10000
OP_POLL_ADD, OP_ACCEPT, OP_CONNECT, OP_READ, OP_WRITE, OP_SEND, OP_RECV, OP_SHUTDOWN = 6, 13, 16, 22, 23, 26, 27, 34
OP_SEND_ZC = 47
TCP_ESTABLISHED, TCP_CLOSE, TCP_LISTEN = 1, 7, 10
CLOSED = POLLIN | POLLOUT | POLLRDHUP | POLLHUP

NETWORKS = {"ipv4": {}, "ipv6": {"family": AF_INET6}, "one-node": {"one_node": True}, "tcp": {"protocol": IPPROTO_TCP}}


def on(quick, *, tcp=True):
    """Run a test that asks for `net` on one of NETWORKS, and under `soak` on the others and on InfiniBand."""
    long = [pytest.mark.soak, pytest.mark.stock_only]
    names = [name for name in NETWORKS if tcp or name != "tcp"]
    cases = [pytest.param(name, marks=long * (name != quick)) for name in names]
    return pytest.mark.parametrize(
        "net", [*cases, pytest.param(quick, marks=[*long, INFINIBAND], id="ib")], indirect=True
    )


@pytest.fixture
def net(request, lab, ip_network):
    if request.param != "tcp":
        sockets.load(*lab.nodes)
    return Network(lab, **NETWORKS[request.param])


def small_pair(net, kind=SOCK_STREAM):
    """A connection that holds little on its way from the client to the server."""
    listener, near = net.far(kind), net.near(kind)
    listener.set(SO_RCVBUF, 32768)
    near.set(SO_SNDBUF, 32768)
    listener.listen(1)
    near.connect((net.host, listener.port))
    return near, listener.accept()


def wait_for_bytes(end, count):
    end.process.node.wait_until(lambda: end.ioctl(FIONREAD) == count, f"{count} bytes to arrive")


def unused_port(net):
    """A port of the server that is bound, so that nothing else gets it, but has no listener."""
    holder = net.far()
    holder.bind((net.wildcard, 0))
    return holder.port


def sockaddr(net, port):
    host = ipaddress.ip_address(net.host).packed
    rest = host + bytes(8) if net.family == AF_INET else bytes(4) + host + bytes(4)
    return struct.pack("=H", net.family) + struct.pack("!H", port) + rest


# Data.


@pytest.mark.debug_too
@on_both_fabrics
def test_both_types_carry_data_both_ways_on_both_families(lab, node1, sockets_on):
    assert Traffic(lab, count=3 * len(MIXED_SIZES)).finish() == [3 * sum(MIXED_SIZES)] * 4
    assert queue_pairs(node1) == 2


@on("ipv4")
def test_the_flags_of_recv(net):
    near, far = net.pair()
    with fails_with("EAGAIN"):
        far.recv(10, MSG_DONTWAIT)
    assert (far.ioctl(FIONREAD), near.send(b"")) == (0, 0)
    near.sendmsg([b"abc", b"", b"def"])
    near.send(b"ghij", socket.MSG_MORE)
    near.send(b"k")
    wait_for_bytes(far, 11)
    assert [far.recv(4, MSG_PEEK), far.recv(99, MSG_PEEK), far.recv(2)] == [b"abcd", b"abcdefghijk", b"ab"]
    assert far.libc("recv", 0, 2, MSG_TRUNC) == 2
    assert far.recvmsg(1) == (b"e", [], 0, None)
    assert far.ioctl(FIONREAD) == 6
    assert far.recv(99, MSG_WAITALL | MSG_DONTWAIT) == b"fghijk"

    near.send(b"12")
    whole = far.start("recv", 4, MSG_WAITALL).blocked("sys_recv")
    near.send(b"345")
    assert whole.result() == b"1234"
    far.set(socket.SO_RCVLOWAT, 3)
    assert far.events() == POLLOUT
    near.send(b"67")
    assert (far.wait_for(POLLIN), far.recv(99)) == (POLLIN | POLLOUT, b"567")

    # More than the receive buffer holds.
    far.set(SO_RCVBUF, 32768)
    whole = far.start("receive_all", 300_000)
    near.pour([100_000], 3)
    assert whole.result() == 300_000
    near.send(b"end")
    near.shutdown(SHUT_WR)
    assert far.recv(99, MSG_WAITALL) == b"end"


@on("ipv6")
def test_sendmmsg_and_recvmmsg(net):
    near, far = net.pair()
    assert near.sendmmsg([b"one", b"two", b"three"]) == [b"one", b"two", b"three"]
    wait_for_bytes(far, 11)
    assert far.recvmmsg([4, 4, 4, 4], MSG_WAITFORONE) == [b"onet", b"woth", b"ree"]
    with fails_with("EAGAIN"):
        far.recvmmsg([4], MSG_DONTWAIT)


@pytest.mark.debug_too
@on("ipv4")
def test_sendfile_and_splice(net):
    near, far = net.pair()
    far.setblocking(False)
    with fails_with("EAGAIN"):
        far.splice_once()
    far.setblocking(True)
    echo, reader = far.start("splice_back"), near.start("drain")
    near.pour([5], 1)
    assert near.sendfile(300_001) == 300_006
    near.shutdown(SHUT_WR)
    assert (reader.result(), echo.result()) == (300_006, None)


@pytest.mark.debug_too
@on("ipv4")
def test_io_uring(net):
    def connect(end, port):
        return end.ring(OP_CONNECT, sockaddr(net, port), offset=len(sockaddr(net, port)))[0]

    with fails_with("ECONNREFUSED"):
        connect(net.near(), unused_port(net))
    listener, near = net.listen(), net.near()
    accepting = listener.start("ring_accept", OP_ACCEPT, 2).blocked("io_uring_enter")
    assert connect(near, listener.port) == 0
    second = net.connect(listener)
    far, second_far = (Socket(net.server, fd) for fd in accepting.result())
    assert_connected(second, second_far)

    for send, receive in ((OP_SEND, OP_RECV), (OP_WRITE, OP_READ)):
        receiving = far.start("ring", receive, bytes(6), size=6).blocked("io_uring_enter")
        assert near.ring(send, b"ring", size=4)[0] == 4
        assert receiving.result() == (4, b"ring\0\0")
    polling = far.start("ring", OP_POLL_ADD, flags=POLLIN).blocked("io_uring_enter")
    near.send(b"more than a buffer, ")
    assert polling.result()[0] & POLLIN
    receiving = far.start("ring_receive", OP_RECV, 8).blocked("io_uring_enter")
    near.send(b"and the rest")
    assert near.ring(OP_SHUTDOWN, size=SHUT_WR)[0] == 0
    assert receiving.result() == b"more than a buffer, and the rest"

    near, far = small_pair(net)
    sent = near.fill()
    sending = near.start("ring", OP_SEND, b"late" * 5000, size=20_000, flags=MSG_WAITALL).blocked("io_uring_enter")
    assert far.receive_all(sent) == sent
    assert (sending.result()[0], far.recv(20_000, MSG_WAITALL)) == (20_000, b"late" * 5000)


@pytest.mark.debug_too
@on("ipv4", tcp=False)
def test_seqpacket_keeps_each_message_whole(net):
    near, far = net.pair(SOCK_SEQPACKET)
    assert far.get(socket.SO_TYPE) == SOCK_SEQPACKET
    assert near.sendmmsg([b"one", b"two", b"three"]) == [b"one", b"two", b"three"]
    assert far.recvmmsg([9, 9, 9], 0) == [b"one", b"two", b"three"]

    for pieces in ([b"cut ", b"short"], [b""], [b"next"], [b"last"]):
        near.sendmsg(pieces)
    assert far.recv(3, MSG_PEEK) == b"cut"
    assert far.libc("recv", 0, 0, MSG_PEEK | MSG_TRUNC) == 9
    data, _, flags, _ = far.recvmsg(3)
    assert (data, flags & MSG_TRUNC) == (b"cut", MSG_TRUNC)
    assert far.wait_for(POLLIN) == POLLIN | POLLOUT
    assert [far.recv(99), far.recv(99, MSG_WAITALL), far.recv(99)] == [b"", b"next", b"last"]
    assert far.events() == POLLOUT

    with fails_with("EMSGSIZE"):
        near.send_zeros(MIB + 1)
    with fails_with("EFAULT"):
        net.client(f"libc('send', {near.fd}, cut_short(1 << 18, 1 << 16), 1 << 18, 0)")
    writer = near.start("pour_and_end", (MIB, 1), 2)
    assert far.drain(sizes=(MIB, 1)) == writer.result() == MIB + 1


@on("ipv6", tcp=False)
def test_seqpacket_with_small_buffers(net):
    near, far = small_pair(net, SOCK_SEQPACKET)
    sent = near.fill(7000)
    assert sent % 7000 == 0
    assert far.drain(sent, sizes=[7000]) == sent
    # A message may be larger than both buffers.
    writer = near.start("pour_and_end", [200_000], 2)
    assert far.drain(sizes=[200_000]) == writer.result()


@on("ipv4", tcp=False)
def test_a_listener_takes_only_its_own_type_and_protocol(net):
    with fails_with("ECONNREFUSED"):
        net.connect(net.listen(SOCK_SEQPACKET), SOCK_STREAM)
    with fails_with("ECONNREFUSED"):
        net.connect(net.listen(SOCK_STREAM), SOCK_SEQPACKET)

    tcp, tcp_client = (each.socket(net.family, protocol=IPPROTO_TCP) for each in (net.server, net.client))
    tcp.bind((net.wildcard, 7000))
    tcp.listen(1)
    with fails_with("ECONNREFUSED"):
        net.connect(tcp)
    ours = net.far()
    ours.bind((net.wildcard, 7000))
    ours.listen(1)
    assert_connected(net.connect(ours), ours.accept())
    assert tcp.events() == 0
    tcp.close()
    with fails_with("ECONNREFUSED"):
        tcp_client.connect((net.host, 7000))


# Names.


@on("ipv6")
def test_bind_and_both_names(net):
    listener, other = net.far(), net.far()
    assert listener.getsockname()[:2] == (net.wildcard, 0)
    with fails_with("ENOTCONN"):
        listener.getpeername()
    with fails_with("EADDRNOTAVAIL"):
        listener.bind((net.host + "7", 0))
    listener.bind((net.wildcard, 0))
    port = listener.port
    assert port >= 1024
    with fails_with("EINVAL"):
        listener.bind((net.wildcard, 0))
    for host in (net.wildcard, net.host):
        with fails_with("EADDRINUSE"):
            other.bind((host, port))

    listener.listen(2)
    near, client = net.connect(listener), net.address(net.client)
    fd, peer = listener.accept_from()
    far = Socket(net.server, fd)
    assert near.getpeername()[:2] == far.getsockname()[:2] == (net.host, port)
    assert peer[:2] == far.getpeername()[:2] == near.getsockname()[:2] == (client, near.port)

    bound = net.near()
    bound.bind((client, 7001))
    bound.connect((net.host, port))
    assert listener.accept_from()[1][:2] == (client, 7001)

    other.bind(("127.0.0.1" if net.family == AF_INET else "::1", 0))
    other.listen(1)
    with fails_with("ECONNREFUSED"):
        net.connect(other)


@on("ipv4")
def test_so_reuseaddr_lets_a_server_restart_beside_its_connections(net):
    first, second, third, plain = (net.far() for _ in range(4))
    for each in (first, second, third):
        each.set(SO_REUSEADDR, 1)
    first.bind((net.wildcard, 0))
    name = (net.wildcard, first.port)
    second.bind(name)
    first.listen(1)
    with fails_with("EADDRINUSE"):
        second.listen(1)
    with fails_with("EADDRINUSE"):
        third.bind(name)

    near, far = net.connect(first), first.accept()
    first.close()
    second.close()
    with fails_with("EADDRINUSE"):
        plain.bind(name)
    third.bind(name)
    third.listen(1)
    assert_connected(net.connect(third), third.accept())
    assert_connected(near, far)


@pytest.mark.parametrize("net", ["ipv4", pytest.param("tcp", marks=pytest.mark.soak)], indirect=True)
def test_an_ipv6_socket_serves_ipv4_unless_it_is_v6only(net, node1, node2):
    both, only, mapped = (each.socket(AF_INET6, protocol=net.protocol) for each in (net.server, net.server, net.client))
    both.listen(1)
    near, far = net.connect(both), both.accept()
    assert far.getpeername() == (f"::ffff:{address(node1)}", near.port, 0, 0)
    assert far.getsockname() == (f"::ffff:{address(node2)}", both.port, 0, 0)
    with fails_with("EADDRINUSE"):
        net.far().bind(("0.0.0.0", both.port))

    only.setsockopt(IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    only.listen(1)
    with fails_with("ECONNREFUSED"):
        net.connect(only)
    beside = net.far()
    beside.bind(("0.0.0.0", only.port))
    beside.listen(1)
    mapped.connect((f"::ffff:{address(node2)}", only.port))
    assert beside.accept_from()[1] == (address(node1), mapped.port)
    assert mapped.getsockname()[0] == f"::ffff:{address(node1)}"


def link_local(lab, node):
    """The node's link-local address, and the index of its netdev."""

    def find():
        lines = map(str.split, node.read("/proc/net/if_inet6").splitlines())
        return next((each for each in lines if each[0].startswith("fe80") and each[-1] == lab.fabric.netdev), None)

    digits, index, *_ = node.wait_until(find, "a link-local address")
    return str(ipaddress.IPv6Address(int(digits, 16))), int(index, 16)


@on_both_fabrics
def test_a_link_local_address_needs_its_scope(lab, node2, sockets_on):
    (client, client_scope), (server, server_scope) = (link_local(lab, node) for node in lab.nodes)
    net = Network(lab, AF_INET6)
    listener, near = net.far(), net.near()
    with fails_with("EINVAL"):
        listener.bind((server, 7000))
    with fails_with("EADDRNOTAVAIL"):
        listener.bind((server, 7000, 0, 9999))
    listener.bind((server, 7000, 0, server_scope))
    listener.listen(1)
    with fails_with("EINVAL"):
        near.connect((server, 7000))
    near.connect((server, 7000, 0, client_scope))
    far = listener.accept()
    assert near.getpeername() == (server, 7000, 0, client_scope)
    assert far.getpeername() == (client, near.port, 0, server_scope)
    assert_connected(near, far)

    own = net.far()
    own.connect((server, 7000, 0, server_scope))
    assert_connected(own, listener.accept())

    # On InfiniBand this looks like a GID, but no port has it.
    script = f"ip address %s fe80::77:2/64 dev {lab.fabric.netdev} nodad"
    with changed([node2], script % "add", script % "delete"):
        listener, near = net.listen(), net.near()
        node2.wait_until(lambda: near.connect_ex(("fe80::77:2", listener.port, 0, client_scope)) == 0, "its GID")
        assert_connected(near, listener.accept())
        # Without the address, unloading would wait for this connection's end to be delivered.
        near.abort()
        node2.wait_until(lambda: not table(node2, port=listener.port, state="ESTAB"), "the reset")


@on_both_fabrics
def test_both_ends_on_one_node(lab, node1, sockets_on):
    net = Network(lab, one_node=True)
    for net.family, hosts in ((AF_INET, (address(node1), "127.0.0.1")), (AF_INET6, (address6(node1), "::1"))):
        for host in hosts:
            listener, near = net.far(), net.near()
            listener.bind((host, 7000))
            listener.listen(1)
            near.connect((host, 7000))
            far = listener.accept()
            assert near.getpeername()[:2] == far.getsockname()[:2] == (host, 7000)
            assert far.getpeername()[:2] == (host, near.port)
            assert_connected(near, far)


@on("ipv4")
def test_bad_arguments_are_refused_and_do_no_harm(net):
    listener, fresh = net.listen(), net.near()
    name = sockaddr(net, listener.port)
    for call in ("bind", "connect"):
        with fails_with("EINVAL"):
            fresh.libc(call, name, 7)
        with fails_with("EAFNOSUPPORT"):
            fresh.libc(call, struct.pack("=H", socket.AF_UNIX) + name[2:], len(name))
        with fails_with("EFAULT"):
            fresh.libc(call, 8, len(name))
    for unconnected in (fresh, listener):
        with fails_with("ENOTCONN"):
            unconnected.recv(1)
        with fails_with("EPIPE"):
            unconnected.send(b"x")
    for call, *arguments in (("accept4", 0), ("shutdown", 3), ("setsockopt", IPPROTO_TCP, socket.TCP_NODELAY, b"1")):
        with fails_with("EINVAL"):
            fresh.start(call, *arguments).result()
    with fails_with("ENOPROTOOPT"):
        fresh.setsockopt(IPPROTO_TCP, 999, 1)
    with fails_with("ENOTCONN"):
        fresh.shutdown(SHUT_RDWR)
    with fails_with("EINVAL"):
        listener.ioctl(FIONREAD)
    with fails_with("EISCONN"):
        listener.connect((net.host, listener.port))

    near, far = net.connect(listener), listener.accept()
    with fails_with("EINVAL"):
        near.listen(1)
    with fails_with("EFAULT"):
        near.libc("send", 8, 100, 0)
    near.send(b"kept")
    with fails_with("EFAULT"):
        far.libc("recv", 8, 100, 0)
    assert far.recv(100) == b"kept"


# Connecting and accepting.


@pytest.mark.debug_too
@on("ipv4")
def test_connect_with_and_without_blocking(net):
    listener, refused = net.listen(), (net.host, unused_port(net))
    name = (net.host, listener.port)
    # The first connect has to make the channel.
    near = net.near(SOCK_STREAM | SOCK_NONBLOCK)
    assert near.events() == POLLOUT | POLLHUP
    assert near.connect_ex(name) == errno.EINPROGRESS
    assert (near.wait_for(POLLOUT), near.get(SO_ERROR)) == (POLLOUT, 0)
    assert [near.connect_ex(name), near.connect_ex(name)] == [0, errno.EISCONN]
    near.send(b"before accept")
    near.close()
    assert listener.accept().recv(99, MSG_WAITALL) == b"before accept"

    near = net.near(SOCK_STREAM | SOCK_NONBLOCK)
    assert near.connect_ex(refused) == errno.EINPROGRESS
    assert near.wait_for(POLLOUT) == CLOSED | POLLERR
    assert [near.get(SO_ERROR), near.get(SO_ERROR)] == [errno.ECONNREFUSED, 0]

    near = net.near()
    assert [near.connect_ex(refused), near.connect_ex(name)] == [errno.ECONNREFUSED, 0]
    assert_connected(near, listener.accept())


@pytest.mark.debug_too
@on("ipv6")
def test_accept4_and_the_end_of_a_listener(net):
    listener = net.listen()
    listener.setblocking(False)
    assert (listener.events(), listener.get(socket.SO_ACCEPTCONN)) == (0, 1)
    with fails_with("EAGAIN"):
        listener.accept()
    listener.setblocking(True)
    clients = [net.connect(listener) for _ in range(4)]
    assert listener.wait_for(POLLIN) == POLLIN
    for near, flags in zip(clients, (0, SOCK_NONBLOCK, SOCK_CLOEXEC), strict=False):
        far = listener.accept(flags)
        assert (far.flags(), far.getpeername()[1]) == (flags, near.port)

    name = (net.host, listener.port)
    listener.close()
    with fails_with("ECONNRESET"):
        clients[3].recv(1)
    assert net.near().connect_ex(name) == errno.ECONNREFUSED
    assert_connected(clients[2], far)

    listener = net.listen()
    waiting = listener.start("accept4").blocked("sys_accept")
    listener.shutdown(SHUT_RDWR)
    with fails_with("EINVAL"):
        waiting.result()


# Ending.


@pytest.mark.debug_too
@on("ipv4")
def test_shutdown_ends_one_direction(net):
    near, far = net.pair()
    assert near.events() == far.events() == POLLOUT
    near.send(b"question")
    near.shutdown(SHUT_WR)
    assert near.send_for_sigpipe(0) == (errno.EPIPE, True)
    assert near.send_for_sigpipe(MSG_NOSIGNAL) == (errno.EPIPE, False)
    assert far.wait_for(POLLRDHUP) == POLLIN | POLLOUT | POLLRDHUP
    assert [far.recv(99), far.recv(99), far.recv(99)] == [b"question", b"", b""]
    far.send(b"answer")
    far.shutdown(SHUT_WR)
    assert near.wait_for(POLLRDHUP) == far.events() == CLOSED
    assert [near.recv(99), near.recv(99), near.get(SO_ERROR)] == [b"answer", b"", 0]

    near, far = small_pair(net)
    reader = near.start("recv", 1).blocked("sys_recv")
    near.shutdown(SHUT_RD)
    assert reader.result() == b""
    sent = near.fill()
    writer = near.start("pour", [100_000], 1).blocked("sys_send")
    near.shutdown(SHUT_WR)
    with fails_with("EPIPE"):
        writer.result()
    assert sent <= far.drain() < sent + 100_000


@pytest.mark.debug_too
@on("ipv6")
def test_close_delivers_what_was_sent_and_resets_for_what_was_not_read(net):
    near, far = small_pair(net)
    sent = near.fill()
    near.close()
    assert far.drain() == sent
    far.send(b"to nobody")
    far.wait_for(POLLHUP)
    assert far.send_for_sigpipe(0) == (errno.EPIPE, True)

    near, far = net.pair()
    near.send(b"unread")
    far.wait_for(POLLIN)
    far.close()
    assert near.wait_for(POLLIN) == CLOSED | POLLERR
    with fails_with("ECONNRESET"):
        near.recv(1)
    assert (near.recv(1), near.send_for_sigpipe(0)) == (b"", (errno.EPIPE, True))
    with fails_with("ENOTCONN"):
        near.getpeername()


@on("ipv4")
def test_so_linger(net):
    near, far = net.pair()
    near.abort()
    with fails_with("ECONNRESET"):
        far.recv(1)

    near, far = small_pair(net)
    near.linger(600)
    sent = near.fill()
    closing = near.start("close").blocked("sys_close")
    assert (far.drain(), closing.result()) == (sent, None)

    # When the time is over, the data is still delivered.
    near, far = small_pair(net)
    near.linger(1)
    sent, start = near.fill(), time.monotonic()
    near.close()
    assert time.monotonic() - start > 0.9
    assert far.drain() == sent


# Waiting.


@on("ipv6")
def test_edge_triggered_epoll(net):
    listener = net.listen()
    listener.watch(EPOLLIN)
    for _ in range(2):
        assert listener.edges() == 0
        net.connect(listener)
        assert listener.edges(-1) == EPOLLIN

    near, far = net.pair()
    far.watch(EPOLLIN | EPOLLRDHUP)
    for _ in range(2):
        assert far.edges() == 0
        near.send(b"unread")
        assert far.edges(-1) == EPOLLIN
    near.shutdown(SHUT_WR)
    assert [far.edges(-1), far.edges()] == [EPOLLIN | EPOLLRDHUP, 0]

    near, far = small_pair(net)
    sent = near.fill()
    near.watch(EPOLLOUT)
    assert near.edges() == 0
    reader = far.start("drain_on_edges")
    assert near.edges(-1) == EPOLLOUT
    near.pour_on_edges(sent + MIB)
    near.shutdown(SHUT_WR)
    assert reader.result() == sent + MIB


@on("ipv4")
def test_timeouts_and_signals_end_a_wait(net):
    def times_out(end, option, *call):
        end.set_timeout(option, 0.2)
        start = time.monotonic()
        with fails_with("EAGAIN"):
            end.start(*call).result()
        assert time.monotonic() - start > 0.19

    times_out(net.listen(), SO_RCVTIMEO, "accept4")
    near, far = small_pair(net)
    reader = far.start("recv_once", 1).blocked("sys_recv")
    net.server(f"interrupt({reader.thread})")
    with fails_with("EINTR"):
        reader.result()
    times_out(far, SO_RCVTIMEO, "recv", 1)
    near.send(b"part")
    far.wait_for(POLLIN)
    assert far.recv(99, MSG_WAITALL) == b"part"

    near.set_timeout(SO_SNDTIMEO, 0.2)
    assert 0 < near.send_zeros(MIB) < MIB
    near.fill()
    times_out(near, SO_SNDTIMEO, "send_zeros", 30_000)


# Options.


@on("ipv4")
def test_the_buffer_sizes_bound_what_is_on_its_way(net):
    near, far = small_pair(net)
    assert (near.get(SO_SNDBUF), far.get(SO_RCVBUF)) == (65536, 65536)
    sent = near.fill()
    assert 32768 <= sent <= 3 * 65536
    assert near.events() == 0
    net.client.node.wait_until(lambda: near.ioctl(TIOCOUTQ) + far.ioctl(FIONREAD) == sent, "the queues to add up")
    near.set(SO_SNDBUF, 200_000)
    assert near.events() == POLLOUT
    more = near.fill()
    assert more > sent + 200_000
    assert far.drain(more) == more
    net.client.node.wait_until(lambda: near.ioctl(TIOCOUTQ) == 0, "the send queue to empty")


@on("ipv6")
def test_the_common_tcp_options_are_kept_and_inherited(net):
    traffic_class = (socket.IPPROTO_IP, socket.IP_TOS) if net.family == AF_INET else (IPPROTO_IPV6, socket.IPV6_TCLASS)
    inherited = {
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE): 1,
        (IPPROTO_TCP, socket.TCP_NODELAY): 1,
        (IPPROTO_TCP, socket.TCP_KEEPIDLE): 300,
        (IPPROTO_TCP, socket.TCP_KEEPINTVL): 100,
        (IPPROTO_TCP, socket.TCP_KEEPCNT): 3,
        (IPPROTO_TCP, socket.TCP_USER_TIMEOUT): 90_000,
    }
    others = {(IPPROTO_TCP, socket.TCP_CORK): 1, (IPPROTO_TCP, socket.TCP_QUICKACK): 1, traffic_class: 0x20}
    listener, fresh = net.listen(), net.near()
    for end, options in ((listener, inherited), (fresh, others)):
        for option, value in options.items():
            end.setsockopt(*option, value)
    fresh.setsockopt(IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
    assert fresh.getsockopt(IPPROTO_TCP, socket.TCP_MAXSEG) == 1000
    near, far = net.connect(listener), listener.accept()
    for end, options in ((far, inherited), (fresh, others)):
        assert {option: end.getsockopt(*option) for option in options} == options

    states = [end.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 104)[0] for end in (fresh, listener, near)]
    assert states == [TCP_CLOSE, TCP_LISTEN, TCP_ESTABLISHED]
    kind = [far.get(option) for option in (socket.SO_DOMAIN, socket.SO_TYPE, socket.SO_PROTOCOL)]
    assert kind == [net.family, SOCK_STREAM, net.protocol]


def test_what_is_not_offered_is_refused(lab, sockets_on):
    net = Network(lab)
    near, far = net.pair()
    unsupported = errno.errorcode[errno.EOPNOTSUPP]
    with fails_with(unsupported):
        near.send(b"x", socket.MSG_OOB)
    with fails_with(unsupported):
        net.near().sendto(b"x", socket.MSG_FASTOPEN, (net.host, far.port))
    with fails_with(unsupported):
        near.ring(OP_SEND_ZC, b"x", size=1)
    with pytest.raises(OSError, match=os.strerror(errno.EPROTONOSUPPORT)):
        net.near(socket.SOCK_DGRAM)
    assert_connected(near, far)
    assert (near.get(SO_SNDBUF), far.get(SO_RCVBUF), near.get(socket.SO_PROTOCOL)) == (MIB, MIB, PROTOCOL)


# What the operator sees.


def test_the_table_and_sysfs_show_each_socket_and_channel(lab, node1, node2, sockets_on):
    assert table(node1) == channels(node1) == []
    net = Network(lab, AF_INET6)
    listener = net.listen(SOCK_SEQPACKET, backlog=5)
    near, port = net.connect(listener, SOCK_SEQPACKET), listener.port
    client, server = f"[{address6(node1)}]:{near.port}", f"[{address6(node2)}]:{port}"
    (primary,), (secondary,) = channels(node1), channels(node2)
    numbers = [each.name.rpartition("/")[2] for each in (primary, secondary)]
    assert table(node1) == [Row("seqpacket", "ESTAB", 0, 0, client, server, USER, near.inode(), numbers[0])]
    assert set(table(node2)) == {
        Row("seqpacket", "LISTEN", 1, 5, f"[::]:{port}", "*", USER, listener.inode(), "-"),
        Row("seqpacket", "ESTAB", 0, 0, server, client, USER, 0, numbers[1]),
    }
    assert net.client(f"open({sockets.TABLE!r}, 'rb').readline()").decode() == sockets.HEADER + "\n"
    for channel, role in ((primary, "primary"), (secondary, "secondary")):
        assert [channel.read(name) for name in ("role", "state", "connection_count")] == [role, "connected", "1"]
        assert [sockets.status(channel.node).read(name) for name in ("state", "connection_count")] == ["listening", "1"]
    assert primary.read("peer") == address6(node2)

    net.family = AF_INET
    near, far = net.pair()
    near.send(b"12345")
    near.shutdown(SHUT_WR)
    far.wait_for(POLLRDHUP)
    (row,) = table(node2, inode=far.inode())
    assert (row.type, row.state, row.recv_q, row.peer) == ("stream", "CLOSE-WAIT", 5, f"{address(node1)}:{near.port}")
    node1.wait_until(lambda: table(node1, state="FIN-WAIT-2", send_q=0), "the end to be acknowledged")

    for process in (net.client, net.server):
        process.kill()
    for node in lab.nodes:
        node.wait_until(lambda node=node: not table(node), "the sockets to go")
        sockets.status(node).wait_for("buffer_bytes", "0")
