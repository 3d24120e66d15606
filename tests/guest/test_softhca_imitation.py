# SPDX-License-Identifier: GPL-2.0
"""Each profile and quirk of the software adapter, as a C module and the InfiniBand tools see it."""

import errno
import re

import pytest
from probe import RUN, failing, observe

from tandem_lab.fabric import DEVICES
from tandem_lab.infiniband import PARAMETERS

pytestmark = pytest.mark.lab(fabric="ib", cables=2)

REFUSED = -errno.EINVAL
PLAIN = {
    "driver": 16,
    "ports": 2,
    "send_sges": 16,
    "receive_sges": 16,
    "migrates": 1,
    "grant_for_128": 128,
    "intact_of_56": 56,
    "intact_of_97": REFUSED,
    "depth_for_6": 6,
    "resources_for_0": 0,
    "psn_step": 1,
    "dlid": 1,
    "timeout": 18,
    "port": 1,
    "mtu": 1024,
    "read_without_sge": 0,
    "local_invalidation": 0,
    "pages_of_4k": 1,
    "pages_of_16k": REFUSED,
}
ETHERNET = {"ports": 1, "migrates": 0}
# The IDs are those of enum rdma_driver_id. The probe asks for 64 inline bytes.
DIFFERENCES = {
    "none": {},
    "mlx5": {"driver": 1, "ports": 1, "page_sizes": -4096, "pages_of_16k": 1}
    | {"grant_for_128": 184, "intact_of_97": 97, "depth_for_6": 8, "resources_for_0": 1},
    "bnxt_re": ETHERNET
    | {"driver": 6, "send_sges": 13, "receive_sges": 13, "page_sizes": 0x7FFF_F000, "pages_of_16k": 1}
    | {"intact_of_56": 0},
    "irdma": ETHERNET
    | {"driver": 9, "send_sges": 13, "receive_sges": 13, "page_sizes": 0x4020_1000, "pages_of_16k": 0}
    | {"grant_for_128": REFUSED, "resources_for_0": 127, "psn_step": 0, "dlid": 0, "timeout": 0},
    "ionic": ETHERNET
    | {"driver": 21, "send_sges": 8, "receive_sges": 8, "page_sizes": 0x4020_1000, "depth_for_6": 3, "port": 0},
    "hns": ETHERNET
    | {"driver": 12, "page_sizes": 0xFFF_F000, "pages_of_16k": 1, "depth_for_6": 8, "resources_for_0": 1}
    | {"intact_of_56": 48, "local_invalidation": REFUSED},
    "erdma": ETHERNET
    | {"driver": 19, "send_sges": 6, "receive_sges": 1, "page_sizes": 0x7FFF_F000, "pages_of_16k": 1}
    | {"grant_for_128": REFUSED, "depth_for_6": 0, "timeout": 0, "port": 0, "mtu": 4096, "read_without_sge": REFUSED},
}


def imitate(lab, node, **parameters):
    lab.fabric.imitate(node, **parameters)
    lab.fabric.wait_until_ready(node)


@pytest.mark.parametrize(
    "driver", [pytest.param(name, marks=[pytest.mark.soak] * (name not in ("none", "irdma"))) for name in DIFFERENCES]
)
def test_a_profile_behaves_as_its_driver_reads(lab, node1, driver):
    expected = PLAIN | DIFFERENCES[driver]
    if driver == "none":
        page = node1.page_size()
        expected |= {f"pages_of_{kib}k": 1 if kib << 10 == page else REFUSED for kib in (4, 16)} | {"page_sizes": page}
    else:
        imitate(lab, node1, profile=driver)
    seen = observe(node1, "device", "inline_sends", "queries", "opcodes", "small_pages", "large_pages")
    assert seen == expected


@pytest.mark.soak
def test_the_devices_of_one_card_share_a_system_image_guid_and_keep_their_port_guids(lab, node1):
    imitate(lab, node1, profile=" MLX5\n")
    files = ("node_guid", "sys_image_guid", "ports/1/gids/0", "ports/1/lid")
    assert [[node1.read(f"{DEVICES}/{name}/{file}") for file in files] for name in sorted(node1.listdir(DEVICES))] == [
        ["5254:0000:0001:0000", "5254:0000:0001:0000", "fe80:0000:0000:0000:5254:0000:0001:0001", "0x1"],
        ["5254:0000:0001:0100", "5254:0000:0001:0000", "fe80:0000:0000:0000:5254:0000:0001:0002", "0xb"],
    ]


@pytest.mark.soak
def test_ionic_fails_only_the_destroy_calls_that_reach_its_firmware(lab, node1):
    imitate(lab, node1, profile="ionic")
    assert failing(node1, ["device"]) == []
    # Each end is made with five calls, and destroyed with five of which three count.
    node1.write(f"{PARAMETERS}/fail_verb", 2 * (5 + 3) + 1)
    node1.write(RUN, "device")
    assert node1.read(f"{PARAMETERS}/fail_verb") == "1"

    node1.write(f"{PARAMETERS}/fail_verb", 2 * 5 + 2)
    assert observe(node1, "destroy_spare_qp") == {"destroy_qp": REFUSED, "destroy_qp_again": 0}


@pytest.mark.soak
def test_opensm_manages_a_port_that_requires_a_grh(lab, node1, node2):
    assert observe(node1, "without_grh") == {"ah_without_grh": 0, "path_without_grh": 0}
    imitate(lab, node1, profile="mlx5", quirks="require_grh")
    assert observe(node1, "without_grh") == {"ah_without_grh": REFUSED, "path_without_grh": REFUSED}
    assert failing(node1, ["grh_at_both_ends"]) == []
    lab.fabric.wait_until_ready(node2)
    assert re.search(r"PortGuid:\.+0x5254000000010001", node2.run("smpquery -P 1 nodeinfo 1").output)


@pytest.mark.soak
def test_an_omni_path_mtu_and_a_zero_guid(lab, node1):
    imitate(lab, node1, quirks="opa_mtu, zero_guid")
    assert node1.read(f"{DEVICES}/softhca0/node_guid") == "0000:0000:0000:0000"
    assert observe(node1, "path_record") == {"path_mtu_code": 6}


@pytest.mark.soak
def test_the_adapter_moves_to_another_network_namespace(node1):
    node1.run("rdma system set netns exclusive; ip netns add other")
    try:
        node1.run("rdma dev set softhca0 netns other")
        assert node1.listdir(DEVICES) == []
        assert "softhca0/1 " in node1.run("ip netns exec other rdma link").output
    finally:
        node1.run("ip netns delete other")
        node1.wait_until(lambda: node1.listdir(DEVICES), "the adapter to return")
        node1.wait_until(lambda: not node1.run("rdma system set netns shared", check=False).status, "shared mode")
        node1.rmmod("ib_softhca")
