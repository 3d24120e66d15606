# SPDX-License-Identifier: GPL-2.0
"""Tandem on the software adapter with dma=strict, where only what was mapped and synced arrives."""

import shutil
import subprocess

import pytest
from channel import device, wait_for_connection
from endpoint import Endpoint
from shared_lab import remove_endpoints

from tandem_lab.config import CHECKOUT

pytestmark = pytest.mark.lab(fabric="ib", nodes=1, strict_dma=True)

DMA_API = "/sys/kernel/debug/dma-api"
SIZES = (8, 1000, 70_001)
"""A short message, a message of one frame, and a message that spans several frames, segments and region blocks."""


def bounce_slots(node):
    return int(node.read("/sys/kernel/debug/swiotlb/io_tlb_used"))


def pair(node, name, **settings):
    """A primary on one adapter, and its secondary on the other."""
    secondary = Endpoint.create(node, f"{name}2", role="secondary", device="softhca1", **settings)
    return Endpoint.create(node, f"{name}1", role="primary", device="softhca0", peer=2, **settings), secondary


def run_every_mode(node):
    """Run every check mode and a channel. Then remove the adapter while the channel is connected."""
    primary, _ = pair(node, "check", count=1)
    assert primary.wait_for_result() == "pass", f"connecting: {primary.read('last_error')}"
    for mode in ("ping", "stream", "read", "write"):
        for size in SIZES:
            primary.start(mode=mode, size=size, count=3, depth=4)
            assert primary.wait_for_result() == "pass", f"{mode}: {primary.read('last_error')}"

    near, far = pair(node, "channel", mode="channel", service=7471)
    wait_for_connection(near, far)
    # More than the rings hold, so buffers are used again.
    node.run(f"""set -e; head -c 1500000 /dev/urandom >/tmp/file
        cat /tmp/file >{device(near)} & cmp /tmp/file {device(far)}; wait $!; rm /tmp/file""")

    node.rmmod("ib_softhca")


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_every_mode_passes_and_unmaps_all_it_mapped(node1):
    # Each port's QP0 and QP1 have 512 receives posted.
    assert bounce_slots(node1) >= 4000
    run_every_mode(node1)
    assert bounce_slots(node1) == 0
    if node1.config.kernel == "debug":
        seen = {name: node1.read(f"{DMA_API}/{name}") for name in ("disabled", "error_count", "dump")}
        assert seen == {"disabled": "N", "error_count": "0", "dump": ""}
        assert int(node1.read(f"{DMA_API}/num_free_entries")) - int(node1.read(f"{DMA_API}/min_free_entries")) >= 4000


def test_memory_that_was_not_mapped_is_out_of_reach(node1):
    """The probe gives the CPU's addresses, and expects its first send to succeed."""
    node1.insmod("softhca_probe")
    with pytest.raises(OSError):
        node1.write("/sys/module/softhca_probe/parameters/run", "buffer_of_another_pd")
    assert "got local protection error, not success" in node1.dmesg()


@pytest.fixture(scope="module")
def source_copy(tmp_path_factory):
    copy = tmp_path_factory.mktemp("mutant")
    shutil.copy(CHECKOUT / "Kbuild", copy)
    shutil.copytree(CHECKOUT / "rust", copy / "rust")
    return copy


def build_mutant(lab, copy, file, old, new):
    """Build the library with one piece of text replaced, and Tandem against it. Return their paths in the guest."""
    source = copy / "rust/rdma" / file
    original = source.read_text()
    assert original.count(old) == 1
    source.write_text(original.replace(old, new))
    modules = ["rust_rdma.ko", "ib_tandem.ko"]
    make = ["make", "-s", "-j2", "-C", lab.config.kernel_dir / "build", f"M={copy}", "CONFIG_DEBUG_INFO_BTF_MODULES="]
    try:
        subprocess.run([*make, "rust_rdma_support.ko", *modules], check=True, timeout=900)
    finally:
        source.write_text(original)
    return [shutil.copy(copy / name, lab.shared) for name in modules]


@pytest.fixture
def run_mutant(lab, node1):
    """Runs every mode with other modules, on a fresh adapter."""

    def unload():
        remove_endpoints(node1)
        node1.rmmod(*(name for name in node1.loaded_modules() if name in ("ib_tandem", "rust_rdma", "ib_softhca")))

    def run(modules, dma):
        unload()
        lab.fabric.bring_up(node1, dma)
        lab.fabric.wait_until_ready(node1)
        for module in modules:
            node1.run(["insmod", module])
        run_every_mode(node1)

    yield run
    unload()


# Most mutants sync zero bytes, which the library skips.
MUTANTS = {
    "send": ("qp/send.rs", "for_device(len)", "for_device(0)", "connecting|ping"),
    "receive": ("qp/receive.rs", "for_cpu(slot.len)", "for_cpu(0)", "connecting"),
    "buffer-for-device": ("memory/buffer.rs", "for_device(0, used)", "for_device(0, 0)", "write"),
    "buffer-for-cpu": ("memory/buffer.rs", "for_cpu(0, entry.length as", "for_cpu(0, entry.length.min(0) as", "read"),
    "region-for-device": ("memory/region.rs", "for_device(at, part.len())", "for_device(at, 0)", "read"),
    "region-for-cpu": ("memory/region.rs", "for_cpu(at, part.len())", "for_cpu(at, 0)", "write"),
    "inline-dma-address": ("qp/send/slot.rs", "buffer.cpu_address()", "buffer.address()", "connecting"),
}


# Without a profile the library would send nothing inline.
@pytest.mark.soak
@pytest.mark.lab(fabric="ib", nodes=1, strict_dma=True, profile="mlx5")
@pytest.mark.parametrize(("file", "old", "new", "step"), MUTANTS.values(), ids=MUTANTS)
def test_a_mistake_in_the_library_shows_only_in_strict_mode(lab, source_copy, run_mutant, file, old, new, step):
    modules = build_mutant(lab, source_copy, file, old, new)
    run_mutant(modules, "virtual")
    with pytest.raises(AssertionError, match=f"^({step}): ") as failure:
        run_mutant(modules, "strict")
    print(failure.value)
