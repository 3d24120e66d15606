# SPDX-License-Identifier: GPL-2.0
"""Reads the list of Tandem's sockets, and finds the processes that hold them."""

import contextlib
import os
from typing import NamedTuple

from . import kernel

PROC = "/proc"


class Holder(NamedTuple):
    name: str
    pid: int
    fd: int


class Socket(NamedTuple):
    type: str
    state: str
    recv_q: int
    send_q: int
    local: str
    peer: str | None
    uid: int
    inode: int
    channel: int | None
    processes: list[Holder]


def holders(inodes: set[int]) -> dict[int, list[Holder]]:
    """Only root sees other users' processes. A process may end, or close a file, at any step."""
    wanted = {f"socket:[{inode}]": inode for inode in inodes}
    found: dict[int, list[Holder]] = {inode: [] for inode in inodes}
    for pid in sorted(int(name) for name in os.listdir(PROC) if wanted and name.isdigit()):
        with contextlib.suppress(OSError):
            name = kernel.read(f"{PROC}/{pid}/comm")
            for fd in sorted(map(int, os.listdir(f"{PROC}/{pid}/fd"))):
                with contextlib.suppress(OSError):
                    if inode := wanted.get(os.readlink(f"{PROC}/{pid}/fd/{fd}")):
                        found[inode].append(Holder(name, pid, fd))
    return found


def parse(line: str) -> Socket:
    kind, state, recv_q, send_q, local, peer, uid, inode, channel = line.split()[:9]
    return Socket(
        type=kind,
        state=state,
        recv_q=int(recv_q),
        send_q=int(send_q),
        local=local,
        peer=None if peer == "*" else peer,
        uid=int(uid),
        inode=int(inode),
        channel=None if channel == "-" else int(channel),
        processes=[],
    )


def every() -> list[Socket] | None:
    """Listeners first. None if there is no list, as in another network namespace."""
    try:
        lines = kernel.read(f"{PROC}/net/tandem").splitlines()[1:]
    except FileNotFoundError:
        return None
    found = sorted(map(parse, lines), key=lambda each: each.state != "LISTEN")
    held = holders({each.inode for each in found} - {0})
    return [each._replace(processes=held.get(each.inode, [])) for each in found]
