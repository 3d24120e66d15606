# SPDX-License-Identifier: GPL-2.0
"""tandem dump: prints every file of the endpoints. Also parses such dumps, for `tandem diff`."""

import json
import re
import sys
from argparse import Namespace

from . import kernel
from .kernel import Tree
from .report import PASSED, CannotRun, Report

LARGEST = 64 << 20
OBJECT = re.compile(r"^[ \t]*\{", re.MULTILINE)
LINE = re.compile(r"\s*([\w.-]+/[\w/]+)\s*:(.*)")


def flatten(tree: Tree, prefix: str = "") -> dict[str, str]:
    files: dict[str, str] = {}
    for name, value in tree.items():
        files |= flatten(value, f"{prefix}{name}/") if isinstance(value, dict) else {prefix + name: str(value)}
    return files


def take(names: list[str]) -> Report:
    endpoints = kernel.endpoints(names)
    lines = [f"{path}: {value}".rstrip() for path, value in flatten(endpoints).items()]
    return Report(PASSED, {"endpoints": endpoints}, lines)


def run(options: Namespace) -> Report:
    return take(options.endpoints)


def _text(name: str) -> str:
    with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as file:
        content = file.read(LARGEST + 1)
    if len(content) > LARGEST:
        raise CannotRun(f"{name} is over {LARGEST >> 20} MiB, too large for a dump")
    # PowerShell's `ssh node tandem dump >file` writes UTF-16.
    return content.decode(json.detect_encoding(content), errors="replace")


def _from_json(name: str, text: str, start: int) -> dict[str, str]:
    try:
        document, end = json.JSONDecoder().raw_decode(text, start)
        files = flatten(endpoints) if isinstance(endpoints := document.get("endpoints"), dict) else {}
    except (ValueError, RecursionError) as error:
        raise CannotRun(f"{name} is not valid JSON: {error}", "copy the whole dump again") from error
    if OBJECT.search(text, end):
        raise CannotRun(f"{name} holds more than one JSON object", "keep one dump in each file")
    return files


def _from_lines(name: str, text: str) -> dict[str, str]:
    files: dict[str, str] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if match := LINE.fullmatch(line):
            path, value = match[1], match[2].strip()
            if files.setdefault(path, value) != value:
                raise CannotRun(f"{name}, line {number}: a second value for {path}", "keep one dump in each file")
    return files


def load(name: str) -> dict[str, str]:
    """Read a text or JSON dump into values by path. Ignore other lines, such as pasted prompts."""
    text = _text(name)
    opening = OBJECT.search(text)
    return _from_json(name, text, opening.end() - 1) if opening else _from_lines(name, text)
