# SPDX-License-Identifier: GPL-2.0
"""tandem check: runs a check for each mode and size, and prints latency and bandwidth."""

import contextlib
import math
import os
import re
import select
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from . import dump, hosts, kernel, keys, tos
from .kernel import Endpoint
from .progress import Progress
from .report import ADVICE, FAILED, LOCAL_FAULTS, PASSED, CannotRun, Fault, Report, integer, printable
from .status import peer

PERCENTILES = ("min", "p50", "p99", "max")
ROW = "{:<7}{:>8}{:>10}{:>11}{:>11}{:>11}{:>11}{:>11}{:>12}"
HEADINGS = ("MODE", "BYTES", "MESSAGES", *(f"{name} us" for name in PERCENTILES), "MB/s", "MESSAGES/s")
TIMEOUTS = ("connect_timeout_ms", "peer_timeout_ms")
FIRST_COUNT = 4
GRACE_SECONDS = 5

Step = dict[str, Any]


def own_name() -> str:
    return f"tandem-check-{os.getpid()}"


def remove_abandoned() -> None:
    """Remove the endpoints of checks that died of SIGKILL. They would keep the module in use."""
    for name in os.listdir(kernel.CONFIGFS):
        match = re.fullmatch(r"tandem-check-(\d+)", name)
        if match and (int(match[1]) == os.getpid() or not os.path.exists(f"/proc/{match[1]}")):
            Endpoint(name).remove()


def follow(endpoint: Endpoint, timeout: float) -> Iterator[int]:
    """Yield the number of messages moved, several times a second, until the check has passed or raises its Fault."""
    done, moved = 0, time.monotonic()
    # This ends a stalled check if the module's own timeouts do not.
    stall_limit = 2 * timeout + GRACE_SECONDS
    with open(f"{endpoint.folder}/result", "rb", buffering=0) as file:
        while (result := os.pread(file.fileno(), 64, 0).strip()) == b"running":
            if (code := endpoint.read("error_code")) in LOCAL_FAULTS:
                raise CannotRun(endpoint.read("last_error"), ADVICE[code])
            now = time.monotonic()
            if (messages := max(int(endpoint.read(f"stats/{way}_messages")) for way in ("tx", "rx"))) != done:
                done, moved = messages, now
            if now - moved > stall_limit:
                raise Fault("stalled", f"no message moved for {stall_limit:g} s")
            yield done
            select.select([], [], [file], 0.2)
    if result != b"pass":
        raise Fault(endpoint.read("error_code"), endpoint.read("last_error"))


def timeouts(options: Namespace) -> dict[str, str]:
    """The settings that --timeout stands for."""
    for key in TIMEOUTS:
        if key in options.settings:
            raise CannotRun(f"{key} is decided by --timeout")
    return dict.fromkeys(TIMEOUTS, str(round(1000 * options.timeout)))


def next_count(count: int, elapsed: float, wanted: float) -> int | None:
    """The message count for a run of `wanted` seconds, or None if the last run was long enough."""
    if elapsed >= wanted / 2:
        return None
    # The rate of a short run is unreliable, so grow by a factor of 100 at most.
    return math.ceil(count * min(100, wanted / max(elapsed, 1e-9)))


def figures(stats: kernel.Tree, size: int, messages: int) -> Step:
    """What a check, or one of its connections, has measured."""
    elapsed_ns = max(1, int(stats["elapsed_ns"]))
    latency = {name: int(stats[f"rtt_{name}_ns"]) for name in PERCENTILES}
    return {
        "messages": messages,
        "elapsed_ns": elapsed_ns,
        "rtt_ns": latency if latency["max"] else None,
        "bytes_per_second": round(size * messages * 1e9 / elapsed_ns),
        "messages_per_second": round(messages * 1e9 / elapsed_ns, 1),
    }


def each_connection(endpoint: Endpoint, size: int) -> list[Step]:
    """Empty unless the endpoint has several connections."""
    folder = f"{endpoint.folder}/{kernel.PER_CONNECTION}"
    trees = kernel.read_each(folder, frozenset({"qp", "requested"})) if os.path.isdir(folder) else {}
    found = []
    for number, files in kernel.by_number(trees).items():
        messages = max(int(files["stats"][f"{way}_messages"]) for way in ("tx", "rx"))
        place = {"number": int(number), "path": files["path"], "vector": int(files["adapter"]["vector"])}
        found.append(place | figures(files["stats"], size, messages))
    return found


def row(title: str, size: object, measured: Step) -> str:
    latency = [f"{measured['rtt_ns'][name] / 1000:.1f}" if measured["rtt_ns"] else "-" for name in PERCENTILES]
    rates = f"{measured['bytes_per_second'] / 1e6:.2f}", f"{measured['messages_per_second']:.0f}"
    return ROW.format(title, size, measured["messages"], *latency, *rates)


def rows(step: Step) -> Iterator[str]:
    """The total, and then each connection."""
    yield row(step["mode"], step["size"], step)
    for each in step["connections"]:
        path = each["path"]
        place = f"{path['device']}/{path['port']} to {peer(path)}, vector {each['vector']}"
        yield row(f"  #{each['number']}", "", each) + f"  {place}"


class Sweep:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.endpoint = Endpoint(own_name())
        self.progress = Progress(len(options.modes) * len(options.sizes))
        self.steps: list[Step] = []
        self.address = ""
        self.untried: list[str] = []
        self.tos = tos.Choice()

    def configure(self, secret: bytes | None) -> None:
        """Have the module validate every value before anything is sent."""
        options, endpoint = self.options, self.endpoint
        if "channel" in options.modes:
            raise CannotRun("'channel' is not a check mode", "leave it out of --mode")
        if not options.peer:
            raise CannotRun("PEER is empty")
        for key, values in (("mode", options.modes), ("size", options.sizes)):
            for value in values:
                endpoint.configure(**{key: value})
        endpoint.configure(**options.settings)
        endpoint.configure(role="primary", **keys.install(endpoint.name, secret))
        self.untried = hosts.addresses(options.peer, options.timeout)

    def wait(self, count: int, is_final: bool) -> None:
        started = time.monotonic()
        for done in follow(self.endpoint, self.options.timeout):
            elapsed = time.monotonic() - started
            share = done / count if is_final else min(done / count, elapsed / self.options.seconds)
            self.progress.show(share, f"{done} messages" if done else self.endpoint.read("state"))

    def exchange(self, mode: str, size: str, count: int) -> None:
        endpoint, is_final = self.endpoint, self.options.count is not None
        if self.address:
            endpoint.write(mode=mode, size=size, count=count, run=1)
            return self.wait(count, is_final)
        # Try each address of the host, since the first may not be on the RDMA network.
        while True:
            self.address = self.untried.pop(0)
            endpoint.configure(enable=0, peer=self.address, mode=mode, size=size, count=count)
            self.tos = tos.apply(endpoint, self.options.settings, self.address)
            endpoint.enable()
            try:
                return self.wait(count, is_final)
            except Fault:
                if not self.untried or endpoint.read("path/device"):
                    raise

    def measure(self, mode: str, size: str) -> Step:
        # With fewer messages than connections, some connections would not be made.
        connections = integer(self.options.settings.get("connections", "1").replace("_", ""))
        count = self.options.count or max(FIRST_COUNT, connections)
        while True:
            self.exchange(mode, size, count)
            elapsed_ns = max(1, int(self.endpoint.read("stats/elapsed_ns")))
            if self.options.count or not (more := next_count(count, elapsed_ns / 1e9, self.options.seconds)):
                break
            count = more
        size_bytes, stats = int(self.endpoint.read("size")), kernel.read_tree(f"{self.endpoint.folder}/stats")
        return {
            "mode": mode,
            "size": size_bytes,
            **figures(stats, size_bytes, count),
            # An older module, which lacks this file, may still be loaded.
            "depth": int(stats.get("effective_depth", 0)),
            "connections": each_connection(self.endpoint, size_bytes),
        }

    def say(self, line: str) -> None:
        self.progress.clear()
        if not self.options.json:
            print(printable(line), flush=True)

    def path(self) -> kernel.Tree:
        """The path of the first connection."""
        first = f"{self.endpoint.folder}/{kernel.PER_CONNECTION}/1"
        return kernel.read_tree(f"{first if os.path.isdir(first) else self.endpoint.folder}/path")

    def run(self) -> Report:
        options, failure = self.options, None
        for mode, size in ((mode, size) for mode in options.modes for size in options.sizes):
            self.progress.next_step(f"{mode} {size}")
            try:
                self.steps.append(self.measure(mode, size))
            except Fault as error:
                failure = {"mode": mode, "size": int(self.endpoint.read("size")), "fix": ADVICE.get(error.code, "")}
                failure |= {"error_code": error.code, "last_error": error.text}
                break
            if len(self.steps) == 1:
                path = self.path()
                name = options.peer if options.peer == self.address else f"{options.peer} ({self.address})"
                network = f"netdev {path['netdev']}" if path["netdev"] else f"P_Key {path['pkey']}"
                self.say(f"{name} through {path['device']}/{path['port']}, {network}, MTU {path['mtu']}")
                if self.tos.remark:
                    self.say(self.tos.remark)
                self.say(ROW.format(*HEADINGS))
            for line in rows(step := self.steps[-1]):
                self.say(line)
            if "depth" in options.settings and 0 < step["depth"] < (asked := int(self.endpoint.read("depth"))):
                self.say(f"  depth {asked} was lowered to {step['depth']}; the kernel's log says why")

        data = {"result": "fail" if failure else "pass", "peer": options.peer, "address": self.address}
        data |= {"path": self.path(), "default_roce_tos": self.tos.value, "steps": self.steps, "failure": failure}
        if not failure:
            return Report(PASSED, data, ["pass"])
        lines = [self.tos.remark] if self.tos.remark and not self.steps else []
        lines.append("fail: {mode} of {size} bytes: {error_code}: {last_error}".format_map(failure))
        return Report(FAILED, data, lines + [f"  fix: {failure['fix']}"] * bool(failure["fix"]))


def run(options: Namespace) -> Report:
    options.settings |= timeouts(options)
    secret = keys.given(options)
    kernel.prepare_configfs()
    remove_abandoned()
    sweep = Sweep(options)
    try:
        sweep.endpoint.create()
        sweep.configure(secret)
        # Open the dump file first, so that a bad path fails before the check runs.
        with open(options.dump, "w") if options.dump else contextlib.nullcontext() as file:
            report = sweep.run()
            if file:
                print(*dump.take([sweep.endpoint.name]).lines, sep="\n", file=file)
        return report
    finally:
        sweep.endpoint.remove()
        sweep.progress.clear()
