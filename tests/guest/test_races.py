# SPDX-License-Identifier: GPL-2.0
"""Everything at once, in a seeded random order. Nothing may hang, warn, leak or corrupt a message."""

import collections
import contextlib
import os
import random
import re
import time

import pytest
from channel import both_fabrics, counts, towards
from endpoint import Endpoint
from shared_lab import CONFIGFS
from situations import assert_no_qp_is_left, load_primary, load_secondary

from tandem_lab import CommandFailed
from tandem_lab.waiting import in_parallel

SEED = int(os.environ.get("TANDEM_SEED", "1"))
QUICK = 12
MODES = ["ping", "stream", "read", "write", "channel", "channel"]


class Actions:
    """What the threads do to a node, one method per thread. An action may fail, since the others interfere."""

    def __init__(self, lab, node):
        self._lab, self._node = lab, node

    def _settings(self, chance):
        if self._node.number == 2:
            return {"role": "secondary", "mode": "channel", "peer_timeout_ms": 3000}
        work = {"mode": chance.choice(MODES), "count": 0, "size": chance.choice([0, 64, 40_000])}
        return towards(self._lab, self._lab.nodes[1]) | work | {"peer_timeout_ms": 3000}

    def reload(self, chance):
        # Without this clean-up, open files and configfs directories would nearly always keep the module in use.
        self._node.run(f"rmdir {CONFIGFS}/*; pkill -KILL -x cat; rmmod ib_tandem", check=False)
        self._node.insmod("ib_tandem", **self._settings(chance))

    def configure(self, chance):
        endpoint = Endpoint(self._node, f"extra{chance.randrange(2)}")
        if not self._node.exists(endpoint.config):
            self._node.mkdir(endpoint.config)
            endpoint.configure(**self._settings(chance), enable=1)
        elif chance.random() < 0.5:
            endpoint.configure(enable=chance.randrange(2))
        else:
            self._node.rmdir(endpoint.config)

    def rerun(self, chance):
        Endpoint(self._node).write("run", chance.randrange(2))

    def read_files(self, chance):
        self._node.run("grep -rs '' /sys/class/tandem/*/ >/dev/null", check=False)

    def use_and_be_killed(self, chance):
        use = "cat /dev/zero >/dev/tandem/tandem0 & cat /dev/tandem/tandem0 >/dev/null & wait"
        if self._node.exists("/dev/tandem/tandem0"):
            self._node.run(["timeout", "-s", "KILL", f"{chance.uniform(0.2, 3):.1f}", "sh", "-c", use], check=False)

    def flap(self, chance):
        cable = self._lab.cables[0]
        chance.choice([cable.pull, cable.drop_packets])()
        time.sleep(chance.uniform(0, 1))
        cable.plug()

    def replace_device(self, chance):
        self._lab.fabric.remove_device(self._node)
        self._lab.fabric.bring_up(self._node)


LONGEST_PAUSES = {
    Actions.reload: 10,
    Actions.configure: 3,
    Actions.rerun: 5,
    Actions.read_files: 3,
    Actions.use_and_be_killed: 3,
    Actions.flap: 20,
    Actions.replace_device: 40,
}


@pytest.mark.debug_too
@both_fabrics
@counts("seconds", QUICK, 900)
@pytest.mark.debug_soak
def test_loads_changes_reads_kills_flaps_and_removals_race(lab, seconds):
    actors = [(node, action) for node in lab.nodes for action in LONGEST_PAUSES]
    actors.remove((lab.nodes[1], Actions.flap))
    turns = collections.Counter()
    load_secondary(lab, mode="channel")
    load_primary(lab, count=0).wait_for_traffic()
    slowness = 1 if lab.config.kernel == "stock" else 2
    end = time.monotonic() + max(seconds, QUICK * slowness)

    def act(actor):
        node, action = actor
        chance = random.Random(f"{SEED} {node} {action.__name__}")
        # The first pause is short enough that every action runs at least once.
        while (pause := chance.uniform(0, min(LONGEST_PAUSES[action], seconds) * slowness)) < end - time.monotonic():
            time.sleep(pause)
            with contextlib.suppress(OSError, CommandFailed):
                action(Actions(lab, node), chance)
                turns[action.__name__] += 1

    in_parallel(act, actors)
    logs = "\n".join(node.dmesg() for node in lab.nodes)
    print(f"{dict(turns)}, {logs.count('RTU sent')} connections")
    assert not re.findall(r".*: (?:corrupt|protocol): .*", logs)
    assert turns["replace_device"] and turns["flap"]

    for node in lab.nodes:
        node.run(f"rmdir {CONFIGFS}/*; [ ! -e /sys/module/ib_tandem ] || rmmod ib_tandem")
        assert_no_qp_is_left(node)
        # Soft-RoCE may have stopped QP1 when the link went down.
        Actions(lab, node).replace_device(None)
    in_parallel(lab.fabric.wait_until_ready, lab.nodes)
    load_secondary(lab)
    load_primary(lab).wait_for_pass()
