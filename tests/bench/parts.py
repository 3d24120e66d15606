# SPDX-License-Identifier: GPL-2.0
"""The parts of the benchmark that have a table of their own."""

from dataclasses import asdict

import targets
from bench import Bench
from guest import KIB, Work
from report import Report
from switches import SPINNERS, TwoCpus


def scale(
    report: Report, bench: Bench, connections: tuple[int, ...] = targets.CONNECTIONS, messages: int = 10000
) -> None:
    connecting = bench.connecting()
    report.keep_profile("connecting", connecting.profile)
    report.results["connecting"] = connecting.elapsed
    print(f"\nTo connect and exchange one message: {connecting.elapsed:,} instructions")
    print(f"\n{'connections':>11}{'a round trip':>14}{'KiB each':>10}{'after ten times the messages':>30}")
    loads = []
    for count in connections:
        load = bench.busy(count, messages)
        loads.append(load)
        report.keep_profile(f"connections {count}", load.cost.profile)
        figures = {"instructions": load.cost.instructions, "early_kib": load.early_kib, "late_kib": load.late_kib}
        report.results.setdefault("scaling", []).append({"connections": count} | figures)
        print("{:>11}{instructions:>14,.0f}{early_kib:>10,.0f}{late_kib:>30,.0f}".format(count, **figures), flush=True)
    growth = loads[-1].cost.instructions / loads[0].cost.instructions
    print(f"\nCost, last to first    {report.verdict('scaling', growth, targets.MOST_GROWTH)}")
    growth = max(load.late_kib / load.early_kib for load in loads)
    print(f"Memory, late to early  {report.verdict('memory', growth, targets.MOST_MEMORY_GROWTH)}")


def idle(report: Report, bench: Bench, counts: tuple[int, ...] = targets.IDLE_QPS) -> None:
    print(f"\n{'idle QPs':>8}{'connect and close':>19}{'revoke all':>14}")
    costs = {}
    for count in counts:
        cost = costs[count] = bench.beside_idle(count)
        report.results.setdefault("idle", []).append({"queue_pairs": count} | asdict(cost))
        print(f"{count:>8}{cost.connect:>19,}{cost.revoke:>14,}", flush=True)
    growth = costs[counts[-1]].connect / costs[counts[0]].connect
    print(f"\nConnecting, last to first    {report.verdict('idle connect', growth, targets.MOST_IDLE_GROWTH)}")
    per_qp = [cost.revoke / count for count, cost in costs.items() if count]
    growth = per_qp[-1] / per_qp[0]
    print(f"Revoking a QP, last to first {report.verdict('idle revoke', growth, targets.MOST_IDLE_GROWTH)}")


def socket_cost(report: Report, bench: Bench, name: str, work: Work) -> float:
    cost = bench.cost(bench.sockets, work, report.runs)
    report.keep_profile(f"sockets {name}", cost.profile)
    report.results.setdefault("sockets", {})[name] = cost.instructions
    print(f"{name:<40}{cost.instructions:>12,.0f}", flush=True)
    return cost.instructions


def sockets(
    report: Report, bench: Bench, works: dict[str, Work] = targets.SOCKET_WORK, idle: int = targets.IDLE_SOCKETS
) -> None:
    print(f"\n{'sockets':<40}{'instructions':>12}")
    with bench.sockets_on():
        alone = {name: socket_cost(report, bench, name, work) for name, work in works.items()}

        def growth(name: str, others: str) -> float:
            return socket_cost(report, bench, f"{name} beside {others}", works[name]) / alone[name]

        with bench.holding("idle", idle) as held:
            ratios = [growth("ping 64 B", f"{idle} idle sockets")]
        with bench.holding("stopped", targets.STOPPED_READERS):
            ratios += [
                growth(name, f"{targets.STOPPED_READERS} stopped readers") for name in ("ping 64 B", "stream 64 B")
            ]
    ratios.append(alone["open and close"] / alone["ping 64 B"])
    print(f"\n{'':<40}{'figure':>7}{'target':>7}")
    for (name, target), figure in zip(
        targets.SOCKET_TARGETS.items(), [held.queue_pairs, held.kib, *ratios], strict=True
    ):
        report.results["sockets"][name] = figure
        print(f"{name:<40}{report.verdict(f'sockets: {name}', figure, target)}")


def nvme(report: Report, bench: Bench, works: list[tuple[Work, int]] = targets.NVME_WORK) -> None:
    titles = [f"{work.mode} {work.size // KIB} KiB, depth {depth}" for work, depth in works]
    costs = {}
    for target in ("nvmet-rdma", "sample"):
        with bench.nvme_disk(target) as disk:
            costs[target] = [bench.disk_cost(disk, *work, report.runs) for work in works]
        for title, cost in zip(titles, costs[target], strict=True):
            report.keep_profile(f"nvme {target} {title}", cost.profile)
    print(f"\n{'NVMe, one I/O':<26}{'nvmet-rdma':>12}{'sample':>12}{'copies':>7}{'ratio':>7}{'target':>7}")
    for title, (work, _), theirs, ours in zip(titles, works, *costs.values(), strict=True):
        figures = {"nvmet-rdma": theirs.instructions, "sample": ours.instructions}
        copies = (ours.profile.copied - theirs.profile.copied) / work.size
        report.results.setdefault("nvme", {})[title] = figures | {"extra_copies": copies}
        verdict = report.verdict(f"nvme: {title}", ours.instructions / theirs.instructions, targets.NVME_TARGET)
        print(f"{title:<26}{theirs.instructions:>12,.0f}{ours.instructions:>12,.0f}{copies:>+7.1f}{verdict}")


def busy_poll(report: Report, guest: TwoCpus, round_trips: int = 1000) -> None:
    print("\nContext switches per round trip, with two CPUs")
    print(f"{'tasks':<8}{'SO_BUSY_POLL at':<16}{'client':>8}{'server':>8}{'guest':>8}")
    for placement in ("free", "pinned"):
        for spinners in SPINNERS:
            figures = asdict(guest.switches(spinners, placement == "pinned", round_trips, report.runs))
            report.results.setdefault("busy_poll", {}).setdefault(placement, {})[spinners] = figures
            line = "{client:>8.2f}{server:>8.2f}{guest:>8.2f}".format_map(figures)
            print(f"{placement:<8}{spinners:<16}{line}", flush=True)
