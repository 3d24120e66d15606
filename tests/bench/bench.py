# SPDX-License-Identifier: GPL-2.0
"""The peers that run on the stock kernel, where instructions are counted."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from guest import ENDPOINTS, Cost, CountingGuest, Run, Work, buffers
from profiles import Profile

from tandem_lab import LabError, nvme

CONFIGFS = "/sys/kernel/config/tandem"
SECOND_ADDRESS = "192.0.2.101"
"""RDS needs one for each end."""
RDS_BUFFER = 4 << 20
POLLING_CONTEXTS = {"C": ("softirq", "workqueue", "unbound"), "library": ("softirq", "workqueue")}


@dataclass(frozen=True)
class Load:
    """What busy connections cost. Memory is for both ends of one."""

    cost: Cost
    early_kib: float
    late_kib: float


@dataclass(frozen=True)
class Control:
    """The instructions of two control operations."""

    connect: int
    """To connect and close once."""
    revoke: int
    """To destroy all of a client's objects."""


@dataclass(frozen=True)
class Held:
    """What open connections take at each end."""

    queue_pairs: float
    """For all of them."""
    kib: float
    """For one."""


class Bench(CountingGuest):
    def _load_peers(self) -> None:
        self.node.run(f"modprobe rds_rdma && ip address add {SECOND_ADDRESS}/24 dev eth0")
        self.node.modprobe("nvme_rdma", "nvmet_rdma")
        nvme.make_ram_disk(self.node, 16)

    @contextlib.contextmanager
    def _cm_first(self) -> Iterator[None]:
        """The CM has one thread. With only its share of a CPU that hundreds keep busy, handshakes time out."""
        each = "for thread in $(pgrep '^kworker/0:'); do chrt {} $thread || true; done"
        self.node.run(each.format("--fifo --pid 2"))
        yield
        self.node.run(each.format("--other --pid 0"))

    def _load_and_run(self, module: str, work: Work, poll: str) -> Profile:
        parameters = f"local={self._address} mode={work.mode} size={work.size} count={work.count} poll={poll}"
        return self._drive(work.size, "load", self.node.config.modules / f"{module}.ko", parameters)[1]

    # The peers.

    def peers(self) -> dict[str, Callable[..., Run]]:
        return {
            "C": self.c_module,
            "library": self.library,
            "check": self.check,
            "RDS": self.rds,
            "channel": self.channel,
            "seqpacket": self.seqpacket,
        }

    def c_module(self, work: Work, poll: str = "softirq") -> Run:
        profile = self._load_and_run("verbs_peer", work, poll)
        elapsed = int(self.node.read("/sys/module/verbs_peer/parameters/elapsed_ns"))
        self.node.rmmod("verbs_peer")
        return Run(elapsed, profile)

    def library(self, work: Work, poll: str = "softirq") -> Run:
        since = self.node.mark()
        profile = self._load_and_run("library_peer", work, poll)
        elapsed = int(self.node.wait_for_log(r"library_peer: elapsed_ns=(\d+)", since)[1])
        self.node.rmmod("library_peer")
        return Run(elapsed, profile)

    def check(self, work: Work) -> Run:
        # The check that counts is a second one, which nothing else in the guest disturbs.
        with self._loaded("ib_tandem", role="loopback", mode=work.mode, size=work.size, count=1):
            self.node.poll(f"{ENDPOINTS}/tandem0/result", "running")
            self.node.write(f"{ENDPOINTS}/tandem0/count", work.count)
            _, profile = self._drive(work.size, "check", "tandem0")
            return Run(int(self.node.read(f"{ENDPOINTS}/tandem0/stats/elapsed_ns")), profile)

    def channel(self, work: Work) -> Run:
        with self._loaded("ib_tandem", role="loopback", mode="channel"):
            return self._exchange("channel", work, "/dev/tandem/tandem0", "/dev/tandem/tandem1")

    def rds(self, work: Work) -> Run:
        return self._exchange("rds", work, self._address, SECOND_ADDRESS, *buffers(RDS_BUFFER))

    def seqpacket(self, work: Work) -> Run:
        with self._loaded("ib_tandem", sockets="on"):
            return self._exchange("seqpacket", work, self._address)

    def sockets(self, work: Work) -> Run:
        """Call it within `sockets_on`. In the mode `open`, a message is a connection."""
        return self._exchange("sockets", work, self._address)

    def _queue_pairs(self) -> int:
        return self.node.run(["rdma", "resource", "show", "qp"]).output.count("type RC")

    def sockets_on(self) -> contextlib.AbstractContextManager[None]:
        # RDS keeps its connections.
        self._other_queue_pairs = self._queue_pairs()
        return self._loaded("ib_tandem", sockets="on")

    @contextlib.contextmanager
    def holding(self, kind: str, connections: int) -> Iterator[Held]:
        """Another process keeps that many `idle` or `stopped` connections, on the channel that `sockets` uses."""
        job = self.node.start([str(self._folder / "driver"), "hold", kind, str(connections), self._address])
        self.node.wait_until(lambda: job.output.endswith("}\n") or not job.running, f"the {kind} sockets", 1800)
        if not job.running:
            raise LabError(f"driver hold failed: {job.output}")
        yield Held((self._queue_pairs() - self._other_queue_pairs) / 2, json.loads(job.output)["kib"] / connections / 2)
        job.kill()
        job.wait(check=False)
        self.node.wait_until(lambda: len(self.node.read("/proc/net/tandem").splitlines()) == 1, "the sockets to go")

    @contextlib.contextmanager
    def nvme_disk(self, target: str) -> Iterator[str]:
        """Linux's host has a RAM disk through `target`, which is nvmet-rdma or the sample."""
        # A RAM disk allocates its pages when they are first written.
        self.node.run(f"dd if=/dev/zero of={nvme.RAM_DISK} bs=1M count=16 oflag=direct")
        if target == "nvmet-rdma":
            exported = nvme.linux_target(self.node, nvme.RAM_DISK, self._address)
        else:
            exported = self._loaded("rdma_nvme_target", path=nvme.RAM_DISK, address=self._address)
        with exported:
            disk = nvme.connect(self.node, self._address, keep_alive_tmo=0)
            self.node.run(f"""set -e; blockdev --rereadpt {disk}
                for queue in /sys/block/nvme*c*/queue; do echo 2 >$queue/nomerges; echo none >$queue/scheduler; done""")
            yield disk
            nvme.disconnect(self.node)

    def disk_cost(self, disk: str, work: Work, depth: int, runs: int) -> Cost:
        """Of one I/O, in the median run. The mode is `read` or `write`."""
        results = [self._drive(work.size, "disk", disk, work.mode, work.size, depth, work.count) for _ in range(runs)]
        result, profile = sorted(results, key=lambda each: each[0]["ns"])[runs // 2]
        return Cost(result["ns"] / work.count, profile.beyond(Profile(), work.count))

    # Measurements.

    def connecting(self) -> Run:
        """From the write to `run` to the result of a check of one message."""
        with self._loaded("ib_tandem", role="loopback", count=1):
            self.node.poll(f"{ENDPOINTS}/tandem0/result", "running")
            result, profile = self._drive(64, "check", "tandem0")
            return Run(result["ns"], profile)

    def beside_idle(self, queue_pairs: int) -> Control:
        since = self.node.mark()
        with self._loaded("idle_qps", idle=queue_pairs, timeout=600):
            found = self.node.wait_for_log(r"idle_qps: connect_ns=(\d+) revoke_ns=(\d+)", since)
        return Control(int(found[1]), int(found[2]))

    def busy(self, connections: int, messages: int) -> Load:
        """That many primaries, which all send 64 B pings.

        Each 16 have a secondary. On one CPU that is so busy, a single one would accept too slowly for the CM.
        """
        secondaries = {
            f"secondary{number}": {"role": "secondary", "service": number + 1} for number in range(0, connections, 16)
        }
        primaries = {
            f"primary{number}": {"role": "primary", "peer": self._address, "service": number // 16 * 16 + 1, "count": 1}
            for number in range(connections)
        }
        with self._loaded("ib_tandem"), self._cm_first():
            folders = [f"{CONFIGFS}/{name}" for name in secondaries | primaries]
            self.node.run(["mkdir", *folders])
            for name, settings in (secondaries | primaries).items():
                for key, value in (settings | {"peer_timeout_ms": 600_000, "enable": 1}).items():
                    self.node.write(f"{CONFIGFS}/{name}/{key}", value)
                if name in primaries:
                    self.node.poll(f"{ENDPOINTS}/{name}/result", "running")
                    self.node.write(f"{ENDPOINTS}/{name}/count", 0)
            self.node.wait_until(
                lambda: not any(self.node.listdir(f"{ENDPOINTS}/{name}/connections") for name in secondaries),
                "no connection",
            )
            result, profile = self._drive(64, "watch", "secondary*", messages, *primaries)
            self.node.run(["rmdir", *folders])
        cost = Cost(result["ns"] / result["messages"], profile.beyond(Profile(), result["messages"]))
        return Load(cost, result["early_kib"] / connections, result["late_kib"] / connections)
