# SPDX-License-Identifier: GPL-2.0
"""The kernel's own IPoIB and NVMe over RDMA, on the software adapter."""

import re

import pytest
from situations import assert_no_qp_is_left, netem

from tandem_lab.waiting import in_parallel

pytestmark = pytest.mark.lab(fabric="ib", cables=2)

NVMET = "/sys/kernel/config/nvmet"
DISK = "/dev/nvme0n1"


def start_ipoib(lab, mode):
    def configure(node):
        node.run(f"""set -e; modprobe ib_ipoib; echo {mode} >/sys/class/net/ib0/mode
            ip address add 192.0.2.{node.number}/24 dev ib0; ip link set ib0 up""")
        node.wait_for("/sys/class/net/ib0/carrier", "1")

    in_parallel(configure, lab.nodes)


def stop_ipoib(node):
    # Unloading destroys IPoIB's CQs without waiting for the work item that destroys its connections.
    if node.exists("/sys/class/net/ib0") and node.read("/sys/class/net/ib0/mode") == "connected":
        node.run("ip link set ib0 down")
        assert_no_qp_is_left(node)
    node.rmmod("ib_ipoib")


@pytest.fixture
def ipoib(lab):
    yield lambda mode: start_ipoib(lab, mode)
    in_parallel(stop_ipoib, lab.nodes)


@pytest.fixture
def use_srq():
    """Parametrise this name to set that parameter of nvmet-rdma."""
    return 0


@pytest.fixture
def nvme(lab, node1, node2, ipoib, use_srq):
    """A RAM disk of node 2 is DISK on node 1."""
    ipoib("datagram")
    loading = node1.start("modprobe nvme-rdma")
    # use_srq is set only by loading, and an earlier test may have left the module.
    if "nvmet_rdma" in node2.loaded_modules():
        node2.rmmod("nvmet_rdma")
    node2.run(f"""set -e; modprobe brd rd_nr=1 rd_size=32768; modprobe nvmet-rdma use_srq={use_srq}; cd {NVMET}
        mkdir subsystems/ram subsystems/ram/namespaces/1 ports/1
        echo 1 >subsystems/ram/attr_allow_any_host
        echo 1 >subsystems/ram/attr_qid_max
        echo /dev/ram0 >subsystems/ram/namespaces/1/device_path
        echo 1 >subsystems/ram/namespaces/1/enable
        echo rdma >ports/1/addr_trtype
        echo ipv4 >ports/1/addr_adrfam
        echo 192.0.2.2 >ports/1/addr_traddr
        echo 4420 >ports/1/addr_trsvcid
        ln -s {NVMET}/subsystems/ram ports/1/subsystems/""")
    loading.wait()
    node1.run("nvme connect -t rdma -a 192.0.2.2 -s 4420 -n ram --queue-size 16 --keep-alive-tmo 120")
    node1.wait_until(lambda: node1.exists(DISK), DISK)
    assert ("[nvmet_rdma]" in node2.run("rdma resource show srq").output) == bool(use_srq)
    yield
    node1.kill_jobs()
    node1.run("nvme disconnect -n ram")
    node2.run(f"""set -e; cd {NVMET}; rm ports/1/subsystems/ram
        rmdir ports/1 subsystems/ram/namespaces/1 subsystems/ram; rmmod nvmet-rdma brd""")


def checksum(job):
    return re.search(r"^[0-9a-f]{32}", job.wait().output, re.MULTILINE)[0]


@pytest.mark.parametrize("mode", ["datagram", "connected"])
def test_ipoib_carries_a_file(node1, node2, ipoib, mode):
    ipoib(mode)
    receiver = node2.start("busybox nc -l -p 5000 -e md5sum")
    node2.wait_until(lambda: ":5000" in node2.run("ss -ltn").output, "nc to listen")
    expected = checksum(node1.start("head -c 2M /dev/urandom >/tmp/file; md5sum </tmp/file"))
    assert checksum(node1.start("busybox nc 192.0.2.2 5000 </tmp/file")) == expected
    receiver.wait()
    assert ("type RC" in node1.run("rdma resource show qp").output) == (mode == "connected")


def write_and_read_back(node, mebibytes, timeout=None):
    node.run(
        f"""set -e; head -c {mebibytes}M /dev/urandom >/tmp/file
        dd if=/tmp/file of={DISK} bs=4M oflag=direct
        dd if={DISK} bs=4M count={mebibytes // 4} iflag=direct | cmp - /tmp/file; rm /tmp/file""",
        timeout,
    )
    assert "error recovery" not in node.dmesg()


@pytest.mark.soak
@pytest.mark.linux_nvme_host
@pytest.mark.parametrize("use_srq", [0, 1])
def test_nvme_writes_and_reads_back_32_mib(node1, nvme):
    write_and_read_back(node1, 32)


@pytest.fixture
def quick_retransmission(lab, node2):
    """With opensm's default packet lifetime, each lost last packet costs two seconds."""
    lab.fabric.stop_manager(node2)
    node2.write("/tmp/opensm.conf", "subnet_timeout 15\n")
    lab.fabric.start_manager(node2, options="--config /tmp/opensm.conf")
    lab.fabric.wait_until_ready(node2)
    yield
    lab.fabric.stop_manager(node2)


@pytest.mark.parametrize(
    ("percent", "mebibytes", "use_srq"), [(1, 32, 1), pytest.param(5, 16, 0, marks=pytest.mark.soak)]
)
@pytest.mark.linux_nvme_host
def test_nvme_survives_packet_loss(lab, node1, quick_retransmission, nvme, percent, mebibytes):
    with netem(f"loss {percent}%", *lab.nodes):
        write_and_read_back(node1, mebibytes, timeout=600)
        for node in lab.nodes:
            assert int(re.search(r"dropped (\d+)", node.run("tc -s qdisc show dev eth0").output)[1]) > 40


@pytest.mark.debug_too
@pytest.mark.parametrize(
    ("unloaded", "use_srq"),
    [
        pytest.param(0, 0, id="host"),
        pytest.param(1, 0, id="target", marks=pytest.mark.soak),
        pytest.param(1, 1, id="target-srq", marks=pytest.mark.soak),
    ],
)
@pytest.mark.debug_soak
@pytest.mark.linux_nvme_host
def test_unloading_the_adapter_under_traffic(lab, node1, nvme, unloaded):
    node = lab.nodes[unloaded]
    node1.start(f"while dd if={DISK} of={DISK} bs=64k iflag=direct oflag=direct; do :; done")
    node1.start("busybox ping -q -i 0.05 -s 3000 192.0.2.2")
    node1.wait_until(lambda: int(node1.read("/sys/block/nvme0n1/stat").split()[4]) > 5, "some writes")
    node.rmmod("ib_softhca")
    assert node.listdir("/sys/class/infiniband") == []
    assert {"ib_ipoib", ("nvme_rdma", "nvmet_rdma")[unloaded]} <= set(node.loaded_modules())
