# SPDX-License-Identifier: GPL-2.0
"""The same seeded random calls give the same results on Tandem's sockets as on TCP's."""

import ast
import os
from pathlib import Path

import pytest
from channel import both_fabrics, counts
from sockets import address, address6

PROGRAM = Path(__file__).parent / "programs/like_tcp.py"
SEED = int(os.environ.get("TANDEM_SEED", "1"))
PATIENCE = 3
"""The seconds in which a call must have had its effect at the other end."""
COMMON_OUTCOMES = {
    "accept:EAGAIN",
    "accept:ok",
    "bind:EINVAL",
    "connect:ECONNREFUSED",
    "connect:EINPROGRESS",
    "connect:EISCONN",
    "listen:EINVAL",
    "recv:ENOTCONN",
    "recv:ok",
    "send:EPIPE",
    "send:EPIPE+SIGPIPE",
    "send:ok",
    "shutdown:ENOTCONN",
}


def compare(node, kind, rounds, seed=SEED, patience=PATIENCE):
    """Return the report of the differences from TCP, and how often each call had each outcome."""
    job = node.start_python(PROGRAM, *map(str, (kind, seed, rounds, patience, address(node), address6(node))))
    *report, outcomes = job.wait(node.config.timeout + rounds * patience).output.splitlines()
    return "\n".join(report), ast.literal_eval(outcomes)


@both_fabrics
@counts("rounds", 50, 500)
def test_random_calls_give_what_they_give_on_tcp(node1, sockets_on, rounds):
    differences, outcomes = compare(node1, "tandem", rounds)
    if differences:
        pytest.fail(f"TANDEM_SEED= makes a round the first.\n{differences}", pytrace=False)
    assert set(outcomes) >= COMMON_OUTCOMES


@pytest.mark.soak
def test_tcp_does_not_differ_from_itself(node1):
    differences, outcomes = compare(node1, "tcp", 200)
    assert not differences, differences
    assert set(outcomes) >= COMMON_OUTCOMES


@pytest.mark.soak
def test_a_close_that_resets_is_found_to_differ(node1):
    differences, _ = compare(node1, "resetting-tcp", 30, seed=1, patience=0.5)
    assert "after close" in differences
