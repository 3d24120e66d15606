# SPDX-License-Identifier: GPL-2.0
"""One guest."""

import contextlib
import functools
import re
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .agent_client import AgentClient
from .config import Config
from .errors import NodeDown, Timeout
from .job import Job
from .kernel_log import first_warning, format_record
from .qemu import Qemu
from .waiting import wait_until

type Command = str | Sequence[str]
"""A string is run by bash. A list is run directly, which is faster and needs no quoting."""


@functools.cache
def dependencies(module: Path) -> list[str]:
    names = subprocess.check_output(["modinfo", "-F", "depends", str(module)], text=True)
    return names.replace(",", " ").replace("-", "_").split()


def words(parameters: dict[str, object]) -> list[str]:
    """Module parameters, as insmod takes them."""
    return [
        f'{key}="{value}"' if re.search(r"\s", str(value)) else f"{key}={value}" for key, value in parameters.items()
    ]


class Node:
    """Every `timeout` is in the host's seconds and defaults to Config.timeout."""

    qemu: Qemu

    def __init__(self, config: Config, number: int, folder: Path) -> None:
        self.config, self.number, self._folder = config, number, folder
        self.boots = 0
        self.frozen = False
        self.expected_warning: re.Pattern[str] | None = None
        """The reports of the kernel that do not count as warnings. `clear_log` resets it."""
        self._log: list[str] = []
        self._log_start = 0
        self._log_lock = threading.Lock()
        self._earlier_warning: str | None = None

    def __str__(self) -> str:
        return f"node {self.number}"

    # Power.

    def power_on(self) -> None:
        if self.boots:
            self.power_off()
            self._earlier_warning = self.warning()
        self.qemu = Qemu(self.config, self.number, self._folder)
        self.boots += 1
        self.frozen = False
        self._groups: list[int] = []
        self._console_start = 0
        self._agent = AgentClient(str(self), self.qemu)

    def wait_for_boot(self) -> None:
        self._agent.greeting.result("it to boot", 3 * self.config.timeout)

    def power_off(self) -> None:
        """Cut the power. The guest gets no chance to close its connections."""
        if self.boots:
            self.qemu.kill()
            self.frozen = False

    def freeze(self) -> None:
        """Stop the guest and its clock. Packets to it are lost; the peer keeps its carrier."""
        # If the packets were queued instead, the peer's adapter would never finish sending.
        self._lose_packets(True)
        self.qemu.ask("stop")
        self.frozen = True

    def thaw(self) -> None:
        self.qemu.ask("cont")
        self._lose_packets(False)
        self.frozen = False

    def _lose_packets(self, lose: bool) -> None:
        for cable in range(self.config.cables):
            self.qemu.lose_packets(cable, lose)

    # Commands.

    def start(self, command: Command, daemon: bool = False) -> Job:
        """Start a command in the background. `kill_jobs` kills it later, unless it is a `daemon`."""
        argv = ["bash", "-c", command] if isinstance(command, str) else list(command)
        title = command if isinstance(command, str) else shlex.join(command)
        job = Job(self._agent, argv, f"`{title}` on {self}", self.config.timeout)
        if not daemon:
            self._groups.append(job.pid)
        return job

    def run(self, command: Command, timeout: float | None = None, check: bool = True) -> Job:
        """Run a command to its end. With `check`, raise CommandFailed unless it succeeds."""
        return self.start(command).wait(timeout, check)

    def start_python(self, program: str | Path, *arguments: str) -> Job:
        """Like starting `python3 -IS PROGRAM`, but much faster. The program must not call sys.exit."""
        argv, code = [str(program), *arguments], compile(Path(program).read_text(), program, "exec")
        job = Job(self._agent, argv, f"`{shlex.join(argv)}` on {self}", self.config.timeout, code)
        self._groups.append(job.pid)
        return job

    def kill_jobs(self) -> None:
        groups, self._groups = self._groups, []
        self._call("signal", groups, int(signal.SIGKILL))

    # Files. These start no process, and raise the guest's OSError.

    def _call(self, operation: str, *arguments: object, timeout: float | None = None) -> Any:
        what = " ".join([operation, *map(str, arguments[:1])])
        try:
            return self._agent.request(operation, *arguments).result(what, timeout or self.config.timeout)
        except Timeout:
            if not self.frozen and self.config.architecture.has_nmi:
                self._crash_if_hung()
            raise

    def _crash_if_hung(self) -> None:
        """A guest that spins with interrupts off prints nothing. An NMI makes it panic and print each CPU's stack."""
        answer = self._agent.request("exists", "/")
        try:
            answer.result("a sign of life", self.config.timeout / 4)
        except Timeout:
            self.qemu.ask("inject-nmi")
            answer.result("its panic at an NMI", self.config.timeout / 2)

    def read(self, path: str | Path) -> str:
        """A file's text, without the final newline."""
        content: bytes = self._call("read", str(path))
        return content.decode(errors="replace").removesuffix("\n")

    def write(self, path: str | Path, value: object, timeout: float | None = None) -> None:
        self._call("write", str(path), value if isinstance(value, bytes) else str(value).encode(), timeout=timeout)

    def mkdir(self, path: str | Path) -> None:
        self._call("mkdir", str(path))

    def rmdir(self, path: str | Path) -> None:
        self._call("rmdir", str(path))

    def listdir(self, path: str | Path) -> list[str]:
        return list(self._call("listdir", str(path)))

    def exists(self, path: str | Path) -> bool:
        return bool(self._call("exists", str(path)))

    def network_changed(self) -> bool:
        """Whether a link, address, route, permanent neighbour or qdisc may have changed since the last call."""
        return bool(self._call("network_changed"))

    # Waiting.

    def wait_until[T](self, condition: Callable[[], T | None], what: str, timeout: float | None = None) -> T:
        return wait_until(condition, f"{what} on {self}", self.config.timeout if timeout is None else timeout)

    def wait_for(self, path: str | Path, *values: str, timeout: float | None = None) -> str:
        """Wait until the file exists and holds one of `values`; return that value."""
        content = None

        def matches() -> bool:
            nonlocal content
            with contextlib.suppress(FileNotFoundError):
                content = self.read(path)
            return content in values

        try:
            self.wait_until(matches, f"{path} to be {' or '.join(values)}", timeout)
        except Timeout as error:
            raise Timeout(f"{error}; it is {'missing' if content is None else repr(content)}") from None
        return str(content)

    def poll(self, path: str | Path, old: str, timeout: float | None = None) -> str:
        """Sleep in poll(2) until a sysfs file no longer holds `old`. The guest does no work meanwhile."""
        content: bytes = self._call("poll", str(path), old.encode(), timeout=timeout)
        return content.decode().removesuffix("\n")

    def wait_for_log(self, pattern: str, since: int | None = None, timeout: float | None = None) -> re.Match[str]:
        return self.wait_until(
            lambda: re.search(pattern, self.dmesg(since), re.MULTILINE), f"{pattern!r} in dmesg", timeout
        )

    def page_size(self) -> int:
        return int(self.run(["getconf", "PAGESIZE"]).output)

    # Modules.

    def loaded_modules(self) -> list[str]:
        """Newest first, so they can be unloaded in this order."""
        return [line.split()[0] for line in self.read("/proc/modules").splitlines()]

    def modprobe(self, *names: str) -> None:
        """Load modules of the kernel, unless they are loaded."""
        if not set(names) <= set(self.loaded_modules()):
            self.run(["modprobe", "--all", *names])

    def load_dependencies(self, name: str) -> None:
        loaded = self.loaded_modules()
        for needed in dependencies(self.config.modules / f"{name}.ko"):
            if needed in loaded:
                continue
            if (self.config.modules / f"{needed}.ko").exists():
                self.insmod(needed)
            else:
                self.modprobe(needed)
            loaded = self.loaded_modules()

    def insmod(self, name: str, /, *, timeout: float | None = None, **parameters: object) -> None:
        """Load a module from the build folder, after its dependencies. Raises the guest's OSError."""
        self.load_dependencies(name)
        self._call("insmod", str(self.config.modules / f"{name}.ko"), " ".join(words(parameters)), timeout=timeout)

    def rmmod(self, *names: str, timeout: float | None = None) -> None:
        """Raises the guest's OSError, which is BlockingIOError for a module that is in use."""
        for name in names:
            self._call("rmmod", name, timeout=timeout)

    def try_insmod(self, name: str, /, **parameters: object) -> Job:
        """Like `insmod`, but run the real command, which may fail. The job has its status and its message."""
        self.load_dependencies(name)
        return self.run(["insmod", str(self.config.modules / f"{name}.ko"), *words(parameters)], check=False)

    def try_rmmod(self, name: str) -> Job:
        return self.run(["rmmod", name], check=False)

    # The kernel's log. It is kept on the host, across resets.

    def mark(self) -> int:
        """Return the present end of the log, to pass as `since` later."""
        with self._log_lock:
            if not self.frozen:
                with contextlib.suppress(NodeDown):
                    self._log += map(format_record, self._call("log"))
            return len(self._log)

    def dmesg(self, since: int | None = None) -> str:
        """The log since a mark. The default is the last `clear_log`, which in a test is the start of the test."""
        end = self.mark()
        return "\n".join(self._log[self._log_start if since is None else since : end])

    def warning(self) -> str | None:
        """The first kernel warning since `clear_log`."""
        return self._first_warning(self.mark(), self.qemu.console())

    def clear_log(self) -> str | None:
        """Move the start of the log and of the console to their present end. Return the first warning in between."""
        log_end, console = self.mark(), self.qemu.console()
        warning = self._first_warning(log_end, console)
        # An unfinished line stays, since it may be the start of a warning.
        self._log_start, self._console_start = log_end, console.rfind("\n") + 1
        self._earlier_warning = None
        self.expected_warning = None
        return warning

    def _first_warning(self, log_end: int, console: str) -> str | None:
        """The log has more detail, but only the console has a warning that killed the guest."""
        return (
            self._earlier_warning
            or first_warning("\n".join(self._log[self._log_start : log_end]), self.expected_warning)
            or first_warning(console[self._console_start :], self.expected_warning)
        )
