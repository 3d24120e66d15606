# SPDX-License-Identifier: GPL-2.0
"""make bench: instructions per message, against a C module, RDS and SMC-R.

See Documentation/developer/benchmark.rst.
"""

import argparse
import sys
from collections.abc import Callable

import parts
import plot
from bench import Bench
from report import Report
from smc import SmcBench
from switches import TwoCpus
from targets import ROWS, SMC_ROWS

from tandem_lab import LabError
from tandem_lab.config import CHECKOUT
from tandem_lab.errors import exit_status

FOLDER = CHECKOUT / "build/bench"
STOCK_PARTS: dict[str, Callable[[Report, Bench], None]] = {
    "scaling": parts.scale,
    "idle": parts.idle,
    "sockets": parts.sockets,
    "nvme": parts.nvme,
    "plot": plot.measure,
}
NAMES = [*(row.name for row in ROWS + SMC_ROWS), *STOCK_PARTS, "busy poll"]


def select(only: str) -> set[str]:
    chosen = set()
    for words in only.lower().split(","):
        wanted = " ".join(words.split())
        if not (found := {name for name in NAMES if wanted in name.lower()}):
            raise LabError(f"no part of the benchmark is called {wanted!r}; they are: {', '.join(NAMES)}")
        chosen |= found
    return chosen


def run_on_stock(report: Report, chosen: set[str]) -> None:
    rows = [row for row in ROWS if row.name in chosen]
    others = [part for name, part in STOCK_PARTS.items() if name in chosen]
    if not rows and not others:
        return
    Bench.config.build(tests=True)
    with Bench.boot(FOLDER) as bench:
        bench.use_up_low_numbers()
        report.results["kernel"] = bench.release
        if rows:
            report.compare(bench, rows)
        for part in others:
            part(report, bench)


def run_on_two_cpus(report: Report, chosen: set[str]) -> None:
    if "busy poll" in chosen:
        TwoCpus.config.build(tests=True)
        with TwoCpus.boot(FOLDER) as guest:
            parts.busy_poll(report, guest)


def run_with_smc(report: Report, chosen: set[str]) -> None:
    rows = [row for row in SMC_ROWS if row.name in chosen]
    if not rows and "plot" not in chosen:
        return
    SmcBench.config.build()
    with SmcBench.boot(FOLDER) as bench:
        bench.use_up_low_numbers()
        bench.allow_smc()
        if rows:
            report.compare(bench, rows)
        if "plot" in chosen:
            plot.measure(report, bench)
            plot.draw(FOLDER, Bench.config.kernel, SmcBench.config.kernel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the parts whose names contain one of these, split by commas")
    chosen = select(parser.parse_args().only)
    report = Report(FOLDER)
    for run in (run_on_stock, run_on_two_cpus, run_with_smc):
        run(report, chosen)
        report.save()
    print(f"\nThe figures, the profiles and the plot are in {FOLDER.relative_to(CHECKOUT)}/")
    if report.missed:
        raise LabError(f"over the target: {', '.join(report.missed)}")


if __name__ == "__main__":
    sys.exit(exit_status(main))
