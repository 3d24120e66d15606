# SPDX-License-Identifier: GPL-2.0
"""Tests that do harm on purpose. tools/test_harness.py runs them, to check that the harness notices and recovers."""

import pytest

pytestmark = [pytest.mark.lab(nodes=1), pytest.mark.debug_too]


def test_makes_a_mess(lab, node1):
    node1.write("/tmp/same-boot", "")
    node1.insmod("lab_fault")
    node1.start(["sleep", "1000"])
    node1.run("rdma link delete rxe0; ip link set eth0 mtu 1400; touch $SHARED/litter")
    lab.cables[0].pull()
    node1.freeze()


def test_finds_it_tidied(lab, node1):
    assert node1.exists("/tmp/same-boot")
    assert "lab_fault" not in node1.loaded_modules()
    assert node1.run(["pgrep", "sleep"], check=False).status == 1
    assert node1.read("/sys/class/infiniband/rxe0/ports/1/state") == "4: ACTIVE"
    assert node1.read("/sys/class/net/eth0/mtu") == "1500"
    assert not (lab.shared / "litter").exists()


@pytest.mark.debug_only
def test_leaks_by_mistake(node1):
    node1.insmod("lab_fault", leak=1)


@pytest.mark.debug_only
@pytest.mark.leaks("on purpose")
def test_leaks_as_declared(node1):
    node1.insmod("lab_fault", leak=1)


def test_warns(node1):
    node1.insmod("lab_fault", warn=1)


@pytest.mark.stock_only
def test_gets_a_new_guest_and_crashes_it(node1):
    assert not node1.exists("/tmp/same-boot")
    node1.start("echo c >/proc/sysrq-trigger").wait()


@pytest.mark.stock_only
def test_stops_answering(node1):
    node1.start("sleep 1; kill -STOP $PPID")
    node1.wait_until(lambda: not node1.exists("/"), "nothing")
