# SPDX-License-Identifier: GPL-2.0
"""Runs other programs, with a timeout."""

import os
import subprocess

MISSING = 127


def run(*command: str, seconds: float = 15) -> tuple[int, str]:
    """The exit status and all output."""
    # An ordinary user's PATH lacks modinfo.
    environment = os.environ | {"PATH": os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"}
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds, check=False
        )
    except FileNotFoundError:
        return MISSING, f"{command[0]} is not installed"
    except subprocess.TimeoutExpired:
        return 1, f"{command[0]} gave no answer in {seconds:g} s"
    return done.returncode, (done.stdout + done.stderr).decode(errors="replace").strip()
