# SPDX-License-Identifier: GPL-2.0
"""Destroy calls that the driver refuses. The objects that they leak last until the guest is switched off."""

import re

import pytest
from situations import resources

from tandem_lab.infiniband import PARAMETERS
from tandem_lab.kernel_log import WARNING

COUNTDOWN = f"{PARAMETERS}/fail_verb"

pytestmark = [
    pytest.mark.lab(fabric="ib", cables=2),
    pytest.mark.debug_too,
    pytest.mark.debug_soak,
    pytest.mark.ruins_guests("the leaked objects keep the library loaded"),
]


def tear_down(node, case, nth):
    """Unload rdma_teardown while its Nth verb fails. Return that verb, the log, and the counts of leaked objects."""
    before, since = resources(node), node.mark()
    node.insmod("rdma_teardown", case=case)
    node.write(COUNTDOWN, nth)
    node.rmmod("rdma_teardown")
    log = node.dmesg(since)
    assert "rdma_teardown: 0 bytes overwritten" in log
    leaked = {kind: count - before[kind] for kind, count in resources(node).items() if count != before[kind]}
    return "".join(re.findall(r"failing (\w+) on request", log)), log, leaked


def test_what_the_adapter_can_still_reach_is_leaked_and_logged(node1):
    for case in ("close", "revoke", "region"):
        failed, log, leaked = tear_down(node1, case, 0)
        assert (failed, leaked, "leaking" in log, "the WRITE landed" in log) == ("", {}, False, False)

    failed, log, leaked = tear_down(node1, "region", 1)
    assert (failed, leaked) == ("dereg_mr", {"pd": 1})
    assert "did not deregister a region (ENOMEM); leaking" in log
    assert "the WRITE landed" in log

    # Revocation destroys the QP and its CQ, the region, and then the PD's own region and the PD.
    failed, log, leaked = tear_down(node1, "revoke", 5)
    assert (failed, leaked) == ("dealloc_pd", {"pd": 1})
    assert "did not free a PD (ENOMEM); leaking" in log

    for case in ("close", "revoke"):
        failed, log, leaked = tear_down(node1, case, 1)
        assert (failed, leaked) == ("destroy_qp", {"qp": 1, "cq": 1, "pd": 1})
        assert "softhca0: the driver did not destroy a QP (ENOMEM); leaking" in log
        assert "the WRITE landed" not in log
    assert "in use" in node1.try_rmmod("rust_rdma").output
    assert node1.warning() is None

    # The core frees a CQ whatever the driver says, and warns.
    failed, log, leaked = tear_down(node1, "close", 2)
    assert (failed, leaked) == ("destroy_cq", {})
    assert "Destroy of kernel CQ shouldn't fail" in log
    assert [match[1] for match in WARNING.finditer(log)] == ["------------[ cut here", "WARNING:", "Call Trace:"]

    node1.run("modprobe ib_ipoib; ip link set ib0 up")
    node1.wait_for("/sys/class/net/ib0/carrier", "1")
    node1.write(COUNTDOWN, 1)
    node1.rmmod("ib_ipoib")
    node1.wait_for_log("failing destroy_ah on request")

    # The warnings above are expected.
    node1.clear_log()


@pytest.mark.soak
def test_exposed_pages_are_leaked_if_their_key_may_live_on(node1):
    """Revocation destroys the newest queue's QP and CQ, and then its MRs."""
    for nth, verb, line in [(1, "destroy_qp", "did not destroy a QP"), (3, "dereg_mr", "did not deregister an MR")]:
        before, since = resources(node1), node1.mark()
        node1.insmod("rdma_io_check", lid=1, leak="true")
        node1.write(COUNTDOWN, nth)
        node1.rmmod("rdma_io_check")
        log = node1.dmesg(since)
        assert re.findall(r"failing (\w+) on request", log) == [verb]
        assert f"{line} (ENOMEM); leaking" in log
        assert resources(node1)["pd"] == before["pd"] + 1
