# SPDX-License-Identifier: GPL-2.0
"""Debian's unmodified opensm and infiniband-diags, on the software adapter."""

import re

import pytest

pytestmark = pytest.mark.lab(fabric="ib", cables=2)

PORTS = "/sys/class/infiniband/softhca0/ports"


def fields(node, command):
    """The tools print `Name:....value`, `name....value` or `Name: value`."""
    return dict(re.findall(r"^\s*(\w[\w ]*)[:.][. ]*(.*)$", node.run(command).output, re.MULTILINE))


def test_ibstat_shows_what_opensm_assigned(lab):
    for node in lab.nodes:
        for port, base in ((1, 0), (2, 10)):
            expected = {
                "State": "Active",
                "Physical state": "LinkUp",
                "Rate": "10",
                "Base lid": str(base + node.number),
                "SM lid": str(base + 2),
                "Port GUID": f"0x52540000000{node.number}000{port}",
                "Link layer": "InfiniBand",
            }
            assert expected.items() <= fields(node, f"ibstat softhca0 {port}").items()


def test_each_cable_is_a_subnet_of_two_nodes(node1):
    for port, base in ((1, 0), (2, 10)):
        assert re.search(f"sm lid {base + 2} .* SMINFO_MASTER", node1.run(f"sminfo -P {port}").output)
        links = re.findall(r'# lid (\d+) lmc 0 "(.*)" lid (\d+) 4xSDR', node1.run(f"ibnetdiscover -P {port}").output)
        one, two = str(base + 1), str(base + 2)
        assert sorted(links) == [(one, "node2 softhca0", two), (two, "node1 softhca0", one)]


def test_the_sa_knows_the_paths_of_its_own_subnet(node1):
    path = fields(node1, "saquery -P 1 --sgid-to-dgid fe80::5254:0:1:1-fe80::5254:0:2:1")
    assert (path["slid"], path["dlid"], path["pkey"], path["mtu"]) == ("1", "2", "0xFFFF", "0x85")
    assert "PathRecord" not in node1.run("saquery -P 1 --src-to-dst 1:12", check=False).output


def test_perfquery_counts_ibping(node1, node2):
    node2.start("ibping -P 1 -S")
    node1.wait_until(lambda: "1 received" in node1.run("ibping -P 1 -c 1 -t 200 2", check=False).output, "ibping -S")
    assert "200 packets transmitted, 200 received" in node1.run("ibping -P 1 -f -c 200 2").output

    for counters in (fields(node1, "perfquery -P 1 -x 2 1"), fields(node1, "perfquery -P 1 -r 2 1")):
        assert int(counters["PortRcvPkts"]) > 200
        assert int(counters["PortXmitData"]) > 200 * 72
    assert int(fields(node1, "perfquery -P 1 2 1")["PortRcvPkts"]) < 200


def test_a_port_is_down_without_a_cable_and_initialising_without_a_manager(lab, node2):
    lab.fabric.stop_manager(node2)
    lab.cables[0].pull()
    for node in lab.nodes:
        node.wait_for(f"{PORTS}/1/state", "1: DOWN")
        assert node.read(f"{PORTS}/1/phys_state") == "2: Polling"
        assert node.read(f"{PORTS}/2/state") == "4: ACTIVE"
    lab.cables[0].plug()
    for node in lab.nodes:
        node.wait_for(f"{PORTS}/1/state", "2: INIT")
    lab.fabric.start_manager(node2)
    for node in lab.nodes:
        node.wait_for(f"{PORTS}/1/state", "4: ACTIVE")


def test_disabling_a_port_takes_the_other_end_out_of_service(lab, node1, node2):
    lab.fabric.stop_manager(node2)
    node1.run("ibportstate -P 2 -D 0 1 disable")
    assert node1.read(f"{PORTS}/1/phys_state") == "3: Disabled"
    node2.wait_for(f"{PORTS}/1/state", "2: INIT")
    node1.run("ibportstate -P 2 -D 0 1 enable")
    assert node1.read(f"{PORTS}/1/state") == "2: INIT"


@pytest.mark.debug_too
@pytest.mark.soak
def test_two_adapters_on_a_veth_pair_that_is_then_deleted(node1):
    node1.rmmod("ib_softhca")
    node1.run("ip link add left up type veth peer name right && ip link set right up")
    node1.insmod("ib_softhca", netdevs="left/right")
    node1.start("OSM_CACHE_DIR=/tmp OSM_TMP_DIR=/tmp opensm --timeout 3000 --sweep 1")
    states = [f"/sys/class/infiniband/softhca{number}/ports/1/state" for number in (0, 1)]
    for state in states:
        node1.wait_for(state, "4: ACTIVE")
    # An Ethernet MTU of 1500 holds no more.
    assert fields(node1, "smpquery -D portinfo 0,1")["MtuCap"] == "1024"
    node1.run("ip link delete left")
    for state in states:
        node1.wait_for(state, "1: DOWN")


@pytest.mark.lab(nodes=1, cables=1)
@pytest.mark.soak
def test_a_lone_node_has_a_second_adapter_for_a_neighbour(node1):
    assert [node1.read(f"/sys/class/infiniband/softhca{number}/ports/1/lid") for number in (0, 1)] == ["0x1", "0x2"]
