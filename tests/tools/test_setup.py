# SPDX-License-Identifier: GPL-2.0
"""Set-up's stages: safe to interrupt, to rerun and to run twice at once."""

import os
import signal
import subprocess

import pytest

from tandem_lab import wait_until

STAGE = """
set -euo pipefail
. /src/scripts/setup/common.sh
fill() { echo run >>runs; eval "$BODY"; touch "$1/whole"; }
stage "$PWD/stage" "$KEY" fill
"""


@pytest.fixture
def start(tmp_path):
    def start(body="", key="1"):
        environment = os.environ | {"BODY": body, "KEY": key}
        return subprocess.Popen(
            ["env", "--default-signal=INT", "bash", "-c", STAGE],
            cwd=tmp_path,
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )

    return start


def runs(folder):
    return len((folder / "runs").read_text().split())


def test_a_stage_runs_again_only_for_a_new_key(start, tmp_path):
    assert [start(key=key).wait(30) for key in "1122"] == [0] * 4
    assert runs(tmp_path) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("key", ["1", "2"])
def test_an_interrupted_stage_starts_afresh(start, tmp_path, number, key):
    assert start(key="1").wait(30) == 0
    # Start no child process: bash ignores a SIGINT that arrives while a child is exiting.
    process = start(": >$1/half; exec sleep 600", key="2")
    wait_until((tmp_path / "stage/half").exists, "the stage to begin", 30)
    os.killpg(process.pid, number)
    assert process.wait(30) != 0

    assert start(key=key).wait(30) == 0
    assert os.listdir(tmp_path / "stage") == ["whole"]


def test_a_failed_stage_shows_why_and_is_not_kept(start, tmp_path):
    process = start("logged log sh -c 'echo disk full; exit 3'")
    assert "disk full\nerror: sh failed with status 3" in process.communicate(timeout=30)[1]
    assert process.returncode != 0
    assert start().wait(30) == 0
    assert runs(tmp_path) == 2


def test_a_second_set_up_waits_for_the_first(start, tmp_path):
    first = start("until [ -e go ]; do sleep 0.02; done")
    wait_until((tmp_path / "runs").exists, "the stage to begin", 30)
    second = start()
    assert "Waiting for another set-up" in second.stderr.readline()
    (tmp_path / "go").touch()
    assert (first.wait(30), second.wait(30), runs(tmp_path)) == (0, 0, 1)
