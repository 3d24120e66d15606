# SPDX-License-Identifier: GPL-2.0
"""How `make test-kernels` selects rows and reports them, with stand-ins for set-up, the build and pytest."""

import os
import re
import shutil
import subprocess

import pytest

ROWS = ["7.2", "7.3", "7.3-rt", "7.3-arm64", "7.3-16k-arm64", "clippy-7.2", "rustc", "dkms"]
STAND_IN = '#!/bin/sh\necho "${0##*/} $*" | tee -a calls\ncase "${0##*/} $*" in $FAILS) exit 1 ;; esac\n'


@pytest.fixture
def run(tmp_path):
    (tmp_path / "scripts/setup").mkdir(parents=True)
    for name in ("test-kernels", "setup/common.sh"):
        shutil.copy(f"/src/scripts/{name}", tmp_path / "scripts" / name)
    for name in ("build", "lint", "pytest", "setup/release"):
        (tmp_path / "scripts" / name).write_text(STAND_IN)
        (tmp_path / "scripts" / name).chmod(0o755)

    def run(*rows, fails="nothing"):
        environment = os.environ | {"PATH": f"{tmp_path}/scripts:{os.environ['PATH']}", "FAILS": fails}
        command = [tmp_path / "scripts/test-kernels", *rows]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        return done, dict(re.findall(r"^(\S+) +(passed|FAILED) ", done.stdout, re.MULTILINE))

    return run


@pytest.mark.parametrize(
    ("fails", "row"),
    [
        ("release --update 7.2", "7.2"),
        ("pytest*--release 7.3-rt *not linux_nvme_host tests/guest", "7.3-rt"),
        ("pytest*--arch arm64 --release 7.3-16k --soak*", "7.3-16k-arm64"),
        ("build newest-rustc*-Dwarnings*", "rustc"),
    ],
)
def test_a_failure_fails_its_row_and_the_others_still_run(run, tmp_path, fails, row):
    done, verdicts = run(fails=fails)
    assert verdicts == dict.fromkeys(ROWS, "passed") | {row: "FAILED"}
    assert done.returncode == 1
    assert f"these rows failed: {row}\n" in done.stderr
    assert fails.split("*")[0] in (tmp_path / f"build/test-kernels/{row}.log").read_text()


@pytest.mark.parametrize("selection", ["7.3,rustc", " 7.3, rustc "])
def test_rows_can_be_selected(run, selection):
    done, verdicts = run(selection)
    assert (done.returncode, verdicts) == (0, {"7.3": "passed", "rustc": "passed"})


def test_an_unknown_row_stops_it_before_anything_runs(run, tmp_path):
    done, _ = run("7.2,7.1")
    assert done.returncode == 1
    assert f"no row is called '7.1'\n  fix: choose from {' '.join(ROWS)}" in done.stderr
    assert not (tmp_path / "calls").exists()
