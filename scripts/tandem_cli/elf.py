# SPDX-License-Identifier: GPL-2.0
"""Reads from an ELF file what decides whether a library can be preloaded into it."""

import os
import struct
from typing import BinaryIO, NamedTuple

MAGIC = b"\x7fELF"
PT_INTERP = 3
GO_SECTIONS = {b".go.buildinfo", b".note.go.buildid", b".gopclntab"}
LONGEST_TABLE = 1 << 16


class Elf(NamedTuple):
    architecture: tuple[int, int, int]
    """The word size, the byte order and the machine, as the header numbers them."""
    loader: str
    """The dynamic loader that it names. Empty for a static program."""
    is_go: bool


class Layout(NamedTuple):
    """Formats for `struct` that skip the fields which are not needed."""

    header: str
    """e_machine, e_phoff, e_shoff, e_phentsize, e_phnum, e_shentsize, e_shnum and e_shstrndx."""
    segment: str
    """p_type, p_offset and p_filesz."""
    section: str
    """sh_offset and sh_size."""


LAYOUTS = {1: Layout("18xH8xII6x5H", "II8xI", "16xII"), 2: Layout("18xH12xQQ6x5H", "I4xQ16xQ", "24xQQ")}
BYTE_ORDERS = {1: "<", 2: ">"}


def read(file: BinaryIO) -> Elf | None:
    """None if the headers are cut short or make no sense."""
    end = os.fstat(file.fileno()).st_size

    def content(offset: int, size: int) -> bytes:
        return os.pread(file.fileno(), min(size, LONGEST_TABLE), offset) if offset < end else b""

    def fields(layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack(layout, content(offset, struct.calcsize(layout)))

    try:
        word_size, byte_order = fields("BB", len(MAGIC))
        header, segment, section = (BYTE_ORDERS[byte_order] + each for each in LAYOUTS[word_size])
        machine, segments, sections, segment_size, segment_count, section_size, _, names_index = fields(header, 0)
        found = [fields(segment, segments + index * segment_size) for index in range(segment_count)]
    except (KeyError, struct.error):
        return None
    loader = next((content(offset, size) for kind, offset, size in found if kind == PT_INTERP), b"")
    try:
        names = content(*fields(section, sections + names_index * section_size)) if sections else b""
    except struct.error:
        # A program runs without its sections.
        names = b""
    is_go = not GO_SECTIONS.isdisjoint(names.split(b"\0"))
    return Elf((word_size, byte_order, machine), os.fsdecode(loader.partition(b"\0")[0]), is_go)
