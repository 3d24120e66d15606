# SPDX-License-Identifier: GPL-2.0
"""What a lab consists of, and where its kernel and modules are."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from .errors import LabError
from .module_tree import make_module_tree

CHECKOUT = Path("/src")
KERNELS = ("stock", "debug")


@dataclass(frozen=True, order=True)
class Config:
    fabric: str = "roce"
    nodes: int = 2
    cables: int = 1
    kernel: str = "stock"
    icount: bool = False
    kvm: bool = False
    strict_dma: bool = False
    """Boot with swiotlb=force, and load the software adapter with dma=strict."""
    page_pool: bool = False
    """Give the network cards a page pool, with which Soft-RoCE can lock up."""
    plugin: str = ""
    """What to give to QEMU's -plugin."""

    @property
    def kernel_dir(self) -> Path:
        return Path("/cache/kernel") / self.kernel

    @property
    def modules(self) -> Path:
        """The folder of built modules, on the host and in the guests."""
        return CHECKOUT / "build" / self.kernel

    @property
    def timeout(self) -> float:
        """The default bound on any wait, in seconds. Only something that is stuck reaches it."""
        return 300 if self.icount else 150 if self.kernel == "debug" else 60

    def build(self, tests: bool = False) -> None:
        """Set up the kernel and build the modules, as far as they are missing or stale."""
        command = [str(CHECKOUT / "scripts/build"), self.kernel, *["TANDEM_TESTS=1"] * tests]
        if subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode:
            raise LabError(f"the modules for the {self.kernel} kernel did not build")
        make_module_tree(self.kernel_dir, self.modules, (CHECKOUT / "packaging/modules").read_text().split())
