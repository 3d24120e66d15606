# SPDX-License-Identifier: GPL-2.0
"""Processes of an ordinary user that make socket calls for a test.

near, far = Network(lab).pair()
near.send(b"hello")
assert far.recv(100) == b"hello"
"""

import functools
import marshal
import select
import struct
from collections.abc import Callable
from pathlib import Path
from socket import AF_INET, AF_INET6, SO_LINGER, SOCK_SEQPACKET, SOCK_STREAM, SOL_SOCKET
from typing import Any

import pytest
from channel import MIXED_SIZES, Call, User
from sockets import PROTOCOL, USER, address, address6

from tandem_lab import Lab, Node
from tandem_lab.waiting import in_parallel

CALLS = Path(__file__).parent / "programs/socket_calls.py"
ALL_EVENTS = select.POLLIN | select.POLLOUT | select.POLLRDHUP | select.POLLPRI

INFINIBAND = pytest.mark.lab(fabric="ib", cables=2)
"""The lab that other tests need anyway."""
on_both_fabrics = pytest.mark.parametrize(
    "fabric", ["roce", pytest.param("ib", marks=[INFINIBAND, pytest.mark.debug_soak])]
)


@functools.cache
def compiled_calls() -> bytes:
    """Compiling is slow under emulation."""
    return marshal.dumps(compile(CALLS.read_text(), CALLS, "exec"))


def literal(value: object) -> str:
    """The `socket` module's constants are enums, which the guest does not know."""
    return repr(int(value) if isinstance(value, int) else value)


class Socket:
    """A socket in a `Process`. It has the methods of the class `Socket` in programs/socket_calls.py."""

    def __init__(self, process: "Process", fd: int) -> None:
        self.process, self.fd = process, fd

    def start(self, method: str, *arguments: object, **named: object) -> Call:
        words = [*map(literal, arguments), *(f"{key}={literal(value)}" for key, value in named.items())]
        return self.process.start(f"opened[{self.fd}].{method}({', '.join(words)})")

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments, **named: self.start(method, *arguments, **named).result()

    def accept(self, flags: int = 0) -> "Socket":
        return Socket(self.process, self.accept4(flags))

    @property
    def port(self) -> int:
        return self.getsockname()[1]

    def set(self, option: int, value: int | bytes) -> None:
        self.setsockopt(SOL_SOCKET, option, value)

    def get(self, option: int) -> int:
        return self.getsockopt(SOL_SOCKET, option)

    def set_timeout(self, option: int, seconds: float) -> None:
        self.set(option, struct.pack("ll", int(seconds), int(seconds % 1 * 1e6)))

    def linger(self, seconds: int) -> None:
        self.set(SO_LINGER, struct.pack("ii", 1, seconds))

    def abort(self) -> None:
        self.linger(0)
        self.close()

    def events(self) -> int:
        return self.poll(ALL_EVENTS)

    def wait_for(self, event: int) -> int:
        """Sleep in poll until the event, an error or a hang-up. Return all events."""
        self.poll(event, -1)
        return self.events()


class Process(User):
    """A `User` that has the calls on sockets, and by default no privileges."""

    def __init__(self, node: Node, user: int = USER) -> None:
        super().__init__(node)
        node.write("/tmp/socket_calls", compiled_calls())
        code = "sys.modules['marshal'].loads(open('/tmp/socket_calls', 'rb').read())"
        self(f"exec({code}, globals()), become({user})")

    def socket(self, family: int = AF_INET, kind: int = SOCK_STREAM, protocol: int = PROTOCOL) -> Socket:
        return Socket(self, self(f"create({int(family)}, {int(kind)}, {protocol})"))


class Network:
    """A client's process on node 1, and a server's on node 2 unless `one_node`. `host` is the server's address."""

    def __init__(self, lab: Lab, family: int = AF_INET, protocol: int = PROTOCOL, one_node: bool = False) -> None:
        self.family, self.protocol = family, protocol
        self.client, self.server = [Process(lab.nodes[0])] * 2 if one_node else in_parallel(Process, lab.nodes)

    def address(self, process: Process) -> str:
        return (address if self.family == AF_INET else address6)(process.node)

    @property
    def host(self) -> str:
        return self.address(self.server)

    @property
    def wildcard(self) -> str:
        return "0.0.0.0" if self.family == AF_INET else "::"

    def near(self, kind: int = SOCK_STREAM) -> Socket:
        """A new socket of the client."""
        return self.client.socket(self.family, kind, self.protocol)

    def far(self, kind: int = SOCK_STREAM) -> Socket:
        """A new socket of the server."""
        return self.server.socket(self.family, kind, self.protocol)

    def listen(self, kind: int = SOCK_STREAM, backlog: int = 16) -> Socket:
        """A listener on the wildcard address and a free port."""
        listener = self.far(kind)
        listener.listen(backlog)
        return listener

    def connect(self, listener: Socket, kind: int = SOCK_STREAM) -> Socket:
        near = self.near(kind)
        near.connect((self.host, listener.port))
        return near

    def pair(self, kind: int = SOCK_STREAM) -> tuple[Socket, Socket]:
        """The client's and the server's end of a new connection."""
        listener = self.listen(kind)
        return self.connect(listener, kind), listener.accept()

    def connect_many(self, count: int, listener: Socket, host: str | None = None) -> Call:
        """Its result is the descriptors, and the errno that stopped it short or 0."""
        target = (host or self.host, listener.port)
        return self.client.start(f"connect_many({count}, {int(self.family)}, {self.protocol}, {target})")


def assert_connected(near: Socket, far: Socket) -> None:
    for sender, receiver in ((near, far), (far, near)):
        sender.send(b"through")
        assert receiver.recv(100) == b"through"


class Traffic:
    """Verified data flows both ways on a stream over IPv4 and on a SEQPACKET socket over IPv6."""

    def __init__(self, lab: Lab, sizes: tuple[int, ...] = MIXED_SIZES, count: int | None = None) -> None:
        self.network = network = Network(lab)
        stream = network.pair()
        network.family = AF_INET6
        packets = network.pair(SOCK_SEQPACKET)
        self.ends = [*stream, *packets]
        self._readers = [end.start("drain", sizes=sizes if end in packets else None) for end in self.ends]
        self._writers = [end.start("pour_and_end", sizes, count) for end in (*stream[::-1], *packets[::-1])]

    def assert_running(self) -> None:
        assert not any(outcomes := [call.outcome for call in self._readers + self._writers]), outcomes

    def wait_for_progress(self) -> None:
        """Wait until every reader has got more."""
        for end, before in [(end, end.progress()) for end in self.ends]:
            end.process.node.wait_until(
                lambda end=end, before=before: self.assert_running() or end.progress() > before, "more data"
            )

    def finish(self) -> list[int]:
        """Each reader must get all that was sent, and then a clean end. Return the numbers of bytes."""
        for process in (self.network.client, self.network.server):
            process("stop()")
        sent = [call.result() for call in self._writers]
        assert [call.result() for call in self._readers] == sent and all(sent)
        return sent
