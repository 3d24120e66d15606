# SPDX-License-Identifier: GPL-2.0
"""What plugin.c counted, by function."""

import bisect
import functools
import re
import subprocess
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tandem_lab import Node

type Function = tuple[str, str]
"""Its module and its name."""

USER_SPACE = ("user", "user space")
SOFT_ROCE = "rdma_rxe"
COPY_ROUTINES = {"memcpy", "__memcpy", "__pi_memcpy", "memmove", "__memmove", "rep_movs_alternative"}
# Soft-RoCE's functions that run once for each of these.
EVENTS = {"work_requests": "do_complete", "doorbells": "rxe_post_send", "completions": "rxe_cq_post"}


@functools.cache
def functions_in(module: Path) -> list[tuple[int, str]]:
    listing = subprocess.check_output(["objdump", "--syms", "--demangle", "-j", ".text", str(module)], text=True)
    found = re.findall(r"^(\w+) .* F \.text\s+\w+ (?:\.hidden )?(.*)$", listing, re.MULTILINE)
    return [(int(offset, 16), re.sub(r"\[[0-9a-f]+\]", "", name)) for offset, name in found]


class Symbols:
    """Reading /proc/kallsyms is slow, so the checkout's modules, which come and go, are read from their files."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._ours = {module.stem for module in node.config.modules.glob("*.ko")}
        self._lasting: list[tuple[int, Function]] = []
        for line in node.read("/proc/kallsyms").splitlines():
            address, kind, name, *module = line.split()
            owner = module[0].strip("[]") if module else "kernel"
            if kind in "tTwW" and owner not in self._ours:
                self._lasting.append((int(address, 16), (owner, name)))
        # Static functions can share a name. Soft-RoCE's first `do_complete` is the sender's, which EVENTS means.
        seen: Counter[Function] = Counter()
        self._lasting.sort()
        for index, (start, function) in enumerate(self._lasting):
            seen[function] += 1
            if seen[function] > 1:
                self._lasting[index] = start, (function[0], f"{function[1]}#{seen[function]}")

    def table(self) -> list[tuple[int, Function]]:
        table = [(0, USER_SPACE), *self._lasting]
        for module in self._ours.intersection(self._node.loaded_modules()):
            base = int(self._node.read(f"/sys/module/{module}/sections/.text"), 16)
            functions = functions_in(self._node.config.modules / f"{module}.ko")
            table += [(base + offset, (module, name)) for offset, name in functions]
        return sorted(table)


@dataclass
class Profile:
    instructions: dict[Function, float] = field(default_factory=lambda: defaultdict(float))
    calls: dict[Function, float] = field(default_factory=lambda: defaultdict(float))
    copied: float = 0
    """Bytes that were copied outside Soft-RoCE, in pieces too large to be anything but payload."""

    @classmethod
    def read(cls, counts: Path, symbols: Symbols, size: int) -> "Profile":
        table, profile = symbols.table(), cls()
        starts = [start for start, _ in table]
        for line in counts.read_text().splitlines():
            address, runs, instructions, callee, stored = map(int, line.split())
            start, function = table[bisect.bisect_right(starts, address) - 1]
            profile.instructions[function] += instructions
            if address == start:
                profile.calls[function] += runs
            _, (_, called) = table[bisect.bisect_right(starts, callee) - 1]
            if called in COPY_ROUTINES and function[0] != SOFT_ROCE and stored >= 0.9 * runs * min(size, 1024):
                profile.copied += stored
        counts.unlink()
        return profile

    def beyond(self, overhead: "Profile", messages: int) -> "Profile":
        """What each of `messages` added to `overhead`."""
        result = Profile(copied=(self.copied - overhead.copied) / messages)
        for function in {*self.instructions, *overhead.instructions}:
            result.instructions[function] = (self.instructions[function] - overhead.instructions[function]) / messages
            result.calls[function] = (self.calls[function] - overhead.calls[function]) / messages
        return result

    def events(self) -> dict[str, float]:
        return {event: self.calls[SOFT_ROCE, name] for event, name in EVENTS.items()}

    def by_module(self) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for (module, _), instructions in self.instructions.items():
            sums[module] += instructions
        return {module: total for module, total in sorted(sums.items(), key=lambda item: -item[1]) if total >= 0.5}

    def text(self) -> str:
        lines = [f"{total:>12,.0f}  {module}" for module, total in self.by_module().items()]
        lines += ["", f"{'instructions':>12}{'calls':>9}  function"]
        for function, instructions in sorted(self.instructions.items(), key=lambda item: -item[1]):
            if instructions >= 0.5:
                lines.append(f"{instructions:>12,.0f}{self.calls[function]:>9.2f}  {function[1]} [{function[0]}]")
        return "\n".join(lines) + "\n"
