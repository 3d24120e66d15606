# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest, inside channel_user.py, and adds the calls on sockets. socket_user.py loads it.

It uses that program's `libc`, `poll`, `untouched`, `stopping` and `PATTERN`.
"""
# ruff: noqa: F821

import _signal
import _socket
import ctypes
import fcntl
import os
import select
import sys

PERIOD = 4093
RLIMIT_NOFILE = 7
OP_PROVIDE_BUFFERS, ENTER_GETEVENTS, SQE_BUFFER_SELECT = 31, 1, 32
opened = {}


def pattern(offset, size):
    return PATTERN[offset % PERIOD :][:size]


def words(*values):
    return (ctypes.c_uint64 * len(values))(*values)


def become(user):
    libc("setrlimit", RLIMIT_NOFILE, words(1 << 17, 1 << 17))
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def keep(socket):
    opened[socket.fileno()] = socket
    return socket.fileno()


def create(*arguments):
    return keep(Socket(*arguments))


def connect_many(count, family, protocol, address):
    """Connect up to `count` new sockets. Return their descriptors, and the errno that ended it or 0."""
    made = []
    try:
        while len(made) < count:
            socket = Socket(family, _socket.SOCK_STREAM, protocol)
            socket.connect(address)
            made.append(keep(socket))
    except OSError as error:
        return made, error.errno
    return made, 0


class Ring:
    """An io_uring for one thread. The kernel cancels a request when the thread that submitted it ends."""

    def __enter__(self):
        parameters = (ctypes.c_uint32 * 30)()
        self.fd = libc("syscall", 425, 8, parameters)
        self.maps = [libc("mmap", 0, 4096, 3, 1, self.fd, offset) for offset in (0, 0x10000000)]
        self.words = (ctypes.c_uint32 * 1024).from_address(self.maps[0])
        self.entries = (ctypes.c_uint64 * 64).from_address(self.maps[1])
        self.submitted, self.order, self.completed, self.results = (parameters[at] // 4 for at in (11, 16, 21, 25))
        return self

    def __exit__(self, *_):
        for address in self.maps:
            libc("munmap", address, 4096)
        os.close(self.fd)

    def submit(self, opcode, fd, address=0, size=0, offset=0, flags=0, ioprio=0, sqe_flags=0):
        index = self.words[self.submitted]
        first = opcode | sqe_flags << 8 | ioprio << 16 | fd << 32
        self.entries[index * 8 : index * 8 + 4] = first, offset, address, size | flags << 32
        self.words[self.order + index], self.words[self.submitted] = index, index + 1
        libc("syscall", 426, self.fd, 1, 0, 0, 0, 0)

    def result(self, index):
        """Wait for that completion."""
        while self.words[self.completed] <= index:
            libc("syscall", 426, self.fd, 0, index + 1, ENTER_GETEVENTS, 0, 0)
        value = ctypes.c_int(self.words[self.results + 4 * index + 2]).value
        if value < 0:
            raise OSError(-value, "io_uring")
        return value


class Socket(_socket.socket):
    """`sent` and `received` are its places in the pattern."""

    sent = received = 0

    def accept4(self, flags=0):
        return keep(Socket(fileno=libc("accept4", self.fileno(), 0, 0, flags)))

    def accept_from(self):
        fd, address = self._accept()
        return keep(Socket(fileno=fd)), address

    def accept_many(self, count):
        return [self.accept4() for _ in range(count)]

    def flags(self):
        """O_NONBLOCK and O_CLOEXEC."""
        return os.O_NONBLOCK * (not os.get_blocking(self.fileno())) | os.O_CLOEXEC * (
            not os.get_inheritable(self.fileno())
        )

    def inode(self):
        return os.fstat(self.fileno()).st_ino

    def ioctl(self, request):
        return int.from_bytes(fcntl.ioctl(self, request, bytes(4)), sys.byteorder)

    def libc(self, name, *arguments):
        return libc(name, self.fileno(), *arguments)

    def recv_once(self, size):
        """Unlike `recv`, this does not try again after a signal."""
        return self.libc("recv", untouched(size), size, 0)

    def send_zeros(self, size, flags=0):
        return self.send(bytes(size), flags)

    def send_for_sigpipe(self, flags):
        """Return the errno of a send, and whether it raised SIGPIPE."""
        _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGPIPE])
        try:
            self.send(b"x", flags)
        except OSError as error:
            return error.errno, _signal.sigtimedwait([_signal.SIGPIPE], 0) is not None

    # Events.

    def poll(self, events, timeout=0):
        return poll(self, events, timeout)

    def watch(self, events):
        self.epoll = select.epoll()
        self.epoll.register(self, events | select.EPOLLET)

    def edges(self, timeout=0):
        return sum(events for _, events in self.epoll.poll(timeout))

    # The pattern.

    def pour(self, sizes, count=None, flags=0):
        """Send `count` pieces of these sizes in turn, by default until `stop`. Return the bytes sent so far."""
        number = 0
        while number != count and not (count is None and stopping):
            self.sendall(pattern(self.sent, size := sizes[number % len(sizes)]), flags)
            self.sent, number = self.sent + size, number + 1
        return self.sent

    def pour_and_end(self, sizes, count=None):
        self.pour(sizes, count)
        self.shutdown(_socket.SHUT_WR)
        return self.sent

    def fill(self, size=30_000):
        """Send until there has been no room for 0.3 s. Return the bytes sent so far."""
        while True:
            try:
                self.sent += self.send(pattern(self.sent, size), _socket.MSG_DONTWAIT)
            except BlockingIOError:
                if not self.poll(select.POLLOUT, 300):
                    return self.sent

    def verify(self, data):
        assert PATTERN.obj.startswith(data, self.received % PERIOD), f"wrong data after {self.received} bytes"
        self.received += len(data)
        return len(data)

    def drain(self, until=None, sizes=None):
        """Verify the pattern up to the end, or to the place `until`. Messages must have the `sizes` in turn."""
        number, buffer = 0, memoryview(bytearray(max(sizes or [1 << 16]) + 1))
        while self.received != until and (size := self.recv_into(buffer)):
            assert not sizes or size == sizes[number % len(sizes)], f"message {number} has {size} bytes"
            self.verify(buffer[:size])
            number += 1
        return self.received

    def drain_on_edges(self):
        """Like `drain`, but it sleeps only in epoll, so a lost event makes it hang."""
        self.watch(select.EPOLLIN)
        while self.edges(-1):
            try:
                while self.verify(self.recv(5000, _socket.MSG_DONTWAIT)):
                    pass
                return self.received
            except BlockingIOError:
                pass

    def pour_on_edges(self, total):
        self.watch(select.EPOLLOUT)
        while self.sent < total:
            try:
                self.sent += self.send(pattern(self.sent, min(total - self.sent, 50_000)), _socket.MSG_DONTWAIT)
            except BlockingIOError:
                self.edges(-1)

    def receive_all(self, size):
        return self.verify(self.recv(size, _socket.MSG_WAITALL))

    def progress(self):
        return self.received

    # Several messages in one call.

    def _mmsg(self, name, buffers, *arguments):
        vectors = [words(ctypes.addressof(buffer), len(buffer)) for buffer in buffers]
        headers = words(*(word for each in vectors for word in (0, 0, ctypes.addressof(each), 1, 0, 0, 0, 0)))
        count = self.libc(name, headers, len(buffers), *arguments)
        return [buffers[index].raw[: headers[8 * index + 7]] for index in range(count)]

    def sendmmsg(self, messages):
        return self._mmsg("sendmmsg", [ctypes.create_string_buffer(each, len(each)) for each in messages], 0)

    def recvmmsg(self, sizes, flags):
        return self._mmsg("recvmmsg", [ctypes.create_string_buffer(size) for size in sizes], flags, 0)

    # Files and pipes.

    def sendfile(self, size):
        with open(os.open("/tmp", os.O_TMPFILE | os.O_RDWR), "wb", buffering=0) as file:
            file.write(b"skipped" + pattern(self.sent, size))
            offset = len(b"skipped")
            while done := os.sendfile(self.fileno(), file.fileno(), offset, size):
                offset, self.sent = offset + done, self.sent + done
        return self.sent

    def splice_back(self):
        """Send back all that arrives, through a pipe."""
        output, sink = os.pipe()
        while size := os.splice(self.fileno(), sink, 1 << 16):
            while size:
                size -= os.splice(output, self.fileno(), size)
        self.shutdown(_socket.SHUT_WR)

    def splice_once(self):
        return os.splice(self.fileno(), os.pipe()[1], 100)

    # io_uring.

    def ring(self, opcode, data=b"", **fields):
        """Make one request with a buffer that holds `data`. Return its result and the buffer."""
        buffer = ctypes.create_string_buffer(data, len(data))
        with Ring() as ring:
            ring.submit(opcode, self.fileno(), ctypes.addressof(buffer) if data else 0, **fields)
            return ring.result(0), buffer.raw

    def ring_accept(self, opcode, count):
        """One multishot request."""
        with Ring() as ring:
            ring.submit(opcode, self.fileno(), ioprio=1)
            return [keep(Socket(fileno=ring.result(index))) for index in range(count)]

    def ring_receive(self, opcode, size):
        """One multishot request with buffers of that size. Return what came before the end."""
        buffers, pieces = ctypes.create_string_buffer(12 * size), []
        with Ring() as ring:
            ring.submit(OP_PROVIDE_BUFFERS, 12, ctypes.addressof(buffers), size)
            ring.submit(opcode, self.fileno(), ioprio=2, sqe_flags=SQE_BUFFER_SELECT)
            while length := ring.result(len(pieces) + 1):
                pieces.append(buffers.raw[len(pieces) * size :][:length])
        return b"".join(pieces)
