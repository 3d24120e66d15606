# SPDX-License-Identifier: GPL-2.0
"""The figures and the verdicts, and the table that compares Tandem with its peers."""

import json
import re
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from bench import POLLING_CONTEXTS
from guest import Cost, CountingGuest, Work
from profiles import Profile
from targets import Row

RUNS = 3


class Report:
    """Prints each figure as it comes, and keeps all for the files."""

    def __init__(self, folder: Path, runs: int = RUNS) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.runs = folder, runs
        self._costs: dict[tuple[str, Work], tuple[str, Cost]] = {}
        self.results: dict[str, Any] = {}
        self.missed: list[str] = []

    def verdict(self, name: str, ratio: float, target: float) -> str:
        if ratio > target:
            self.missed.append(name)
        return f"{ratio:>7.3f}{target:>7.3f}  {'met' if ratio <= target else 'MISSED'}"

    def keep_profile(self, name: str, profile: Profile) -> None:
        (self.folder / f"{re.sub(r'\W+', '-', name)}.txt").write_text(profile.text())

    def _cost(self, guest: CountingGuest, peer: str, work: Work) -> tuple[str, Cost]:
        """With the peer's label. One that has a choice gets the polling context that is best for this work."""
        if (peer, work) not in self._costs:
            label, run = peer, guest.peers()[peer]
            if peer in POLLING_CONTEXTS:
                trial = replace(work, count=max(work.count // 4, 1))
                best = min(POLLING_CONTEXTS[peer], key=lambda poll: run(trial, poll).elapsed)
                label, run = f"{peer}, {best}", partial(run, poll=best)
            self._costs[peer, work] = label, guest.cost(run, work, self.runs)
        return self._costs[peer, work]

    def compare(self, guest: CountingGuest, rows: list[Row]) -> None:
        print(f"\nBoth ends together, for one message or round trip, on Linux {guest.release}")
        print(f"{'':<34}{'instructions':>12}{'requests':>10}{'doorbells':>10}{'completions':>12}{'copies':>7}", end="")
        print(f"{'ratio':>7}{'target':>7}")
        for row in rows:
            entry: dict[str, Any] = asdict(row.work) | {"kernel": guest.release, "target": row.target}
            for side, peer in (("peer", row.peer), ("ours", row.ours)):
                label, cost = self._cost(guest, peer, row.work)
                events = cost.profile.events()
                copies = max(0, cost.profile.copied) / row.work.size / (2 if row.work.mode == "ping" else 1)
                entry[side] = {"name": label, "instructions": cost.instructions, **events, "copies": copies}
                self.keep_profile(f"{peer} {row.work.title}", cost.profile)
                line = f"{row.work.title if side == 'peer' else '':<15}{label:<19}{cost.instructions:>12,.0f}"
                line += "{work_requests:>10.3f}{doorbells:>10.3f}{completions:>12.3f}".format_map(events)
                print(f"{line}{copies:>7.1f}", end="\n" if side == "peer" else "")
            entry["ratio"] = entry["ours"]["instructions"] / entry["peer"]["instructions"]
            print(self.verdict(row.name, entry["ratio"], row.target), flush=True)
            self.results.setdefault("rows", []).append(entry)

    def save(self) -> None:
        (self.folder / "results.json").write_text(json.dumps(self.results, indent=2) + "\n")
