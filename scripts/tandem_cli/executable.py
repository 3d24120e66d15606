# SPDX-License-Identifier: GPL-2.0
"""Finds the program that `tandem run` is given, and refuses one that would use TCP in spite of the shim."""

import contextlib
import os
import re
import stat

from . import elf
from .report import CannotRun

SHELL = "/bin/sh"
"""Runs a text file that names no interpreter, as in execvp(3)."""
FIRST_LINE = 256
"""How much of a script's first line the kernel reads."""
MOST_INTERPRETERS = 8
ENV_WORDS = re.compile(r"\s*(?:-S\s*|--split-string=)?(?:\w+=\S*\s+)*([^-\s]\S*)")
"""What follows `env` in a script's first line. The group is the program."""
KNOWN_LOADERS = re.compile(r"ld-linux.*|ld64\.so\.\d|ld\.so(\.1)?|ld-musl-.*")
"""Those of glibc and musl."""


class NotExecutable(CannotRun):
    status = 126


class NotFound(CannotRun):
    status = 127


def find(name: str, subject: str) -> str:
    """Search as execvp(3) does. `subject` is what an error calls the program."""
    folders = os.get_exec_path() if name else []
    candidates = [name] if "/" in name else [os.path.join(folder or ".", name) for folder in folders]
    is_denied = False
    for path in candidates:
        try:
            if stat.S_ISREG(os.stat(path).st_mode) and os.access(path, os.X_OK):
                return path
            is_denied = True
        except OSError as error:
            # A folder in PATH that this user cannot search says nothing about the program.
            is_denied |= isinstance(error, PermissionError) and path == name
    raise NotExecutable(f"{subject} is not executable") if is_denied else NotFound(f"{subject} was not found")


def privilege(path: str) -> str:
    """Why running the file would raise this user's privileges, if it would. The loader then ignores LD_PRELOAD."""
    if (os.geteuid(), os.getegid()) != (os.getuid(), os.getgid()):
        return "would run with different real and effective IDs"
    if os.statvfs(path).f_flag & os.ST_NOSUID:
        return ""
    file = os.stat(path)
    if file.st_mode & stat.S_ISUID and file.st_uid != os.getuid():
        return "is setuid"
    if file.st_mode & stat.S_ISGID and file.st_mode & stat.S_IXGRP and file.st_gid != os.getgid():
        return "is setgid"
    with contextlib.suppress(OSError):
        if os.getuid() and os.getxattr(path, "security.capability"):
            return "has file capabilities"
    return ""


def obstacle(path: str, program: elf.Elf, shim: elf.Elf) -> str:
    if program.architecture != shim.architecture:
        return "is built for another architecture than the shim"
    if program.is_go:
        return "is a Go program, which makes its own system calls"
    if not program.loader:
        return "is statically linked, so it cannot load the shim"
    if not KNOWN_LOADERS.fullmatch(os.path.basename(program.loader)):
        return f"is built for another C library than glibc or musl, with the loader {program.loader}"
    if reason := privilege(path):
        return f"{reason}, so it would ignore the shim"
    return ""


def examine(path: str, subject: str, shim: elf.Elf, depth: int = 0) -> list[str]:
    """Raise CannotRun unless the shim would work in the file. Return the shell, if one must be put before it."""
    if depth > MOST_INTERPRETERS:
        raise NotExecutable(f"{path} has too many levels of interpreters")
    try:
        with open(path, "rb") as file:
            start = file.read(FIRST_LINE)
            program = elf.read(file) if start.startswith(elf.MAGIC) else None
    except PermissionError:
        raise CannotRun(f"{subject} is not readable, so there is no telling whether it would load the shim") from None

    def follow(name: str) -> str:
        role = f"'{name}', the interpreter of '{path}',"
        examine(found := find(name, role), role, shim, depth + 1)
        return found

    line = start.partition(b"\n")[0]
    if program:
        if reason := obstacle(path, program, shim):
            raise CannotRun(f"{subject} {reason}")
        if not os.path.exists(program.loader):
            raise NotFound(f"{subject} needs the loader {program.loader}, which was not found")
    elif match := re.match(r"#![ \t]*([^ \t\0]+)([^\0]*)", os.fsdecode(line)):
        # The kernel does not search PATH for an interpreter, but env does.
        interpreter = follow(match[1] if "/" in match[1] else f"./{match[1]}")
        if os.path.basename(interpreter) == "env" and (words := ENV_WORDS.match(match[2])):
            # The line may set another PATH, and env reports a missing program itself.
            with contextlib.suppress(NotFound):
                follow(words[1])
    elif b"\0" in line or start.startswith(elf.MAGIC):
        raise NotExecutable(f"{subject} is neither an ELF program nor a script")
    else:
        return [follow(SHELL)]
    return []
