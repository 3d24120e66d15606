# SPDX-License-Identifier: GPL-2.0
"""A command in a guest."""

import contextlib
import queue
import signal
import time
from collections.abc import Iterator
from types import CodeType

from .agent_client import AgentClient
from .errors import CommandFailed, Timeout


class Job:
    """A process in a session of its own. Its standard output and error arrive as one stream."""

    def __init__(
        self, agent: AgentClient, argv: list[str], title: str, timeout: float, code: CodeType | None = None
    ) -> None:
        self._agent, self._title, self._timeout = agent, title, timeout
        self._output = bytearray()
        self._replies = agent.request("run", argv, code)
        self.pid: int = self._replies.result(f"the start of {title}", timeout)
        self.status: int | None = None
        """The exit status, or minus the signal; None until `wait` or `running` has seen the end."""

    def _receive(self, deadline: float | None) -> None:
        kind, value = self._replies.next(deadline)
        if kind == "output":
            self._output += value
        elif kind == "exited":
            self.status = value

    @property
    def running(self) -> bool:
        with contextlib.suppress(queue.Empty):
            while self.status is None:
                self._receive(deadline=0)
        return self.status is None

    @property
    def output(self) -> str:
        """Everything that the process has printed so far."""
        _ = self.running
        return self._output.decode(errors="replace")

    def wait(self, timeout: float | None = None, check: bool = True) -> "Job":
        """Wait for the end. With `check`, raise CommandFailed unless the status is 0."""
        timeout = self._timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        with contextlib.suppress(queue.Empty):
            while self.status is None and time.monotonic() < deadline:
                self._receive(deadline)
        if self.status is None:
            raise Timeout(f"{self._title} still runs after {timeout:g} s:\n{self.output}")
        if check and self.status:
            raise CommandFailed(f"{self._title} ended with status {self.status}:\n{self.output}")
        return self

    def lines(self) -> Iterator[str]:
        """Yield each line of output as it arrives, until the process ends. This has no timeout."""
        while self.status is None:
            self._receive(deadline=None)
            *complete, self._output = self._output.split(b"\n")
            yield from (line.decode(errors="replace") for line in complete)
        if self._output:
            yield self.output

    def kill(self, number: int = signal.SIGKILL) -> None:
        """Signal the process and its children."""
        self._agent.request("signal", [self.pid], int(number)).result("a signal", self._timeout)
