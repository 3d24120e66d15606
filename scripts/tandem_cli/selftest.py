# SPDX-License-Identifier: GPL-2.0
"""tandem selftest: runs every mode at the edge sizes, in loopback or against a peer, and writes one report."""

import contextlib
import itertools
import os
import re
import time
from argparse import Namespace

from . import check, doctor, edges, hosts, inventory, kernel, keys, ports, tos
from .kernel_log import WARNING, KernelLog, Line
from .machine import Machine
from .progress import Progress
from .report import ADVICE, LOCAL_FAULTS, CannotRun, Fault, Report
from .selftest_report import Failure, Results, Row, Target, write
from .trials import Bench

UNREACHABLE = (
    *LOCAL_FAULTS,
    *("link_down", "no_sm", "no_pkey", "no_address", "qp1_failed"),
    *("no_path", "no_answer", "no_listener", "auth_failed", "service_in_use"),
)
"""After these values of `error_code`, no other mode or size would connect either."""
PATIENCE = 2
"""A mode is given up once its failures have taken this many times --timeout."""
NO_ECHO = "a peer sends nothing back on its channel, and the test's messages would stay in it"
ABOUT_RDMA = r"rdma|infiniband|\bib_|\biommu\b|\bDMAR\b|AMD-Vi|smmu|swiotlb|\brxe|softhca"
ABOUT_THE_KERNEL = r"^(WARNING|BUG|Oops|Lockdown|Loading of .*module)\b"
LONGEST_LOG = 24


class OutOfTime(Exception):
    pass


def plan(options: Namespace) -> dict[str, list[int]]:
    """The sizes to try, by mode."""
    for mode in options.modes or []:
        if mode not in edges.MODES:
            raise CannotRun(f"mode={mode}: expected one of {', '.join(edges.MODES)}")
    given = sorted({edges.parse(text) for text in options.sizes or []})
    found = {}
    for mode in options.modes or edges.MODES:
        if sizes := [
            it for it in given or edges.sizes(mode, os.sysconf("SC_PAGE_SIZE")) if edges.is_possible(mode, it)
        ]:
            found[mode] = sizes
    if not found:
        raise CannotRun("a channel has no message of 0 bytes", "give another --size")
    if options.peer and list(found) == ["channel"]:
        raise CannotRun(f"the channel is tested only in loopback: {NO_ECHO}", "leave PEER out")
    return found


def is_ours(line: Line) -> bool:
    return line.text.startswith("ib_tandem: ")


def shorten(lines: list[Line]) -> list[str]:
    """Leave out repeats, and the middle of a long log. Warnings and the drivers' lines are the last to go."""
    first = {line.text: line for line in reversed(lines)}
    lines = [line for line in lines if first[line.text] is line]

    def dispensability(index: int) -> tuple[bool, int]:
        is_routine = lines[index].level > WARNING and is_ours(lines[index])
        return is_routine, min(index, len(lines) - 1 - index)

    kept = {lines[index] for index in sorted(range(len(lines)), key=dispensability)[:LONGEST_LOG]}
    texts: list[str] = []
    for is_kept, group in itertools.groupby(lines, kept.__contains__):
        run = [str(line) for line in group]
        texts += run if is_kept or len(run) == 1 else [f"({len(run)} more lines)"]
    return texts


class Selftest:
    def __init__(self, options: Namespace, machine: Machine, log: KernelLog) -> None:
        self.options, self.machine, self.log = options, machine, log
        self.settings = options.settings | check.timeouts(options)
        self.sizes = plan(options)
        self.deadline = time.monotonic() + options.time_limit
        self.bench = Bench(options.timeout, self.keep_time)
        self.results = Results()
        self.progress = Progress(1)
        self.warnings: list[Line] = []
        self.remarks: list[Line] = []
        """The drivers' other lines in the last trial that passed. An error at its very end shows only in the next."""
        self.ports = ports.every(machine)
        names = {name for port in self.ports for name in (port.device, port.driver, port.function) if name}
        patterns = [ABOUT_RDMA, ABOUT_THE_KERNEL, *(rf"\b{re.escape(name)}\b" for name in names)]
        self.about_us = re.compile("|".join(patterns), re.IGNORECASE)

    def keep_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    def new_log_lines(self) -> list[Line]:
        """Only lines about RDMA. The report is for strangers to read, and other lines are none of their business."""
        noise = re.compile(
            rf"ib_tandem: (?!{self.bench.endpoint.name}(-secondary)?: )[\w.-]+: |ib_tandem \w+: .*suppressed"
        )
        return [line for line in self.log.new_lines() if self.about_us.search(line.text) and not noise.match(line.text)]

    def keep_warnings(self, lines: list[Line]) -> None:
        self.warnings += [line for line in lines if line.level <= WARNING]

    def disable(self) -> None:
        self.bench.disable()
        self.remarks = []
        # A channel's secondary complains that its primary has gone. What a driver says about the teardown matters.
        self.keep_warnings([line for line in self.new_log_lines() if ": channel_reset: " not in line.text])

    def add_target(self, peer: str | None, device: str) -> Target:
        target = Target(peer, device, [Row(mode, sizes) for mode, sizes in self.sizes.items()])
        for row in target.rows:
            if peer and row.mode == "channel":
                row.reason, row.is_expected = NO_ECHO, False
        self.results.targets.append(target)
        return target

    def add_loopbacks(self, device: str) -> list[Target]:
        """One for each port that `device` names. Returns those that can run."""
        named = ports.select(self.machine, device)
        if device and not any(re.match(rf"{re.escape(port.device)}($|[/:])", device.strip()) for port in named):
            # The module knows a netdev's network, and what to say about a name that does not exist.
            return [self.add_target(None, device.strip())]
        usable = []
        for port in named:
            if obstacle := port.obstacle():
                self.results.unused[str(port)] = obstacle
            else:
                usable.append(self.add_target(None, str(port)))
        return usable

    def attempt(self, target: Target, mode: str, size: int) -> Failure | None:
        bench, fault = self.bench, None
        if not bench.is_enabled:
            target.tos_choice = tos.apply(bench.endpoint, self.settings | {"device": target.device}, target.address)
        try:
            bench.run(target.address, mode, size)
        except Fault as error:
            fault = error
        lines = self.new_log_lines()
        if bench.has_connected and not target.path:
            target.path = bench.read("path")
            limits = {name: value for name, value in bench.read("adapter").items() if name != "vector"}
            self.results.limits[f"{target.path['device']}/{target.path['port']}"] = limits
        if not fault:
            self.keep_warnings(lines)
            self.remarks = [line for line in lines if line.level > WARNING and not is_ours(line)]
            return None
        log = shorten(self.remarks + lines)
        failure = Failure(fault.code, fault.text, ADVICE.get(fault.code, ""), log, bench.ends())
        self.disable()
        return failure

    def try_size(self, target: Target, mode: str, size: int) -> Failure | None:
        """Try each address of the host, since the first may not be on the RDMA network."""
        while True:
            failure = self.attempt(target, mode, size)
            if not failure or failure.error_code not in UNREACHABLE or target.path or not target.untried:
                return failure
            target.address = target.untried.pop(0)

    def repeat(self, failure: Failure) -> None:
        """The module limits the rate of an endpoint's log, and a sweep exceeds it. A new endpoint logs every step."""
        again = self.attempt(*failure.cases[0])
        failure.repeated = again.error_code if again else "pass"
        if again and again.kind() == failure.kind():
            failure.last_error, failure.log, failure.ends = again.last_error, again.log, again.ends

    def run_row(self, target: Target, row: Row) -> None:
        lost = 0.0
        for size in row.sizes:
            self.keep_time()
            self.progress.next_step(f"{target} {row.mode}")
            self.progress.show(0, f"{size} bytes")
            started, is_reused = time.monotonic(), self.bench.is_enabled
            if not (failure := self.try_size(target, row.mode, size)):
                row.passed.append(size)
                continue
            lost += time.monotonic() - started
            row.failed.append(size)
            first = self.results.failures.setdefault(failure.kind(), failure)
            first.cases.append((target, row.mode, size))
            if failure.error_code in UNREACHABLE or (not target.path and lost >= self.options.timeout):
                return target.give_up(f"there was no connection ({failure.error_code})")
            if first is failure and is_reused:
                self.repeat(failure)
            if failure.error_code == "rejected":
                row.reason = "the secondary refused the connection"
            elif lost >= PATIENCE * self.options.timeout:
                row.reason = f"the mode's failures had taken {PATIENCE} times --timeout"
            if row.reason:
                return

    def run_targets(self, targets: list[Target]) -> None:
        self.progress = Progress(sum(len(row.sizes) for it in targets for row in it.rows if not row.reason))
        for target in targets:
            self.bench.endpoint.configure(device=target.device)
            for row in target.rows:
                if not row.reason:
                    self.run_row(target, row)
                    self.disable()

    def run_loopback_channel(self, peer: Target) -> None:
        """This also gives the adapter's limits, and shows whether it works at all, if the peer was not reached."""
        path = peer.path
        if "channel" not in self.sizes or (not path and any(code in LOCAL_FAULTS for code, _ in self.results.failures)):
            return
        loopbacks = self.add_loopbacks(peer.device or (f"{path['device']}/{path['port']}" if path else ""))
        for loopback in loopbacks:
            loopback.rows = [row for row in loopback.rows if row.mode == "channel"]
        self.bench.endpoint.configure(alt_peer="", alt_device="")
        self.run_targets(loopbacks)

    def run_all(self, secret: bytes | None) -> None:
        peer, device, endpoint = self.options.peer, self.settings.get("device", ""), self.bench.endpoint
        targets = [self.add_target(peer, device)] if peer else self.add_loopbacks(device)
        kernel.prepare_configfs()
        check.remove_abandoned()
        try:
            endpoint.create()
            endpoint.configure(**self.settings | keys.install(endpoint.name, secret))
            if peer:
                targets[0].address, *targets[0].untried = hosts.addresses(peer, self.options.timeout)
            self.run_targets(targets)
            if peer:
                self.run_loopback_channel(targets[0])
        finally:
            endpoint.remove()
            self.progress.clear()

    def run(self, secret: bytes | None) -> None:
        """Fill in `results`, whatever ends the test."""
        try:
            self.run_all(secret)
        except OutOfTime:
            self.results.give_up(f"the time limit of {self.options.time_limit:g} s had passed")
        except CannotRun as error:
            self.results.stop(error)
        except OSError as error:
            self.results.stop(CannotRun.of(error))

    def describe(self) -> None:
        """Add what is known of the node. This follows the test, to show what that has done to the ports."""
        results = self.results
        lines = self.new_log_lines()
        results.log = shorten(self.warnings + [line for line in lines if line.level <= WARNING or results.error])
        results.has_log = self.log.is_readable
        results.node = inventory.node(self.machine)
        results.ports = {str(port): inventory.port(port) for port in self.ports}
        # The node's other endpoints are not part of this test.
        findings = doctor.examine_node(self.machine)
        results.findings = [each for each in findings if each.level != "ok" and each.subject not in results.unused]


def run(options: Namespace) -> Report:
    if options.peer == "":
        raise CannotRun("PEER is empty", "for loopback, leave it out")
    if options.settings.get("connect", "cm").strip().lower() != "cm":
        raise CannotRun("a selftest connects only through the connection manager", "leave --set connect= out")
    secret, started = keys.given(options), time.monotonic()
    with contextlib.closing(KernelLog()) as log:
        selftest = Selftest(options, Machine(), log)
        selftest.run(secret)
        selftest.describe()
    results = selftest.results
    results.seconds = time.monotonic() - started
    # A key's description is no secret, but it need not be published.
    results.settings = selftest.settings | ({"key": "given"} if secret or "key" in selftest.settings else {})
    if not options.peer:
        del results.settings["service"]
    return write(results)
