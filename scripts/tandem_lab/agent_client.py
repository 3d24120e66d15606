# SPDX-License-Identifier: GPL-2.0
"""The host's end of the connection to guest/agent.py."""

import contextlib
import itertools
import marshal
import queue
import threading
import time
from typing import Any

from .errors import NodeDown, Timeout
from .qemu import Qemu


class Replies:
    """The agent's replies to one request."""

    def __init__(self, name: str, qemu: Qemu) -> None:
        self._name, self._qemu = name, qemu
        self.queue: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()

    def next(self, deadline: float | None) -> tuple[str, Any]:
        """Raises queue.Empty at the deadline, and the guest's OSError if the request failed."""
        kind, value = self.queue.get(timeout=None if deadline is None else max(0, deadline - time.monotonic()))
        if kind == "down":
            self.queue.put((kind, value))
            raise NodeDown(f"{self._name} is down; its console ends:\n{self._qemu.last_words()}")
        if kind == "error":
            raise OSError(*value)
        return kind, value

    def result(self, what: str, timeout: float) -> Any:
        try:
            return self.next(time.monotonic() + timeout)[1]
        except queue.Empty:
            raise Timeout(
                f"{self._name}: waited {timeout:g} s for {what}; its console ends:\n{self._qemu.last_words()}"
            ) from None


class AgentClient:
    def __init__(self, name: str, qemu: Qemu) -> None:
        self._name, self._qemu = name, qemu
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        self._down = False
        self.greeting = Replies(name, qemu)
        self._open = {0: self.greeting}
        threading.Thread(target=self._receive, daemon=True).start()

    def request(self, operation: str, *arguments: Any) -> Replies:
        replies = Replies(self._name, self._qemu)
        with self._lock:
            request = next(self._ids)
            self._open[request] = replies
            if self._down:
                replies.queue.put(("down", None))
        # If the guest is gone, _receive reports it.
        with self._sending, contextlib.suppress(OSError):
            self._qemu.agent.sendall(marshal.dumps((request, operation, arguments)))
        return replies

    def _receive(self) -> None:
        with contextlib.suppress(EOFError, OSError), self._qemu.agent.makefile("rb") as stream:
            while True:
                request, kind, value = marshal.load(stream)
                with self._lock:
                    self._open[request].queue.put((kind, value))
                    if kind in ("done", "error"):
                        del self._open[request]
        with self._lock:
            self._down = True
            for replies in self._open.values():
                replies.queue.put(("down", None))
