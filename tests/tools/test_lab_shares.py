# SPDX-License-Identifier: GPL-2.0
"""Where the guests mount the folders of `scripts/lab --share`. test_lab_command.py boots guests with them."""

from pathlib import Path

import pytest

from tandem_lab import Config, LabError
from tandem_lab.qemu import command_line
from tandem_lab.shares import MAX_SHARES, Share, mount_list


def shares(*paths):
    """A pair is a real path and a typed one. The descriptors count from 10."""
    pairs = [(path, path) if isinstance(path, str) else path for path in paths]
    return tuple(Share(10 + index, *map(Path, pair)) for index, pair in enumerate(pairs))


def mounts(*paths):
    return mount_list(shares(*paths), Path("/")).decode().splitlines()


@pytest.mark.parametrize(
    "path", ["/home", "/home/a/b", "/root", "/tmp/a", "/var/tmp", "/var/log/apt", "/usr/src/app", "/srcs", "/a b, ø"]
)
def test_a_folder_keeps_its_path(path):
    assert mounts(path) == ["share10", path]


@pytest.mark.parametrize(
    ("path", "hidden"),
    [
        *((path, path) for path in ("/", "/usr", "/usr/include", "/etc", "/var", "/tmp", "/run", "/src", "/cache")),
        ("/src/app", "/src"),
        ("/dev/shm/app", "/dev"),
        ("/usr/lib/modules/app", "/usr/lib/modules"),
        ("/lib/app", "/lib"),
        ("/etc/passwd/app", "/etc/passwd"),
    ],
)
def test_a_folder_may_not_hide_what_the_guests_need(path, hidden):
    with pytest.raises(LabError, match=f"cannot share '{path}': the guests need their own {hidden};"):
        Config(shares=shares(path))


def test_a_folder_inside_another_is_not_mounted_again():
    assert mounts("/a/b", "/a", "/a", "/ab") == ["share11", "/a", "share13", "/ab"]


def test_the_path_through_a_link_works_too():
    assert mounts(("/a/b", "/link"), "/a") == ["share11", "/a", "/a/b", "/link"]


@pytest.mark.parametrize("link", ["/a/link", "/usr", "/src/link"])
def test_a_link_gets_no_mount_in_a_share_or_over_the_system(link):
    assert mounts("/a", ("/b", link)) == ["share10", "/a", "share11", "/b"]


def test_too_many_folders_are_refused():
    with pytest.raises(LabError, match=f"more than {MAX_SHARES} folders"):
        Config(shares=shares(*(f"/a/{index}" for index in range(MAX_SHARES + 1))))


def test_no_path_reaches_a_command_line():
    line = " ".join(command_line(Config(shares=shares("/project,readonly=on")), 1, Path("/tmp/lab")))
    assert "mount_tag=share10" in line
    assert "project" not in line
