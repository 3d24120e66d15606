# SPDX-License-Identifier: GPL-2.0
"""The software adapter's packets: as tshark reads them, and when they are forged or junk."""

import random
import re
import struct

import pytest
from capture import Capture
from forged import exchange, packet

pytestmark = pytest.mark.lab(fabric="ib", cables=2)

PROBE = "/sys/module/softhca_probe/parameters"
ERRORS = "/sys/class/infiniband/softhca0/ports/1/counters/port_rcv_errors"
FIRST_PSN = 0xFFFFFE
SEND_ONLY, WRITE_ONLY, READ, READ_RESPONSE_ONLY, ACKNOWLEDGE, DATAGRAM = 0x04, 0x0A, 0x0C, 0x10, 0x11, 0x64
ACK, RNR_NAK, SEQUENCE_NAK, ACCESS_NAK = 0x1F, 0x20 | 14, 0x60, 0x62
# The low byte of CounterSelect in a performance MAD, and its bit for PortRcvErrors.
COUNTER_SELECT, SELECT_RCV_ERRORS = 67, 1 << 3


def serve(node, count=1):
    """Create QPs that are connected to forged.py's QP. Return the QP number, key and address of each."""
    for _ in range(count):
        node.write(f"{PROBE}/serve", 2)
    found = re.findall(r"serving qp=(\w+) key=(\w+) address=(\w+)", node.dmesg())
    return [[int(number, 16) for number in numbers] for numbers in found]


def remote(address, key, length):
    return struct.pack(">QII", address % 2**64, key, length)


def verdicts(answers):
    assert {opcode for opcode, _, _ in answers} == {ACKNOWLEDGE}
    return [(rest[0], psn) for _, psn, rest in answers]


def test_tshark_reads_a_connection_of_the_kernels_cm(lab, node1, node2):
    with Capture(lab) as capture:
        node2.insmod("rdma_echo")
        node1.insmod("rdma_echo", peer=2)
        node1.wait_for_log("all 3 words came back")
        capture.wait_for(f'infiniband.bth.opcode == {SEND_ONLY} && infiniband.lrh.slid == 2 && frame contains "RDMA"')

    cm = "infiniband.cm"
    names = [
        "req.serviceid",
        "req.prim_locallid",
        "req.prim_remotelid",
        "rep.localqpn",
        "rep.startpsn",
        "rtu.localcommid",
    ]
    request, reply, ready = (
        {name: packet[f"{cm}.{name}"] for name in names}
        for packet in capture.decode(
            f"{cm}.req || {cm}.rep || {cm}.rtu.localcommid", *(f"{cm}.{name}" for name in names)
        )[:3]
    )
    assert [int(request[name], 0) for name in names[:3]] == [0x01060007, 1, 2]
    assert ready["rtu.localcommid"]

    fields = [f"infiniband.{name}" for name in ("lrh.dlid", "bth.p_key", "bth.destqp", "bth.psn")]
    first, *_ = capture.decode(f"infiniband.bth.opcode == {SEND_ONLY} && infiniband.lrh.slid == 1", *fields)
    wanted = [2, 0xFFFF, int(reply["rep.localqpn"], 0), int(reply["rep.startpsn"], 0)]
    assert [int(first[field], 0) for field in fields] == wanted


def test_only_the_packet_that_is_expected_is_taken(lab, node1):
    node1.insmod("softhca_probe")
    ((qp, key, address),) = serve(node1)

    def send(step, text, **route):
        return packet(SEND_ONLY, qp, FIRST_PSN + step, text, **route)

    def answer(*packets):
        (only,) = exchange(lab, packets, 1)
        return only

    corrupt = bytearray(send(0, b"crc"))
    corrupt[21] ^= 1
    strangers = [send(0, b"bad", **wrong) for wrong in ({"slid": 3}, {"dlid": 3}, {"pkey": 0x8001}, {"lane": 15})]
    assert verdicts([answer(*strangers, corrupt, send(1, b"early"))]) == [(SEQUENCE_NAK, FIRST_PSN)]
    assert verdicts([answer(send(2, b"no second NAK"), send(0, b"one!"))]) == [(ACK, FIRST_PSN)]
    assert verdicts([answer(send(0, b"twice"))]) == [(ACK, FIRST_PSN)]
    assert verdicts([answer(send(1, b"two!"))]) == [(ACK, FIRST_PSN + 1)]
    assert verdicts([answer(send(2, b"no receive"))]) == [(RNR_NAK, 0)]

    read = packet(READ, qp, 0, remote(address, key, 4))
    for _ in ("asked", "asked again"):
        opcode, psn, rest = answer(read)
        assert (opcode, psn, rest[4:]) == (READ_RESPONSE_ONLY, 0, b"one!")
    assert verdicts([answer(packet(WRITE_ONLY, qp, 1, remote(address - 1, key, 1) + b"x"))]) == [(ACCESS_NAK, 1)]


def junk(rng, qps):
    """A frame that is anything from noise to nearly right, so that each layer's checks are reached."""
    qp, key, address = rng.choice(qps)
    size = rng.choice([0, 1, 4, 952, 1024, 1024, 1024, 1025, 4096, rng.randrange(1100)])
    length = rng.choice([size, size, 0, 3000, 2**31, 2**32 - 1])
    where = remote(address + rng.choice([0, 0, -1, 32767, 2**63]), rng.choice([key, key, rng.getrandbits(32)]), length)
    extension = rng.choice([b"", where, bytes([rng.choice([ACK, RNR_NAK, SEQUENCE_NAK, 0x7F]), 0, 0, 0])])
    reliable = packet(rng.randrange(0x18), qp, FIRST_PSN + rng.randrange(-3, 4), extension + rng.randbytes(size))

    lane, number, management_class = rng.choice([(15, 0, 0x01), (0, 1, 0x04)])
    attribute = rng.choice([0x01, 0x10, 0x11, 0x12, 0x14, 0x16, 0x1D, rng.getrandbits(16)])
    modifier = rng.choice([1, 2, 3, 2**32 - 1])
    mad = struct.pack(">BBBB12xH2xI", 1, management_class, 1, rng.choice([1, 2, 7]), attribute, modifier)
    mad = bytearray(mad + rng.randbytes(rng.choice([232, 232, 232, 0, 1000])))
    if management_class == 0x04 and len(mad) > COUNTER_SELECT:
        # A valid Set(PortCounters) would clear the count by which the test knows that the junk has arrived.
        mad[COUNTER_SELECT] &= ~SELECT_RCV_ERRORS
    management = packet(DATAGRAM, number, 0, struct.pack(">II", 0x80010000, number) + mad, lane=lane)

    anything = packet(rng.getrandbits(8), rng.choice([0, 1, 0x10, qp, 0xFFFFFF]), 0, rng.randbytes(size))
    cut = reliable[: rng.randrange(1, len(reliable))]
    return rng.choice([reliable, reliable, reliable, management, anything, cut, rng.randbytes(size + 1)])


@pytest.mark.parametrize(
    "seed",
    [pytest.param(0, marks=pytest.mark.debug_too), *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 20))],
)
def test_junk_from_the_cable_does_no_harm(lab, node1, seed):
    node1.insmod("softhca_probe")
    serve(node1, 15)
    node1.write(f"{PROBE}/reading", 1)
    qps = serve(node1, 15)
    errors = int(node1.read(ERRORS))
    rng = random.Random(seed)
    exchange(lab, [junk(rng, qps) for _ in range(900)], 0)

    node1.wait_until(lambda: int(node1.read(ERRORS)) > errors + 200, "the junk to be counted")
    lab.fabric.wait_until_ready(node1)
    node1.write(f"{PROBE}/run", "write_and_read")
