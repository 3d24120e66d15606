# SPDX-License-Identifier: GPL-2.0
"""The message sizes at which Tandem, a driver or an adapter changes what it does."""

import re
from collections.abc import Iterable

from .report import LARGEST_SIZE, CannotRun, integer

MODES = ("ping", "stream", "read", "write", "channel")
INLINE_LIMITS = (32, 64, 96, 128)
MTUS = (256, 512, 1024, 2048, 4096)
FRAME = 32 << 10
"""The size of the largest SEND, and of one segment of a READ or WRITE."""
LARGEST_TRANSFER = 4 * FRAME
"""A larger message takes several READs or WRITEs."""
CHANNEL_PIECE = 32 << 10
"""A channel copies a message in pieces of this size."""
CHANNEL_LONG = 4096
"""A channel sends this much data without a copy. It includes a message's header and padding."""
HEADER, RECORD_HEADER, SEAL = 24, 8, 8
CHECK_OVERHEAD = HEADER + RECORD_HEADER + SEAL
CHANNEL_OVERHEAD = CHECK_OVERHEAD + 8
"""A channel's message has a header of its own, inside its segment."""


def _channel_filling(length: int, mtu: int) -> int:
    """The message that fills a channel's frame of `length` bytes. Each of its packets has a seal."""
    return length - CHANNEL_OVERHEAD - SEAL * ((length - 1) // mtu)


def sizes(mode: str, page_size: int) -> list[int]:
    """0, 1, the largest size, and each edge with the sizes on both sides of it."""
    limits = {*INLINE_LIMITS, *MTUS, page_size, FRAME}
    if mode in ("read", "write"):
        edges = limits | {LARGEST_TRANSFER}
    elif mode == "channel":
        edges = {_channel_filling(limit, max(MTUS)) for limit in limits if limit <= FRAME}
        edges |= {_channel_filling(FRAME, mtu) for mtu in MTUS} | {page_size, CHANNEL_PIECE, CHANNEL_LONG - 16}
    else:
        edges = {limit - CHECK_OVERHEAD for limit in limits}
    found = {edge + step for edge in edges for step in (-1, 0, 1)}
    # The round sizes too, since they are what people send.
    found |= {0, 1, *MTUS, page_size, FRAME, LARGEST_SIZE - 1, LARGEST_SIZE}
    return sorted(size for size in found if is_possible(mode, size))


def is_possible(mode: str, size: int) -> bool:
    """A channel has no empty message."""
    return (mode == "channel") <= size <= LARGEST_SIZE


def count(size: int) -> int:
    """How many messages to send: enough small ones to use each slot of the queues again, and two large ones."""
    return max(2, min(24, (128 << 10) // max(size, 1)))


def parse(text: str) -> int:
    """Parse a size as the module does. The report must name the sizes even if the module does not load."""
    match = re.fullmatch(r"(0x[\da-f_]+|\d[\d_]*)\s*(?:([km])(?:i?b)?|b)?", text, re.ASCII)
    if match and len(match[1]) < 32 and (digits := match[1].replace("_", "")) != "0x":
        size = integer(digits) << {None: 0, "k": 10, "m": 20}[match[2]]
        if size <= LARGEST_SIZE:
            return size
    raise CannotRun(f"size={text}: expected 0 to 1M bytes, such as 64, 4k or 1M")


def spans(numbers: Iterable[int]) -> str:
    """Write sorted numbers briefly, as in "0-1 23-25 256"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return " ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
