# SPDX-License-Identifier: GPL-2.0
"""What is measured, and the most that it may cost."""

from dataclasses import dataclass

from guest import KIB, Work

SIZES = (64, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB)
CONNECTIONS = (1, 16, 256)
MOST_GROWTH = 1.25
"""Of a message's cost, from the fewest connections to the most."""
MOST_MEMORY_GROWTH = 1.02
IDLE_QPS = (0, 1024, 4096)
MOST_IDLE_GROWTH = 1.2
"""Of a connect and close, and of the revocation of one QP, from the fewest idle QPs to the most."""
SOCKET_WORK = {
    "ping 64 B": Work("ping", 64, 2000),
    "stream 64 B": Work("stream", 64, 30000),
    "stream 64 KiB": Work("stream", 64 * KIB, 500),
    "open and close": Work("open", 1, 1000),
}
IDLE_SOCKETS = 10_000
STOPPED_READERS = 16
SOCKET_TARGETS = {
    "QPs at each end": 1,
    "KiB for an idle socket at each end": 16,
    "ping beside idle sockets, to alone": 1.1,
    "ping beside stopped readers, to alone": 1.02,
    "stream beside stopped readers, to alone": 1.02,
    "open and close, to ping": 3,
}
NVME_WORK = [
    (Work(mode, size, count), depth)
    for size, count in ((4 * KIB, 1024), (128 * KIB, 256))
    for mode in ("read", "write")
    for depth in (1, 32)
]
NVME_TARGET = 1.00


@dataclass(frozen=True)
class Row:
    ours: str
    peer: str
    work: Work
    target: float
    """The most that ours may cost, as a multiple of the peer."""

    @property
    def name(self) -> str:
        return f"{'smc' if self.peer == 'SMC-R' else self.ours} {self.work.title}"


ROWS = [
    Row("library", "C", Work("ping", 64, 5000), 1.015),
    Row("library", "C", Work("stream", 64, 10000), 1.015),
    Row("library", "C", Work("write", 64 * KIB, 500), 1.015),
    Row("check", "C", Work("ping", 64, 5000), 1.05),
    Row("check", "C", Work("stream", 64, 10000), 0.08),
    Row("check", "C", Work("stream", 64 * KIB, 500), 1.10),
    Row("channel", "RDS", Work("ping", 64, 2000), 0.78),
    Row("channel", "RDS", Work("stream", 64, 30000), 0.14),
    Row("channel", "RDS", Work("stream", 64 * KIB, 500), 0.63),
    Row("seqpacket", "RDS", Work("ping", 64, 2000), 0.78),
    Row("seqpacket", "RDS", Work("stream", 64, 30000), 0.14),
    Row("seqpacket", "RDS", Work("stream", 64 * KIB, 500), 0.63),
    Row("seqpacket", "RDS", Work("mmsg", 64, 500 * 64), 0.10),
]
SMC_ROWS = [
    Row("SOCK_STREAM", "SMC-R", Work("ping", 64, 2000), 0.90),
    Row("SOCK_STREAM", "SMC-R", Work("stream", 64, 30000), 0.90),
    Row("SOCK_STREAM", "SMC-R", Work("stream", 64 * KIB, 500), 0.90),
]
