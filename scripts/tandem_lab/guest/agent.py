# SPDX-License-Identifier: GPL-2.0
"""Runs in each guest and serves the host's requests over a virtio port.

Starting a process is slow under emulation, so files are handled here. So is importing, hence
nothing but what the interpreter has built in.

A request is (id, operation, arguments). It is answered by any number of (id, "output", bytes),
then (id, "done", value) or (id, "error", (errno, text, file name)).
"""

import _thread
import marshal
import os
import select
import time

SIGPIPE = 13


def open_port() -> int:
    while not (ports := [name for name in os.listdir("/dev") if name.startswith("vport") and name.endswith("p1")]):
        time.sleep(0.01)
    return os.open(f"/dev/{ports[0]}", os.O_RDWR)


class Agent:
    def __init__(self) -> None:
        port = open_port()
        self.requests = os.fdopen(port, "rb")
        self.replies = os.fdopen(port, "wb")
        self.sending = _thread.allocate_lock()
        self.kmsg = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)

    def serve(self) -> None:
        self.send(0, "done", None)
        while True:
            request, operation, arguments = marshal.load(self.requests)
            _thread.start_new_thread(self.handle, (request, operation, arguments))

    def send(self, request: int, kind: str, value: object) -> None:
        with self.sending:
            self.replies.write(marshal.dumps((request, kind, value)))  # type: ignore[arg-type]
            self.replies.flush()

    def handle(self, request: int, operation: str, arguments: tuple[object, ...]) -> None:
        try:
            if operation == "run":
                arguments = (request, *arguments)
            self.send(request, "done", getattr(self, operation)(*arguments))
        except OSError as error:
            self.send(request, "error", (error.errno, error.strerror, error.filename or arguments[0]))

    def run(self, request: int, argv: list[str]) -> None:
        """Also sends "started" with the process ID, and "exited" with the status.

        Children that outlive the process may go on writing, so "done" can come much later.
        """
        output, sink = os.pipe()
        try:
            pid = os.posix_spawnp(
                argv[0],
                argv,
                os.environ,
                setsid=True,
                setsigdef=[SIGPIPE],
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, "/dev/null", os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_DUP2, sink, 1),
                    (os.POSIX_SPAWN_DUP2, sink, 2),
                ],
            )
        except OSError:
            os.close(output)
            raise
        finally:
            os.close(sink)
        self.send(request, "started", pid)

        def forward() -> bool:
            data = os.read(output, 1 << 20)
            if data:
                self.send(request, "output", data)
            return bool(data)

        process = os.pidfd_open(pid)
        while process not in select.select([output, process], [], [])[0] and forward():
            pass
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.close(process)
        if select.select([output], [], [], 0)[0]:
            forward()
        self.send(request, "exited", status)
        while forward():
            pass
        os.close(output)

    def signal(self, groups: list[int], number: int) -> None:
        for group in groups:
            try:  # noqa: SIM105
                os.killpg(group, number)
            except ProcessLookupError:
                pass

    def read(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    def write(self, path: str, data: bytes) -> None:
        with open(path, "wb") as file:
            file.write(data)

    def listdir(self, path: str) -> list[str]:
        return sorted(os.listdir(path))

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def poll(self, path: str, old: bytes) -> bytes:
        """Sleep until the sysfs file notifies its readers of a content other than `old`."""
        with open(path, "rb", buffering=0) as file:
            while (content := file.readall()).strip() == old:
                select.select([], [], [file])
                file.seek(0)
            return content

    def log(self) -> list[bytes]:
        """The kernel's records since the last call."""
        records = []
        while True:
            try:
                records.append(os.read(self.kmsg, 8192))
            except BlockingIOError:
                return records
            except BrokenPipeError:
                records.append(b"4,0,0,-;WARNING: the kernel's log overflowed, and lines were lost\n")


Agent().serve()
