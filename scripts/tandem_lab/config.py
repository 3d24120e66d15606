# SPDX-License-Identifier: GPL-2.0
"""What a lab consists of, and where its kernel and modules are."""

import fcntl
import py_compile
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .architectures import ARCHITECTURES, Architecture
from .errors import LabError
from .module_tree import make_module_tree
from .packages import install, root_with
from .shares import Share, check_shares

CHECKOUT = Path("/src")
KERNELS = ("stock", "debug")
"""Those that the tests run on."""
SMC_KERNEL = "smc"
"""A plain kernel with SMC, which only the benchmark needs."""
STOCK_SERIES = "7.3"
RELEASE_NAME = re.compile(r"[0-9]+\.[0-9]+(-(?!arm64)[a-z0-9]+)?")
PROFILES = ("mlx5", "bnxt_re", "irdma", "ionic", "hns", "erdma")


def compile_for_guests(package: Path) -> None:
    """Guests see the checkout read-only, so without this they would compile the package each time they import it."""
    for source in package.glob("*.py"):
        py_compile.compile(str(source), f"{package}/__pycache__/{source.stem}.{sys.implementation.cache_tag}.pyc")


@dataclass(frozen=True, order=True)
class Config:
    fabric: str = "roce"
    nodes: int = 2
    cables: int = 1
    kernel: str = "stock"
    release: str = ""
    """Another of Debian's kernels in place of the stock one, such as 7.2 or 7.3-rt. It boots as the stock one does."""
    arch: str = "amd64"
    icount: bool = False
    kvm: bool = False
    strict_dma: bool = False
    """Boot with swiotlb=force, and load the software adapter with dma=strict."""
    page_pool: bool = False
    """Give the network cards a page pool, with which Soft-RoCE can lock up."""
    profile: str = ""
    """The driver that the software adapter imitates, if any."""
    plugin: str = ""
    """The argument of QEMU's -plugin option."""
    shares: tuple[Share, ...] = ()
    """Scripts and shells start in the first."""
    packages: tuple[str, ...] = ()
    """Debian packages that the guests need, whether the root has them or not."""

    def __post_init__(self) -> None:
        if self.release and not RELEASE_NAME.fullmatch(self.release):
            raise LabError(
                f"--release takes a series and flavour, such as 7.2, 7.3-rt or 7.3-16k, not {self.release!r}"
            )
        if self.kernel != "stock" and (self.release or self.arch != "amd64"):
            raise LabError(f"there is only one {self.kernel} kernel: it goes with neither --release nor --arch arm64")
        if self.arch != "amd64" and (self.kvm or self.icount):
            raise LabError("--kvm and --icount need --arch amd64")
        if self.arch != "amd64" and self.packages:
            raise LabError("--package needs --arch amd64: the host cannot run the install scripts of arm64 packages")
        check_shares(self.shares, Path("/"))

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    @property
    def root(self) -> Path:
        """The guests' file system."""
        return root_with(self.packages) if self.packages else self.architecture.root

    @property
    def kernel_name(self) -> str:
        """What scripts/build calls the kernel."""
        if self.arch == "amd64":
            return self.release or self.kernel
        return f"{self.release or STOCK_SERIES}-{self.arch}"

    @property
    def kernel_dir(self) -> Path:
        return Path("/cache/kernel") / self.kernel_name

    @property
    def modules(self) -> Path:
        """The folder of built modules, on the host and in the guests."""
        return CHECKOUT / "build" / self.kernel_name

    @property
    def max_mtu(self) -> int:
        """The largest MTU that the network cards take. 4200 holds an RDMA packet with a payload of 4096 bytes."""
        return 9000 if self.icount else 4200

    @property
    def timeout(self) -> float:
        """The default timeout of every wait, in seconds. It is long enough that only a hang reaches it."""
        return 300 if self.icount else 150 if self.kernel == "debug" else 60

    def build(self, tests: bool = False) -> None:
        """Set up the packages and the kernel and build the modules, unless they are up to date."""
        install(self.packages)
        command = [str(CHECKOUT / "scripts/build"), self.kernel_name, *["TANDEM_TESTS=1"] * tests]
        if subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode:
            raise LabError(f"the modules for the {self.kernel_name} kernel did not build")
        if self.arch == "arm64" and subprocess.run([CHECKOUT / "scripts/setup/root-arm64"], check=False).returncode:
            raise LabError("the file system of the arm64 guests could not be set up")
        # Both parts of scripts/test get here at the same time.
        with (self.modules / "lab.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            names = (CHECKOUT / "packaging/modules").read_text().split()
            make_module_tree(self.kernel_dir, self.modules, names, self.architecture.objcopy)
        compile_for_guests(CHECKOUT / "scripts/tandem_cli")
