# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest: runs the TCP classes of CPython's test_socket against one address.

    cpython_tcp.py ADDRESS PATTERN

PATTERN is a regular expression that selects classes by name. The last line of the output is JSON. For each test it has
the outcome, the reason if it did not pass, and the protocols of the sockets that it bound or connected.
"""

import ctypes
import json
import re
import socket
import sys
import unittest

from test.support import socket_helper

ADDRESS, PATTERN = sys.argv[1:]
OTHER_TCP_CLASSES = (
    "CreateServerFunctionalTest",
    "CreateServerTest",
    "InheritanceTest",
    "NetworkConnectionNoServer",
    "NonblockConstantTest",
    "PurePythonSocketPairTest",
)
"""They use TCP sockets without one of the two base classes for that."""

# The shim's getsockopt would answer that the protocol is TCP.
libc = ctypes.CDLL("libc.so.6")
protocols: set[int] = set()


def note_protocol(event: str, arguments: tuple) -> None:
    if event in ("socket.bind", "socket.connect"):
        value, size = ctypes.c_int(), ctypes.c_uint(4)
        fd = arguments[0].fileno()
        if not libc.getsockopt(fd, socket.SOL_SOCKET, socket.SO_PROTOCOL, ctypes.byref(value), ctypes.byref(size)):
            protocols.add(value.value)


def tcp_tests() -> list[unittest.TestCase]:
    # test_socket copies HOST when it is imported.
    socket_helper.HOST = ADDRESS
    socket_helper.bind_port.__defaults__ = (ADDRESS,)
    from test import test_socket

    def is_wanted(test: unittest.TestCase) -> bool:
        name = type(test).__name__
        is_tcp = isinstance(test, test_socket.SocketTCPTest | test_socket.TCPTestBase) or name in OTHER_TCP_CLASSES
        return is_tcp and bool(re.fullmatch(PATTERN, name))

    return [
        test
        for suite in unittest.defaultTestLoader.loadTestsFromModule(test_socket)
        for test in suite
        if is_wanted(test)
    ]


def name_of(test: unittest.TestCase) -> str:
    return test.id().removeprefix("test.test_socket.")


class Result(unittest.TestResult):
    def __init__(self) -> None:
        super().__init__()
        self.tests: dict[str, dict[str, object]] = {}

    def startTest(self, test: unittest.TestCase) -> None:
        print(name_of(test), flush=True)
        protocols.clear()

    def stopTest(self, test: unittest.TestCase) -> None:
        self.tests[name_of(test)] = {"outcome": "passed", "protocols": sorted(protocols)}


def main() -> None:
    sys.addaudithook(note_protocol)
    result = Result()
    unittest.TestSuite(tcp_tests()).run(result)
    for outcome, tests in (("skipped", result.skipped), ("failed", result.failures + result.errors)):
        for test, reason in tests:
            result.tests.setdefault(name_of(test), {"protocols": []}).update(outcome=outcome, reason=reason)
    print(json.dumps(result.tests))


main()
