# SPDX-License-Identifier: GPL-2.0
"""SMC-R and Tandem's stream sockets, on a kernel that has SMC."""

from collections.abc import Callable
from ipaddress import IPv6Address
from typing import ClassVar

from guest import KIB, CountingGuest, Run, Work, buffers

from tandem_lab import Config, LabError
from tandem_lab.config import SMC_KERNEL

ADDRESS = "198.51.100.1"
PORT = "/sys/class/infiniband/rxe1/ports/1"
COUNTERS = f"{PORT}/hw_counters"
SMC_BUFFER = 4 << 20
SMC_SYSCTLS = {"smcr_max_links_per_lgr": 1, "autocorking_size": SMC_BUFFER}
"""With the buffers, the cheapest that were found. benchmark.rst lists the others."""
MOST_IP_BYTES = 4 * KIB
"""In one run. SMC-R makes a TCP connection for its handshake."""


class WrongPath(LabError):
    """The payload did not take the path that is to be measured."""


class SmcBench(CountingGuest):
    config: ClassVar[Config] = Config(nodes=1, kernel=SMC_KERNEL, icount=True)

    def _load_peers(self) -> None:
        # Without RoCE v1, SMC's client tells no MAC address, and its server then sends to 00:00:00:00:00:00.
        # Soft-RoCE keeps a packet in the port only if that is the netdev's own address, as it is for lo.
        self.node.run(f"ip address add {ADDRESS}/32 dev lo && rdma link add rxe1 type rxe netdev lo")
        self.node.wait_until(lambda: ADDRESS in self._addresses(), "the GID of rxe1")
        self.node.modprobe("smc")
        for name, value in SMC_SYSCTLS.items():
            self.node.write(f"/proc/sys/net/smc/{name}", value)
        self.node.write(f"{COUNTERS}/lifespan", 0)

    def _addresses(self) -> set[str]:
        return {str(IPv6Address(self.node.read(f"{PORT}/gids/{index}")).ipv4_mapped) for index in range(8)}

    def peers(self) -> dict[str, Callable[..., Run]]:
        return {"SMC-R": self.smc, "SOCK_STREAM": self.sockets}

    def allow_smc(self) -> None:
        """Until then SMC falls back to TCP, which tests the check for that."""
        try:
            self.smc(Work("ping", 64, 1))
        except WrongPath:
            self._run_driver("smc")
        else:
            raise LabError("SMC-R's fallback to TCP went unnoticed")

    def smc(self, work: Work) -> Run:
        return self._over_soft_roce("smc", work, *buffers(SMC_BUFFER))

    def sockets(self, work: Work) -> Run:
        with self._loaded("ib_tandem", sockets="on"):
            return self._over_soft_roce("sockets", work)

    def _bytes_sent(self) -> tuple[int, int]:
        """By Soft-RoCE, and by the netdevs. Soft-RoCE hands a packet for its own port to no netdev."""
        netdevs = sum(int(self.node.read(f"/sys/class/net/{name}/statistics/tx_bytes")) for name in ("lo", "eth0"))
        return int(self.node.read(f"{COUNTERS}/sent_bytes")), netdevs

    def _over_soft_roce(self, kind: str, work: Work, *options: str) -> Run:
        before = self._bytes_sent()
        run = self._exchange(kind, work, ADDRESS, *options)
        roce, ip = (new - old for new, old in zip(self._bytes_sent(), before, strict=True))
        payload = work.size * work.count * (2 if work.mode == "ping" else 1)
        if roce < payload or ip > MOST_IP_BYTES:
            raise WrongPath(f"{kind} did not use RDMA for its {payload} bytes: Soft-RoCE sent {roce}, and IP {ip}")
        return run
