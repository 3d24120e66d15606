# SPDX-License-Identifier: GPL-2.0
"""Arguments of `tandem` that could be misread."""

import json
import subprocess
from pathlib import Path

import pytest

from tandem_cli import main
from tandem_cli.report import CannotRun


def sizes(text):
    return main.parser().parse_args(["check", "peer", "--size", text]).sizes


@pytest.mark.parametrize("text", ["65,536", "1,024", "1,048,576", "1,500", "1k,16,384", "64,65,536", "256,131,072"])
def test_a_comma_that_may_separate_thousands_is_refused(text):
    with pytest.raises(CannotRun, match="is ambiguous: write"):
        sizes(text)


@pytest.mark.parametrize(
    "text", ["64,128,256", "64,512", "65, 536", "100,200,300", "0,100", "1,100k", "64,1024", "1k,100"]
)
def test_a_list_of_sizes_is_taken(text):
    assert sizes(text) == text.replace(" ", "").split(",")


@pytest.mark.parametrize(
    "words", [["--allow", ""], ["--allow", " "], ["--set", "allow="], ["--device", ""], ["--set", "pkey= "]]
)
def test_an_empty_restriction_does_not_mean_all(words):
    with pytest.raises(CannotRun, match="is empty"):
        main.parser().parse_args(["listen", *words])


@pytest.mark.parametrize(
    ("line", "own", "program"),
    [
        ("run ls --json -h", "run", "ls --json -h"),
        ("--json run --json ls", "--json run --json", "ls"),
        ("run -- --json -- x", "run", "--json -- x"),
        ("run ls -- run", "run", "ls -- run"),
        ("run -- --", "run", "--"),
        ("run --help", "run --help", ""),
        ("status run x --json", "status run x --json", ""),
    ],
)
def test_the_words_after_a_program_are_its_own(line, own, program):
    assert main.split(line.split()) == (own.split(), program.split())


def test_the_version_is_that_of_the_package_and_the_changelog():
    version = Path("/src/packaging/version").read_text().strip()
    assert subprocess.check_output(["/src/scripts/tandem", "--version"], text=True) == f"tandem {version}\n"
    assert json.loads(subprocess.check_output(["/src/scripts/tandem", "--version", "--json"])) == {"version": version}
    assert f"\n## {version}" in Path("/src/CHANGELOG.md").read_text()
