# SPDX-License-Identifier: GPL-2.0
"""The roots that `scripts/lab --package` makes. test_lab_command.py boots guests with one."""

import os
import subprocess
from pathlib import Path

import pytest

from tandem_lab import Config, LabError
from tandem_lab.packages import INSTALLER, install, package_names


def test_commas_and_spaces_separate_names():
    assert package_names(" qperf,g++  libfabric1, python3.13,") == ["qperf", "g++", "libfabric1", "python3.13"]


@pytest.mark.parametrize("text", ["", ",", "-y", "qperf --purge", "../a.deb", "qperf=1", "lib*", "?essential", "a;b"])
def test_only_names_are_taken(text):
    with pytest.raises(LabError, match="takes the names of Debian packages"):
        package_names(text)


def test_packages_of_the_root_need_nothing(capfd):
    install(("gcc", "make"))
    assert Config(packages=("gcc", "make")).root == Path("/")
    assert capfd.readouterr() == ("", "")


def test_each_set_of_packages_has_one_root():
    first, same, other = (
        Config(packages=names).root for names in (("qperf", "strace"), ("strace", "gcc", "qperf", "qperf"), ("qperf",))
    )
    assert first == same != other


def files_of_the_root():
    listing = subprocess.check_output(["find", "/cache/root", "-printf", r"%p %m %s %T@\n"], text=True)
    return set(listing.splitlines())


@pytest.mark.soak
def test_a_copy_is_made_once_and_leaves_the_root_alone(tmp_path, monkeypatch):
    before = files_of_the_root()
    # Its script adds a group, and gives it a setgid program.
    command = [INSTALLER, "/cache/packages/test", "openssh-client"]
    Path("/cache/packages/test.key").unlink(missing_ok=True)
    subprocess.run(command, check=True, timeout=600)
    assert "_ssh:" in Path("/cache/packages/test/etc/group").read_text()
    assert Path("/cache/packages/test/usr/bin/ssh-agent").stat().st_gid == os.getgid()
    assert files_of_the_root() == before

    (tmp_path / "apt-get").symlink_to("/usr/bin/false")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    again = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (again.returncode, again.stderr) == (0, "")


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "ending"),
    [("no-such-package", ""), ("make-", ""), ("strac.", ""), ("libz-dev", "; these provide it: zlib1g-dev")],
)
def test_an_unknown_name_gets_one_line(name, ending):
    result = subprocess.run(
        ["/src/scripts/lab", "--package", f"strace,{name}"], input="", capture_output=True, text=True, timeout=600
    )
    assert (result.returncode, result.stderr) == (1, f"error: Debian 13 has no package called '{name}'{ending}\n")
