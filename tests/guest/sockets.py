# SPDX-License-Identifier: GPL-2.0
"""What the tests of the sockets share. Their fixtures, `ip_network` and `sockets_on`, are in conftest.py.

@both_fabrics
def test_a_server_listens(node2, sockets_on):
    node2.start(as_user("tandem", "run", "redis-server"))
    assert wait_for_listener(node2, 6379).uid == USER
"""

from dataclasses import dataclass

from endpoint import Endpoint, with_defaults

from tandem_lab import Node
from tandem_lab.users import USER as USER
from tandem_lab.users import as_user as as_user
from tandem_lab.waiting import in_parallel

PROTOCOL = 253
PEER_TIMEOUT_MS = 20_000
"""Long enough for a busy host. Some errors take this long to come, so it is shorter than the harness's waits."""
TABLE = "/proc/net/tandem"
HEADER = "Type State Recv-Q Send-Q Local Peer UID Inode Channel"


def load(*nodes: Node, **settings: object) -> None:
    """Load the module with sockets=on. A setting of None selects the module's own default."""
    settings = with_defaults({"sockets": "on", "peer_timeout_ms": PEER_TIMEOUT_MS} | settings)
    in_parallel(lambda node: node.insmod("ib_tandem", **settings), nodes)


def address(node: Node) -> str:
    return f"192.0.2.{node.number}"


def address6(node: Node) -> str:
    return f"2001:db8::{node.number}"


@dataclass(frozen=True)
class Row:
    """A line of /proc/net/tandem."""

    type: str
    state: str
    recv_q: int
    send_q: int
    local: str
    peer: str
    uid: int
    inode: int
    channel: str

    @classmethod
    def parse(cls, line: str) -> "Row":
        kind, state, recv_q, send_q, local, peer, uid, inode, channel = line.split(" ")
        return cls(kind, state, int(recv_q), int(send_q), local, peer, int(uid), int(inode), channel)

    @property
    def port(self) -> int:
        return int(self.local.rpartition(":")[2])


def table(node: Node, **wanted: object) -> list[Row]:
    """The node's sockets, or only those with the wanted values, as in `table(node, state="ESTAB")`."""
    header, *lines = node.read(TABLE).splitlines()
    assert header == HEADER
    return [row for row in map(Row.parse, lines) if all(getattr(row, key) == value for key, value in wanted.items())]


def wait_for_listener(node: Node, port: int) -> Row:
    return node.wait_until(lambda: table(node, state="LISTEN", port=port), f"a listener on port {port}")[0]


def status(node: Node) -> Endpoint:
    """/sys/class/tandem/sockets. It has only a few of an endpoint's files."""
    return Endpoint(node, "sockets")


def channels(node: Node) -> list[Endpoint]:
    """The folders of the sockets' channels, oldest first."""
    numbers = node.listdir(f"{status(node).folder}/channels")
    return [Endpoint(node, f"sockets/channels/{number}") for number in sorted(numbers, key=int)]
