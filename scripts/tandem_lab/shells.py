# SPDX-License-Identifier: GPL-2.0
"""A shell on each node, sharing the user's terminal."""

import os
import select
import shlex
import shutil
import sys
import termios
import tty

from .lab import Lab
from .node import Node

SWITCH = b"\x1d"  # Ctrl-]


def show(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def run_shells(lab: Lab) -> None:
    """Returns when one of the shells ends."""
    columns, rows = shutil.get_terminal_size()
    term = shlex.quote(os.environ.get("TERM", "vt100"))
    folder = shlex.quote(str(lab.config.shares[0].path if lab.config.shares else lab.config.modules))
    jobs = [
        node.start(
            f"exec <>/dev/hvc0 >&0 2>&0; stty rows {rows} cols {columns}; cd {folder}; "
            f"TERM={term} PS1='\\h:\\w# ' exec setsid --ctty --wait bash --norc"
        )
        for node in lab.nodes
    ]
    print("This is node 1. " + "Ctrl-] switches to the other node. " * (len(jobs) > 1) + "`exit` ends the lab.")
    terminal = sys.stdin.fileno()
    settings = tty.setraw(terminal)
    try:
        # The other node's output stays in its socket until the user switches to that node.
        node: Node = lab.nodes[0]
        while all(job.running for job in jobs):
            ready = select.select([terminal, node.qemu.shell], [], [], 0.2)[0]
            if node.qemu.shell in ready:
                show(node.qemu.shell.recv(65536))
            if terminal in ready:
                if not (keys := os.read(terminal, 4096)):
                    return
                first, *later = keys.split(SWITCH)
                node.qemu.shell.sendall(first)
                for typed in later:
                    node = lab.nodes[node.number % len(lab.nodes)]
                    show(f"\r\n[{node}]\r\n".encode())
                    node.qemu.shell.sendall(typed)
    finally:
        termios.tcsetattr(terminal, termios.TCSADRAIN, settings)
        print()
