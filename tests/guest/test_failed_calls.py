# SPDX-License-Identifier: GPL-2.0
"""Each allocation and each verb of load, connect and accept fails in turn. kmemleak checks the error paths."""

import contextlib
import random
import re

import pytest
from endpoint import Endpoint
from situations import assert_no_qp_is_left, fail_each_verb, load_primary, load_secondary, resources, wait_until_idle

from tandem_lab.kernel_log import FAILED_ALLOCATION

OUR_MODULES = ("rust_rdma_support", "rust_rdma", "ib_tandem")
SETTINGS = {"role": "secondary", "mode": "channel"}


class Allocator:
    """Fails the Nth allocation that has one of Tandem's modules on its stack."""

    def __init__(self, node, name):
        self._node, self._folder = node, f"/sys/kernel/debug/{name}"
        # vmalloc and the slab allocator ask again for fewer pages, so one failure need not reach Tandem.
        self.is_retried = name == "fail_page_alloc"
        node.expected_warning = FAILED_ALLOCATION
        # Find the modules' addresses. ib_tandem gets the same address each time it is loaded.
        node.insmod("ib_tandem")
        modules = [line.split() for line in node.read("/proc/modules").splitlines()]
        self._code = {fields[0]: (int(fields[5], 16), int(fields[5], 16) + int(fields[1])) for fields in modules}
        node.rmmod("ib_tandem")
        # Spare configfs_register_subsystem: if it fails, the kernel's Rust `Subsystem` unregisters anyway, and oopses.
        symbols = (node.config.kernel_dir / "build/System.map").read_text()
        spared = re.search(r"(\w+) T configfs_register_subsystem\n(\w+)", symbols)
        self._set(
            {
                "reject-start": int(spared[1], 16),
                "reject-end": int(spared[2], 16),
                "ignore-gfp-wait": "N",
                "verbose": 0,
            }
            | ({"ignore-gfp-highmem": "N", "min-order": 0} if name == "fail_page_alloc" else {})
        )

    def spare(self, module):
        """Fails nothing that has `module` on its stack. The kernel has one such range, so configfs loses its own."""
        self._set(dict(zip(("reject-start", "reject-end"), self._code[module], strict=True)))

    def _set(self, values):
        for name, value in values.items():
            self._node.write(f"{self._folder}/{name}", value)

    @contextlib.contextmanager
    def _failing(self, modules, interval, times):
        bounds = [address for name in modules for address in self._code[name]]
        self._set({"require-start": min(bounds), "require-end": max(bounds), "interval": interval, "times": times})
        self._set({"probability": 100})
        try:
            yield
        finally:
            self._set({"probability": 0})

    @contextlib.contextmanager
    def exhausted(self, *modules):
        """Every allocation with one of `modules` on its stack fails."""
        interval = self._node.read(f"{self._folder}/interval")
        try:
            with self._failing(modules, interval=1, times=-1):
                yield
        finally:
            self._set({"interval": interval})

    def fail(self, nth, attempt):
        """Call `attempt` until the Nth allocation has failed. Return whether that happened in the first call."""
        # The kernel's allocation counter cannot be reset. It now equals the last interval, unless that was 1.
        interval = int(self._node.read(f"{self._folder}/interval"))
        with self._failing(OUR_MODULES, interval=nth + (interval if interval > 1 else 0), times=1):
            for calls in range(1, 20):
                attempt()
                if self._node.read(f"{self._folder}/times") == "0":
                    return calls == 1
        pytest.fail(f"allocation {nth} never came")


def sweep(allocator, attempt, stride, recover):
    """Return how many allocations were failed. With a stride above 1, they are a seeded sample."""
    chance, nth, failed = random.Random(stride), 1, 0
    while allocator.fail(nth, attempt):
        recover()
        nth, failed = nth + chance.randint(1, stride), failed + 1
    print(f"failed {failed} of about {nth} allocations")
    return failed


def strides(slab, pages):
    quick = [("failslab", slab), ("fail_page_alloc", pages)]
    full = [pytest.param(name, 1, marks=[pytest.mark.soak, pytest.mark.lab(nodes=1)]) for name, _ in quick]
    return pytest.mark.parametrize(("allocator", "stride"), quick + full)


@pytest.mark.debug_only
@strides(slab=100, pages=8)
def test_allocations_fail_while_loading(node1, allocator, stride):
    allocator, refusals = Allocator(node1, allocator), []

    def attempt():
        job = node1.try_insmod("ib_tandem", **SETTINGS)
        if job.status:
            refusals.append(job.output)
            assert not node1.exists("/sys/class/tandem")
        else:
            node1.rmmod("ib_tandem")

    with allocator.exhausted(*OUR_MODULES):
        attempt()
    assert len(refusals) == 1
    # No recovery is needed: each attempt would fail if the previous attempt had left something behind.
    assert sweep(allocator, attempt, stride, recover=lambda: None)
    assert len(refusals) > 1 or allocator.is_retried
    assert all("Cannot allocate memory" in output for output in refusals)
    Endpoint.load(node1, **SETTINGS).wait_for_state("listening")


@pytest.mark.debug_only
@strides(slab=100, pages=24)
def test_allocations_fail_while_connecting_and_accepting(node1, allocator, stride):
    allocator = Allocator(node1, allocator)
    # The memory of shorter messages would all come from slabs.
    primary = Endpoint.load(node1, role="loopback", mode="write", count=1, size="64k")
    secondary = Endpoint(node1, "tandem1")
    primary.wait_for_pass()
    errors = set()

    def attempt():
        try:
            primary.start()
        except OSError as error:
            assert "Cannot allocate memory" in str(error)
            return
        primary.wait_for_result()
        wait_until_idle(secondary)
        errors.update(end.read("error_code") for end in (primary, secondary) if end.stat("errors"))

    with allocator.exhausted("rust_rdma"):
        primary.start()
        primary.wait_for_error("no_memory")
    # The same check goes on once there is memory again.
    primary.wait_for_pass()
    assert sweep(allocator, attempt, stride, recover=primary.check) > 1
    assert errors or allocator.is_retried
    assert not errors & {"corrupt", "protocol"}
    assert_no_qp_is_left(node1)


@pytest.mark.debug_too
@pytest.mark.lab(fabric="ib", cables=2)
@pytest.mark.parametrize("role", ["primary", "secondary"])
@pytest.mark.debug_soak
def test_verbs_fail_while_connecting_and_accepting(lab, node1, node2, role):
    node = node1 if role == "primary" else node2
    idle = resources(node)
    secondary, primary = load_secondary(lab), load_primary(lab, mode="write", count=1)
    primary.wait_for_pass()
    victim = primary if role == "primary" else secondary
    failed = set(fail_each_verb(node, primary, idle))
    assert failed >= {"alloc_pd", "create_cq", "create_qp", "modify_qp"}
    assert role == "primary" or failed >= {"alloc_mr", "map_mr_sg"}
    node.wait_for_log(f"{victim.name}: no_memory: .*allocating the CQ")
    for each in lab.nodes:
        assert_no_qp_is_left(each)
