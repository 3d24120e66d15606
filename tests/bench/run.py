# SPDX-License-Identifier: GPL-2.0
"""make bench: instructions per message, against a C module and RDS. See Documentation/developer/benchmark.rst."""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bench import POLLING_CONTEXTS, SOURCES, Bench, Cost, Run, Work
from profiles import Profile

from tandem_lab import Config, LabError
from tandem_lab.config import CHECKOUT
from tandem_lab.errors import exit_status

KIB = 1024
RUNS = 3
PEERS: dict[str, Callable[..., Run]] = {
    "C": Bench.c_module,
    "library": Bench.library,
    "check": Bench.check,
    "RDS": Bench.rds,
    "channel": Bench.channel,
    "seqpacket": Bench.seqpacket,
}
SIZES = (64, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB)
CONNECTIONS = (1, 16, 256)
MOST_GROWTH = 1.25
"""Of a message's cost, from the fewest connections to the most."""
MOST_MEMORY_GROWTH = 1.02
IDLE_QPS = (0, 1024, 4096)
MOST_IDLE_GROWTH = 1.2
"""Of a connect and close, and of the revocation of one QP, from the fewest idle QPs to the most."""
SOCKET_WORK = {
    "ping 64 B": Work("ping", 64, 2000),
    "stream 64 B": Work("stream", 64, 30000),
    "stream 64 KiB": Work("stream", 64 * KIB, 500),
    "open and close": Work("open", 1, 1000),
}
IDLE_SOCKETS = 10_000
STOPPED_READERS = 16
SOCKET_TARGETS = {
    "QPs at each end": 1,
    "KiB for an idle socket at each end": 16,
    "ping beside idle sockets, to alone": 1.1,
    "ping beside stopped readers, to alone": 1.02,
    "stream beside stopped readers, to alone": 1.02,
    "open and close, to ping": 3,
}
NVME_WORK = [
    (Work(mode, size, count), depth)
    for size, count in ((4 * KIB, 1024), (128 * KIB, 256))
    for mode in ("read", "write")
    for depth in (1, 32)
]
NVME_TARGET = 1.00


@dataclass(frozen=True)
class Row:
    ours: str
    peer: str
    work: Work
    target: float
    """The most that ours may cost, as a multiple of the peer."""

    @property
    def title(self) -> str:
        size = self.work.size
        return f"{self.work.mode} {f'{size // KIB} KiB' if size >= KIB else f'{size} B'}"


ROWS = [
    Row("library", "C", Work("ping", 64, 5000), 1.015),
    Row("library", "C", Work("stream", 64, 10000), 1.015),
    Row("library", "C", Work("write", 64 * KIB, 500), 1.015),
    Row("check", "C", Work("ping", 64, 5000), 1.05),
    Row("check", "C", Work("stream", 64, 10000), 0.08),
    Row("check", "C", Work("stream", 64 * KIB, 500), 1.10),
    Row("channel", "RDS", Work("ping", 64, 2000), 0.78),
    Row("channel", "RDS", Work("stream", 64, 30000), 0.14),
    Row("channel", "RDS", Work("stream", 64 * KIB, 500), 0.63),
    Row("seqpacket", "RDS", Work("ping", 64, 2000), 0.78),
    Row("seqpacket", "RDS", Work("stream", 64, 30000), 0.14),
    Row("seqpacket", "RDS", Work("stream", 64 * KIB, 500), 0.63),
    Row("seqpacket", "RDS", Work("mmsg", 64, 500 * 64), 0.10),
]


class Report:
    """Prints each figure as it comes, and keeps all for the files."""

    def __init__(self, bench: Bench, folder: Path, runs: int = RUNS) -> None:
        self._bench, self._folder, self._runs = bench, folder, runs
        self._costs: dict[tuple[str, Work], tuple[str, Cost]] = {}
        self.results: dict[str, Any] = {"kernel": bench.node.read("/proc/sys/kernel/osrelease")}
        self.missed: list[str] = []

    def _verdict(self, name: str, ratio: float, target: float) -> str:
        if ratio > target:
            self.missed.append(name)
        return f"{ratio:>7.3f}{target:>7.3f}  {'met' if ratio <= target else 'MISSED'}"

    def _keep_profile(self, name: str, profile: Profile) -> None:
        (self._folder / f"{re.sub(r'\W+', '-', name)}.txt").write_text(profile.text())

    def _cost(self, peer: str, work: Work) -> tuple[str, Cost]:
        """With the peer's label. One that has a choice gets the polling context that is best for this work."""
        if (peer, work) not in self._costs:
            label, run = peer, partial(PEERS[peer], self._bench)
            if peer in POLLING_CONTEXTS:
                trial = replace(work, count=max(work.count // 4, 1))
                best = min(POLLING_CONTEXTS[peer], key=lambda poll: run(trial, poll).elapsed)
                label, run = f"{peer}, {best}", partial(run, poll=best)
            self._costs[peer, work] = label, self._bench.cost(run, work, self._runs)
        return self._costs[peer, work]

    def compare(self, rows: list[Row]) -> None:
        print(
            f"\n{'':<34}{'instructions':>12}{'requests':>10}{'doorbells':>10}{'completions':>12}{'copies':>7}", end=""
        )
        print(f"{'ratio':>7}{'target':>7}")
        for row in rows:
            entry: dict[str, Any] = asdict(row.work) | {"target": row.target}
            for side, peer in (("peer", row.peer), ("ours", row.ours)):
                label, cost = self._cost(peer, row.work)
                events = cost.profile.events()
                copies = max(0, cost.profile.copied) / row.work.size / (2 if row.work.mode == "ping" else 1)
                entry[side] = {"name": label, "instructions": cost.instructions, **events, "copies": copies}
                self._keep_profile(f"{peer} {row.title}", cost.profile)
                line = f"{row.title if side == 'peer' else '':<15}{label:<19}{cost.instructions:>12,.0f}"
                line += "{work_requests:>10.3f}{doorbells:>10.3f}{completions:>12.3f}".format_map(events)
                print(f"{line}{copies:>7.1f}", end="\n" if side == "peer" else "")
            entry["ratio"] = entry["ours"]["instructions"] / entry["peer"]["instructions"]
            print(self._verdict(f"{row.ours} {row.title}", entry["ratio"], row.target), flush=True)
            self.results.setdefault("rows", []).append(entry)

    def scale(self, connections: tuple[int, ...] = CONNECTIONS, messages: int = 10000) -> None:
        connecting = self._bench.connecting()
        self._keep_profile("connecting", connecting.profile)
        self.results["connecting"] = connecting.elapsed
        print(f"\nTo connect and exchange one message: {connecting.elapsed:,} instructions")
        print(f"\n{'connections':>11}{'a round trip':>14}{'KiB each':>10}{'after ten times the messages':>30}")
        loads = []
        for count in connections:
            load = self._bench.busy(count, messages)
            loads.append(load)
            self._keep_profile(f"connections {count}", load.cost.profile)
            figures = {"instructions": load.cost.instructions, "early_kib": load.early_kib, "late_kib": load.late_kib}
            self.results.setdefault("scaling", []).append({"connections": count} | figures)
            print(
                "{:>11}{instructions:>14,.0f}{early_kib:>10,.0f}{late_kib:>30,.0f}".format(count, **figures), flush=True
            )
        growth = loads[-1].cost.instructions / loads[0].cost.instructions
        print(f"\nCost, last to first    {self._verdict('scaling', growth, MOST_GROWTH)}")
        growth = max(load.late_kib / load.early_kib for load in loads)
        print(f"Memory, late to early  {self._verdict('memory', growth, MOST_MEMORY_GROWTH)}")

    def idle(self, counts: tuple[int, ...] = IDLE_QPS) -> None:
        print(f"\n{'idle QPs':>8}{'connect and close':>19}{'revoke all':>14}")
        costs = {}
        for count in counts:
            cost = costs[count] = self._bench.beside_idle(count)
            self.results.setdefault("idle", []).append({"queue_pairs": count} | asdict(cost))
            print(f"{count:>8}{cost.connect:>19,}{cost.revoke:>14,}", flush=True)
        growth = costs[counts[-1]].connect / costs[counts[0]].connect
        print(f"\nConnecting, last to first    {self._verdict('idle connect', growth, MOST_IDLE_GROWTH)}")
        per_qp = [cost.revoke / count for count, cost in costs.items() if count]
        growth = per_qp[-1] / per_qp[0]
        print(f"Revoking a QP, last to first {self._verdict('idle revoke', growth, MOST_IDLE_GROWTH)}")

    def _socket_cost(self, name: str, work: Work) -> float:
        cost = self._bench.cost(self._bench.sockets, work, self._runs)
        self._keep_profile(f"sockets {name}", cost.profile)
        self.results.setdefault("sockets", {})[name] = cost.instructions
        print(f"{name:<40}{cost.instructions:>12,.0f}", flush=True)
        return cost.instructions

    def sockets(self, works: dict[str, Work] = SOCKET_WORK, idle: int = IDLE_SOCKETS) -> None:
        print(f"\n{'sockets':<40}{'instructions':>12}")
        with self._bench.sockets_on():
            alone = {name: self._socket_cost(name, work) for name, work in works.items()}

            def growth(name: str, others: str) -> float:
                return self._socket_cost(f"{name} beside {others}", works[name]) / alone[name]

            with self._bench.holding("idle", idle) as held:
                ratios = [growth("ping 64 B", f"{idle} idle sockets")]
            with self._bench.holding("stopped", STOPPED_READERS):
                ratios += [growth(name, f"{STOPPED_READERS} stopped readers") for name in ("ping 64 B", "stream 64 B")]
        ratios.append(alone["open and close"] / alone["ping 64 B"])
        print(f"\n{'':<40}{'figure':>7}{'target':>7}")
        for (name, target), figure in zip(SOCKET_TARGETS.items(), [held.queue_pairs, held.kib, *ratios], strict=True):
            self.results["sockets"][name] = figure
            print(f"{name:<40}{self._verdict(f'sockets: {name}', figure, target)}")

    def nvme(self, works: list[tuple[Work, int]] = NVME_WORK) -> None:
        titles = [f"{work.mode} {work.size // KIB} KiB, depth {depth}" for work, depth in works]
        costs = {}
        for target in ("nvmet-rdma", "sample"):
            with self._bench.nvme_disk(target) as disk:
                costs[target] = [self._bench.disk_cost(disk, *work, self._runs) for work in works]
            for title, cost in zip(titles, costs[target], strict=True):
                self._keep_profile(f"nvme {target} {title}", cost.profile)
        print(f"\n{'NVMe, one I/O':<26}{'nvmet-rdma':>12}{'sample':>12}{'copies':>7}{'ratio':>7}{'target':>7}")
        for title, (work, _), theirs, ours in zip(titles, works, *costs.values(), strict=True):
            figures = {"nvmet-rdma": theirs.instructions, "sample": ours.instructions}
            copies = (ours.profile.copied - theirs.profile.copied) / work.size
            self.results.setdefault("nvme", {})[title] = figures | {"extra_copies": copies}
            verdict = self._verdict(f"nvme: {title}", ours.instructions / theirs.instructions, NVME_TARGET)
            print(f"{title:<26}{theirs.instructions:>12,.0f}{ours.instructions:>12,.0f}{copies:>+7.1f}{verdict}")

    def plot(self, sizes: tuple[int, ...] = SIZES, volume: int = 8 << 20, most: int = 5000) -> None:
        """Each peer streams about `volume` bytes at each size, in at most `most` messages."""
        print(f"\n{'stream, bytes':<14}" + "".join(f"{peer:>10}" for peer in PEERS))
        lines = [" ".join(["size", *PEERS])]
        for size in sizes:
            work = Work("stream", size, min(most, volume // size))
            costs = {peer: round(run(self._bench, work).elapsed / work.count) for peer, run in PEERS.items()}
            print(f"{size:<14}" + "".join(f"{cost:>10,}" for cost in costs.values()), flush=True)
            lines.append(" ".join(map(str, [size, *costs.values()])))
            self.results.setdefault("sizes", []).append({"size": size} | costs)
        (self._folder / "sizes.dat").write_text("\n".join(lines) + "\n")
        if subprocess.run(["gnuplot", str(SOURCES / "sizes.gnuplot")], cwd=self._folder, check=False).returncode:
            raise LabError("gnuplot failed")

    def save(self) -> None:
        (self._folder / "results.json").write_text(json.dumps(self.results, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the parts whose names contain one of these, split by commas")
    wanted = [" ".join(name.split()) for name in parser.parse_args().only.lower().split(",")]
    names = {f"{row.ours} {row.title}": row for row in ROWS}
    rows = [row for name, row in names.items() if any(only in name.lower() for only in wanted)]
    others = {
        "scaling": Report.scale,
        "idle": Report.idle,
        "sockets": Report.sockets,
        "nvme": Report.nvme,
        "plot": Report.plot,
    }
    parts = [part for name, part in others.items() if any(only in name for only in wanted)]
    for only in wanted:
        if not any(only in name.lower() for name in [*names, *others]):
            raise LabError(f"no part of the benchmark is called {only!r}; they are: {', '.join([*names, *others])}")

    Config().build(tests=True)
    folder = CHECKOUT / "build/bench"
    with Bench.boot(folder) as bench:
        bench.use_up_low_numbers()
        report = Report(bench, folder)
        print(f"Both ends together, for one message or round trip, on Linux {report.results['kernel']}")
        if rows:
            report.compare(rows)
        for part in parts:
            part(report)  # type: ignore[operator]
    report.save()
    print(f"\nThe figures, the profiles and the plot are in {folder.relative_to(CHECKOUT)}/")
    if report.missed:
        raise LabError(f"over the target: {', '.join(report.missed)}")


if __name__ == "__main__":
    sys.exit(exit_status(main))
