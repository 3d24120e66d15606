# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest: evaluates the expressions that channel.py writes to a FIFO, each in a thread of its own.

It prints `(request, "started", thread)`, and then `(request, "done", value)` or `(request, "error", errno)`.
Importing is slow under emulation, so it imports only what is built in or what the agent has imported already.
"""

import _signal
import _thread
import ctypes
import fcntl
import os
import select
import sys
import time

MIB = 1 << 20
FIONREAD = 0x541B
SYS_TGKILL, SYS_USERFAULTFD = {"x86_64": (234, 323), "aarch64": (131, 282)}[os.uname().machine]
# Its period is a prime, so data that is shifted by whole words or frames differs.
PATTERN = memoryview(bytes(index * index % 65521 % 251 for index in range(4093)) * (MIB // 4093 + 2))
stopping = []


def message(number, sizes):
    """A message starts with its number, truncated if need be. The other bytes depend on the number."""
    size, start = sizes[number % len(sizes)], number % 4093
    return number.to_bytes(8, "little")[:size] + PATTERN[start : start + max(size - 8, 0)]


def send(fd, sizes, count=None):
    """Write numbered messages, by default until `stop`. Then close, and return how many there were."""
    number = 0
    while number != count and not (count is None and stopping):
        data = message(number, sizes)
        assert os.write(fd, data) == len(data)
        number += 1
    os.close(fd)
    return number


def stop():
    stopping.append(True)


def receive(fd, sizes, pause=0):
    """Verify what `send` wrote, up to the end mark. Return how many messages there were."""
    number, buffer = 0, bytearray(max(sizes) + 1)
    while size := os.readv(fd, [buffer]):
        assert buffer[:size] == message(number, sizes), f"message {number}: {size} bytes, {bytes(buffer[:16])}"
        number += 1
        if pause:
            time.sleep(pause)
    return number


def fill(fd, sizes):
    """Write numbered messages to a non-blocking file until it refuses one; return how many it took."""
    number = 0
    try:
        while True:
            os.write(fd, message(number, sizes))
            number += 1
    except BlockingIOError:
        return number


def poll(fd, events=select.POLLIN | select.POLLOUT, timeout=0):
    poller = select.poll()
    poller.register(fd, events)
    return sum(found for _, found in poller.poll(timeout))


def fionread(fd):
    return int.from_bytes(fcntl.ioctl(fd, FIONREAD, bytes(4)), sys.byteorder)


def libc(name, *arguments):
    """Call a C function. Unlike Python's wrappers, this accepts any address and does not retry after a signal."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    function.restype = ctypes.c_long
    result = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    # On arm64, a function that returns an int may leave the upper half zero.
    if result in (-1, 0xFFFFFFFF):
        raise OSError(ctypes.get_errno(), name)
    return result


def untouched(size):
    """The address of new memory, of which no page is present yet."""
    return libc("mmap", 0, size, 3, 0x22, -1, 0)


def cut_short(size, mapped):
    """The address of a buffer of which only the start is mapped."""
    address = untouched(size)
    libc("munmap", address + mapped, size - mapped)
    return address


def stuck_after(size, present):
    """The address of a buffer whose later pages never come, because nobody serves their userfaultfd."""
    address = untouched(size)
    libc("memset", address, 0x55, present)
    faults = libc("syscall", SYS_USERFAULTFD, 0)
    for request, words in ((0xC018AA3F, (0xAA, 0, 0)), (0xC020AA00, (address + present, size - present, 1, 0))):
        fcntl.ioctl(faults, request, b"".join(word.to_bytes(8, sys.byteorder) for word in words))
    return address


class Ring:
    """The least of io_uring that can submit writes and see their results."""

    SQPOLL, SQ_WAKEUP = 2, 2

    def __init__(self, flags=0):
        parameters = (ctypes.c_uint32 * 30)(0, 0, flags)
        self.fd = libc("syscall", 425, 8, parameters)
        self.words = (ctypes.c_uint32 * 1024).from_address(libc("mmap", 0, 4096, 3, 1, self.fd, 0))
        self.entries = (ctypes.c_uint64 * 64).from_address(libc("mmap", 0, 4096, 3, 1, self.fd, 0x10000000))
        offsets = [parameters[index] // 4 for index in (10, 11, 16, 21, 25)]
        self.taken, self.submitted, self.order, self.completed, self.results = offsets

    def register(self, fd):
        libc("syscall", 427, self.fd, 2, (ctypes.c_int * 1)(fd), 1)

    def write(self, fd, size):
        index = self.words[self.submitted]
        self.entries[index * 8 : index * 8 + 4] = 23 | fd << 32, 2**64 - 1, untouched(size), size
        self.words[self.order + index], self.words[self.submitted] = index, index + 1
        libc("syscall", 426, self.fd, 1, 0, self.SQ_WAKEUP, 0, 0)
        while self.words[self.taken] == index:
            os.sched_yield()

    def outcomes(self, least=0):
        libc("syscall", 426, self.fd, 0, least, 1, 0, 0)
        return [self.words[self.results + 4 * index + 2] for index in range(self.words[self.completed])]


def write_to_ring(fd, count):
    """Submit writes of 1 MiB. Return how many had finished by then, and all their results."""
    ring = Ring()
    for _ in range(count):
        ring.write(fd, MIB)
    return len(ring.outcomes()), ring.outcomes(count)


def interrupt(thread):
    libc("syscall", SYS_TGKILL, os.getpid(), thread, _signal.SIGUSR1)


def say(*reply):
    # A pipe would mix the long replies of two threads.
    with saying:
        os.write(1, f"{reply!r}\n".encode())


def evaluate(request, expression):
    say(request, "started", _thread.get_native_id())
    try:
        say(request, "done", eval(expression))
    except OSError as error:
        say(request, "error", error.errno)
    except Exception as error:
        say(request, "failed", repr(error))


saying = _thread.allocate_lock()
_signal.signal(_signal.SIGUSR1, lambda *_: None)
os.mkfifo(sys.argv[1])
with open(os.open(sys.argv[1], os.O_RDWR), "rb") as requests:
    say(0, "done", None)
    for request, line in enumerate(requests, 1):
        _thread.start_new_thread(evaluate, (request, line))
