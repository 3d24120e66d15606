# SPDX-License-Identifier: GPL-2.0
"""The module's files in sysfs and configfs."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from typing import Any

from .kernel_log import ERR, KernelLog
from .report import CannotRun

SYSFS = "/sys/class/tandem"
CONFIGFS = "/sys/kernel/config/tandem"
DEVICES = "/dev/tandem"
SOCKETS = "sockets"
"""The folder of the sockets, beside those of the endpoints."""
PER_CONNECTION = "per_connection"
"""The folder of a primary that has several connections."""
CHANGING = ("connections", PER_CONNECTION, "channels")
"""The folders whose subfolders come and go."""
GONE = (errno.ENOENT, errno.ENODEV)
DRIVER_CORE = {"dev", "power", "subsystem", "uevent"}
INITIAL_NETNS = 0xEFFFFFF9
"""NET_NS_INIT_INO: the inode of the initial network namespace, since Linux 6.18."""
NAMESPACE = "this runs in a network namespace, and Tandem does not support those"
NAMESPACE_FIX = "run it in the host's network namespace"

Tree = dict[str, Any]
"""A folder's content by name: the text of each file, and the Tree of each subfolder."""


def read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.readall().decode(errors="replace").strip()


def read_tree(folder: str, without: frozenset[str] = frozenset()) -> Tree:
    tree: Tree = {}
    for entry in sorted(os.scandir(folder), key=lambda entry: (entry.is_dir(), entry.name)):
        if entry.name not in DRIVER_CORE | without:
            tree[entry.name] = read_each(entry.path, without) if entry.name in CHANGING else _read(entry, without)
    return tree


def _read(entry: os.DirEntry[str], without: frozenset[str]) -> Tree | str:
    return read_tree(entry.path, without) if entry.is_dir() else read(entry.path)


def read_each(folder: str, without: frozenset[str], names: list[str] | None = None) -> dict[str, Tree]:
    """Read a folder of endpoints, connections or channels. Leave out any that is removed while it is being read."""
    trees = {}
    for name in names or sorted(os.listdir(folder)):
        try:
            trees[name] = read_tree(f"{folder}/{name}", without)
        except OSError as error:
            if error.errno not in GONE:
                raise
    return trees


def by_number(trees: dict[str, Tree]) -> dict[str, Tree]:
    return dict(sorted(trees.items(), key=lambda item: int(item[0])))


def endpoints(names: list[str], without: frozenset[str] = frozenset()) -> dict[str, Tree]:
    """Read the named endpoints, or all if `names` is empty."""
    if not os.path.isdir(SYSFS):
        raise CannotRun("ib_tandem is not loaded", "run 'modprobe ib_tandem' as root, or 'tandem doctor'")
    existing = sorted(os.listdir(SYSFS))
    names = [os.path.basename(name.rstrip("/")) for name in names]
    for name in names:
        if name not in existing:
            raise CannotRun(f"no endpoint is called '{name}'; those that exist: {', '.join(existing) or 'none'}")
    return read_each(SYSFS, without, names)


def has_sockets(trees: dict[str, Tree]) -> bool:
    """With sockets=off, an ordinary endpoint may have that name."""
    return SOCKETS in trees and "result" not in trees[SOCKETS]


def parse_release(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def in_network_namespace(root: str = "") -> bool:
    """Compare with the initial namespace's fixed inode. Comparing with PID 1 would fail in a container."""
    if parse_release(read(f"{root}/proc/sys/kernel/osrelease")) < (6, 18):
        return False
    return os.readlink(f"{root}/proc/self/ns/net") != f"net:[{INITIAL_NETNS}]"


def prepare_configfs() -> None:
    if in_network_namespace():
        raise CannotRun(NAMESPACE, NAMESPACE_FIX)
    if os.geteuid():
        raise CannotRun("only root can make or remove an endpoint", "run this with sudo")
    if not os.path.isdir(SYSFS):
        from .programs import run

        status, output = run("modprobe", "ib_tandem", seconds=60)
        if status:
            raise CannotRun(f"ib_tandem did not load: {output}", "run 'tandem doctor'")
    if not os.path.isdir(CONFIGFS):
        raise CannotRun("configfs is not mounted", "run 'mount -t configfs configfs /sys/kernel/config'")


class Endpoint:
    """An endpoint in configfs. The module validates every value, so the command needs no parser of its own."""

    def __init__(self, name: str) -> None:
        if "/" in name or name in (".", ".."):
            raise CannotRun(f"'{name}' is a path, not an endpoint's name")
        self.name = name
        self.folder, self.config = f"{SYSFS}/{name}", f"{CONFIGFS}/{name}"
        self.node = f"{DEVICES}/{name}"

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        """Turn an errno from the module into CannotRun, with the reason that the module wrote to the kernel log."""
        with contextlib.closing(KernelLog()) as log:
            try:
                yield
            except OSError as error:
                # Prefer an error to the lines that the module logs while it undoes the request.
                lines = sorted(log.new_lines(), key=lambda line: line.level == ERR)
                reasons = [reason for line in lines if (reason := line.text.partition(f": {self.name}: ")[2])]
                raise CannotRun(reasons[-1] if reasons else f"{what}: {error.strerror}") from error

    def _store(self, folder: str, key: str, value: object) -> None:
        with self._explained(f"{key}={value}"), open(f"{folder}/{key}", "wb", buffering=0) as file:
            file.write(os.fsencode(f"{value}\n"))

    def exists(self) -> bool:
        return os.path.isdir(self.config)

    def create(self) -> None:
        with self._explained(f"making the endpoint '{self.name}'"):
            os.mkdir(self.config)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(self.config)

    def configure(self, /, **settings: object) -> None:
        known = os.listdir(self.config)
        for key, value in settings.items():
            if key not in known:
                raise CannotRun(f"there is no setting '{key}'", "see 'modinfo ib_tandem' for the list")
            self._store(self.config, key, value)

    def enable(self) -> None:
        try:
            self.configure(enable=1)
        except CannotRun as error:
            if not (isinstance(error.__cause__, FileExistsError) and os.path.isfile(self.node)):
                raise
            # The kernel log, which has the module's reason, may be unreadable.
            cause = error.cause if self.node in error.cause else f"{error.cause}; {self.node} is a regular file"
            raise CannotRun(cause, f"move {self.node} away, or give another --name") from error

    def has_channel(self) -> bool:
        return os.path.isdir(f"{self.folder}/channel")

    def setting(self, key: str) -> str:
        return read(f"{self.config}/{key}")

    def read(self, file: str) -> str:
        return read(f"{self.folder}/{file}")

    def write(self, **files: object) -> None:
        for file, value in files.items():
            self._store(self.folder, file, value)
