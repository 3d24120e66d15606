# SPDX-License-Identifier: GPL-2.0
"""A fabric sets up RDMA devices on the cables between the guests."""

from abc import ABC, abstractmethod
from ipaddress import IPv6Address

from .node import Node

DEVICES = "/sys/class/infiniband"


def name_hosts(node: Node, *addresses: object) -> None:
    """Make node1 and node2 stand for these addresses. The guest's init has bound this file to /etc/hosts."""
    lines = [f"{address} node{number}\n" for number, address in enumerate(addresses, 1)]
    node.write("/run/hosts", "".join(["127.0.0.1 localhost\n", *lines]))


class Fabric(ABC):
    title: str
    """A description for the user."""
    netdev: str
    """The netdev that has a node's IP addresses on the first cable, after `start_ip`."""
    changes = 0
    """Grows with each call that sets up or restarts a part of the fabric."""

    @abstractmethod
    def bring_up(self, node: Node) -> None:
        """Configure one node. Called after each boot, and again to repair what a test changed."""

    @abstractmethod
    def wait_until_ready(self, node: Node) -> None:
        """Wait until the node can connect. Called after `bring_up` has returned on every node."""

    def stop_managers(self, node: Node) -> None:  # noqa: B027 - only InfiniBand has any
        """Stop the node's subnet managers. `bring_up` starts them again."""

    def start_ip(self, node: Node) -> None:  # noqa: B027 - RoCE has them anyway
        """Give `netdev` the addresses 192.0.2.n and 2001:db8::n."""

    def stop_ip(self, node: Node) -> None:  # noqa: B027
        """Undo `start_ip`."""

    def serve_programs(self, node: Node) -> None:  # noqa: B027 - the others do so anyway
        """Let programs on libibverbs and librdmacm use the devices, and reach each other at 192.0.2.n."""

    def is_intact(self, node: Node) -> bool:
        """False if the node needs `bring_up` again although its devices and addresses are unchanged."""
        return True

    @abstractmethod
    def address(self, node: Node, cable: int = 0) -> str:
        """What to give as `peer` to reach the node."""

    @abstractmethod
    def device(self, cable: int = 0) -> tuple[str, int]:
        """The RDMA device and port on that cable."""

    def port(self, cable: int = 0) -> str:
        """What to give as `device` to use that cable."""
        return "{}/{}".format(*self.device(cable))

    @abstractmethod
    def remove_device(self, node: Node) -> None:
        """Remove the first cable's RDMA device, even while it is in use. `bring_up` creates it again."""

    def restore_device(self, node: Node) -> None:
        """Undo `remove_device`, on a node that has had `start_ip`."""
        self.bring_up(node)
        self.start_ip(node)


class Ethernet(Fabric):
    """A software device of the kernel's on each cable's netdev."""

    netdev = "eth0"
    module: str
    kind: str
    """The type for `rdma link add`, which also names the devices."""

    def address(self, node: Node, cable: int = 0) -> str:
        return f"{('192.0.2', '198.51.100')[cable]}.{node.number}"

    def address6(self, node: Node, cable: int = 0) -> str:
        return f"{('2001:db8:', '2001:db8:1:')[cable]}:{node.number}"

    def device(self, cable: int = 0) -> tuple[str, int]:
        return f"{self.kind}{cable}", 1

    def remove_device(self, node: Node) -> None:
        node.run(["rdma", "link", "delete", self.device()[0]])

    def bring_up(self, node: Node) -> None:
        self.changes += 1
        name_hosts(node, "192.0.2.1", "192.0.2.2")
        node.modprobe(self.module, "rdma_ucm")
        script = ["set -e"]
        for cable in range(node.config.cables):
            eth, device = f"eth{cable}", self.device(cable)[0]
            script += [
                f"echo 0 >/proc/sys/net/ipv6/conf/{eth}/accept_dad",
                "ip -batch - <<END",
                f"link set {eth} mtu {node.config.max_mtu if node.config.icount else 1500} up",
                f"address replace {self.address(node, cable)}/24 dev {eth}",
                f"address replace {self.address6(node, cable)}/64 dev {eth} nodad",
                "END",
                f"[ -e {DEVICES}/{device} ] || rdma link add {device} type {self.kind} netdev {eth}",
            ]
        node.run("\n".join(script))

    def wait_until_ready(self, node: Node) -> None:
        for cable in range(node.config.cables):
            self._wait_for_port(node, cable)

    def _wait_for_port(self, node: Node, cable: int) -> None:
        node.wait_for(f"{DEVICES}/{self.device(cable)[0]}/ports/1/state", "4: ACTIVE")


class Iwarp(Ethernet):
    """Soft-iWARP: siw0 on eth0, and siw1 on eth1. Only rdma_cm connects over it."""

    title = "Soft-iWARP"
    module = kind = "siw"


class Roce(Ethernet):
    """Soft-RoCE: rxe0 on eth0, and rxe1 on eth1."""

    title = "Soft-RoCE"
    module, kind = "rdma_rxe", "rxe"

    def _wait_for_port(self, node: Node, cable: int) -> None:
        super()._wait_for_port(node, cable)
        port = f"{DEVICES}/rxe{cable}/ports/1"
        wanted = {IPv6Address(f"::ffff:{self.address(node, cable)}"), IPv6Address(self.address6(node, cable))}
        node.wait_until(
            lambda: wanted <= {IPv6Address(node.read(f"{port}/gids/{index}")) for index in range(8)},
            f"the GIDs of rxe{cable}",
        )
