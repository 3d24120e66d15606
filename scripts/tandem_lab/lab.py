# SPDX-License-Identifier: GPL-2.0
"""The guests and the cables between them."""

import shutil
import tempfile
import time
from pathlib import Path
from typing import Self

from .boot_files import make_initramfs, make_kernel
from .config import Config
from .errors import LabError
from .fabrics import FABRICS
from .node import Node
from .waiting import in_parallel


def set_clock_ahead(node: Node) -> None:
    """A guest boots up to a second behind the host, and make warns of a shared file that seems to be in the future."""
    node.run(["date", f"--set=@{time.time() + 1}"])


class Cable:
    def __init__(self, index: int, nodes: list[Node]) -> None:
        self._index, self._nodes = index, nodes

    def pull(self) -> None:
        """Both ends lose their carrier."""
        self._set_carrier(False)

    def drop_packets(self) -> None:
        """Lose every packet, while both ends keep their carrier."""
        for node in self._nodes:
            node.qemu.lose_packets(self._index, True)

    def plug(self) -> None:
        """Undo `pull` and `drop_packets`."""
        for node in self._nodes:
            node.qemu.lose_packets(self._index, node.frozen)
        self._set_carrier(True)

    def _set_carrier(self, up: bool) -> None:
        for node in self._nodes:
            node.qemu.ask("set_link", name=f"nic{self._index}", up=up)


class Lab:
    """`with Lab(config) as lab:` boots the guests, and switches them off afterwards. Call Config.build first."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.fabric = FABRICS[config.fabric]()
        self._folder = Path(tempfile.mkdtemp(prefix="lab-"))
        self.shared = self._folder / "shared"
        """Writable, and at this same path on the host and in the guests, where it is $SHARED."""
        self.nodes = [Node(config, number + 1, self._folder) for number in range(config.nodes)]
        self.cables = [Cable(index, self.nodes) for index in range(config.cables)]
        self.fabric_modules: list[str] = []
        """The modules that are loaded once the fabric is up, before Tandem's library is."""

    def __enter__(self) -> Self:
        try:
            (self.shared / ".barrier").mkdir(parents=True)
            make_kernel(self.config, self._folder / "kernel")
            make_initramfs(self.config, self._folder / "initramfs")
            self.reset(*self.nodes)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for node in self.nodes:
            node.power_off()
        shutil.rmtree(self._folder)

    def reset(self, *nodes: Node) -> None:
        """Cut the nodes' power and boot them again, up to a working fabric."""
        for node in nodes:
            node.power_on()
        in_parallel(Node.wait_for_boot, nodes)
        if self.config.shares:
            in_parallel(set_clock_ahead, nodes)
        in_parallel(self.fabric.bring_up, nodes)
        in_parallel(self.fabric.wait_until_ready, nodes)
        self.fabric_modules = nodes[0].loaded_modules()
        in_parallel(self.load_library, nodes)

    def load_library(self, node: Node) -> None:
        node.load_dependencies("ib_tandem")

    def warnings(self, clear_logs: bool = False) -> list[str]:
        """Each node's first kernel warning since its log was last cleared."""
        found = {node: node.clear_log() if clear_logs else node.warning() for node in self.nodes}
        return [f"the kernel of {node} warned:\n{warning}" for node, warning in found.items() if warning]

    def check_kernels(self, clear_logs: bool = False) -> None:
        if warnings := self.warnings(clear_logs):
            raise LabError("\n".join(warnings))
