# SPDX-License-Identifier: GPL-2.0
"""tandem run: becomes a program, with its TCP sockets replaced by Tandem's."""

import errno
import os
import signal
import socket
from argparse import Namespace
from typing import NoReturn

from . import executable, kernel, shim
from .report import CannotRun

IPPROTO_TANDEM = 253


def check_sockets() -> None:
    try:
        socket.socket(socket.AF_INET, socket.SOCK_STREAM, IPPROTO_TANDEM).close()
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP or kernel.in_network_namespace():
            cause = f"{kernel.NAMESPACE}; {kernel.NAMESPACE_FIX}"
        elif error.errno != errno.EPROTONOSUPPORT:
            cause = f"a Tandem socket cannot be opened: {error.strerror}"
        elif os.path.isdir(kernel.SYSFS):
            cause = "ib_tandem is loaded with sockets=off; as root, load it again with sockets=on"
        else:
            cause = "ib_tandem is not loaded; as root, run 'modprobe ib_tandem sockets=on'"
        raise CannotRun(cause) from error


def inherited_environment() -> dict[str, str]:
    """The environment as this process got it. In the C locale, Python adds LC_CTYPE to its own."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except OSError:
        return dict(os.environ)
    return {name: value for name, equals, value in entries if name and equals}


def run(options: Namespace) -> NoReturn:
    if not options.program:
        raise CannotRun("the following arguments are required: PROGRAM", "see 'tandem run --help'")
    name, *arguments = options.program
    path = executable.find(name, f"'{name}'")
    library = shim.find()
    shell = executable.examine(path, f"'{name}'", library.header)
    check_sockets()
    environment = shim.preloading(library.path, inherited_environment())
    # Python ignores these two from its start, and an ignored signal stays so across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        if shell:
            os.execve(shell[0], [*shell, path, *arguments], environment)
        os.execve(path, options.program, environment)
    except OSError as error:
        kind = executable.NotFound if error.errno == errno.ENOENT else executable.NotExecutable
        raise kind(f"'{name}' did not start: {error.strerror}") from error
