# SPDX-License-Identifier: GPL-2.0
"""kmemleak, on the debug kernel."""

import re
from dataclasses import dataclass

from .node import Node

KMEMLEAK = "/sys/kernel/debug/kmemleak"
MINIMUM_AGE = 5
"""kmemleak ignores objects that are younger than this many seconds."""


@dataclass(frozen=True)
class Leak:
    allocated: int
    """The time of the allocation, in jiffies."""
    report: str


def jiffies(node: Node) -> int:
    return int(re.findall(r"^jiffies: (\d+)", node.read("/proc/timer_list"), re.MULTILINE)[0])


def uptime(node: Node) -> float:
    return float(node.read("/proc/uptime").split()[0])


def find_leaks(node: Node) -> list[Leak]:
    """Return the leaks that no earlier call has returned."""
    start = uptime(node)
    # An object is reported only if its checksum is the same as in the scan before.
    node.write(KMEMLEAK, "scan")
    node.wait_until(lambda: uptime(node) > start + MINIMUM_AGE, "allocations to age")
    node.write(KMEMLEAK, "scan")
    if not node.read(KMEMLEAK):
        return []
    # A pointer that moves during a scan looks like a leak. A further scan removes such false reports.
    node.write(KMEMLEAK, "scan")
    reports = re.findall(r"^unreferenced object.*(?:\n .*)*", node.read(KMEMLEAK), re.MULTILINE)
    node.write(KMEMLEAK, "clear")
    return [Leak(int(re.findall(r"jiffies (\d+)", report)[0]), report) for report in reports]
