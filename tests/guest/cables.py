# SPDX-License-Identifier: GPL-2.0
"""Cables that are slower than the guests, so that a rate depends on the cables and not on the host."""

import contextlib
import re
from collections.abc import Iterator

from tandem_lab import Lab, Node


@contextlib.contextmanager
def limited(lab: Lab, bits_per_second: int) -> Iterator[None]:
    """Limit each cable to this rate in each direction.

    Connect inside the block, and disconnect before it ends: changing a qdisc drops packets. The queue never fills,
    because Soft-RoCE would stop the QP.
    """
    ends = [(node, f"eth{cable}") for node in lab.nodes for cable in range(len(lab.cables))]
    try:
        for node, netdev in ends:
            node.run(f"tc qdisc add dev {netdev} root netem limit 100000 rate {bits_per_second}bit")
        yield
    finally:
        for node, netdev in ends:
            node.run(f"tc qdisc delete dev {netdev} root", check=False)


def bytes_sent(node: Node, cable: int) -> int:
    """What the node has sent on a cable since `limited` began, with all headers."""
    match = re.search(r"Sent (\d+) bytes", node.run(f"tc -s qdisc show dev eth{cable} root").output)
    assert match
    return int(match[1])
