# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest: makes the same random calls on TCP sockets and on others, and prints how they differ.

    like_tcp.py tandem|tcp|resetting-tcp SEED ROUNDS PATIENCE IPV4 IPV6

The addresses are the node's own. A round starts with new sockets and ends at its first difference. The seed of each
round is one more than that of the last, so one round can be repeated alone. The last line counts the calls' outcomes.

The calls stay away from what differs by design: TIME_WAIT, full windows and backlogs, and connecting to oneself.
They also avoid these accidents of TCP:

- It applies a shutdown that failed to the socket's next connection.
- It copies a listener's options at the handshake instead of at accept.
- A bind that finds its port in use erases the address of the socket's last connection.
- A receive of 0 bytes that times out gives 0 instead of EAGAIN.
"""

import _signal
import _socket as net
import ctypes
import errno
import fcntl
import os
import random
import select
import sys
import time
from collections import Counter
from collections.abc import Callable

PROTOCOLS = {"tandem": 253, "tcp": 6, "resetting-tcp": 6}
USER = 1000
CALLS_PER_ROUND = 40
MOST_SOCKETS = 6
MOST_CONNECTS = 12
"""Fewer than the smallest backlog."""
MOST_BYTES = 8000
"""That one socket sends. They fit in the first receive window."""
PORTS_PER_ROUND = 3
FIRST_EPHEMERAL = 32768
FIONREAD, SIOCOUTQNSD = 0x541B, 0x894B
EVENTS = {name: getattr(select, f"POLL{name}") for name in ("IN", "PRI", "OUT", "ERR", "HUP", "RDHUP")}
ALL_EVENTS = sum(EVENTS.values())
# FIN-WAIT-1 and FIN-WAIT-2 are one state here, because TCP delays the acknowledgement between them.
STATES = "? ESTAB SYN-SENT SYN-RECV FIN-WAIT FIN-WAIT TIME-WAIT CLOSE CLOSE-WAIT LAST-ACK LISTEN CLOSING"
OPTIONS = {
    "SO_REUSEADDR": net.SOL_SOCKET,
    "SO_KEEPALIVE": net.SOL_SOCKET,
    "TCP_KEEPIDLE": net.IPPROTO_TCP,
    "TCP_KEEPCNT": net.IPPROTO_TCP,
    "IPV6_V6ONLY": net.IPPROTO_IPV6,
}
NOT_LOCAL = {net.AF_INET: "192.0.2.99", net.AF_INET6: "2001:db8::99"}
"""Only for bind."""
PATTERN = random.Random(0).randbytes(2 * MOST_BYTES)

libc = ctypes.CDLL(None, use_errno=True)

type Port = int | str
"""One of the round's ports by its index, or "any", "privileged", or the name of a listener."""


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


def outcome(call: Callable[..., object], *arguments: object) -> object:
    try:
        return call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def pack(*numbers: int, size: int = 4) -> bytes:
    return b"".join(number.to_bytes(size, sys.byteorder) for number in numbers)


def ask(socket: net.socket, request: int) -> int:
    return int.from_bytes(fcntl.ioctl(socket.fileno(), request, bytes(4)), sys.byteorder)


def state(socket: net.socket) -> str:
    return STATES.split()[socket.getsockopt(net.IPPROTO_TCP, net.TCP_INFO, 1)[0]]


def flags(names: str) -> int:
    return sum(getattr(net, f"MSG_{name}") for name in names.split())


class World:
    """The sockets of one protocol, by name. Each call returns what must be the same in the other world."""

    def __init__(self, kind: str, first_port: int) -> None:
        self.kind, self._first_port = kind, first_port
        self.sockets: dict[str, net.socket] = {}
        self._edges = select.epoll()
        self._woken: set[int] = set()

    def end(self) -> None:
        for name in list(self.sockets):
            self.linger(name, 1, 0)
            self.close(name)
        self._edges.close()

    def _add(self, name: str, socket: net.socket) -> None:
        self.sockets[name] = socket
        self._edges.register(socket, ALL_EVENTS | select.EPOLLET)

    def _address(self, host: str, port: Port) -> bytes:
        if isinstance(port, int):
            number = self._first_port + port
        elif port in self.sockets:
            number = self.sockets[port].getsockname()[1]
        else:
            number = {"any": 0, "privileged": 80}[port]
        if ":" in host:
            start = pack(net.AF_INET6, size=2) + number.to_bytes(2)
            return start + bytes(4) + net.inet_pton(net.AF_INET6, host) + bytes(4)
        return pack(net.AF_INET, size=2) + number.to_bytes(2) + net.inet_aton(host) + bytes(8)

    def _name(self, address: tuple) -> tuple[str, Port]:
        host, port = address[:2]
        return host, "none" if not port else "ephemeral" if port >= FIRST_EPHEMERAL else port - self._first_port

    # Observations. They change nothing.

    def observe(self, name: str) -> dict[str, object]:
        socket, poll = self.sockets[name], select.poll()
        poll.register(socket, ALL_EVENTS)
        mask = sum(events for _, events in poll.poll(0))
        return {
            "state": state(socket),
            "poll": [event for event, bit in EVENTS.items() if mask & bit],
            "FIONREAD": outcome(ask, socket, FIONREAD),
            "getsockname": self._name(socket.getsockname()),
            "getpeername": outcome(lambda: self._name(socket.getpeername())),
        }

    def was_woken(self, name: str) -> bool:
        """Whether edge-triggered epoll has reported the socket since `forget_edges`."""
        self._woken.update(fd for fd, _ in self._edges.poll(0, 2 * MOST_SOCKETS))
        return self.sockets[name].fileno() in self._woken

    def forget_edges(self) -> None:
        self._edges.poll(0, 2 * MOST_SOCKETS)
        self._woken.clear()

    def is_sending(self) -> bool:
        """Whether data or a connection request is still on its way."""
        sending = (socket for socket in self.sockets.values() if state(socket) not in ("CLOSE", "LISTEN"))
        return any(state(socket) == "SYN-SENT" or ask(socket, SIOCOUTQNSD) for socket in sending)

    # Calls.

    def socket(self, name: str, family: int) -> None:
        socket = net.socket(family, net.SOCK_STREAM, PROTOCOLS[self.kind])
        socket.setsockopt(net.IPPROTO_TCP, net.TCP_NODELAY, 1)
        # All that was sent has arrived before a call, so waiting for more is in vain.
        socket.setsockopt(net.SOL_SOCKET, net.SO_RCVTIMEO, pack(0, 1, size=8))
        socket.setsockopt(net.SOL_SOCKET, net.SO_SNDTIMEO, pack(10, 0, size=8))
        self._add(name, socket)

    def bind(self, name: str, host: str, port: Port, length: int | None = None) -> int:
        address = self._address(host, port)
        return checked(libc.bind(self.sockets[name].fileno(), address, length or len(address)))

    def connect(self, name: str, host: str, port: Port, length: int | None = None) -> int:
        socket, address = self.sockets[name], self._address(host, port)
        return checked(libc.connect(socket.fileno(), address, length or len(address)))

    def disconnect(self, name: str) -> int:
        return checked(libc.connect(self.sockets[name].fileno(), pack(net.AF_UNSPEC, size=16), 16))

    def listen(self, name: str, backlog: int) -> None:
        self.sockets[name].listen(backlog)

    def accept(self, name: str, new_name: str) -> tuple[str, Port]:
        listener = self.sockets[name]
        fd, address = listener._accept()
        self._add(new_name, net.socket(listener.family, listener.type, listener.proto, fd))
        return self._name(address)

    def send(self, name: str, start: int, sizes: list[int], how: str) -> int:
        pieces = [PATTERN[start + index : start + index + size] for index, size in enumerate(sizes)]
        return self.sockets[name].sendmsg(pieces, [], flags(how))

    def write(self, name: str, start: int, size: int) -> int:
        return os.write(self.sockets[name].fileno(), PATTERN[start : start + size])

    def recv(self, name: str, sizes: list[int], how: str) -> tuple[object, ...]:
        buffers = [bytearray(size) for size in sizes]
        count, *rest = self.sockets[name].recvmsg_into(buffers, 0, flags(how))
        return count, b"".join(buffers)[:count], *rest

    def read(self, name: str, size: int) -> bytes:
        return os.read(self.sockets[name].fileno(), size)

    def send_from_null(self, name: str) -> int:
        return checked(libc.send(self.sockets[name].fileno(), None, ctypes.c_size_t(10), 0))

    def recv_into_null(self, name: str) -> int:
        return checked(libc.recv(self.sockets[name].fileno(), None, ctypes.c_size_t(10), 0))

    def shutdown(self, name: str, how: str) -> None:
        self.sockets[name].shutdown(getattr(net, how, 3))

    def close(self, name: str) -> None:
        if self.kind == "resetting-tcp":
            self.linger(name, 1, 0)
        self.sockets.pop(name).close()

    def linger(self, name: str, on: int, seconds: int) -> None:
        self.sockets[name].setsockopt(net.SOL_SOCKET, net.SO_LINGER, pack(on, seconds))

    def setblocking(self, name: str, blocks: bool) -> None:
        self.sockets[name].setblocking(blocks)

    def setsockopt(self, name: str, option: str, value: int) -> None:
        self.sockets[name].setsockopt(OPTIONS[option], getattr(net, option), value)

    def getsockopt(self, name: str, option: str) -> object:
        value = self.sockets[name].getsockopt(OPTIONS.get(option, net.SOL_SOCKET), getattr(net, option))
        return errno.errorcode.get(value, value) if option == "SO_ERROR" else value


class Difference(Exception):
    """Its arguments are a title, which is the same for differences of one kind, and the details."""


class Round:
    """Chooses each call by the state of the TCP sockets, and makes it in both worlds."""

    def __init__(self, seed: int, tcp: World, other: World, patience: float, own: list[str]) -> None:
        self._chance, self._tcp, self._other, self._patience = random.Random(seed), tcp, other, patience
        ipv4, ipv6 = own
        # A round has one IPv6 address, because TCP does not answer ::1 from another.
        ipv6 = self._pick(ipv6, ipv6, "::1")
        self._hosts = {
            net.AF_INET: [ipv4, ipv4, "127.0.0.1"],
            net.AF_INET6: [ipv6, ipv6, ipv6, f"::ffff:{ipv4}"],
        }
        self._family = self._chance.choice(list(self._hosts))
        self._seen: dict[str, dict] = {}
        self._sent: Counter[str] = Counter()
        self._names = (f"s{number}" for number in range(1000))
        self._connects = 0
        self._destinations: dict[str, str] = {}
        self._shut_in_vain: set[str] = set()
        self._spent_ports: set[Port] = set()
        """TCP may hold these in TIME_WAIT."""
        self.trace: list[str] = []
        self.outcomes: Counter[str] = Counter()

    def _call(self, call: str, name: str, *arguments: object) -> None:
        before, results = self._seen.get(name, {}).get("state", "new"), []
        for world in (self._tcp, self._other):
            world.forget_edges()
            result = outcome(getattr(world, call), name, *arguments)
            results.append(f"{result}+SIGPIPE" if _signal.sigtimedwait([_signal.SIGPIPE], 0) else result)
        expected, found = results
        self.trace.append(f"{call}({', '.join([name, *map(repr, arguments)])}) = {expected!r:.60}")
        kind, found_kind = (each if isinstance(each, str) else "ok" for each in results)
        if expected != found:
            title = f"{call} in {before}: {kind} / {found_kind}"
            raise Difference(title, f"TCP gave {expected!r:.200}, and {self._other.kind} gave {found!r:.200}")
        self.outcomes[f"{call}:{kind}"] += 1
        self._settle(f"after {call} in {before}")

    def _unlike(self, seen: dict[str, dict]) -> tuple[str, str] | None:
        """Fills `seen` with what TCP shows, and returns the first thing that the other world shows otherwise."""
        for name in self._tcp.sockets:
            found, expected = self._other.observe(name), self._tcp.observe(name)
            seen[name] = expected
            if keys := [key for key in expected if expected[key] != found[key]]:
                both = (", ".join(f"{key} {each[key]}" for key in keys) for each in (expected, found))
                details = f"{name} has {next(both)} with TCP, and {next(both)} with {self._other.kind}"
                return f"{' and '.join(keys)} in {expected['state']}", details
            # An edge too many is harmless, but a program would sleep for ever without this one.
            has_gained = name in self._seen and set(expected["poll"]) - set(self._seen[name]["poll"])
            if has_gained and self._tcp.was_woken(name) and not self._other.was_woken(name):
                return f"no edge in {expected['state']}", f"EPOLLET did not report {name}: {expected['poll']}"
        return None

    def _settle(self, when: str) -> None:
        deadline, seen = time.monotonic() + self._patience, {}
        while True:
            is_late, is_sending = time.monotonic() > deadline, self._tcp.is_sending()
            if not (unlike := self._unlike(seen)) and not is_sending:
                break
            if is_late:
                title, details = unlike or ("TCP is stuck", "TCP did not finish sending")
                raise Difference(f"{title}, {when}", details)
            time.sleep(0.001)
        for name, old in self._seen.items():
            if old["state"] == "ESTAB" and seen.get(name, {}).get("state") != "ESTAB":
                self._spent_ports |= {old["getsockname"][1], old["getpeername"][1]} - {"ephemeral"}
            if old["state"] == "ESTAB":
                self._destinations.setdefault(name, old["getpeername"][0])
        self._seen = seen

    def _new_socket(self) -> str:
        name = next(self._names)
        self._call("socket", name, self._family if self._chance.random() < 0.85 else self._pick(*self._hosts))
        return name

    def _pick[T](self, *choices: T) -> T:
        return self._chance.choice(choices)

    def _some(self, *names: str) -> str:
        return " ".join(name for name in names if self._chance.random() < 0.25)

    def _host(self, name: str) -> str:
        family = self._tcp.sockets[name].family if self._chance.random() < 0.95 else self._pick(*self._hosts)
        return self._pick(*self._hosts[family])

    def _destination(self, name: str) -> str:
        """A socket keeps its first one, because TCP keeps parts of an earlier attempt's route."""
        return self._destinations.setdefault(name, self._host(name))

    def _length(self) -> list[int]:
        return [self._pick(1, 8, 15, 129)] if self._chance.random() < 0.05 else []

    def _wildcard(self, name: str) -> str:
        return "::" if self._tcp.sockets[name].family == net.AF_INET6 else "0.0.0.0"

    def _bind(self, name: str) -> None:
        hosts = [self._wildcard(name), self._host(name)] * 5 + [NOT_LOCAL[self._tcp.sockets[name].family]]
        ports = [port for port in range(PORTS_PER_ROUND) if port not in self._spent_ports] * 3
        if self._seen[name]["state"] == "CLOSE" and self._seen[name]["getsockname"][0] != self._wildcard(name):
            ports = []
        self._call("bind", name, self._pick(*hosts), self._pick("any", "any", "privileged", *ports), *self._length())

    def _is_spent(self, name: str) -> bool:
        return name in self._shut_in_vain or self._seen[name]["getsockname"][1] in self._spent_ports

    def _connect(self, name: str) -> None:
        own_port = self._seen[name]["getsockname"][1]
        listeners = [other for other, seen in self._seen.items() if seen["state"] == "LISTEN"]
        port = self._pick(*listeners * 6, *range(PORTS_PER_ROUND))
        is_own = own_port == (self._seen[port]["getsockname"][1] if port in listeners else port) != "ephemeral"
        may_start = self._seen[name]["state"] == "CLOSE"
        if self._connects < MOST_CONNECTS and not (may_start and (is_own or self._is_spent(name))):
            self._connects += 1
            self._call("connect", name, self._destination(name), port, *self._length())

    def _listen(self, name: str) -> None:
        if not self._is_spent(name):
            self._call("listen", name, self._pick(16, 128, 1 << 20))

    def _accept(self, name: str) -> None:
        if len(self._seen) < MOST_SOCKETS:
            self._call("accept", name, next(self._names))

    def _sizes(self) -> list[int]:
        return [self._pick(0, 1, 2, 7, 64, 100, 1000, 2500) for _ in range(self._pick(1, 1, 1, 2, 3))]

    def _send(self, name: str) -> None:
        sizes, start = self._sizes(), self._chance.randrange(MOST_BYTES)
        if self._sent[name] + sum(sizes) > MOST_BYTES:
            return
        self._sent[name] += sum(sizes)
        if self._chance.random() < 0.2:
            self._call("write", name, start, sum(sizes))
        else:
            self._call("send", name, start, sizes, self._some("DONTWAIT", "NOSIGNAL"))

    def _recv(self, name: str) -> None:
        sizes, how = self._sizes(), self._some("DONTWAIT", "PEEK", "WAITALL", "TRUNC")
        if self._chance.random() < 0.2:
            self._call("read", name, sum(sizes))
        else:
            self._call("recv", name, sizes, how if sum(sizes) or "DONTWAIT" in how else f"DONTWAIT {how}")

    def _shutdown(self, name: str) -> None:
        if self._seen[name]["state"] == "CLOSE":
            self._shut_in_vain.add(name)
        self._call("shutdown", name, self._pick(*["SHUT_WR"] * 4, "SHUT_RD", "SHUT_RDWR", "neither"))

    def _configure(self, call: str, name: str, *arguments: object) -> None:
        if self._seen[name]["state"] != "LISTEN" or not self._seen[name]["poll"]:
            self._call(call, name, *arguments)

    def _step(self) -> None:
        if not self._seen or (len(self._seen) < MOST_SOCKETS - 1 and self._chance.random() < 0.08):
            self._new_socket()
            return
        name, pick, call, configure = self._pick(*self._seen), self._pick, self._call, self._configure
        now = self._seen[name]["state"]
        is_fresh = now == "CLOSE" and "RDHUP" not in self._seen[name]["poll"]
        carries = not is_fresh and now != "LISTEN"
        # Every call is made in every state, but mostly where it does something.
        weights = {
            self._bind: 10 if is_fresh else 1,
            self._connect: 20 if is_fresh else 2,
            self._listen: 4 if is_fresh else 1,
            self._accept: 30 if now == "LISTEN" else 1,
            self._send: 14 if carries else 2,
            self._recv: 14 if carries else 2,
            lambda name: call(pick("send_from_null", "recv_into_null"), name): 1,
            self._shutdown: 1 if is_fresh else 4,
            lambda name: call("close", name): 3,
            lambda name: call("disconnect", name): 0.5,
            lambda name: configure("linger", name, *pick((1, 0), (1, 0), (1, 5), (0, 0))): 2,
            lambda name: call("setblocking", name, pick(False, False, True)): 5 if is_fresh else 1,
            lambda name: configure("setsockopt", name, pick(*OPTIONS), pick(0, 1, 1, 100, -1)): 2,
            lambda name: configure("setsockopt", name, "SO_REUSEADDR", 1): 4 if is_fresh else 0,
            lambda name: call("getsockopt", name, pick("SO_ACCEPTCONN", "SO_TYPE", *OPTIONS)): 2,
            lambda name: call("getsockopt", name, "SO_ERROR"): 2,
        }
        self._chance.choices(list(weights), list(weights.values()))[0](name)

    def _make_pair(self) -> None:
        listener, client = self._new_socket(), self._new_socket()
        self._call("setsockopt", listener, "SO_REUSEADDR", self._pick(0, 1))
        self._call("bind", listener, self._wildcard(listener), self._pick(0, "any"))
        self._listen(listener)
        self._call("setblocking", client, self._pick(False, True))
        self._call("connect", client, self._destination(client), listener)
        if self._chance.random() < 0.8:
            self._accept(listener)

    def play(self) -> None:
        if self._chance.random() < 0.8:
            self._make_pair()
        while len(self.trace) < CALLS_PER_ROUND:
            self._step()


def main(kind: str, seed: str, rounds: str, patience: str, *own: str) -> None:
    os.setuid(USER)
    # On one CPU, TCP's loopback has done its work by the time that the sockets are observed.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGPIPE])
    outcomes: Counter[str] = Counter()
    titles: set[str] = set()
    for number in range(int(seed), int(seed) + int(rounds)):
        # Ports come round again only after TIME_WAIT is over. Each kind has its own, for the same reason.
        first_port = 2000 + 10000 * list(PROTOCOLS).index(kind) + number % 1600 * 2 * PORTS_PER_ROUND
        worlds = World("tcp", first_port), World(kind, first_port + PORTS_PER_ROUND)
        game = Round(number, *worlds, float(patience), list(own))
        try:
            game.play()
        except Difference as difference:
            title, details = difference.args
            if title not in titles:
                print(f"Seed {number} differs: {title}", *game.trace, details, sep="\n    ", flush=True)
            titles.add(title)
        outcomes += game.outcomes
        for world in worlds:
            world.end()
    print(dict(sorted(outcomes.items())))


main(*sys.argv[1:])
