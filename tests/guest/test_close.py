# SPDX-License-Identifier: GPL-2.0
"""`close()` returns only when the teardown is over."""

import re

import pytest


@pytest.mark.debug_too
def test_close_waits_for_a_qp_that_the_worker_was_about_to_serve(node1):
    node1.insmod("rdma_misuse", case="close")
    assert re.findall(r"(dropped|closed) the busy", node1.dmesg()) == ["dropped", "closed"]
