# SPDX-License-Identifier: GPL-2.0
"""Checks that pass, and what an operator sees of them."""

import re
import subprocess
from ipaddress import IPv6Address
from pathlib import Path

import pytest
from channel import MIB, fails_with
from endpoint import Endpoint
from situations import INFINIBAND, ROCE, load_primary, load_secondary, wait_until_idle

FRAME_PAYLOAD = 32728
# Around the record alignment, inline data, both fabrics' MTUs, one and two frames, and the limit.
EDGES = [8, 128 - 32, 1024 - 32, 4096 - 32, FRAME_PAYLOAD, 2 * FRAME_PAYLOAD]
SIZES = [0, *(edge + step for edge in EDGES for step in (0, 1)), MIB]
TRAFFIC = ("tx_messages", "tx_bytes", "rx_messages", "rx_bytes")
TRACING = "/sys/kernel/tracing"
DEFAULTS = {
    **dict.fromkeys(["role", "peer", "allow", "device", "pkey", "sl", "tos", "ack_timeout"], ""),
    "service": "7470",
    "mode": "ping",
    "count": "1000",
    "size": "64",
    "depth": "64",
    "connections": "1",
    "connect_timeout_ms": "0",
    "peer_timeout_ms": "5000",
    "retry_count": "6",
    "rnr_retry": "7",
}


def pair(lab, secondary=None, **settings):
    listener = load_secondary(lab, **secondary or {})
    return load_primary(lab, **settings), listener


def traffic(endpoint):
    return [endpoint.stat(name) for name in TRAFFIC]


def in_order(log, *steps):
    return re.search(".*".join(steps), log, re.DOTALL)


def run_sizes(primary, secondary, sizes):
    primary.wait_for_pass()
    wait_until_idle(secondary)
    expected = traffic(secondary)
    for size in sizes:
        for mode in ("ping", "stream"):
            count = 1 if size > 100_000 else 2 if mode == "ping" or size > 1000 else 40
            primary.check(mode=mode, count=count, size=size)
            out, back = [count, count * size], [count, count * size] if mode == "ping" else [0, 0]
            assert traffic(primary) == out + back, (mode, size)
            expected = [total + more for total, more in zip(expected, back + out, strict=True)]
    wait_until_idle(secondary)
    assert (traffic(secondary), secondary.stat("errors")) == (expected, 0)


def test_every_boundary_size(lab, each_fabric):
    run_sizes(*pair(lab), SIZES)


@pytest.mark.soak
def test_many_more_sizes(lab, each_fabric):
    run_sizes(*pair(lab), [*range(130), *(edge - 1 for edge in EDGES), *range(1000, MIB, 49_999), MIB - 1])


@pytest.mark.debug_only
@pytest.mark.parametrize("fabric", [ROCE, INFINIBAND])
@pytest.mark.debug_soak
def test_a_few_sizes(lab):
    run_sizes(*pair(lab), [0, 9, FRAME_PAYLOAD + 1])


def test_a_stream_at_each_depth(lab, each_fabric):
    primary, _ = pair(lab)
    primary.wait_for_pass()
    for depth in (1, 2, 1024):
        primary.check(mode="stream", count=5000, size=64, depth=depth)
        assert traffic(primary) == [5000, 320_000, 0, 0]


def test_loopback(node1, each_fabric):
    primary, secondary = Endpoint.load(node1, role="loopback", count=10), Endpoint(node1, "tandem1")
    run_sizes(primary, secondary, [100, 100_000])
    assert primary.read("path/sgid") == primary.read("path/dgid")
    assert secondary.read("state") == "listening"


def test_several_primaries_share_a_secondary(lab, node1, node2, each_fabric):
    secondary = Endpoint.load(node2, role="secondary")
    sizes = [10, 200, 3000]
    primaries = [
        Endpoint.create(node1, f"p{size}", role="primary", peer=lab.fabric.address(node2), count=0, size=size)
        for size in sizes
    ]
    for primary in primaries:
        primary.wait_for_traffic()
    node2.wait_until(lambda: len(secondary.connections()) == 3, "three connections")
    by_qp = {secondary.read(f"connections/{number}/qp/dest_qpn"): number for number in secondary.connections()}
    for primary in primaries:
        number = by_qp[primary.read("qp/qpn")]
        assert secondary.read(f"connections/{number}/path/dgid") == primary.read("path/sgid")
        assert int(secondary.read(f"connections/{number}/stats/rx_messages")) > 0
        primary.write("run", 0)
        assert primary.read("result") == "pass"
        node2.wait_until(lambda number=number: number not in secondary.connections(), "that connection to go")
    answered = sum(primary.stat("rx_bytes") for primary in primaries)
    assert answered <= secondary.stat("rx_bytes") <= answered + sum(sizes)
    assert secondary.stat("errors") == 0


def test_dmesg_shows_each_step(lab, node1, node2, each_fabric):
    primary, secondary = pair(lab)
    primary.wait_for_pass()
    node2.wait_for_log("closed after 10 messages")
    device, _ = lab.fabric.device()
    path = "path over eth0" if device == "rxe0" else "SA path record: [^\n]*LID 0x1 -> 0x2"
    steps = [f"client ib_tandem: added {device}", "role=primary", f"port {device}/1 is active", "GID", path]
    steps += ["PD", "CQ", "QP", "REQ sent", "REP from tandem0", "RTU sent", "pass: ping, 10 messages of 64 bytes"]
    assert in_order(node1.dmesg(), *steps)
    steps = ["role=secondary", f"listening on {device}", "REQ from tandem0", "PD", "CQ", "QP", "REP sent", "RTU"]
    assert in_order(node2.dmesg(), *steps)
    assert (primary.read("state"), secondary.read("state")) == ("closed", "listening")


def test_path_and_qp_show_the_connection(lab, node1, each_fabric):
    ours = {"ack_timeout": 19, "retry_count": 3, "rnr_retry": 2, "sl": 5}
    primary, secondary = pair(lab, {"ack_timeout": 20, "retry_count": 4, "rnr_retry": 5}, count=0, **ours)
    secondary.wait_for_traffic()
    primary.wait_for_state("connected")
    device, _ = lab.fabric.device()
    if device == "rxe0":
        gids, lids, mtu = [IPv6Address(f"::ffff:c000:20{number}") for number in (1, 2)], ["0x0", "0x0"], "1024"
    else:
        gids, lids, mtu = [lab.fabric.gid(number) for number in (1, 2)], ["0x1", "0x2"], "4096"
    for endpoint, (near, far) in ((primary, (0, 1)), (secondary, (1, 0))):
        path = endpoint.files("path")
        assert [IPv6Address(path.pop(name)) for name in ("sgid", "dgid")] == [gids[near], gids[far]]
        assert path.pop("netdev") == ("eth0" if device == "rxe0" else "")
        assert path == dict(device=device, port="1", slid=lids[near], dlid=lids[far], pkey="0xffff", mtu=mtu)
    gid_table = f"/sys/class/infiniband/{device}/ports/1/gids"
    assert primary.read("path/sgid") == node1.read(f"{gid_table}/{primary.read('qp/sgid_index') or 0}")

    near, far = primary.files("qp"), secondary.files("qp")
    assert (near["qpn"], near["dest_qpn"]) == (far["dest_qpn"], far["qpn"])
    # The CM applies each end's rnr_retry to the peer's QP.
    names = ["state", "path_mtu", "ack_timeout", "retry_count", "rnr_retry", "sl"]
    level = "0" if device == "rxe0" else "5"  # Soft-RoCE does not store the service level.
    assert [near[name] for name in names] == ["RTS", mtu, "19", "3", "5", level]
    assert [far[name] for name in names] == ["RTS", mtu, "20", "4", "2", level]
    assert near["ack_timeout_us"] == "2147484"
    asked = primary.files("requested")
    assert [asked[name] for name in [*names, "qpn"]] == ["RTS", mtu, "19", "3", "5", "5", near["qpn"]]
    assert asked["sq_psn"] == secondary.read("requested/rq_psn")
    assert primary.read("adapter/driver") == ("rxe" if device == "rxe0" else "other")
    primary.write("run", 0)
    assert (primary.read("qp/qpn"), primary.files("requested")) == (near["qpn"], asked)


def test_each_spelling_of_an_ip_peer_and_a_device(lab, node1, node2):
    Endpoint.load(node2, role="secondary", device="eth0")
    primary = Endpoint.create(node1, "spelt", enable=False, role="primary", count=3, size="40k")
    link_local = re.search(r"fe80::[\w:]+", node2.run(["ip", "-6", "address", "show", "eth0"]).output)[0]
    for peer, device, gid in [
        ("2001:db8::2", "", "2001:db8::2"),
        ("2001:0DB8:0000:0000:0000:0000:0000:0002", "rxe0", "2001:db8::2"),
        (link_local, "rxe0/1", link_local),
        ("::ffff:192.0.2.2", "rxe0:1", "::ffff:192.0.2.2"),
        (" 192.0.2.2 ", "eth0", "::ffff:192.0.2.2"),
    ]:
        primary.configure(enable=0, peer=peer, device=device)
        primary.configure(enable=1)
        primary.wait_for_pass()
        assert IPv6Address(primary.read("path/dgid")) == IPv6Address(gid)


@pytest.mark.parametrize("larger", [1, 2])
def test_unequal_mtus_settle_on_the_smaller(lab, larger):
    node = lab.nodes[larger - 1]
    primary, secondary = pair(lab)
    primary.wait_for_pass()
    node.run("ip link set eth0 mtu 4200")
    try:
        primary.check(size="64k")
        assert primary.read("path/mtu") == secondary.read("path/mtu") == "1024"
        assert ("the peer's port carries MTU 1024" in primary.node.dmesg()) == (larger == 1)
    finally:
        node.run("ip link set eth0 mtu 1500")


def test_the_source_address_is_chosen_afresh(lab, node1):
    primary, _ = pair(lab)
    primary.wait_for_pass()
    node1.run("ip address delete 192.0.2.1/24 dev eth0 && ip address add 192.0.2.9/24 dev eth0")
    try:
        primary.check()
        assert IPv6Address(primary.read("path/sgid")) == IPv6Address("::ffff:192.0.2.9")
    finally:
        node1.run("ip address delete 192.0.2.9/24 dev eth0")


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_run_starts_and_stops_checks(lab, node1):
    primary, secondary = pair(lab, count=0)
    primary.wait_for_traffic()
    assert [primary.read(name) for name in ("result", "run")] == ["running", "1"]
    for name, value in {"mode": "stream", "count": 1, "size": 1, "depth": 1, "run": 1}.items():
        with fails_with("EBUSY"):
            primary.write(name, value)
    primary.write("run", 0)
    assert [primary.read(name) for name in ("result", "run", "state")] == ["pass", "0", "closed"]

    for name, value in [("mode", "pong"), ("mode", "channel"), ("size", "2M"), ("depth", 0), ("run", "maybe")]:
        with fails_with("EINVAL"):
            primary.write(name, value)
        assert f"{name}={value}: " in node1.dmesg()
    with fails_with("EINVAL"):
        secondary.write("run", 1)
    assert [primary.read(name) for name in ("mode", "size", "depth")] == ["ping", "64", "64"]

    primary.start(count=10**12, size="1k")
    assert primary.read("result") == "running"
    primary.wait_for_traffic()
    primary.write("run", 0)
    primary.wait_for_failure("stopped", timeout=0)
    primary.check(count=5)
    assert (traffic(primary), primary.stat("errors"), primary.read("error_code")) == ([5, 5120, 5, 5120], 0, "none")


def test_state_and_result_wake_poll(lab, node1, node2):
    primary = Endpoint.load(node1, role="primary", peer=lab.fabric.address(node2), count=0)
    primary.wait_for_error("no_listener")
    sleeper = """if True:
        import select, sys
        for path in sys.argv[1:]:
            file = open(path, "rb", buffering=0)
            print("asleep on", file.read().decode().strip(), flush=True)
            poll = select.poll()
            poll.register(file, select.POLLPRI)
            poll.poll()
    """
    job = node1.start(["python3", "-ISc", sleeper, f"{primary.folder}/state", f"{primary.folder}/result"])
    node1.wait_until(lambda: job.output == "asleep on connecting\n", "a sleeper on state")
    Endpoint.load(node2, role="secondary")
    node1.wait_until(lambda: "asleep on running\n" in job.output, "a sleeper on result")
    primary.wait_for_traffic()
    assert job.running
    primary.write("run", 0)
    job.wait()


def test_the_times_add_up(lab):
    primary, _ = pair(lab, count=200)
    primary.wait_for_pass()
    stats = primary.stats()
    low, median, high, most = (stats[f"rtt_{name}_ns"] for name in ("min", "p50", "p99", "max"))
    assert 0 < low <= median <= high <= most
    assert max(199 * low + most, 98 * median) <= stats["elapsed_ns"] <= 201 * most + 10**9
    assert stats["credit_stalls"] == stats["errors"] == stats["reconnects"] == 0
    assert primary.stats() == stats

    # A message of 33 frames outruns a window of 20.
    primary.check(mode="stream", count=1, size="1M", depth=20)
    assert primary.stat("credit_stalls") > 0
    assert primary.stat("rtt_max_ns") == 0


def traced(primary, **settings):
    node = primary.node
    primary.wait_for_pass()
    node.write(f"{TRACING}/trace", "\n")
    node.write(f"{TRACING}/events/tandem/enable", 1)
    try:
        primary.check(**settings)
    finally:
        node.write(f"{TRACING}/events/tandem/enable", 0)
    return node.read(f"{TRACING}/trace")


def test_tracepoints_show_states_and_frames(lab):
    primary, _ = pair(lab)
    trace, qpn = traced(primary, count=3, size=16), int(primary.read("qp/qpn"), 0)
    assert re.findall(r"tandem_state: endpoint=tandem0 state=(\w+)", trace) == ["connecting", "connected", "closed"]
    frames = re.findall(rf"tandem_frame_(\w+): qpn={qpn:#x} len=48 .* sequence=(\d)", trace)
    assert frames == [(way, number) for number in "012" for way in ("sent", "received")]


def test_small_messages_share_frames(lab):
    primary, _ = pair(lab)
    trace = traced(primary, mode="stream", count=1000, size=64)
    # A frame holds 454 records of 72 bytes, and the start of another.
    assert re.findall(r"tandem_frame_sent: .* sequence=(\d+)", trace) == ["0", "454", "909"]


def test_parameters_are_described_and_shown(node1, modules):
    lines = subprocess.check_output(["modinfo", "-F", "parm", modules / "ib_tandem.ko"], text=True).splitlines()
    described = dict(line.split(":", 1) for line in lines)
    folder = "/sys/module/ib_tandem/parameters"
    node1.insmod("ib_tandem")
    assert "no role given" in node1.dmesg()
    assert node1.listdir("/sys/class/tandem") == []
    assert node1.listdir(folder) == sorted(described)
    for name, default in DEFAULTS.items():
        assert node1.read(f"{folder}/{name}") == default
        assert not default or f"(default {default})" in described[name]

    node1.rmmod("ib_tandem")
    Endpoint.load(node1, role="Loopback", size="1k", count=1).wait_for_pass()
    assert node1.read(f"{folder}/size") == "1k"
    assert re.search("role=loopback .*size=1024 ", node1.dmesg())


def described_files():
    """Each file in the ABI, with its directory's name. A directory's entry lists its files in a table."""
    abi = "".join(entry.read_text() for entry in Path(__file__).parents[2].glob("Documentation/ABI/*/*"))
    for what, text in re.findall(r"^What:\s+(\S+)$(.*?)(?=^What:|\Z)", abi, re.M | re.S):
        paths = [what + name for name in re.findall(r"^\t\t(\w+)  ", text, re.M)] if what.endswith("/") else [what]
        yield from (Path(path).parts[-2:] for path in paths)


def test_the_abi_describes_every_file(lab, node2):
    secondary = load_secondary(lab, mode="channel")
    found = node2.run(f"find {secondary.folder}/ /sys/module/ib_tandem/parameters -name power -prune -o -type f -print")
    files = {Path(file.replace(secondary.folder, "<endpoint>")).parts[-2:] for file in found.output.split()}
    described = set(described_files())
    qp = [prefix + name for folder, name in described if folder == "qp" for prefix in ("", "alt_")]
    implied = {(folder, name) for folder in ("qp", "requested") for name in qp}
    assert {("parameters", "role"), ("<endpoint>", "state"), ("qp", "qpn")} <= files
    assert files - described - implied == {("<endpoint>", "uevent"), ("<endpoint>", "dev")}
