# SPDX-License-Identifier: GPL-2.0
"""What was written for the last release works with today's library, and its ib_tandem with today's."""

import os
import re
import subprocess
from pathlib import Path

import guide
import pytest
from endpoint import Endpoint, add_key, with_defaults

from tandem_lab.infiniband import ADAPTER, PARAMETERS

RELEASE = "abf802b"
TREE = Path("/src/build/release")

pytestmark = pytest.mark.release


def released(path):
    return (TREE / path).read_text()


@pytest.fixture(scope="module", autouse=True)
def released_modules(modules):
    """The release's own build of its modules."""
    if not TREE.exists():
        archive = subprocess.run(["git", "-c", "safe.directory=/src", "archive", RELEASE], capture_output=True)
        assert archive.returncode == 0, f"this needs a clone with the release's history: {archive.stderr.decode()}"
        TREE.with_suffix(".part").mkdir(exist_ok=True)
        subprocess.run(["tar", "-x", "-C", TREE.with_suffix(".part")], input=archive.stdout, check=True)
        TREE.with_suffix(".part").rename(TREE)
    environment = os.environ | {"OUT": str(TREE / "build")}
    subprocess.run([TREE / "scripts/build", "stock"], cwd=TREE, env=environment, check=True, timeout=1800)
    return TREE / "build"


@pytest.fixture
def sample(lab):
    """Loads one of the release's samples, built on today's kit."""
    loaded = []

    def load(node, name, source=None, **parameters):
        module = lab.shared / name / f"{name}.ko"
        if not module.exists():
            guide.build(module.parent, source or released(f"samples/{name}.rs"), name)
        node.run(["insmod", str(module), *(f"{key}={value}" for key, value in parameters.items())])
        loaded.append((node, name))

    yield load
    for node, name in reversed(loaded):
        node.rmmod(name)


def swap_library(lab, node, folder):
    """The software adapter uses the support module, so it is replaced too."""
    stack = ["rust_rdma_support", "rust_rdma"]
    has_adapter = node.exists(PARAMETERS)
    lab.fabric.stop_managers(node)
    node.rmmod(*["ib_softhca"] * has_adapter, *reversed(stack))
    for name in stack:
        node.run(["insmod", str(folder / f"{name}.ko")])
    if has_adapter:
        node.run(["insmod", str(folder / "ib_softhca.ko"), "netdevs=eth0,eth1"])
        node.write(f"{ADAPTER}/node_desc", f"node{node.number} softhca0")
        lab.fabric.bring_up(node)
        lab.fabric.wait_until_ready(node)


@pytest.fixture
def load(lab, released_modules):
    """Loads today's ib_tandem, or the release's on the release's library."""
    swapped = []

    def load(node, is_old, **settings):
        if not is_old:
            return Endpoint.load(node, **settings)
        swapped.append(node)
        swap_library(lab, node, released_modules)
        words = [f"{key}={value}" for key, value in with_defaults(settings).items()]
        node.run(["insmod", str(released_modules / "ib_tandem.ko"), *words])
        return Endpoint(node)

    yield load
    for node in swapped:
        node.rmmod("ib_tandem")
        swap_library(lab, node, lab.config.modules)


def test_the_guides_module(node1, node2, sample):
    source = guide.module_source(released("Documentation/writing-a-ulp.rst"))
    sample(node2, "rdma_sum", source)
    sample(node1, "rdma_sum", source, peer="192.0.2.2")
    node1.wait_for_log("the sum of 1 to 100 is 5050")


def test_the_guides_other_examples(tmp_path):
    examples = guide.blocks("rust", released("Documentation/writing-a-ulp.rst"))
    guide.build(tmp_path / "sum", "\n".join(["#![allow(dead_code)]", *examples]))


def test_the_echo_sample(node1, node2, sample):
    sample(node2, "rdma_echo")
    sample(node1, "rdma_echo", peer="192.0.2.2")
    node1.wait_for_log("all 3 words came back")


def test_the_rping_sample(node1, node2, sample):
    sample(node2, "rdma_rping")
    assert node1.run("rping -c -V -v -C 3 -a 192.0.2.2").output.count("ping data") == 3


def test_the_key_value_sample(node1, node2, sample):
    Endpoint.load(node2, role="secondary", mode="channel")
    Endpoint.load(node1, role="primary", peer="192.0.2.2", mode="channel")
    sample(node2, "tandem_kv", role="secondary")
    sample(node1, "tandem_kv", role="primary")
    node1.write("/sys/kernel/config/tandem_kv/entries", "colour=blue\n")
    node2.wait_for("/sys/kernel/config/tandem_kv/entries", "colour=blue")


@pytest.mark.lab(fabric="ib", cables=2)
def test_the_migration_sample(lab, node1, node2, sample):
    sample(node2, "rdma_echo")
    sample(node1, "rdma_apm", peer="0x2", alt_peer="0xc")
    node1.wait_for_log("message 0 came back through softhca0/1")
    lab.cables[0].pull()
    node1.wait_for_log(r"message \d+ came back through softhca0/2")


@pytest.mark.parametrize("fabric", ["roce", pytest.param("ib", marks=pytest.mark.lab(cables=2))])
@pytest.mark.parametrize("old_role", ["primary", "secondary"])
def test_all_checks_pass_between_the_release_and_today(lab, node1, node2, load, old_role):
    old = node1 if old_role == "primary" else node2
    secondary = load(node2, old is node2, role="secondary")
    device = lab.fabric.port()
    primary = load(node1, old is node1, role="primary", peer=lab.fabric.address(node2), device=device, count=1)
    primary.wait_for_pass()
    assert not old.exists("/sys/class/tandem/tandem0/path/netdev"), "this is not the release"
    for mode in ("ping", "stream", "read", "write"):
        for size in ("64", "100k"):
            primary.check(mode=mode, size=size, count=20)
    assert secondary.stat("errors") == 0


def test_the_releases_secondary_serves_several_deep_connections(node1, node2, load):
    secondary = load(node2, True, role="secondary")
    primary = load(node1, False, role="primary", peer="192.0.2.2", connections=3, depth=1024, count=3)
    primary.wait_for_pass()
    for mode, depth in (("ping", 1024), ("stream", 18), ("read", 8), ("write", 8)):
        primary.check(mode=mode, size="100k", count=30)
        assert primary.stat("effective_depth") == depth
    assert secondary.stat("errors") == 0


@pytest.mark.parametrize("old_role", ["primary", "secondary"])
def test_a_channel_with_the_release_is_refused_with_the_advice_to_upgrade(node1, node2, load, old_role):
    secondary = load(node2, old_role == "secondary", role="secondary", mode="channel")
    primary = load(node1, old_role == "primary", role="primary", peer="192.0.2.2", mode="channel")
    old, new = (primary, secondary) if old_role == "primary" else (secondary, primary)
    assert "upgrade" in new.wait_for_error("rejected")
    assert re.search("version 2 is needed|update it", old.wait_for_error("rejected"))


@pytest.mark.parametrize("old_role", ["primary", "secondary"])
def test_an_end_with_a_key_refuses_the_release(node1, node2, load, old_role):
    key = {"key": add_key(node2 if old_role == "primary" else node1)}
    old_secondary = old_role == "secondary"
    secondary = load(node2, old_secondary, role="secondary", **{} if old_secondary else key)
    primary = load(node1, not old_secondary, role="primary", peer="192.0.2.2", **key if old_secondary else {})
    primary.wait_for_failure("auth_failed" if old_secondary else "rejected")
    assert secondary.stat("rx_messages") == 0
