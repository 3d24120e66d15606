# SPDX-License-Identifier: GPL-2.0
"""Scripts for scripted_peer.ko. The bytes are built here, with none of the protocol crate's code."""

import re
import struct
from collections import namedtuple

from endpoint import LONG_TIMEOUT_MS

PING, STREAM, OLD_CHANNEL, WRITE, CHANNEL, SOCKETS = 1, 2, 3, 5, 6, 7
DATA, CORRUPT = 1, 3
OPEN, BYTES, END, STOP = 1, 2, 3, 5
OTHER_VERSION = 2
HELLO = struct.Struct("<4sHBBQQQQIIIHH32s")
FIELDS = "magic version mode has_key node incarnation resumes count size frame_size timeout_ms window depth name"
Hello = namedtuple("Hello", FIELDS)
SIZE = 21
OURS = Hello(b"TNDM", 1, PING, 0, 0x1234, 1, 0, 3, SIZE, 256, LONG_TIMEOUT_MS, 4, 0, b"script")


def hello(**changes):
    return HELLO.pack(*OURS._replace(**changes)).hex()


def refusal(version, reason, detail=0):
    return struct.pack("<4sHHI", b"TNDM", version, reason, detail)


def message(number, wrong_at=None, size=SIZE):
    words = ((number + 1) * 0x9E3779B97F4A7C15 + index * 0xD1B54A32D192ED03 for index in range(size // 8 + 1))
    content = bytearray(b"".join(struct.pack("<Q", word % 2**64) for word in words)[:size])
    if wrong_at is not None:
        content[wrong_at] ^= 0x10
    return bytes(content)


def frame(sequence, acknowledged, content, kind=DATA, credits=1, flags=0, limit=0):
    header = struct.pack("<HHIQQ", credits, flags, limit, sequence, acknowledged)
    return header + struct.pack("<IBB2x", len(content), kind, 0) + content + bytes(-len(content) % 8)


def ping(number, wrong_at=None):
    return frame(number, number, message(number, wrong_at), credits=min(number, 1))


def echo(number, wrong_at=None):
    return frame(number, number + 1, message(number, wrong_at))


def segments(*words, sequence=0, acknowledged=0, limit=0):
    """A channel's frame. A word is a number, eight bytes, or a segment's first word as (kind, slot, value)."""

    def pack(word):
        if isinstance(word, tuple):
            return struct.pack("<IHH", word[2], word[0], word[1])
        return word if isinstance(word, bytes) else struct.pack("<Q", word)

    return struct.pack("<HHIQQ", 0, 0, limit, sequence, acknowledged) + b"".join(map(pack, words))


def opening(slot=0, number=1, transfer=1):
    return (OPEN, slot, 0), number, transfer, 0, 0


def transfer(content):
    """The words of a stream with one message of at most eight bytes."""
    return *opening(), (BYTES, 0, 16), len(content), content.ljust(8, b"\0"), (END, 0, 0)


def report(number, offset):
    return struct.pack("<QIBB", number, offset, message(number)[offset], message(number, offset)[offset])


def complaint(number, offset, side):
    found, expected = message(number, offset)[offset], message(number)[offset]
    return f"message {number} is wrong at offset {offset}: {found:#04x}, not {expected:#04x}, as the {side} received it"


class Raw(bytes):
    """A frame that `play` sends as it is, without adding a seal."""


def sealed(number, frame):
    return frame if isinstance(frame, Raw) else Raw(frame + struct.pack("<II", number, len(frame)))


class Peer:
    """One load of scripted_peer.ko. It reads the log from that load on, so it never hears for an earlier one."""

    def __init__(self, node):
        self.node, self.since = node, node.mark()

    def heard(self, what, count=1):
        """Wait until it has logged `count` messages of a kind, and return their bytes."""

        def enough():
            found = re.findall(f"heard {what} (\\w+)", self.node.dmesg(self.since))
            return len(found) >= count and [bytes.fromhex(text) for text in found[:count]]

        return self.node.wait_until(enough, f"{count} of {what}")

    def heard_frames(self, count):
        """Wait for `count` frames, check their seals, and return the frames without them."""
        sends = self.heard("frame", count)
        frames = [send[:-8] for send in sends]
        assert sends == [sealed(*numbered) for numbered in enumerate(frames)]
        return frames


def play(node, *frames, **parameters):
    """Load scripted_peer.ko with these frames to send, in place of any earlier one."""
    if "scripted_peer" in node.loaded_modules():
        node.rmmod("scripted_peer")
    peer = Peer(node)
    node.insmod(
        "scripted_peer", frames=",".join(sealed(*numbered).hex() for numbered in enumerate(frames)), **parameters
    )
    return peer
