# SPDX-License-Identifier: GPL-2.0
"""rdma-core's own tests, from python3-pyverbs, on the software adapter."""

import compileall
import gzip
import json
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from c_programs import PROGRAMS

pytestmark = [pytest.mark.lab(fabric="ib", cables=2), pytest.mark.usefixtures("user_verbs", "ip_network")]

SOURCE = Path("/usr/share/doc/rdma-core/tests")
QUICK = [
    "test_atomic.AtomicTest.test_atomic_cmp_and_swap",
    "test_atomic.AtomicTest.test_atomic_invalid_mr_access",
    "test_cq.CQTest.test_resize_cq",
    "test_cq_events.CqEventsTestCase.test_cq_events_ud",
    "test_device.DeviceTest.test_query_device_ex",
    "test_qp.QPTest.test_create_rc_qp_with_attr",
    "test_srq.SrqTestCase.test_modify_srq_limit",
    "test_srq.SrqTestCase.test_resize_srq",
]
LACKING = {
    "extended QPs and CQs": r"Extended (QP|CQ) is not supported|(RC|UD) QP with(out)? extended attrs",
    "memory windows": r"Create (MW|memory window)",
    "on-demand paging": r"ODP is not supported",
    "flush": r"additional access flags 258",
    "UC": r"Create UC QP",
    "RoCE's addresses": r"skip RoCE test|All gid indices populated",
}
"""Why the suite may skip a test that passes on Soft-RoCE."""


def unpack(folder):
    """Debian compresses the larger files. __init__.py is left out, since it imports every vendor's tests."""
    tests = folder / "tests"
    tests.mkdir()
    for file in SOURCE.iterdir():
        with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as source:
            (tests / file.name.removesuffix(".gz")).write_bytes(b"" if file.stem == "__init__" else source.read())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "pycache_prefix", None)
        assert compileall.compile_dir(tests, quiet=1)
    return sorted(file.stem for file in tests.glob("test_*.py"))


def run_suite(lab, device, names):
    """Returns each test's outcome and the reason."""
    lab.nodes[0].run(["python3", str(PROGRAMS / "rdma_core_suite.py"), str(lab.shared), device, *names], timeout=900)
    return json.loads((lab.shared / f"{device}.json").read_text())


def test_a_quick_part_of_the_suite_passes(lab):
    unpack(lab.shared)
    assert run_suite(lab, "softhca0", QUICK) == {name: ["passed", ""] for name in QUICK}


@pytest.fixture
def soft_roce(lab, node1):
    """rxe0 is on a link of its own."""
    node1.run("""set -e; modprobe rdma_rxe; ip link add roce up type veth peer name roce-peer; ip link set roce-peer up
        ip address add 198.51.100.1/24 dev roce; rdma link add rxe0 type rxe netdev roce""")
    node1.wait_for("/sys/class/infiniband/rxe0/ports/1/state", "4: ACTIVE")
    yield
    node1.run("set -e; rdma link delete rxe0; ip link delete roce; rmmod rdma_rxe")


@pytest.mark.soak
def test_the_whole_suite_beside_soft_roce(lab, soft_roce, capsys):
    names = unpack(lab.shared)
    ours, theirs = (run_suite(lab, device, names) for device in ("softhca0", "rxe0"))
    assert {name: reason for name, (outcome, reason) in ours.items() if outcome == "failed"} == {}
    assert {ours[name][0] for name in ours if name.startswith(("test_rdmacm.", "test_srq."))} == {"passed"}

    def lacking(reason):
        return next((feature for feature, pattern in LACKING.items() if re.search(pattern, reason)), reason)

    gaps = Counter(
        lacking(reason)
        for name, (outcome, reason) in ours.items()
        if (outcome, theirs[name][0]) == ("skipped", "passed")
    )
    with capsys.disabled():
        for device, results in (("softhca0", ours), ("rxe0", theirs)):
            print(f"\n{device}: {dict(Counter(outcome for outcome, _ in results.values()))}", end="")
        print(f"\nFailed on rxe0: {[name for name in theirs if theirs[name][0] == 'failed']}")
        print(f"Passed only on rxe0: {dict(gaps)}")
    assert gaps.keys() <= LACKING.keys()
