# SPDX-License-Identifier: GPL-2.0
"""A guest that runs the driver, and one that also counts instructions."""

import contextlib
import json
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from profiles import Profile, Symbols

from tandem_lab import Config, Lab, LabError

SOURCES = Path(__file__).parent
ENDPOINTS = "/sys/class/tandem"
KIB = 1024


@dataclass(frozen=True)
class Work:
    mode: str
    size: int
    count: int

    @property
    def title(self) -> str:
        return f"{self.mode} {f'{self.size // KIB} KiB' if self.size >= KIB else f'{self.size} B'}"


@dataclass(frozen=True)
class Run:
    elapsed: int
    """The instructions that all the messages took, and any time in which the guest was idle."""
    profile: Profile


@dataclass(frozen=True)
class Cost:
    """Of one message, or one round trip."""

    instructions: float
    profile: Profile


def compile_c(pattern: str, output: Path, *options: str) -> None:
    command = ["gcc", "-O2", "-Wall", "-Werror", *options, "-o", str(output), *map(str, sorted(SOURCES.glob(pattern)))]
    if subprocess.run(command, check=False).returncode:
        raise LabError(f"{pattern} did not compile")


def buffers(size: int) -> tuple[str, str]:
    """The driver's options for SO_SNDBUF and SO_RCVBUF."""
    return f"sndbuf={size}", f"rcvbuf={size}"


class Guest:
    config: ClassVar[Config] = Config(nodes=1)

    def __init__(self, lab: Lab, folder: Path) -> None:
        (self.node,) = lab.nodes
        self._folder, self._address = folder, lab.fabric.address(self.node)
        self.release = self.node.read("/proc/sys/kernel/osrelease")

    @classmethod
    @contextlib.contextmanager
    def boot(cls, folder: Path) -> Iterator[Self]:
        """The modules of `config` must be built. Tools and scratch files go to `folder`."""
        folder.mkdir(parents=True, exist_ok=True)
        # Without vector instructions, as in the kernel.
        compile_c("driver/*.c", folder / "driver", "-static", "-flto", "-fno-tree-vectorize")
        with Lab(cls._prepare(folder)) as lab:
            yield cls(lab, folder)
            lab.check_kernels()

    @classmethod
    def _prepare(cls, folder: Path) -> Config:
        return cls.config

    def _run_driver(self, *words: object) -> dict[str, int]:
        job = self.node.run([str(self._folder / "driver"), *map(str, words)], timeout=1800, check=False)
        if job.status:
            log = "\n".join(self.node.dmesg().splitlines()[-10:])
            raise LabError(f"driver {words[0]} failed: {job.output}\nThe kernel's log ends:\n{log}")
        return dict(json.loads(job.output))

    @contextlib.contextmanager
    def _loaded(self, module: str, **parameters: object) -> Iterator[None]:
        self.node.insmod(module, **parameters)  # type: ignore[arg-type]
        yield
        self.node.rmmod(module)


class CountingGuest(Guest):
    config: ClassVar[Config] = Config(nodes=1, icount=True)

    def __init__(self, lab: Lab, folder: Path) -> None:
        super().__init__(lab, folder)
        self._load_peers()
        self._symbols = Symbols(self.node)
        self._run_driver("arm")

    @classmethod
    def _prepare(cls, folder: Path) -> Config:
        compile_c("plugin.c", folder / "plugin.so", "-shared", "-fPIC")
        return replace(cls.config, plugin=f"{folder}/plugin.so,out={folder}/counts")

    def _load_peers(self) -> None:
        """Of the kernel's modules, the profiles know only those that are loaded after this."""

    def peers(self) -> dict[str, Callable[..., Run]]:
        """Each takes a `Work`."""
        raise NotImplementedError

    def _drive(self, size: int, *words: object) -> tuple[dict[str, int], Profile]:
        return self._run_driver(*words), Profile.read(self._folder / "counts", self._symbols, size)

    def _exchange(self, kind: str, work: Work, *ends: str) -> Run:
        result, profile = self._drive(work.size, "exchange", work.mode, work.size, work.count, kind, *ends)
        return Run(result["ns"], profile)

    def use_up_low_numbers(self) -> None:
        """Soft-RoCE finds its first 64 QPs and regions faster, which would favour the peer that runs first."""
        with self._loaded("ib_tandem", role="loopback", count=1):
            for _ in range(32):
                self.node.poll(f"{ENDPOINTS}/tandem0/result", "running")
                self.node.write(f"{ENDPOINTS}/tandem0/run", 1)

    def cost(self, peer: Callable[[Work], Run], work: Work, runs: int = 1) -> Cost:
        """The median run. Its profile leaves out what a run of one message takes too: loading and connecting."""
        overhead = [peer(replace(work, count=1)) for _ in range(2)][-1]
        median = sorted((peer(work) for _ in range(runs)), key=lambda run: run.elapsed)[runs // 2]
        return Cost(median.elapsed / work.count, median.profile.beyond(overhead.profile, work.count - 1))
