# SPDX-License-Identifier: GPL-2.0
"""A lab that serves one test after another. It restores the guests after each, and reports warnings and leaks."""

import bisect
import contextlib
import itertools
import re
import shutil
from dataclasses import dataclass

from tandem_lab import CommandFailed, Config, Lab, LabError, Node, leaks
from tandem_lab.fabric import DEVICES
from tandem_lab.waiting import in_parallel

CONFIGFS = "/sys/kernel/config/tandem"
NETWORK_QUERIES = "address\nroute\nneighbour show nud permanent\n"
EXIT_SECONDS = 10
"""How long a killed process may take to close its files."""


@dataclass(frozen=True)
class TestStart:
    """When a test started on a node, in jiffies. A leak is blamed on the last test that started before it."""

    jiffies: int
    test: str
    may_leak: bool


def remove_endpoints(node: Node) -> None:
    for name in node.listdir(CONFIGFS) if node.exists(CONFIGFS) else []:
        node.rmdir(f"{CONFIGFS}/{name}")


def rmmod_when_unused(node: Node, name: str) -> None:
    """A process that was just killed may still hold the module."""

    def unload() -> bool:
        with contextlib.suppress(BlockingIOError):
            node.rmmod(name)
            return True
        return False

    node.wait_until(unload, f"{name} to be unused", EXIT_SECONDS)


class SharedLab:
    def __init__(self, config: Config) -> None:
        self.lab = Lab(config).__enter__()
        self._unscanned: dict[Node, list[TestStart]] = {node: [] for node in self.lab.nodes}
        self._pristine_names = {node: self._names(node) for node in self.lab.nodes}
        self._pristine_network = dict(zip(self.lab.nodes, in_parallel(self._network, self.lab.nodes), strict=True))
        self._library = self.lab.nodes[0].loaded_modules()
        self._boots: dict[Node, int] = {}
        self.broken = False
        """The next test needs new guests."""

    def _interventions(self) -> list[int]:
        """Changes whenever the host resets or freezes a guest, touches a cable or restarts part of the fabric."""
        return [self.lab.fabric.changes, *(node.qemu.commands for node in self.lab.nodes)]

    def _losses(self) -> list[int]:
        return [node.qemu.losses for node in self.lab.nodes]

    def begin(self, test: str, may_leak: bool) -> None:
        self._interventions_before, self._losses_before = self._interventions(), self._losses()
        for node in self.lab.nodes:
            self._boots[node] = node.boots
            if self.lab.config.kernel == "debug":
                self._unscanned[node].append(TestStart(leaks.jiffies(node), test, may_leak))

    def end(self, scan: bool) -> list[str]:
        """Restore the guests after a test, or set `broken`. Return the problems that fail the test."""
        lab, problems = self.lab, []
        for node in lab.nodes:
            if node.boots != self._boots[node] and (starts := self._unscanned[node]):
                if len(starts) > 1:
                    problems.append(f"resetting {node} lost the earlier tests' leaks; mark this test `resets`")
                self._unscanned[node] = [TestStart(0, starts[-1].test, starts[-1].may_leak)]
        try:
            is_restored = self._restore()
            if lab.config.kernel == "debug" and (scan or not is_restored or lab.warnings()):
                problems += self.scan()
        except (LabError, OSError) as error:
            problems.append(f"the guests could not be restored: {error}")
            is_restored = False

        warnings = self._warnings()
        # Most checkers report only once per boot, so a warning calls for new guests.
        if warnings or not is_restored:
            self.broken = True
        else:
            for path in lab.shared.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            (lab.shared / ".barrier").mkdir()
        return warnings + problems

    def _warnings(self) -> list[str]:
        try:
            return self.lab.warnings(clear_logs=True)
        except LabError as error:
            return [str(error)]

    def discard(self) -> list[str]:
        """Instead of `end`, after a test whose damage cannot be undone. Return the problems that fail the test."""
        self.broken = True
        return self._warnings()

    def _names(self, node: Node) -> list[list[str]]:
        """The node's RDMA devices and network namespaces."""
        return [node.listdir(folder) if node.exists(folder) else [] for folder in (DEVICES, "/run/netns")]

    def _network(self, node: Node) -> list[str]:
        # From here on, `network_changed` reports only what this output may not show.
        node.network_changed()
        node.write("/run/queries", NETWORK_QUERIES)

        def settled() -> str | None:
            # The kernel takes up to a second to notice that a link has its carrier.
            output = node.run(["ip", "-batch", "/run/queries"]).output
            return None if re.search(r"NO-CARRIER[^>]*LOWER_UP", output) else output

        return sorted(node.wait_until(settled, "the links to settle").splitlines())

    def _unload(self, node: Node, keep: list[str]) -> None:
        """Unload the modules that were built here, except `keep`."""
        remove_endpoints(node)
        for name in node.loaded_modules():
            if name not in keep and (self.lab.config.modules / f"{name}.ko").exists():
                rmmod_when_unused(node, name)

    def _restore(self) -> bool:
        """Return whether the guests are as they were after booting. Do only what the test has made necessary."""
        lab = self.lab
        has_intervened = self._interventions() != self._interventions_before
        if has_intervened:
            for node in lab.nodes:
                if node.frozen:
                    node.thaw()
            for cable in lab.cables:
                cable.plug()
        if self._losses() != self._losses_before:
            # A sweep that met the loss would time out during the next test, and opensm would reset the link.
            for node in lab.nodes:
                lab.fabric.stop_managers(node)
        try:
            changed = list(itertools.compress(lab.nodes, in_parallel(self._clean_up, lab.nodes)))
            if not all(in_parallel(self._repair, changed)):
                return False
            if changed or has_intervened:
                in_parallel(lab.fabric.wait_until_ready, lab.nodes)
        except (CommandFailed, OSError):
            return False
        return True

    def _clean_up(self, node: Node) -> bool:
        """Remove the test's processes and modules. Return whether the node may need `_repair`."""
        node.kill_jobs()
        self._unload(node, keep=self._library)
        return node.network_changed() or not self._is_complete(node)

    def _is_complete(self, node: Node) -> bool:
        has_modules = set(self._library) <= set(node.loaded_modules())
        return has_modules and self.lab.fabric.is_intact(node) and self._names(node) == self._pristine_names[node]

    def _repair(self, node: Node) -> bool:
        def is_pristine() -> bool:
            return self._is_complete(node) and self._network(node) == self._pristine_network[node]

        if is_pristine():
            return True
        self.lab.fabric.bring_up(node)
        self.lab.load_library(node)
        return is_pristine()

    def scan(self) -> list[str]:
        """Look for leaks of all tests since the last scan. Each is blamed on the test that allocated it."""
        return [problem for found in in_parallel(self._scan, self.lab.nodes) for problem in found]

    def _scan(self, node: Node) -> list[str]:
        starts, self._unscanned[node] = self._unscanned[node], []
        if not starts:
            return []
        # Otherwise the library's own lists could keep lost objects reachable.
        self._unload(node, keep=self.lab.fabric_modules)
        found = leaks.find_leaks(node)
        self.lab.load_library(node)

        reports: dict[str, list[str]] = {}
        for leak in found:
            index = bisect.bisect(starts, leak.allocated, key=lambda each: each.jiffies)
            culprit = starts[index - 1] if index else TestStart(0, f"what ran before {starts[0].test}", may_leak=False)
            if not culprit.may_leak:
                reports.setdefault(culprit.test, []).append(leak.report)
        return [
            f"{test} leaked {len(objects)} object(s) on {node}:\n" + "\n".join(objects[:5])
            for test, objects in reports.items()
        ]
