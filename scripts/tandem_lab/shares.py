# SPDX-License-Identifier: GPL-2.0
"""The user's folders that the guests can write to, and where the guests mount them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .errors import LabError

MAX_SHARES = 16
"""Each takes one of the guest's 32 PCI slots."""
RESERVED = ("/cache", "/dev", "/proc", "/src", "/sys", "/usr/lib/modules")
"""The guests' mounts that must stay as they are, all the way down."""
IN_MEMORY = ("/run", "/tmp", "/var/cache", "/var/log", "/var/tmp")
"""The guests' own temporary folders; see guest/fstab."""
UNUSED = ("/root", "/var/tmp")
"""The guests need nothing in these."""


@dataclass(frozen=True, order=True)
class Share:
    descriptor: int
    """The open folder. It is mounted nowhere on the host, so no clean-up can reach the user's files."""
    path: Path
    """Its path on the host, without symbolic links."""
    typed_path: Path
    """The absolute path by which the user knows it."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Take the three fields as scripts/lab passes them, one on each line."""
        descriptor, path, typed_path = text.split("\n")
        return cls(int(descriptor), Path(path), Path(typed_path))

    @property
    def tag(self) -> str:
        """The name of its 9p export."""
        return f"share{self.descriptor}"


def is_in(path: Path, folders: Iterable[str | Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def obstacle(path: Path, root: Path) -> Path | None:
    """What a mount at `path` would hide in guests whose file system is `root`."""
    for folder in RESERVED:
        if path.is_relative_to(folder):
            return Path(folder)
    if str(path) in UNUSED:
        return None
    if is_in(path, IN_MEMORY):
        return path if str(path) in IN_MEMORY else None
    for step in (*reversed(path.parents), path):
        file = root / step.relative_to("/")
        if file.is_symlink() or file.is_file():
            return step
    return path if file.is_dir() and os.listdir(file) else None


def exported(shares: Iterable[Share]) -> list[Share]:
    """The shares that are not part of another."""
    outermost: list[Share] = []
    for share in sorted(shares, key=lambda share: share.path):
        if not is_in(share.path, (other.path for other in outermost)):
            outermost.append(share)
    return outermost


def check_shares(shares: tuple[Share, ...], root: Path) -> None:
    for share in shares:
        if hidden := obstacle(share.path, root):
            raise LabError(f"cannot share '{share.path}': the guests need their own {hidden}; choose another folder")
    if len(exported(shares)) > MAX_SHARES:
        raise LabError(f"cannot share more than {MAX_SHARES} folders; share a folder that holds several of them")


def mount_list(shares: tuple[Share, ...], root: Path) -> bytes:
    """For guest/shares.sh, two lines for each mount: a 9p tag or a folder to bind, and the mount point."""
    check_shares(shares, root)
    sources = {share.path: share.tag for share in exported(shares)}
    for share in sorted(shares, key=lambda share: share.typed_path):
        # A mount point inside a share would have to be made in the user's folder.
        if not is_in(share.typed_path, sources) and not obstacle(share.typed_path, root):
            sources[share.typed_path] = str(share.path)
    return os.fsencode("".join(f"{source}\n{path}\n" for path, source in sources.items()))
