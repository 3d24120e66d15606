# SPDX-License-Identifier: GPL-2.0
"""What differs between guests of the two architectures, outside QEMU's command line."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Architecture:
    machine: str
    """As `uname -m` prints it."""
    root: Path
    """The guests' file system, unless they get more packages."""
    tools: Path
    """The folder of the host's programs for this architecture."""
    console: str
    has_nmi: bool
    """Whether QEMU can send the guest an NMI."""

    @property
    def triplet(self) -> str:
        return f"{self.machine}-linux-gnu"

    @property
    def qemu(self) -> Path:
        return self.tools / f"qemu-system-{self.machine}"

    @property
    def objcopy(self) -> Path:
        return self.tools / f"{self.triplet}-objcopy"


ARCHITECTURES = {
    "amd64": Architecture("x86_64", Path("/"), Path("/usr/bin"), "ttyS0", has_nmi=True),
    "arm64": Architecture(
        "aarch64", Path("/cache/root-arm64"), Path("/cache/tools/arm64/bin"), "ttyAMA0", has_nmi=False
    ),
}
