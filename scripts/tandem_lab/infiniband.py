# SPDX-License-Identifier: GPL-2.0
"""InfiniBand: the software adapter on every node, and OpenSM on the last."""

import contextlib
import signal
from ipaddress import IPv6Address

from .fabric import DEVICES, Fabric, name_hosts
from .job import Job
from .node import Node

ADAPTER = f"{DEVICES}/softhca0"
PARAMETERS = "/sys/module/ib_softhca/parameters"


class InfiniBand(Fabric):
    """softhca0 has port 1 on eth0, and port 2 on eth1 or down. Each cable is a subnet of its own.

    opensm does not activate a port without a neighbour. So in a lab of one node the cables are veth pairs,
    and a second adapter, softhca1, sits at their far ends with the addresses of node 2.

    With a profile, each cabled port is a device of its own. The ports keep their GUIDs and LIDs.
    """

    title = "InfiniBand: two-port software adapters, one cable, and OpenSM on node 2"
    netdev = "ib0"
    limits = "normal"

    def __init__(self) -> None:
        self._managers: dict[int, tuple[Job, int]] = {}
        """For each cable: its opensm, and the node's boot count when that was started."""
        self._profile = ""
        """The lab's own profile, which `bring_up` learns from its node."""

    def lid(self, number: int, cable: int = 0) -> int:
        return 10 * cable + number

    def node_guid(self, number: int) -> int:
        """The adapter derives its GUID from the MAC address of eth0."""
        return (0x5254_0000_0000 + number) << 16

    def port_guid(self, number: int, cable: int = 0) -> int:
        return self.node_guid(number) + cable + 1

    def gid(self, number: int, cable: int = 0) -> IPv6Address:
        return IPv6Address("fe80::") + self.port_guid(number, cable)

    def address(self, node: Node, cable: int = 0) -> str:
        return hex(self.lid(node.number, cable))

    def device(self, cable: int = 0) -> tuple[str, int]:
        return self._device(cable, one_port_each=bool(self._profile))

    def _device(self, cable: int, one_port_each: bool) -> tuple[str, int]:
        return (f"softhca{cable}", 1) if one_port_each else ("softhca0", cable + 1)

    def remove_device(self, node: Node) -> None:
        node.rmmod("ib_softhca")

    def _start_ipoib(self, node: Node, *addresses: str) -> None:
        node.modprobe("ib_ipoib")
        node.write("/proc/sys/net/ipv6/conf/ib0/accept_dad", 0)
        # An idle interface must post nothing, or it would upset the count of fail_post.
        node.write("/proc/sys/net/ipv6/conf/ib0/router_solicitations", 0)
        commands = ["link set ib0 up", *(f"address replace dev ib0 {address}" for address in addresses)]
        node.run("\n".join(["ip -batch - <<END", *commands, "END"]))
        node.wait_for("/sys/class/net/ib0/carrier", "1")

    def start_ip(self, node: Node) -> None:
        self._start_ipoib(node, f"192.0.2.{node.number}/24", f"2001:db8::{node.number}/64 nodad")

    def serve_programs(self, node: Node) -> None:
        # A profile has no user verbs, and IPoIB needs more than the small limits.
        if not self._profile and self.limits == "normal":
            node.modprobe("ib_uverbs", "rdma_ucm")
            # With this prefix, a script can still add the same address with /24.
            self._start_ipoib(node, f"192.0.2.{node.number}/25")

    def stop_ip(self, node: Node) -> None:
        if "ib_ipoib" in node.loaded_modules():
            node.rmmod("ib_ipoib")

    def _managed_cables(self, node: Node) -> range:
        return range(node.config.cables if node.number == node.config.nodes else 0)

    def _has_adapter(self, node: Node) -> bool:
        """Whether the lab's own adapter is loaded. An adapter that a test has loaded lacks the node description."""
        with contextlib.suppress(FileNotFoundError):
            return node.read(f"{ADAPTER}/node_desc") == f"node{node.number} softhca0"
        return False

    def _has_manager(self, node: Node, cable: int) -> bool:
        job, boot = self._managers.get(cable, (None, 0))
        return job is not None and boot == node.boots and job.running

    def is_intact(self, node: Node) -> bool:
        return (
            self._has_adapter(node)
            and all(node.read(f"{PARAMETERS}/{name}") == "0" for name in ("fail_verb", "fail_post"))
            and all(self._has_manager(node, cable) for cable in self._managed_cables(node))
        )

    def _prepare_cables(self, node: Node, profile: str) -> str:
        """Bring the netdevs up. Return the value for the adapter's `netdevs` parameter."""
        cables, script = range(node.config.cables), ["set -e"]
        adapters = ["eth"]
        if node.config.nodes == 1:
            adapters = ["near", "far"]
            script += [
                f"[ -e /sys/class/net/near{cable} ] || ip link add near{cable} address 52:54:00:00:0{cable}:01"
                f" type veth peer name far{cable} address 52:54:00:00:0{cable}:02"
                for cable in cables
            ]
        for name in (f"{prefix}{cable}" for prefix in adapters for cable in cables):
            script += [f"echo 1 >/proc/sys/net/ipv6/conf/{name}/disable_ipv6", f"ip link set {name} mtu 4200 up"]
        node.run("\n".join(script))
        unplugged = [] if profile or 1 in cables else ["-"]
        return "/".join(",".join([f"{prefix}{cable}" for cable in cables] + unplugged) for prefix in adapters)

    def _load_adapter(self, node: Node, **parameters: object) -> None:
        self.stop_managers(node)
        if node.exists(PARAMETERS):
            node.rmmod("ib_softhca")
        dma = "strict" if node.config.strict_dma else "virtual"
        defaults: dict[str, object] = {"limits": self.limits, "dma": dma}
        node.insmod("ib_softhca", timeout=None, **defaults | parameters)

    def _start_missing_managers(self, node: Node) -> None:
        for cable in self._managed_cables(node):
            if not self._has_manager(node, cable):
                self.start_manager(node, cable)

    def imitate(self, node: Node, profile: str = "", quirks: str = "") -> None:
        """Give one node another adapter, until the next `bring_up`. Call `wait_until_ready` next."""
        self.changes += 1
        self._load_adapter(node, netdevs=self._prepare_cables(node, profile), profile=profile, quirks=quirks)
        self._start_missing_managers(node)

    def bring_up(self, node: Node, dma: str | None = None) -> None:
        """`dma` overrides the lab's choice, if the adapter has to be loaded."""
        self.changes += 1
        name_hosts(node, self.gid(1), self.gid(2))
        node.modprobe("ib_umad", "ib_cm")
        self._profile = node.config.profile
        netdevs = self._prepare_cables(node, self._profile)

        if not self._has_adapter(node):
            chosen = {"dma": dma, "profile": self._profile}
            self._load_adapter(node, netdevs=netdevs, **{name: value for name, value in chosen.items() if value})
            node.write(f"{ADAPTER}/node_desc", f"node{node.number} softhca0")
        for name in ("fail_verb", "fail_post"):
            node.write(f"{PARAMETERS}/{name}", 0)
        self._start_missing_managers(node)

    def start_manager(self, node: Node, cable: int = 0, options: str = "", fast_sweeps: bool = True) -> None:
        """Start opensm, which logs to /run/opensm<cable>/log. A test that changes the defaults must stop it again."""
        self.changes += 1
        folder = f"/run/opensm{cable}"
        lids = "".join(
            f"{self.port_guid(number, cable):#018x} {self.lid(number, cable):#06x} {self.lid(number, cable):#06x}\n\n"
            for number in (1, 2)
        )
        # No switch reports a link that comes up, so only a sweep finds it. Emulated ports are slow to answer.
        pace = "--sweep 4 --timeout 3000" if node.config.kernel == "debug" else "--sweep 1 --timeout 500"
        command = f"""mkdir -p {folder} && printf '{lids}' >{folder}/guid2lid &&
            OSM_CACHE_DIR={folder} OSM_TMP_DIR={folder} exec opensm --guid {self.port_guid(node.number, cable):#x} \
            --log_file {folder}/log {pace if fast_sweeps else ""} {options} >{folder}/output 2>&1"""
        self._managers[cable] = node.start(command, daemon=True), node.boots

    def stop_manager(self, node: Node, cable: int = 0) -> None:
        """The ports stay as they are, but nobody answers path queries."""
        if self._has_manager(node, cable):
            job, _ = self._managers.pop(cable)
            job.kill(signal.SIGKILL)
            job.wait(check=False)

    def stop_managers(self, node: Node) -> None:
        for cable in self._managed_cables(node):
            self.stop_manager(node, cable)

    def wait_until_ready(self, node: Node) -> None:
        for cable in range(node.config.cables):
            self._wait_for_port(node, cable)

    def _wait_for_port(self, node: Node, cable: int) -> None:
        device, port = self._device(cable, one_port_each=not node.exists(f"{ADAPTER}/ports/2"))
        node.wait_for(f"{DEVICES}/{device}/ports/{port}/state", "4: ACTIVE")
        # saquery sends no GRH.
        if node.exists(f"{PARAMETERS}/quirks") and "require_grh" in node.read(f"{PARAMETERS}/quirks"):
            return
        # The SA stays silent until its first sweep is over.
        ends = f"{self.lid(1, cable)}:{self.lid(2, cable)}"
        query = ["saquery", "-C", device, "-P", str(port), "-t", "300", "--src-to-dst", ends]
        node.wait_until(lambda: "PathRecord" in node.run(query, check=False).output, f"a path on cable {cable + 1}")


class SmallInfiniBand(InfiniBand):
    """The adapter has one SGE, no inline data and short queues."""

    limits = "small"
