# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest: opens one connection after another, and verifies every byte, while the test does harm.

    checked_transfers.py serve PROTOCOL PORT
    checked_transfers.py ask PROTOCOL PORT ADDRESS SEED

A client sends its number and a request, and shuts down. The server reads to the end, replies and closes. An end that
meets an error resets the connection. So whoever reads a clean end must have got everything.

A client prints `ok` or an error for each connection, until SIGTERM. Either end prints `WRONG` for damaged data.
"""

import _signal
import _socket as net
import _thread
import errno
import os
import sys
import time
from collections.abc import Callable

USER = 1000
SIZES = (0, 1, 64, 1000, 5000, 17_000, 70_000)
PIECE = 9000
# Its period is a prime, so data that is shifted by whole words or frames differs.
PATTERN = bytes(index * index % 65521 % 251 for index in range(4093)) * (max(SIZES) // 4093 + 2)


def say(text: str) -> None:
    os.write(1, f"{text}\n".encode())


def content(number: int) -> bytes:
    start = number % 4093
    return number.to_bytes(8) + PATTERN[start : start + SIZES[number % len(SIZES)]]


def patiently[T](call: Callable[..., T], *arguments: object) -> T:
    """A call that lacked memory must have changed nothing, so it can be repeated."""
    while True:
        try:
            return call(*arguments)
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.ENOBUFS):
                raise
        time.sleep(0.01)


def send(socket: net.socket, data: bytes) -> None:
    while data:
        data = data[patiently(socket.send, data[:PIECE]) :]


def receive(socket: net.socket, number: int | None = None) -> int:
    """Reads to the end, and returns the number that the data starts with."""
    data, has_ended = b"", False
    try:
        while piece := patiently(socket.recv, PIECE):
            data += piece
        has_ended = True
    finally:
        number = int.from_bytes(data[:8]) if number is None else number
        expected = content(number)
        if data != expected and (has_ended or (len(data) >= 8 and not expected.startswith(data))):
            kind = "a clean end after" if expected.startswith(data) or len(data) < 8 else "other data in"
            say(f"WRONG: {kind} {len(data)} of the {len(expected)} bytes of number {number}")
    return number


def reset_on_close(socket: net.socket, resets: bool) -> None:
    socket.setsockopt(net.SOL_SOCKET, net.SO_LINGER, int(resets).to_bytes(4, sys.byteorder) + bytes(4))


def answer(socket: net.socket) -> None:
    try:
        reset_on_close(socket, True)
        send(socket, content(receive(socket) + 1))
        reset_on_close(socket, False)
    except OSError:
        pass
    finally:
        socket.close()


def serve(protocol: int, port: int) -> None:
    listener = net.socket(net.AF_INET, net.SOCK_STREAM, protocol)
    listener.bind(("0.0.0.0", port))
    listener.listen(16)
    while True:
        fd, _ = patiently(listener._accept)
        _thread.start_new_thread(answer, (net.socket(net.AF_INET, net.SOCK_STREAM, protocol, fd),))


def ask(protocol: int, port: int, address: str, seed: str) -> None:
    # Forked from a thread, Python 3.13 runs a handler only if its signal interrupts a call.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGTERM])
    number = int(seed) << 32
    while not _signal.sigpending():
        number, step, socket = number + 2, "socket", None
        try:
            socket = net.socket(net.AF_INET, net.SOCK_STREAM, protocol)
            reset_on_close(socket, True)
            step = "connect"
            socket.connect((address, port))
            step = "transfer"
            send(socket, content(number))
            patiently(socket.shutdown, net.SHUT_WR)
            receive(socket, number + 1)
            say("ok")
        except OSError as error:
            say(f"{step}:{errno.errorcode[error.errno]}")
            # Without a channel, connect fails at once for as long as the cable is out.
            time.sleep(0.1)
        finally:
            if socket:
                socket.close()


os.setuid(USER)
{"serve": serve, "ask": ask}[sys.argv[1]](int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
