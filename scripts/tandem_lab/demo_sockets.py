# SPDX-License-Identifier: GPL-2.0
"""make demo-sockets: Redis's benchmark runs over the sockets while the cable and the RDMA devices come and go."""

import re
import shlex
import sys
from collections.abc import Callable

from . import Job, Lab, LabError, Node
from .demo import load, run
from .errors import exit_status
from .users import as_user
from .waiting import in_parallel

CHANNELS = "/sys/class/tandem/sockets/channels"
SERVER = "192.0.2.2"
REQUESTS = 2000
"""For each of the benchmark's commands. Its default of 100,000 would take too long under emulation."""
COUNTER = "counter:__rand_int__"
"""The key that the benchmark's INCR counts in."""


def start(node: Node, command: str) -> Job:
    print(f"node{node.number}$ {command}", flush=True)
    # Redis saves its data in the current folder.
    return node.start(as_user("env", "--chdir=/tmp", *shlex.split(command)))


class Benchmark:
    """redis-benchmark, and the channel that its connections use."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._job = start(node, f"tandem run redis-benchmark -h {SERVER} -c 50 -n {REQUESTS} -q")
        self._wait_until(lambda: bool(node.listdir(CHANNELS)), "a channel")
        self._channel = f"{CHANNELS}/{node.listdir(CHANNELS)[0]}"

    def _wait_until(self, condition: Callable[[], bool], what: str) -> None:
        self._node.wait_until(lambda: not self._job.running or condition(), what)
        if not self._job.running:
            raise LabError(f"the benchmark ended too early, with status {self._job.status}:\n{self._job.output}")

    def _received(self) -> int:
        return int(self._node.read(f"{self._channel}/stats/rx_bytes"))

    def wait_for_replies(self) -> None:
        # This is more than can have been on its way.
        enough = self._received() + 5000
        self._wait_until(lambda: self._received() > enough, "more replies")
        connections = self._node.read(f"{self._channel}/connection_count")
        print(f"    The benchmark runs: {connections} connections, {self._received()} bytes received", flush=True)

    def wait_for_outage(self) -> None:
        self._wait_until(lambda: self._node.read(f"{self._channel}/state") == "connecting", "the outage")
        print(f"    The benchmark waits: {self._node.read(f'{self._channel}/last_error')}", flush=True)

    def finish(self) -> None:
        output = self._job.wait(timeout=600).output
        print(*re.findall(r"[^\r\n]* requests per second.*", output), sep="\n")
        if re.search("error|warning", output, re.IGNORECASE):
            raise LabError(f"the benchmark complained:\n{output}")


def disturb(lab: Lab, benchmark: Benchmark) -> None:
    benchmark.wait_for_replies()
    print("==> Pulling the cable", flush=True)
    lab.cables[0].pull()
    benchmark.wait_for_outage()
    print("==> Putting the cable back", flush=True)
    lab.cables[0].plug()
    benchmark.wait_for_replies()
    for node in lab.nodes:
        print(f"==> Removing the RDMA device of {node}", flush=True)
        lab.fabric.remove_device(node)
        lab.fabric.stop_managers(node)
        benchmark.wait_for_outage()
        print("==> Adding it again", flush=True)
        lab.fabric.restore_device(node)
        benchmark.wait_for_replies()


def demonstrate(lab: Lab) -> None:
    client, server = lab.nodes
    in_parallel(lab.fabric.start_ip, lab.nodes)
    lab.check_kernels(clear_logs=True)
    for node in lab.nodes:
        load(node, sockets="on")
    redis = start(server, "tandem run redis-server --protected-mode no")
    server.wait_until(lambda: "Ready to accept" in redis.output or not redis.running, "Redis to start")
    if not redis.running:
        raise LabError(f"Redis did not start:\n{redis.output}")

    benchmark = Benchmark(client)
    disturb(lab, benchmark)
    print("==> Waiting for the benchmark's end", flush=True)
    benchmark.finish()
    count = start(client, f"tandem run redis-cli -h {SERVER} get {COUNTER}").wait().output.strip()
    print(count)
    if count != str(REQUESTS):
        raise LabError(f"Redis counted {count} of {REQUESTS} INCR requests")
    lab.check_kernels()
    print("\n==> Passed: the benchmark ran through three outages without an error")


if __name__ == "__main__":
    sys.exit(exit_status(lambda: run("demo-sockets", demonstrate)))
