# SPDX-License-Identifier: GPL-2.0
"""A lab that serves one test after another. It restores the guests after each, and reports warnings and leaks."""

import bisect
import shutil
from dataclasses import dataclass

from tandem_lab import CommandFailed, Config, Lab, LabError, Node, leaks
from tandem_lab.waiting import in_parallel

CONFIGFS = "/sys/kernel/config/tandem"
NETWORK_QUERIES = "address\nroute\nneighbour show nud permanent\nnetns list\n"


@dataclass(frozen=True)
class TestStart:
    """When a test started on a node, in jiffies. A leak is blamed on the last test that started before it."""

    jiffies: int
    test: str
    may_leak: bool


class SharedLab:
    def __init__(self, config: Config) -> None:
        self.lab = Lab(config).__enter__()
        self._unscanned: dict[Node, list[TestStart]] = {node: [] for node in self.lab.nodes}
        self._pristine = dict(zip(self.lab.nodes, in_parallel(self._configuration, self.lab.nodes), strict=True))
        self._library = self.lab.nodes[0].loaded_modules()
        self._boots: dict[Node, int] = {}
        self.broken = False
        """The next test needs new guests."""

    def begin(self, test: str, may_leak: bool) -> None:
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
            for node in lab.nodes:
                if node.frozen:
                    node.thaw()
            for cable in lab.cables:
                cable.plug()
            restored = in_parallel(self._restore, lab.nodes)
            if scan or not all(restored) or lab.warnings():
                problems += self.scan()
        except LabError as error:
            problems.append(f"the guests could not be restored: {error}")
            restored = [False]

        warnings = self._warnings()
        # Most checkers report only once per boot, so a warning calls for new guests.
        if warnings or not all(restored):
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

    def _configuration(self, node: Node) -> str:
        node.write("/run/queries", NETWORK_QUERIES)
        lines = node.run(["ip", "-batch", "/run/queries"]).output.splitlines()
        return "\n".join(sorted(lines) + node.listdir("/sys/class/infiniband"))

    def _unload(self, node: Node, keep: list[str]) -> None:
        """Unload the modules that were built here, except `keep`."""
        if node.exists(CONFIGFS) and (endpoints := node.listdir(CONFIGFS)):
            node.run(["rmdir", *(f"{CONFIGFS}/{name}" for name in endpoints)])
        folder = self.lab.config.modules
        if names := [name for name in node.loaded_modules() if name not in keep and (folder / f"{name}.ko").exists()]:
            node.rmmod(*names)

    def _restore(self, node: Node) -> bool:
        node.kill_jobs()
        try:
            self._unload(node, keep=self._library)
            loaded = set(self.lab.fabric_modules) <= set(node.loaded_modules())
            if not (loaded and self.lab.fabric.is_intact(node) and self._is_pristine(node)):
                self.lab.fabric.bring_up(node)
                if not self._is_pristine(node):
                    return False
            self.lab.fabric.wait_until_ready(node)
            self.lab.load_library(node)
        except (CommandFailed, OSError):
            return False
        return True

    def _is_pristine(self, node: Node) -> bool:
        return node.exists("/sys/class/infiniband") and self._configuration(node) == self._pristine[node]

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
