# SPDX-License-Identifier: GPL-2.0
"""Soft-iWARP overlooks what arrives while it accepts. Neither role may hang for that."""

import re

import pytest
from nvme_host import TARGET, connect, play
from storage import load

from tandem_lab import nvme

pytestmark = pytest.mark.parametrize("fabric", ["iwarp"])


@pytest.fixture
def late_accept(node2, ip_network):
    nvme.make_ram_disk(node2)
    since = node2.mark()
    node2.insmod("late_accept")
    yield
    assert int(re.search(r"late_accept: (\d+) bytes came early", node2.dmesg(since))[1]) >= 64


def test_linuxs_target_reads_our_early_command(node1, node2, late_accept):
    with nvme.linux_target(node2, nvme.RAM_DISK, TARGET):
        assert [answer.status for answer in play(node1, connect(0))] == [0]


@pytest.mark.parametrize("address", [TARGET, pytest.param("2001:db8::2", marks=pytest.mark.soak)])
@pytest.mark.linux_nvme_host
def test_our_target_reads_linuxs_early_command(node1, node2, late_accept, address):
    load(node2, address=address)
    disk = nvme.connect(node1, address, nr_io_queues=1)
    assert node1.run(f"blockdev --getsize64 {disk}").output == node2.run(f"blockdev --getsize64 {nvme.RAM_DISK}").output
    nvme.disconnect(node1)
