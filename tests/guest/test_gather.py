# SPDX-License-Identifier: GPL-2.0
"""The library sends from chunks and keeps received messages, whatever SGEs the adapter has."""

import re

import pytest
from situations import on_all_fabrics_and_kernels


def gather(node, remove_device, attached):
    since = node.mark()
    node.insmod("rdma_gather")
    assert node.wait_for_log(r"(\d+) attached, 4 right, 1 not kept", since)[1] == str(attached)
    refusals = re.findall(r"refused: .*", node.dmesg(since))
    assert len(refusals) == 3
    assert all("attaching a chunk" in line for line in refusals), refusals
    remove_device()
    node.rmmod("rdma_gather")
    node.wait_for_log("2 kept messages are still right", since)


@on_all_fabrics_and_kernels
def test_chunks_are_sent_and_kept_messages_outlive_the_device(lab, node1):
    # With a single SGE they are copied.
    gather(node1, lambda: lab.fabric.remove_device(node1), attached=0 if lab.config.fabric == "ib-small" else 12)


@pytest.mark.lab(fabric="ib", nodes=1, strict_dma=True)
def test_chunks_and_spares_are_mapped_and_synced(node1):
    # The mappings bounce, so no chunk counts as attached.
    gather(node1, lambda: node1.rmmod("ib_softhca"), attached=0)
    assert node1.read("/sys/kernel/debug/swiotlb/io_tlb_used") == "0"
