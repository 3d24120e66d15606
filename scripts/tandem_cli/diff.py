# SPDX-License-Identifier: GPL-2.0
"""tandem diff: compares the dumps of a connection's two ends.

Drivers round, replace or leave out what ib_query_qp reports in qp/. So the verdict rests on requested/, which is what
Tandem asked for. Tandem 0.1 has no requested/; in its dumps, an answer counts unless a driver is known to give it for
a sound connection.
"""

import re
from argparse import Namespace
from collections.abc import Iterator
from ipaddress import IPv6Address
from typing import NamedTuple

from . import dump
from .report import FAILED, PASSED, CannotRun, Report, integer

PSNS = 1 << 24
LARGEST_SEND = 1 << 20
HEARTBEATS = 1 << 16
"""An allowance for heartbeats, which use PSNs but appear in no counter. At the default interval it lasts for hours."""
MOST_READS = 16
"""The most RDMA READs in flight that a Tandem without requested/ asks for."""
TOPICS = {
    "dest_qpn": "QPN",
    "path_mtu": "MTU",
    "grh": "GRH",
    "dgid": "GID",
    "dlid": "LID",
    "max_rd_atomic": "read depth",
    "max_dest_rd_atomic": "read depth",
    "ack_timeout": "timeout",
}
"""The files for which a note says that the adapter reports something other than was requested."""


class End:
    """One end of one connection, in a dump."""

    def __init__(self, source: str, folder: str, files: dict[str, str]) -> None:
        self.source, self.folder, self._files = source, folder, files
        endpoint = folder.partition("/per_connection/")[0]
        self.is_live = "/connections/" in folder or files.get(f"{endpoint}/state") == "connected"
        self.has_requests = self.has("requested/qpn")
        self.own = self.number(self.asked("qpn")), self.gid("path/sgid")
        self.other = self.number(self.asked("dest_qpn")), self.gid("path/dgid")

    def __str__(self) -> str:
        return f"{self.source}:{self.folder}"

    def describe(self) -> str:
        return " to ".join(f"QP {qpn:#x} at {gid.ipv4_mapped or gid}" for qpn, gid in (self.own, self.other))

    def has(self, file: str) -> bool:
        return bool(self._files.get(f"{self.folder}/{file}"))

    def asked(self, name: str) -> str:
        """The file that best shows what Tandem asked for."""
        return f"requested/{name}" if self.has_requests else f"qp/{name}"

    def is_queried(self) -> bool:
        """qp/ is empty if the adapter has refused ib_query_qp."""
        return bool(self.text("qp/qpn"))

    def reports_address(self) -> bool:
        """irdma does not. Its PSNs stay at their starting values, and it has read depths of its own."""
        return bool(self.text("qp/dgid") or self.text("qp/dlid"))

    def mtu_file(self) -> str:
        if self.has_requests:
            return "requested/path_mtu"
        # erdma reports its netdev's MTU, which can be larger than the path's but not smaller.
        return "qp/path_mtu" if self.number("qp/path_mtu") <= self.number("path/mtu") else "path/mtu"

    def address_file(self, name: str) -> str:
        """The file with the peer's `dgid` or `dlid`. Only path/ always has both."""
        return self.asked(name) if self.text(self.asked(name)) else f"path/{name}"

    def shows_grh(self) -> bool:
        return self.has_requests or self.reports_address()

    def shows_reads(self) -> bool:
        """Asked for 0, mlx4, mlx5 and hns report 1, and irdma reports its own limit."""
        return self.has_requests or (self.reports_address() and 1 < self.number("qp/max_rd_atomic") <= MOST_READS)

    def shows_room_for_reads(self) -> bool:
        """On RoCE, erdma reports neither its port nor its read depths."""
        return self.has_requests or bool(self.number("qp/port") or self.number("qp/max_dest_rd_atomic"))

    def text(self, file: str) -> str:
        if (value := self._files.get(f"{self.folder}/{file}")) is None:
            raise CannotRun(f"{self.source} lacks {self.folder}/{file}", "copy the whole dump again")
        return value

    def _bad(self, file: str, kind: str) -> CannotRun:
        return CannotRun(f"{self.source}: {self.folder}/{file} is '{self.text(file)[:60]}', which is no {kind}")

    def number(self, file: str) -> int:
        try:
            return integer(self.text(file))
        except ValueError:
            raise self._bad(file, "number") from None

    def gid(self, file: str) -> IPv6Address:
        try:
            return IPv6Address(self.text(file))
        except ValueError:
            raise self._bad(file, "GID") from None


class Finding(NamedTuple):
    topic: str
    disagrees: bool
    """False for a note: the values differ, but they can in a healthy connection too."""
    text: str


def ends(name: str) -> list[End]:
    files = dump.load(name)
    if not files:
        raise CannotRun(f"{name} holds no dump of an endpoint", "make it with 'tandem dump'")
    qpns = (re.fullmatch("(.*)/(?:qp|requested)/qpn", path) for path, value in files.items() if value)
    folders = dict.fromkeys(match[1] for match in qpns if match)
    if not folders:
        raise CannotRun(f"{name} shows no connection", "dump after the ends have connected, or use 'check --dump'")
    # A secondary shows its latest connection twice. Keep the copy under connections/, which has its own counters.
    found = sorted((End(name, folder, files) for folder in folders), key=lambda end: end.is_live)
    return list({(end.own, end.other): end for end in found}.values())


def likeness(a: End, b: End) -> int:
    """How many of the two QPNs and two GIDs match between the ends."""
    return sum(x == y for x, y in zip(a.own + a.other, b.other + b.own, strict=True))


def pair_up(ours: list[End], theirs: list[End]) -> list[tuple[End, End]]:
    candidates = [(a, b) for a in ours for b in theirs if (a.own, a.other) != (b.own, b.other)]
    if not candidates:
        raise CannotRun("both dumps show the same end", "take one on each node")
    candidates.sort(key=lambda pair: likeness(*pair), reverse=True)
    pairs: list[tuple[End, End]] = []
    taken: set[End] = set()
    for a, b in candidates:
        # Allow one mismatch: it may be the fault that the user is looking for.
        if likeness(a, b) >= 3 and not {a, b} & taken:
            pairs.append((a, b))
            taken |= {a, b}
    if not pairs:
        a, b = candidates[0]
        raise CannotRun(
            f"these are not the same connection: {a} is {a.describe()}, and {b} is {b.describe()}",
            "dump both ends again; a secondary keeps only its latest connection, so run no other check in between",
        )
    return pairs


def contrast(a: End, ours: str, b: End, theirs: str) -> str:
    def value(end: End, file: str) -> str:
        return f"{end.source} has {file.removeprefix('qp/')} {end.text(file)}"

    return f"{value(a, ours)}, but {value(b, theirs)}"


def psn_slack(a: End, b: End) -> int:
    """How far apart the PSNs that the adapters of a healthy connection report can be."""
    mtu = max(256, min(end.number(end.mtu_file()) for end in (a, b)))
    outstanding = max(end.number("qp/max_send_wr") for end in (a, b))
    volume, messages = (
        max(end.number(f"stats/{way}_{unit}") for end in (a, b) for way in ("tx", "rx"))
        for unit in ("bytes", "messages")
    )
    # No work request is larger than a frame or a message, and the byte counters include all that was posted.
    slack = outstanding + min(volume, outstanding * LARGEST_SEND) // mtu
    if a.reports_address() != b.reports_address():
        # Only one end's PSNs move, so all the traffic lies between them.
        slack += HEARTBEATS + 2 * (messages + volume // mtu)
    if a.is_live or b.is_live:
        # The dumps are from different moments.
        slack += HEARTBEATS
        for sender, receiver in ((a, b), (b, a)):
            for unit, packet in (("messages", 1), ("bytes", mtu)):
                slack += 2 * abs(sender.number(f"stats/tx_{unit}") - receiver.number(f"stats/rx_{unit}")) // packet
    return slack


def psns(a: End, b: End) -> Iterator[Finding]:
    """Compare the PSN that `a` sends with the one that `b` expects."""
    know_start = a.has_requests and b.has_requests
    if know_start and a.number("requested/sq_psn") != b.number("requested/rq_psn"):
        yield Finding("PSN", True, contrast(a, "requested/sq_psn", b, "requested/rq_psn"))
    elif a.is_queried() and b.is_queried() and (ahead := (a.number("qp/sq_psn") - b.number("qp/rq_psn")) % PSNS):
        gap, text = min(ahead, PSNS - ahead), contrast(a, "qp/sq_psn", b, "qp/rq_psn")
        if gap > psn_slack(a, b):
            yield Finding("PSN", not know_start, f"{text}; traffic cannot explain a gap of {gap}")
            return
        if a.reports_address() != b.reports_address():
            cause = "an adapter that reports only its starting PSNs"
        else:
            cause = "traffic between the dumps" if a.is_live or b.is_live else "packets in flight at the end"
        yield Finding("PSN", False, f"{text}; {cause} can explain a gap of {gap}")


def one_way(a: End, b: End) -> Iterator[Finding]:
    """Compare what `a` sends with what `b` expects."""
    if a.other[0] != b.own[0]:
        yield Finding("QPN", True, contrast(a, a.asked("dest_qpn"), b, b.asked("qpn")))
    yield from psns(a, b)
    reads, room = a.asked("max_rd_atomic"), b.asked("max_dest_rd_atomic")
    if a.number(reads) > b.number(room):
        doubt = "" if a.shows_reads() and b.shows_room_for_reads() else "; some drivers do not report what was asked"
        yield Finding("read depth", not doubt, contrast(a, reads, b, room) + doubt)
    if a.gid(dgid := a.address_file("dgid")) != b.gid("path/sgid"):
        yield Finding("GID", True, contrast(a, dgid, b, "path/sgid"))
    # Through a router, the destination LID is the router's.
    is_routed = a.gid("path/sgid").packed[:8] != b.gid("path/sgid").packed[:8]
    if b.number("path/slid") and not is_routed and a.number(dlid := a.address_file("dlid")) != b.number("path/slid"):
        yield Finding("LID", True, contrast(a, dlid, b, "path/slid"))


def answers(end: End) -> Iterator[Finding]:
    """Note where the adapter reports something other than Tandem asked for."""
    if not end.is_queried():
        yield Finding("adapter", False, f"the adapter of {end.source} reports nothing about the queue pair")
        return
    requests = {name: end.asked(name) for name in TOPICS} | {"path_mtu": end.mtu_file()}
    for name, file in requests.items():
        if end.has(file) and (answer := end.text(f"qp/{name}")) != end.text(file):
            text = f"{end.source} asked for {name} {end.text(file)}, and its adapter reports {answer or 'none'}"
            yield Finding(TOPICS[name], False, text)


def compare(a: End, b: End) -> Iterator[Finding]:
    yield from one_way(a, b)
    yield from one_way(b, a)
    if a.number(a.mtu_file()) != b.number(b.mtu_file()):
        yield Finding("MTU", True, contrast(a, a.mtu_file(), b, b.mtu_file()))
    if a.number(a.asked("grh")) != b.number(b.asked("grh")):
        doubt = "" if a.shows_grh() and b.shows_grh() else "; one adapter reports no address at all"
        yield Finding("GRH", not doubt, contrast(a, a.asked("grh"), b, b.asked("grh")) + doubt)
    ours, theirs = a.number("path/pkey"), b.number("path/pkey")
    if (ours ^ theirs) & 0x7FFF:
        yield Finding("P_Key", True, contrast(a, "path/pkey", b, "path/pkey"))
    elif not (ours | theirs) & 0x8000:
        yield Finding("P_Key", True, f"both have {ours:#06x}, and two limited members cannot talk")
    yield from answers(a)
    yield from answers(b)
    if not (a.is_queried() and b.is_queried()):
        return
    # After a normal close, the end that received the disconnect is in ERR.
    states = {a.text("qp/state"), b.text("qp/state")}
    if len(states) > 1 and (a.is_live or b.is_live or states != {"RTS", "ERR"}):
        yield Finding("state", False, contrast(a, "qp/state", b, "qp/state"))
    if a.text("qp/path_mig_state") != b.text("qp/path_mig_state"):
        yield Finding("migration", False, contrast(a, "qp/path_mig_state", b, "qp/path_mig_state"))


def run(options: Namespace) -> Report:
    if options.A == options.B == "-":
        raise CannotRun("only one dump can come from standard input")
    ours, theirs = ends(options.A), ends(options.B)
    pairs = pair_up(ours, theirs)
    connections, lines, agree = [], [], True
    for a, b in pairs:
        findings = sorted(compare(a, b), key=lambda finding: not finding.disagrees)
        topics = ", ".join(dict.fromkeys(finding.topic for finding in findings if finding.disagrees))
        agree = agree and not topics
        connections.append({"a": a.folder, "b": b.folder, "findings": [finding._asdict() for finding in findings]})
        lines.append(f"{a} and {b} {f'disagree on {topics}' if topics else 'agree'}")
        lines += [f"  {'' if each.disagrees else 'note: '}{each.topic}: {each.text}" for each in findings]
    unpaired = [str(end) for end in ours + theirs if not any(end in pair for pair in pairs)]
    lines += [f"{end} has no other end in these dumps" for end in unpaired]
    return Report(
        PASSED if agree else FAILED, {"agree": agree, "connections": connections, "unpaired": unpaired}, lines
    )
