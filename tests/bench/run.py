# SPDX-License-Identifier: GPL-2.0
"""make bench: instructions a message, Tandem against verbs_peer.ko. See Documentation/benchmark.rst."""

import json
import statistics
import sys
from dataclasses import asdict, dataclass

from tandem_lab import Config, Lab, LabError, Node
from tandem_lab.config import CHECKOUT
from tandem_lab.errors import exit_status

ENDPOINT = "/sys/class/tandem/tandem0"
RESULTS = CHECKOUT / "build/bench.json"
RUNS = 3


@dataclass(frozen=True)
class Case:
    name: str
    mode: str
    size: int
    count: int
    target: float
    """The most that Tandem may cost, as a multiple of the C module."""


CASES = [
    Case("64 B round trip", "ping", 64, 2000, 1.10),
    Case("64 B stream", "stream", 64, 20000, 0.20),
    Case("64 KiB stream", "stream", 65536, 500, 1.10),
]


def run_c(node: Node, address: str, case: Case) -> float:
    node.insmod("verbs_peer", local=address, mode=case.mode, size=case.size, count=case.count)
    elapsed = int(node.read("/sys/module/verbs_peer/parameters/elapsed_ns"))
    node.rmmod("verbs_peer")
    return elapsed / case.count


def run_tandem(node: Node, case: Case) -> float:
    # The exit of insmod and the agent's work would be counted too, so the check that counts is a second
    # one, during which the agent goes straight to sleep.
    node.insmod("ib_tandem", role="loopback", mode=case.mode, size=case.size, count=1)
    node.poll(f"{ENDPOINT}/result", "running")
    node.write(f"{ENDPOINT}/count", case.count)
    if node.write_and_poll(f"{ENDPOINT}/run", 1, f"{ENDPOINT}/result", "running") != "pass":
        raise LabError(f"{case.name} failed: {node.read(f'{ENDPOINT}/last_error')}")
    elapsed = int(node.read(f"{ENDPOINT}/stats/elapsed_ns"))
    node.rmmod("ib_tandem")
    return elapsed / case.count


def main() -> None:
    config = Config(nodes=1, icount=True)
    config.build(tests=True)
    results, missed = [], []
    with Lab(config) as lab:
        (node,) = lab.nodes
        kernel = node.read("/proc/sys/kernel/osrelease")
        print(f"Instructions a message, both ends together; median of {RUNS} runs on Linux {kernel}\n")
        print(f"{'':<16}{'C':>10}{'Tandem':>10}{'ratio':>8}{'target':>8}", flush=True)
        for case in CASES:
            c_runs = [run_c(node, lab.fabric.address(node), case) for _ in range(RUNS)]
            tandem_runs = [run_tandem(node, case) for _ in range(RUNS)]
            c, tandem = statistics.median(c_runs), statistics.median(tandem_runs)
            ratio = tandem / c
            verdict = "met" if ratio <= case.target else "MISSED"
            print(f"{case.name:<16}{c:>10,.0f}{tandem:>10,.0f}{ratio:>8.3f}{case.target:>8.2f}  {verdict}", flush=True)
            results.append(asdict(case) | {"c": c_runs, "tandem": tandem_runs, "ratio": ratio})
            if ratio > case.target:
                missed.append(case.name)
        lab.check_kernels()
    RESULTS.write_text(json.dumps({"kernel": kernel, "cases": results}, indent=2) + "\n")
    print(f"\nEvery run is in {RESULTS.relative_to(CHECKOUT)}")
    if missed:
        raise LabError(f"over the target: {', '.join(missed)}")


if __name__ == "__main__":
    sys.exit(exit_status(main))
