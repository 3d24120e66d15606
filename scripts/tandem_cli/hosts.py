# SPDX-License-Identifier: GPL-2.0
"""Looks up host names, which the module cannot do."""

import re

from .report import CannotRun

NAME = re.compile(r"[\w.-]+")
NUMBER = re.compile(r"[\d.]+|0x[\da-f]*|[\da-f]{16}|[\da-f]{32}", re.IGNORECASE)
MAX_ADDRESSES = 4


def addresses(peer: str, seconds: float) -> list[str]:
    """The addresses to try as `peer`, in order. Anything but a host name goes to the module unchanged."""
    if not NAME.fullmatch(peer) or NUMBER.fullmatch(peer):
        return [peer]
    import queue
    import socket
    import threading

    answers: queue.SimpleQueue[list[str] | Exception] = queue.SimpleQueue()

    def look_up() -> None:
        try:
            answers.put([str(entry[4][0]) for entry in socket.getaddrinfo(peer, None, type=socket.SOCK_STREAM)])
        except (OSError, UnicodeError) as error:
            answers.put(error)

    # getaddrinfo has no time limit, and cannot be cancelled.
    threading.Thread(target=look_up, daemon=True).start()
    try:
        answer = answers.get(timeout=seconds)
    except queue.Empty:
        answer = TimeoutError(f"no answer in {seconds:g} s")
    if isinstance(answer, Exception):
        reason = getattr(answer, "strerror", None) or answer
        raise CannotRun(f"cannot look up the host '{peer}': {reason}", "give its IP address, LID, GID or port GUID")
    return list(dict.fromkeys(answer))[:MAX_ADDRESSES]
