# SPDX-License-Identifier: GPL-2.0
"""A command's result, as lines of text and as JSON."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

PASSED, FAILED, COULD_NOT_RUN = 0, 1, 2
LARGEST_SIZE = 1 << 20


class Report(NamedTuple):
    status: int
    data: dict[str, object]
    lines: list[str]


class CannotRun(Exception):
    status = COULD_NOT_RUN

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix

    @classmethod
    def of(cls, error: OSError) -> "CannotRun":
        return cls(f"{error.filename}: {error.strerror}" if error.filename else str(error))


class Interrupted(CannotRun):
    """A signal has ended the command."""


class Fault(Exception):
    """A check or a connection has failed, with this `error_code` and `last_error`."""

    def __init__(self, code: str, text: str) -> None:
        super().__init__(text)
        self.code, self.text = code, text


def version() -> str:
    with open(os.path.join(os.path.dirname(__file__), "version")) as file:
        return file.read().strip()


def integer(text: str) -> int:
    """Parse an integer as the module does: a leading zero does not mean octal."""
    return int(text, 16 if "x" in text.lower() else 10)


def printable(text: str) -> str:
    """Escape control characters, so that text from a file or a peer cannot control the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


ADVICE = {
    "no_device": "run 'tandem doctor' to see the ports",
    "ambiguous_device": "choose a port with --device",
    "link_down": "check the cable and the other end's port",
    "no_sm": "start a subnet manager, such as opensm, on one node of the subnet",
    "no_pkey": "add the port to that partition in the subnet manager",
    "no_address": "give the port's netdev an IP address",
    "qp1_failed": "recreate the Soft-RoCE device with 'rdma link delete' and 'rdma link add'; see 'tandem doctor'",
    "no_path": "check the address, and run 'tandem doctor' on both nodes",
    "no_answer": "run 'tandem doctor' on the peer; on RoCE, let UDP port 4791 through",
    "no_listener": "run 'tandem listen' on the peer, with the same --service",
    "rejected": "see 'tandem status' on the peer",
    "auth_failed": "give both ends the same key with --key-file; to change an endpoint's key, stop it first",
    "service_in_use": "choose another --service; 'tandem status' shows this node's listeners",
    "peer_timeout": "see whether the peer is up; if only large sizes fail, compare the MTUs along the path",
    "corrupt": "suspect the memory, adapters and drivers of both nodes",
}
"""What to do next, by `error_code`."""

SOCKET_ADVICE = {
    "ambiguous_device": "choose a port with the module's parameter device",
    "no_listener": "load ib_tandem with sockets=on on the peer",
    "auth_failed": "load ib_tandem with the same key on both nodes",
    "service_in_use": "stop what listens on service 7469; 'tandem status' shows this node's listeners",
}
"""Where it differs for the sockets, which only the module's parameters configure."""

LOCAL_FAULTS = ("no_device", "ambiguous_device")
"""The values of `error_code` which mean that a primary could not even try."""
