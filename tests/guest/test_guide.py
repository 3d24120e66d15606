# SPDX-License-Identifier: GPL-2.0
"""Documentation/writing-a-ulp.rst, followed to the letter in a folder outside the checkout."""

import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from tandem_lab.scripts import run_script

GUIDE = Path("/src/Documentation/writing-a-ulp.rst").read_text()
FOLDER = "/cache/sum"


def blocks(language, text=GUIDE):
    found = re.findall(rf"^\.\. code-block:: {language}\n\n((?:  .*\n|\n)+)", text, re.MULTILINE)
    return [textwrap.dedent(block).rstrip() + "\n" for block in found]


@pytest.fixture
def build(modules, monkeypatch):
    # The guide's `scripts/build` must leave the test modules as they are.
    monkeypatch.setenv("TANDEM_TESTS", "1")

    def build(folder, rust):
        folder.mkdir()
        (folder / "rdma_sum.rs").write_text("\n".join(rust))
        (folder / "Kbuild").write_text(*blocks("make"))
        commands = blocks("sh")[0].replace(FOLDER, str(folder))
        done = subprocess.run(["bash", "-ec", commands], cwd="/src", capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        assert "warning" not in done.stderr.lower()
        assert (folder / "rdma_sum.ko").exists()

    return build


def test_the_guides_module_builds_and_runs(lab, node1, node2, build, capsys):
    folder = lab.shared / "sum"
    build(folder, blocks("rust", GUIDE.partition("\nBuild and run it\n")[0]))
    script = re.fullmatch(r"scripts/lab <<'END'\n(.*)END\n", blocks("sh")[1], re.DOTALL)[1]
    try:
        assert run_script(lab, script.replace(FOLDER, str(folder)).encode()) == []
    finally:
        for node in lab.nodes:
            node.rmmod("rdma_sum", check=False)
    (promised,) = blocks("text")
    assert re.search(rf"^\[1\] .*{re.escape(promised)}", capsys.readouterr().out, re.MULTILINE)
    assert "client gone after 100 numbers" in node2.dmesg()


def test_the_guides_other_examples_build(build, tmp_path):
    build(tmp_path / "sum", ["#![allow(dead_code)]", *blocks("rust")])
