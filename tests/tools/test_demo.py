# SPDX-License-Identifier: GPL-2.0
"""The demonstrations of the Makefile, as a user runs them."""

import re
import subprocess

import pytest

SUBNET = ["# ibstatus", "4: ACTIVE", "1: DOWN", "# sminfo", "sm lid 2", "# ibhosts", "# ibnetdiscover"]


def assert_shows(monkeypatch, arguments, steps):
    # Otherwise the demo would rebuild the list of modules without the test modules.
    monkeypatch.setenv("TANDEM_TESTS", "1")
    result = subprocess.run(["make", "-C", "/src", *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(".*".join(steps), result.stdout, re.DOTALL), result.stdout


@pytest.mark.guests
@pytest.mark.usefixtures("modules")
@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        pytest.param(["FABRIC=ib"], [*SUBNET, "role=primary peer=0x2", "SA path record"], id="ib"),
        pytest.param([], ["role=primary peer=192.0.2.2", "path over eth0"], id="roce", marks=pytest.mark.soak),
    ],
)
def test_the_demo_shows_each_step_and_passes(monkeypatch, arguments, shown):
    steps = [*shown, "RTU sent", "stats/rx_messages +1000", "Passed: 1000 messages"]
    assert_shows(monkeypatch, ["demo", *arguments], steps)


@pytest.mark.soak
@pytest.mark.guests
@pytest.mark.usefixtures("modules")
@pytest.mark.parametrize("arguments", [[], ["FABRIC=ib"]], ids=["roce", "ib"])
def test_the_sockets_demo_runs_the_benchmark_through_each_outage(monkeypatch, arguments):
    faults = ["Pulling the cable", "Removing the RDMA device of node 1", "Removing the RDMA device of node 2"]
    steps = [r"\$ tandem run redis-server", r"\$ tandem run redis-benchmark -h 192.0.2.2 -c 50", "benchmark runs"]
    steps += [step for fault in faults for step in (fault, "benchmark waits", "benchmark runs")]
    assert_shows(monkeypatch, ["demo-sockets", *arguments], [*steps, "MSET[^\n]* requests per second", "Passed"])


@pytest.mark.soak
@pytest.mark.guests
@pytest.mark.usefixtures("modules")
@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
def test_the_nvme_demo_verifies_a_file_system(monkeypatch, fabric):
    steps = ["insmod rdma_nvme_target.ko", "subnqn: +tandem", "Tandem NVMe target", "mkfs.ext4", "err= 0", "Passed"]
    assert_shows(monkeypatch, ["demo-nvme", f"FABRIC={fabric}"], steps)
