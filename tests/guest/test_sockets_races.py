# SPDX-License-Identifier: GPL-2.0
"""The sockets under random calls, outages and failed allocations. Nothing may hang, warn, leak or damage data."""

import json
import os
import random
import signal
import time
from collections import Counter

import pytest
import sockets
from c_programs import PROGRAMS, install
from channel import both_fabrics, counts
from shared_lab import rmmod_when_unused
from situations import assert_no_qp_is_left
from sockets import PROTOCOL, address, address6, as_user
from test_failed_calls import OUR_MODULES, Allocator

from tandem_lab.waiting import in_parallel

pytestmark = pytest.mark.debug_only

SEED = int(os.environ.get("TANDEM_SEED", "1"))
PORT = 8000
"""Of the checked transfers. The random calls use other ports."""
PEER_TIMEOUT_MS = 10_000
FAILURES_PER_TURN = 20


class Transfers:
    """Clients on node 1 that open connections to a server on node 2, until `finish`. Both ends verify the data."""

    def __init__(self, lab, clients):
        self._node, server = lab.nodes
        program, common = PROGRAMS / "checked_transfers.py", (str(PROTOCOL), str(PORT))
        self._server = server.start_python(program, "serve", *common)
        sockets.wait_for_listener(server, PORT)
        seeds = range(SEED * clients, (SEED + 1) * clients)
        self._clients = [self._node.start_python(program, "ask", *common, address(server), str(seed)) for seed in seeds]

    def outcomes(self):
        assert self._server.running and not self._server.output, self._server.output
        outcomes = Counter(line for client in self._clients for line in client.output.splitlines())
        assert not [line for line in outcomes if line.startswith(("WRONG", "Traceback"))], outcomes
        return outcomes

    def wait_for_progress(self):
        """Wait until each client has completed another connection."""
        for client, before in [(client, client.output.count("ok\n")) for client in self._clients]:
            self._node.wait_until(
                lambda client=client, before=before: self.outcomes() and client.output.count("ok\n") > before,
                "another checked transfer",
            )

    def finish(self):
        """No connection may be stuck at either end. Return how often each outcome occurred."""
        self.wait_for_progress()
        for client in self._clients:
            client.kill(signal.SIGTERM)
        for client in self._clients:
            client.wait()
        outcomes = self.outcomes()
        self._server.kill()
        self._server.wait(check=False)
        return outcomes


def assert_all_goes_away(node):
    """The programs have ended. Their connections must end too, and then the module must unload."""
    node.wait_until(lambda: not sockets.table(node), "the sockets to go")
    for name in ("connection_count", "buffer_bytes"):
        node.wait_for(f"{sockets.status(node).folder}/{name}", "0")


def unload(lab):
    in_parallel(assert_all_goes_away, lab.nodes)
    for node in lab.nodes:
        rmmod_when_unused(node, "ib_tandem")
    in_parallel(assert_no_qp_is_left, lab.nodes)


def start_random_calls(lab):
    program, jobs = install(lab, "socket_races"), []
    for node, peer in (lab.nodes, lab.nodes[::-1]):
        addresses = address(node), address6(node), address(peer), address6(peer)
        jobs.append(node.start(as_user(program, 2 * SEED + node.number, *addresses)))
    return jobs


def flap(lab, chance):
    cable = lab.cables[0]
    chance.choice([cable.pull, cable.drop_packets])()
    time.sleep(chance.uniform(0, 2))
    cable.plug()


def replace_device(lab, node):
    lab.fabric.remove_device(node)
    lab.fabric.bring_up(node)
    lab.fabric.start_ip(node)


@both_fabrics
@counts("seconds", 10, 90)
def test_random_calls_from_many_threads_race_with_unplugging(lab, ip_network, seconds):
    chance = random.Random(SEED)
    sockets.load(*lab.nodes, peer_timeout_ms=PEER_TIMEOUT_MS)
    transfers, jobs = Transfers(lab, clients=1), start_random_calls(lab)
    transfers.wait_for_progress()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(chance.uniform(0, 4))
        flap(lab, chance)
        time.sleep(chance.uniform(0, 4))
        chosen = chance.choice(lab.nodes)
        for node in lab.nodes:
            # Soft-RoCE may have stopped QP1 when the link went down, and then only a new device helps.
            if node is chosen or "GSI state ERR" in node.run(["rdma", "resource", "show", "qp"]).output:
                replace_device(lab, node)
        transfers.wait_for_progress()

    for job in jobs:
        job.kill(signal.SIGTERM)
    successes = [json.loads(job.wait().output) for job in jobs]
    outcomes = transfers.finish()
    print(*successes, dict(outcomes), sep="\n")
    assert all(count for each in successes for name, count in each.items() if name in ("accept", "send", "recv"))
    # An outage may keep a connection from starting, but only delays one that has started.
    assert not [outcome for outcome in outcomes if outcome.startswith("transfer")]
    unload(lab)


@pytest.mark.parametrize(
    ("allocator", "turns"),
    [
        ("failslab", 2),
        pytest.param("failslab", 15, marks=pytest.mark.soak),
        pytest.param("fail_page_alloc", 2, marks=pytest.mark.soak),
    ],
)
def test_failed_allocations_may_end_a_connection_but_damage_no_data(lab, ip_network, allocator, turns):
    allocators = in_parallel(lambda node: Allocator(node, allocator), lab.nodes)
    sockets.load(*lab.nodes, peer_timeout_ms=PEER_TIMEOUT_MS)
    transfers, chance = Transfers(lab, clients=3), random.Random(SEED)
    folder = f"/sys/kernel/debug/{allocator}"
    transfers.wait_for_progress()
    # The nodes take turns, so that the clients' errors do not keep the server from meeting any.
    for node, faults in list(zip(lab.nodes, allocators, strict=True)) * turns:
        with faults.exhausted(*OUR_MODULES):
            node.write(f"{folder}/probability", chance.choice([5, 15, 40]))
            node.write(f"{folder}/times", FAILURES_PER_TURN)
            node.wait_for(f"{folder}/times", "0")
    print(dict(transfers.finish()))
    unload(lab)
