# SPDX-License-Identifier: GPL-2.0
"""InfiniBand packets built by hand, which share no code with the adapter's.

Run in a guest as `forged.py FILE COUNT`, it sends each hexadecimal line of FILE on eth0, and then
prints the first COUNT packets that arrive for QP 0x4242.
"""

import _socket as socket  # The wrapper module is slow to import in a guest.
import struct
import sys
import zlib

ETHERTYPE = 0x88B5
OWN_QP = 0x4242


def packet(opcode, qp, psn, rest=b"", *, slid=2, dlid=1, pkey=0xFFFF, lane=0):
    """Build a packet with the AckReq bit set. `rest` is the extension headers and the payload."""
    pad = -len(rest) % 4
    route = struct.pack(">BBHHH", lane << 4, 2, dlid, (24 + len(rest) + pad) // 4, slid)
    transport = struct.pack(">BBHII", opcode, 0x40 | pad << 4, pkey, qp, 1 << 31 | psn & 0xFFFFFF)
    covered = route + transport + rest + bytes(pad)
    masked = bytes([covered[0] | 0xF0]) + covered[1:12] + b"\xff" + covered[13:]
    return covered + struct.pack("<I", zlib.crc32(masked)) + bytes(2)


def exchange(lab, packets, answers):
    """Send from node 2's end of the first cable. Return each answer's opcode, PSN and remaining bytes."""
    file = lab.shared / "forged"
    file.write_text("".join(f"{packet.hex()}\n" for packet in packets))
    lines = lab.nodes[1].start_python(__file__, str(file), str(answers)).wait().output.split()
    return [(answer[8], int.from_bytes(answer[17:20]), answer[20:-6]) for answer in map(bytes.fromhex, lines)]


def main(file, answers):
    cable = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ETHERTYPE))
    cable.bind(("eth0", ETHERTYPE))
    with open(file) as lines:
        for line in lines:
            cable.sendto(bytes.fromhex(line), ("eth0", ETHERTYPE, 0, 0, b"\xff" * 6))
    while answers:
        answer = cable.recv(5000)
        if int.from_bytes(answer[13:16]) == OWN_QP:
            print(answer.hex(), flush=True)
            answers -= 1


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
