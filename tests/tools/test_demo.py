# SPDX-License-Identifier: GPL-2.0
"""make demo, as a user runs it."""

import re
import subprocess

import pytest

SUBNET = ["# ibstatus", "4: ACTIVE", "1: DOWN", "# sminfo", "sm lid 2", "# ibhosts", "# ibnetdiscover"]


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
    # Otherwise the demo would rebuild the list of modules without the test modules.
    monkeypatch.setenv("TANDEM_TESTS", "1")
    result = subprocess.run(["make", "-C", "/src", "demo", *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    steps = [*shown, "RTU sent", "stats/rx_messages +1000", "Passed: 1000 messages"]
    assert re.search(".*".join(steps), result.stdout, re.DOTALL), result.stdout
