# SPDX-License-Identifier: GPL-2.0
"""Programs that others wrote run over the sockets, through `tandem run` and as an ordinary user."""

import json
import random
import re

import pytest
from socket_user import INFINIBAND
from sockets import USER, address, address6, as_user, channels, table, wait_for_listener

pytestmark = [
    pytest.mark.usefixtures("sockets_on"),
    pytest.mark.parametrize("fabric", ["roce", pytest.param("ib", marks=[INFINIBAND, pytest.mark.soak])]),
]


def start(node, *words):
    return node.start(as_user("env", "--chdir=/tmp", "tandem", "run", *words))


def serve(node, port, *words):
    job = start(node, *words)
    assert wait_for_listener(node, port).uid == USER
    return job


def carried(node):
    """The bytes that the node's channels have sent and received."""
    return [sum(channel.stat(name) for channel in channels(node)) for name in ("tx_bytes", "rx_bytes")]


def test_iperf3(node1, node2):
    server = serve(node2, 5201, "iperf3", "--server", "--forceflush")
    runs = [(address(node2), [], 1), (address6(node2), ["-R"], 1), (address(node2), ["-P", "8"], 8)]
    for number, (host, options, streams) in enumerate(runs, 1):
        # The server makes a new listener for each test.
        node2.wait_until(lambda number=number: f"(test #{number})" in server.output, "iperf3 to be ready")
        before = carried(node1)
        report = json.loads(start(node1, "iperf3", "--client", host, "--time", 1, "--json", *options).wait().output)
        assert "error" not in report and len(report["end"]["streams"]) == streams
        received, direction = report["end"]["sum_received"]["bytes"], int("-R" in options)
        assert 0 < received <= carried(node1)[direction] - before[direction]
    assert "error" not in server.output


@pytest.mark.parametrize(
    ("requests", "commands"),
    [(500, ["-t", "set,get,incr,lrange_100"]), pytest.param(2000, ["-P", 4], marks=pytest.mark.soak)],
    ids=["some", "all-pipelined"],
)
def test_redis_and_its_benchmark(node1, node2, requests, commands):
    server = serve(node2, 6379, "redis-server", "--protected-mode", "no")
    benchmark = start(node1, "redis-benchmark", "-h", address(node2), "-c", 50, "-n", requests, "--csv", *commands)
    _, *lines = benchmark.wait(timeout=300).output.splitlines()
    assert len(lines) >= 5 and all(re.fullmatch(r'"[^"]+"(,"[\d.]+")+', line) for line in lines), lines
    counter = start(node1, "redis-cli", "-h", address6(node2), "get", "counter:__rand_int__")
    assert counter.wait().output == f"{requests}\n"
    assert len(channels(node1)) == 2
    node2.wait_until(lambda: {row.state for row in table(node2)} == {"LISTEN"}, "Redis to close its connections")
    assert server.running


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_socat_echoes_files_for_several_clients(lab, node1, node2):
    data = random.Random(1).randbytes(1_000_003)
    node1.write("/tmp/sent", data)
    serve(node2, 7000, "socat", "-t", 60, "TCP6-LISTEN:7000,reuseaddr,fork,ipv6only=0", "EXEC:cat")
    clients = {
        name: start(node1, "socat", "-t", 60, f"OPEN:sent,rdonly!!CREATE:{name}", f"{name}:{host}:7000")
        for name, host in (("TCP4", address(node2)), ("TCP6", f"[{address6(node2)}]"))
    }
    for name, client in clients.items():
        assert client.wait().output == ""
        node1.run(["cmp", "/tmp/sent", f"/tmp/{name}"])
    assert min(carried(node1)) >= 2 * len(data)
    refused = start(node1, "socat", "-", f"TCP:{address(node2)}:7001").wait(check=False)
    assert refused.status and "Connection refused" in refused.output
