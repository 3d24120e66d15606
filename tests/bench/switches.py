# SPDX-License-Identifier: GPL-2.0
"""Context switches with and without SO_BUSY_POLL, in a guest with two CPUs."""

from dataclasses import dataclass, fields

from guest import Guest

WORKERS_CPUS = "/sys/devices/virtual/workqueue/cpumask"
SPIN_US = 20_000
"""Longer than a round trip takes under emulation."""
SPINNERS = {
    "neither end": (),
    "the client": (f"client_busy_poll={SPIN_US}",),
    "both ends": (f"busy_poll={SPIN_US}",),
}


@dataclass(frozen=True, order=True)
class Switches:
    """Per round trip. A process's are its sleeps and its preemptions."""

    guest: float
    client: float
    server: float


class TwoCpus(Guest):
    def switches(self, spinners: str, is_pinned: bool, round_trips: int, runs: int) -> Switches:
        """Of the median run. If `is_pinned`, the client has CPU 0, and the server and Soft-RoCE's workers share 1."""
        self.node.write(WORKERS_CPUS, 0b10 if is_pinned else 0b11)
        words = ["pinned" if is_pinned else "exchange", "ping", 64, round_trips, "sockets", self._address]
        with self._loaded("ib_tandem", sockets="on"):
            results = [self._run_driver(*words, *SPINNERS[spinners]) for _ in range(runs)]
        each = [
            Switches(*(result[f"{field.name}_switches"] / round_trips for field in fields(Switches)))
            for result in results
        ]
        return sorted(each)[runs // 2]
