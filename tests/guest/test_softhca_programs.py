# SPDX-License-Identifier: GPL-2.0
"""Debian's unmodified RDMA programs, and path migration on plain libibverbs, on the software adapter."""

import re

import pytest
from c_programs import install

pytestmark = [pytest.mark.lab(fabric="ib", cables=2), pytest.mark.usefixtures("user_verbs")]

SERVER = "192.0.2.2"
PERFTESTS = [f"ib_{verb}_{kind}" for verb in ("send", "write", "read", "atomic") for kind in ("lat", "bw")]


def is_listening(node, command):
    if command.startswith("rping") or " -R" in command:
        return "LISTEN" in node.run(["rdma", "resource", "show", "cm_id"]).output
    # 18515 is the port of all these programs.
    return any(re.search(r":4853 0+:0000 0A", node.read(f"/proc/net/{table}")) for table in ("tcp", "tcp6"))


def run_pair(lab, command, server_options="", client_options=SERVER):
    """Both ends must succeed. Returns the client's output."""
    node1, node2 = lab.nodes
    server = node2.start(f"{command} {server_options}".split())
    node2.wait_until(lambda: not server.running or is_listening(node2, command), f"{command} to listen")
    client = node1.run(f"{command} {client_options}".split())
    server.wait()
    assert "invalid data" not in client.output + server.output
    return client.output


def run_pingpong(lab, command):
    assert "50 iters in" in run_pair(lab, f"{command} -n 50")


def run_perftest(lab, command):
    # Without -F they give up if they cannot measure the CPU's frequency, as on a busy host.
    output = run_pair(lab, f"{command} -F -n 20")
    assert re.search(r"^ \d+ +20 ", output, re.MULTILINE), output


def test_ibv_devinfo_shows_what_opensm_assigned(node1):
    shown = re.findall(r"(\w+):\s+(\S+)", node1.run(["ibv_devinfo", "--ib-port=2", "--verbose"]).output)
    expected = {"hca_id": "softhca0", "state": "PORT_ACTIVE", "port_lid": "11", "sm_lid": "12"}
    assert set((expected | {"link_layer": "InfiniBand", "atomic_cap": "ATOMIC_HCA"}).items()) <= set(shown)


def test_a_program_of_each_kind_runs_between_the_nodes(lab, ip_network):
    for command in ("ibv_rc_pingpong -c -e", "ibv_ud_pingpong -c", "ibv_srq_pingpong -c -e"):
        run_pingpong(lab, command)
    run_perftest(lab, "ib_atomic_bw -R")
    assert run_pair(lab, f"rping -V -v -C 5 -a {SERVER}", "-s", "-c").count("ping data") == 5


@pytest.mark.soak
@pytest.mark.debug_too
@pytest.mark.parametrize("options", ["-c", "-c -e -g 0", "-c -i 2 -s 1"])
@pytest.mark.parametrize("transport", ["rc", "ud", "srq"])
def test_pingpong(lab, ip_network, transport, options):
    run_pingpong(lab, f"ibv_{transport}_pingpong {options}")


@pytest.mark.soak
@pytest.mark.parametrize(
    "command",
    [
        *(f"{program}{option}" for program in PERFTESTS for option in ("", " -R")),
        "ib_send_lat -c UD",
        "ib_send_lat -I 200 -s 200",
        "ib_send_bw -e --use-srq",
        "ib_atomic_lat -A CMP_AND_SWAP",
    ],
)
def test_perftest(lab, ip_network, command):
    run_perftest(lab, command)


def test_loading_and_unloading_soft_roce_leaves_a_running_program_alone(node1):
    watcher = node1.start(["stdbuf", "-oL", "ibv_asyncwatch", "-d", "softhca0"])
    node1.wait_until(lambda: "async event FD" in watcher.output, "the device to be opened")
    node1.run("set -e; modprobe rdma_rxe; rdma link add rxe0 type rxe netdev eth1; rmmod rdma_rxe")
    assert node1.listdir("/sys/class/infiniband") == ["softhca0"]
    assert "PORT_ACTIVE" in node1.run(["ibv_devinfo"]).output
    assert watcher.running and "FATAL" not in watcher.output


@pytest.mark.soak
def test_a_profile_hides_the_adapter_from_its_drivers_provider(lab, node1):
    lab.fabric.imitate(node1, profile="mlx5")
    assert "No IB devices found" in node1.run(["ibv_devinfo"], check=False).output


@pytest.mark.soak
@pytest.mark.lab(strict_dma=True, cables=1)
def test_programs_need_no_syncs_under_strict_dma(lab, ip_network):
    run_pingpong(lab, "ibv_rc_pingpong -c -s 100000")
    assert run_pair(lab, f"rping -V -v -C 5 -a {SERVER}", "-s", "-c").count("ping data") == 5


@pytest.mark.parametrize("fault", ["pull", pytest.param("drop_packets", marks=pytest.mark.soak)])
def test_a_program_on_libibverbs_sees_its_path_migrate(lab, fault):
    program, ends = install(lab, "path_migration", "ibverbs"), {}
    for node in lab.nodes:
        lids = " ".join(str(lab.fabric.lid(3 - node.number, cable)) for cable in (0, 1))
        ends[node] = node.start(f"rm -f /tmp/input; mkfifo /tmp/input; exec {program} {lids} <>/tmp/input")

    def expect(pattern):
        def found(job):
            assert job.running, job.output
            return re.search(pattern, job.output)

        return [node.wait_until(lambda job=job: found(job), pattern) for node, job in ends.items()]

    def answer(*lines):
        for node, line in zip(lab.nodes, lines, strict=True):
            node.write("/tmp/input", f"{line}\n")

    answer(*(match[1] for match in reversed(expect(r"QP (\d+)\n"))))
    expect("ready")
    answer("", "")
    expect("armed")
    assert not any("PATH_MIG" in job.output for job in ends.values())
    getattr(lab.cables[0], fault)()
    expect("done")
    assert [match[1] for match in expect(r"IBV_EVENT_PATH_MIG: now (.*)")] == ["port 2 to LID 12", "port 2 to LID 11"]
    answer("", "")
    for job in ends.values():
        job.wait()
