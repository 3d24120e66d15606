# SPDX-License-Identifier: GPL-2.0
"""Writes scripts for nvme_host.ko, and reads its answers. tests/modules/nvme_host.rs has the syntax."""

import re
from typing import NamedTuple

TARGET = "192.0.2.2"
DO_NOT_RETRY = 0x4000


class Answer(NamedTuple):
    status: int
    """Without the bit for "do not retry"."""
    result: int
    data: str
    """What the command's pages hold afterwards: pattern, untouched, zeros, other or none."""


def patch(fields):
    """`fields` maps offsets to the little-endian numbers that are XORed in there."""
    parts = [(at, value.to_bytes((value.bit_length() + 7) // 8, "little")) for at, value in fields.items() if value]
    return "/".join(f"{at}={value.hex()}" for at, value in parts)


def command(kind, queue, fields, size=0, seed=0, count=1):
    return f"{kind}:{queue}:{size}:{seed}:{count}:{patch(fields)}"


def connect(queue, entries=16, keep_alive_ms=0, xor=None):
    fields = {0: 0x7F, 4: 1, 42: queue, 44: entries - 1, 48: keep_alive_ms}
    return command("k", queue, with_xor(fields, xor), 1024)


def with_xor(fields, xor):
    return fields | {at: fields.get(at, 0) ^ value for at, value in (xor or {}).items()}


ENABLE = [command("n", 0, {0: 0x7F, 44: 0x14, 48: 0x460001}), command("n", 0, {0: 0x7F, 4: 4, 44: 0x1C})]
"""Sets CC, and reads CSTS."""


def start(entries=16, keep_alive_ms=0):
    """Four steps, after which queue 1 takes I/O."""
    return [connect(0, entries, keep_alive_ms), *ENABLE, connect(1, entries)]


def io(kind, block, size, seed=0, count=1, xor=None):
    """A Read for the kinds r and R, and otherwise a Write."""
    fields = {0: 2 if kind in "rR" else 1, 4: 1, 40: block, 48: size // 512 - 1}
    return command(kind, 1, with_xor(fields, xor), size, seed, count)


def play(node, *steps, peer=TARGET, stay=False, **parameters):
    """Returns the answers. They stop early if the connection ends. With `stay`, the module stays connected."""
    since = node.mark()
    node.insmod("nvme_host", peer=peer, script=",".join(steps), **parameters)
    if not stay:
        node.rmmod("nvme_host")
    log = node.dmesg(since)
    assert all(back == lent for back, lent in re.findall(r"closed with (\d+) of (\d+) requests back", log))
    found = re.findall(r"nvme_host: answer (\w+) (\w+) (\w+)", log)
    return [Answer(int(status, 16) & ~DO_NOT_RETRY, int(result, 16), data) for status, result, data in found]


def after_start(node, *steps, entries=16, **parameters):
    """The answers to `steps`, on a controller that has an I/O queue."""
    answers = play(node, *start(entries), *steps, size=entries, **parameters)
    assert [answer.status for answer in answers[:4]] == [0] * 4
    return answers[4:]


def assert_pages_cross(node, gathers=True, largest=64 << 10, **parameters):
    """Writes pages, with each kind of invalidation and in the capsule, and reads them back in the other way."""
    cases = [("w", "R", 0, 512, 1), ("W", "r", 8, largest, 1), ("w", "r", 1024, 12_800, 15)]
    cases += [("c", "r", 2048, 4096, 3)] * gathers
    steps = [
        io(kind, block, size, seed, count)
        for seed, (*kinds, block, size, count) in enumerate(cases, 1)
        for kind in kinds
    ]
    answers = after_start(node, *steps, **parameters)
    assert answers == [Answer(0, 0, "pattern")] * 2 * sum(case[-1] for case in cases)
