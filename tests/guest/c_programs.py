# SPDX-License-Identifier: GPL-2.0
"""Building the C programs in programs/ for the guests."""

import subprocess
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"


def install(lab, name, *libraries):
    """Build NAME.c, and return the program's path, where any user can run it on every node."""
    built, path = lab.shared / name, f"/tmp/{name}"
    linked = [f"-l{library}" for library in libraries]
    subprocess.run(["gcc", "-O2", "-Wall", "-Werror", "-o", built, PROGRAMS / f"{name}.c", *linked], check=True)
    for node in lab.nodes:
        node.run(["install", str(built), path])
    return path
