# SPDX-License-Identifier: GPL-2.0
"""The TCP classes of CPython's test_socket, under `tandem run` and pointed at the node's own address."""

import json
import re
from pathlib import Path

import pytest
from sockets import PROTOCOL, address, as_user

PROGRAM = Path(__file__).parent / "programs/cpython_tcp.py"
QUICK_CLASSES = r"(?!Sendfile|.+FileObjectClass).*"
"""Without those that send files of 10 MiB, and those that repeat FileObjectClassTestCase with other buffers."""
CANNOT_PASS = {
    "TestSocketSharing.testShare": "socket.share() exists only on Windows",
    "TestSocketSharing.testShareLength": "socket.share() exists only on Windows",
    "TestSocketSharing.testShareLocal": "socket.share() exists only on Windows",
    "TestSocketSharing.testTypes": "socket.share() exists only on Windows",
}


def tcp_segments(node):
    names, values = (line.split() for line in node.read("/proc/net/snmp").splitlines() if line.startswith("Tcp:"))
    return int(values[names.index("OutSegs")])


@pytest.mark.parametrize(
    ("fabric", "classes", "at_least"),
    [
        pytest.param("roce", QUICK_CLASSES, 110, id="roce-quick"),
        pytest.param("roce", ".*", 200, id="roce-all", marks=pytest.mark.soak),
        pytest.param("ib", ".*", 200, id="ib-all", marks=[pytest.mark.soak, pytest.mark.lab(cables=2)]),
    ],
)
def test_cpythons_tcp_tests_pass(node1, sockets_on, classes, at_least):
    segments = tcp_segments(node1)
    command = as_user("env", "--chdir=/tmp", "tandem", "run", "python3", PROGRAM, address(node1), classes)
    tests = json.loads(node1.run(command, timeout=10 * node1.config.timeout).output.splitlines()[-1])

    not_passed = {name: test["reason"] for name, test in tests.items() if test["outcome"] != "passed"}
    surprises = [f"{name}: {reason}" for name, reason in not_passed.items() if name not in CANNOT_PASS]
    assert not surprises, "\n".join(surprises)
    assert set(not_passed) == {name for name in CANNOT_PASS if re.fullmatch(classes, name.partition(".")[0])}

    used = [protocol for test in tests.values() for protocol in test["protocols"]]
    print(f"{len(tests) - len(not_passed)} of {len(tests)} passed, and {len(used)} bound or connected a socket")
    assert set(used) == {PROTOCOL} and len(used) >= at_least
    assert tcp_segments(node1) == segments
