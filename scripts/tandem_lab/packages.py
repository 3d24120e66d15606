# SPDX-License-Identifier: GPL-2.0
"""More Debian packages for the guests. Each set of them gets a copy of the root in the cache."""

import functools
import hashlib
import re
import subprocess
from pathlib import Path

from .errors import LabError

PACKAGE_NAME = re.compile(r"[a-z0-9][a-z0-9+.-]+")
INSTALLER = Path(__file__).parents[1] / "setup/root-with-packages"


def package_names(text: str) -> list[str]:
    """The names in a list that commas or spaces separate."""
    names = text.replace(",", " ").split()
    for name in names or [text]:
        if not PACKAGE_NAME.fullmatch(name):
            raise LabError(f"--package takes the names of Debian packages, such as strace, not {name!r}")
    return names


@functools.cache
def missing(packages: tuple[str, ...]) -> list[str]:
    """The packages that the root lacks, sorted."""
    if not packages:
        return []
    installed = subprocess.check_output(["dpkg-query", "--show", "--showformat=${Package}\n"], text=True)
    return sorted(set(packages) - set(installed.split()))


def root_with(packages: tuple[str, ...]) -> Path:
    """The folder of the root that has these packages."""
    if not (names := missing(packages)):
        return Path("/")
    return Path("/cache/packages") / hashlib.sha256(" ".join(names).encode()).hexdigest()[:16]


def install(packages: tuple[str, ...]) -> None:
    """Make `root_with(packages)`, unless it is up to date."""
    if names := missing(packages):
        command = [str(INSTALLER), str(root_with(packages)), *names]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
        if result.returncode:
            raise LabError(result.stdout.strip() or f"these packages could not be installed: {' '.join(names)}")
