# SPDX-License-Identifier: GPL-2.0
"""Finds the library that `tandem run` preloads, and names it in a program's environment."""

import ctypes
import os
import re
from typing import NamedTuple

from . import elf
from .report import CannotRun

NAME = "libtandem-preload.so"


class Shim(NamedTuple):
    path: str
    header: elf.Elf


def find() -> Shim:
    # This package is in a checkout's scripts/, or in PREFIX/share/tandem/.
    above = os.path.realpath(f"{os.path.dirname(__file__)}/../..")
    if os.path.exists(f"{above}/preload/shim.c"):
        path, fix = f"{above}/build/preload/{os.uname().machine}/{NAME}", f"run {above}/preload/build"
    else:
        path, fix = os.path.normpath(f"{above}/../lib/tandem/{NAME}"), "install Tandem again"
    if not os.path.exists(path):
        raise CannotRun(f"the shim {path} is missing; {fix}")
    if special := re.search(r"[:;]|\$\{?(ORIGIN|LIB|PLATFORM)\b", path):
        raise CannotRun(f"the loader cannot take the '{special[0]}' in the shim's path, {path}; move Tandem elsewhere")
    try:
        # The loader only warns of a library that it cannot preload, and the program then runs on TCP.
        ctypes.CDLL(path)
    except OSError as error:
        raise CannotRun(f"the shim does not load: {error}") from error
    with open(path, "rb") as file:
        header = elf.read(file)
    assert header
    return Shim(path, header)


def preloading(path: str, environment: dict[str, str]) -> dict[str, str]:
    """The environment, with the shim after the libraries that it has. A sanitizer's runtime must stay first."""

    def appended(name: str, item: str) -> dict[str, str]:
        present = environment.get(name, "")
        return {} if item in present.split(":") else {name: f"{present}:{item}" if present else item}

    if " " not in path:
        return environment | appended("LD_PRELOAD", path)
    # Spaces separate the items of LD_PRELOAD, but not those of LD_LIBRARY_PATH.
    return environment | appended("LD_PRELOAD", NAME) | appended("LD_LIBRARY_PATH", os.path.dirname(path))
