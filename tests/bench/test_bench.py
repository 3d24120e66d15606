# SPDX-License-Identifier: GPL-2.0
"""The benchmark's harness runs, and counts what is known in advance. The figures are for `make bench`."""

import json
from dataclasses import replace

import parts
import plot
import pytest
from bench import Bench
from guest import Work
from report import Report
from switches import TwoCpus
from targets import ROWS, SOCKET_WORK

from tandem_lab.config import CHECKOUT


@pytest.mark.soak
def test_every_part_of_the_benchmark_runs(modules):
    folder = CHECKOUT / "build/bench-test"
    with Bench.boot(folder) as bench:
        report = Report(folder, runs=1)
        report.compare(
            bench, [replace(ROWS[6], work=Work("ping", 64, 100)), replace(ROWS[-1], work=Work("mmsg", 64, 200))]
        )
        parts.scale(report, bench, connections=(2,), messages=200)
        parts.idle(report, bench, counts=(0, 64, 256))
        parts.sockets(report, bench, {name: replace(work, count=100) for name, work in SOCKET_WORK.items()}, idle=200)
        parts.nvme(report, bench, [(Work("write", 16384, 64), 4)])
        plot.measure(report, bench, sizes=(64,), most=20)
        plot.draw(folder, "stock")
        report.save()
        echo = bench.cost(bench.library, Work("ping", 64, 200))
        queued = bench.library(Work("ping", 64, 20), "workqueue")
        rds = bench.rds(Work("ping", 64, 100))

    # The plugin and the guest's clock count independently.
    assert sum(rds.profile.instructions.values()) == pytest.approx(rds.elapsed, rel=0.02)
    expected = {"work_requests": 2, "doorbells": 2, "completions": 2 + 2 / 32}
    assert echo.profile.events() == pytest.approx(expected, abs=0.05)
    assert queued.profile.calls["ib_core", "ib_cq_poll_work"] >= 20
    assert echo.profile.calls["ib_core", "ib_cq_poll_work"] < 0.1

    results = json.loads((folder / "results.json").read_text())
    # RDS copies from the sender and to the receiver.
    assert results["rows"][0]["peer"]["copies"] == pytest.approx(2, abs=0.1)
    assert results["scaling"][0]["early_kib"] > 0
    assert [name for name in report.missed if name.startswith("idle")] == []
    assert results["idle"][-1]["revoke"] > results["idle"][0]["revoke"]
    assert results["sockets"]["QPs at each end"] == 1
    assert results["sockets"]["open and close"] > results["sockets"]["ping 64 B"] / 2
    assert results["nvme"]["write 16 KiB, depth 4"]["extra_copies"] == pytest.approx(0, abs=0.05)
    assert "rdma_nvme_target" in (folder / "nvme-sample-write-16-KiB-depth-4.txt").read_text()
    assert "tandem::" in (folder / "channel-ping-64-B.txt").read_text()
    assert "RDS" in (folder / "sizes.svg").read_text()


@pytest.mark.soak
def test_context_switches_are_counted(modules):
    folder = CHECKOUT / "build/bench-test"
    report = Report(folder, runs=1)
    with TwoCpus.boot(folder) as guest:
        parts.busy_poll(report, guest, round_trips=200)
    # Without the option each process sleeps, and Soft-RoCE's workers run too.
    pinned = report.results["busy_poll"]["pinned"]
    plain = pinned["neither end"]
    assert 0 < plain["client"] < plain["client"] + plain["server"] < plain["guest"]
    assert pinned["the client"]["client"] < plain["client"]
