# SPDX-License-Identifier: GPL-2.0
"""Finds the netdevs that receive into a page pool. No standard tool shows this, so it asks generic netlink."""

import os
import socket
import struct
from collections.abc import Iterator

NETLINK_GENERIC = 16
HEADER = struct.Struct("=IHHII")
NLMSG_ERROR, NLMSG_DONE = 2, 3
NLM_F_REQUEST, NLM_F_ACK, NLM_F_DUMP = 0x1, 0x4, 0x300
GENL_ID_CTRL, CTRL_CMD_GETFAMILY, CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME = 16, 3, 1, 2
NETDEV_CMD_PAGE_POOL_GET, NETDEV_A_PAGE_POOL_IFINDEX, NETDEV_A_PAGE_POOL_DETACH_TIME = 5, 2, 6


def _attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while data:
        length, kind = struct.unpack_from("=HH", data)
        found[kind], data = data[4:length], data[(length + 3) & ~3 :]
    return found


def _ask(link: socket.socket, family: int, command: int, flags: int, body: bytes = b"") -> Iterator[dict[int, bytes]]:
    body = struct.pack("=BBH", command, 1, 0) + body
    link.send(HEADER.pack(HEADER.size + len(body), family, NLM_F_REQUEST | flags, 0, 0) + body)
    while data := link.recv(1 << 16):
        while data:
            length, kind, *_ = HEADER.unpack_from(data)
            payload, data = data[HEADER.size : length], data[(length + 3) & ~3 :]
            if kind not in (NLMSG_ERROR, NLMSG_DONE):
                yield _attributes(payload[4:])
            elif error := -struct.unpack_from("=i", payload)[0]:
                raise OSError(error, os.strerror(error))
            else:
                return


def netdevs() -> set[str]:
    """The names of the netdevs that have a page pool. Raises OSError if the kernel refuses the query."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_GENERIC) as link:
        link.settimeout(10)
        name = struct.pack("=HH8s", 11, CTRL_ATTR_FAMILY_NAME, b"netdev")
        (family,) = _ask(link, GENL_ID_CTRL, CTRL_CMD_GETFAMILY, NLM_F_ACK, name)
        (number,) = struct.unpack("=H", family[CTRL_ATTR_FAMILY_ID])
        pools = _ask(link, number, NETDEV_CMD_PAGE_POOL_GET, NLM_F_DUMP)
        in_use = [pool.get(NETDEV_A_PAGE_POOL_IFINDEX) for pool in pools if NETDEV_A_PAGE_POOL_DETACH_TIME not in pool]
    return {name for index, name in socket.if_nameindex() if struct.pack("=I", index) in in_use}
