# SPDX-License-Identifier: GPL-2.0
"""Checks with several connections."""

import json
import re

import cables
import pytest
from channel import fails_with
from endpoint import LONG_TIMEOUT_MS, Endpoint, add_key
from situations import assert_no_qp_is_left, load_primary, load_secondary, wait_until_idle

two_cables = pytest.mark.lab(cables=2)
on_both_fabrics = pytest.mark.parametrize("fabric", ["roce", "ib"])


def each(primary, file):
    """One file of each of a primary's connections, in order."""
    numbers = sorted(primary.node.listdir(f"{primary.folder}/per_connection"), key=int)
    return [primary.read(f"per_connection/{number}/{file}") for number in numbers]


def each_stat(primary, name):
    return [int(value) for value in each(primary, f"stats/{name}")]


def ports(primary):
    return [
        f"{name}/{port}" for name, port in zip(each(primary, "path/device"), each(primary, "path/port"), strict=True)
    ]


def wait_for_traffic_on_each(primary):
    before = each_stat(primary, "tx_messages")
    primary.node.wait_until(
        lambda: all(now > then for now, then in zip(each_stat(primary, "tx_messages"), before, strict=True)),
        "traffic on each connection",
    )


def second_path(lab):
    return {"alt_peer": lab.fabric.address(lab.nodes[1], 1), "alt_device": lab.fabric.port(1)}


def on_two_paths(lab, **settings):
    return load_primary(lab, **second_path(lab), **settings)


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_each_mode_shares_count_out_and_reports_the_total(lab, node1, node2, each_fabric):
    secondary, primary = load_secondary(lab), load_primary(lab, connections=3, count=20, size=2000)
    primary.wait_for_pass()
    assert "pass: ping, 20 messages of 2000 bytes" in node1.dmesg()
    assert re.findall(r"connection (\d): (\d) messages", node1.dmesg()) == [("1", "7"), ("2", "7"), ("3", "6")]
    assert primary.stat("rtt_min_ns") == min(each_stat(primary, "rtt_min_ns")) > 0
    assert primary.stat("rtt_max_ns") == max(each_stat(primary, "rtt_max_ns"))
    for mode, counter in (("stream", "tx_messages"), ("read", "rx_messages"), ("write", "tx_messages")):
        primary.check(mode=mode)
        assert (primary.stat(counter), each_stat(primary, counter)) == (20, [7, 7, 6])
        assert primary.stat("elapsed_ns") == max(each_stat(primary, "elapsed_ns"))
        assert len(set(each(primary, "qp/qpn"))) == 3
    primary.check(count=2)
    assert each_stat(primary, "tx_messages") == [1, 1]
    wait_until_idle(secondary)
    assert [secondary.stat(name) for name in ("rx_messages", "errors")] == [62, 0]
    assert_no_qp_is_left(node1)


def test_they_run_at_once_on_vectors_of_their_own(lab, node1, node2):
    secondary, primary = load_secondary(lab), load_primary(lab, connections=2, count=0)
    primary.wait_for_state("connected")
    wait_for_traffic_on_each(primary)
    assert primary.read("adapter/vectors") == "2"
    theirs = [secondary.read(f"connections/{number}/adapter/vector") for number in secondary.connections()]
    assert sorted(each(primary, "adapter/vector")) == sorted(theirs) == ["0", "1"]
    primary.write("run", 0)
    primary.wait_for_pass(timeout=0)

    primary.start(count=10**12)
    primary.wait_for_state("connected")
    secondary.remove()
    assert re.match("connection [12] of 2: ", primary.wait_for_failure("disconnected"))
    assert primary.stat("errors") == 1
    assert_no_qp_is_left(node1)


def test_loopback_with_a_key_and_more_connections_than_may_be_unproven(node1):
    primary = Endpoint.create(node1, "many", role="loopback", connections=18, count=18, key=add_key(node1))
    primary.wait_for_pass()
    assert each_stat(primary, "rx_messages") == [1] * 18
    assert Endpoint(node1, "many-secondary").stat("errors") == 0
    assert len(re.findall(r"connection \d+: 1 messages", node1.dmesg())) == 18

    for setting, value in (("mode", "channel"), ("connect", "manual")):
        primary.configure(**{"enable": 0, "mode": "ping", setting: value})
        with fails_with("EINVAL"):
            primary.configure(enable=1)
        assert f"connections: must be 1 with {setting}={value}" in node1.dmesg()


@pytest.mark.soak
def test_the_command_shows_the_total_and_each_connection(lab, node1):
    load_secondary(lab)
    command = f"/src/scripts/tandem check 192.0.2.2 --connections 2 --size 1k --timeout {LONG_TIMEOUT_MS // 1000}"
    for step in json.loads(node1.run(f"{command} --count 11 --json").output)["steps"]:
        assert (step["messages"], [each["messages"] for each in step["connections"]]) == (11, [6, 5])
        assert step["elapsed_ns"] == max(each["elapsed_ns"] for each in step["connections"])
        assert [bool(each["rtt_ns"]) for each in step["connections"]] == [step["mode"] == "ping"] * 2
    output = node1.run(f"{command} --mode read --depth 1000 --seconds 0.01").output
    assert re.findall(r"^  #(\d) .* rxe0/1 to 192.0.2.2, vector \d$", output, re.M) == ["1", "2"]
    assert "depth 1000 was lowered to 64" in output


@pytest.mark.soak
def test_a_check_that_does_not_fit_the_secondary_fails_and_holds_nothing(lab, node1):
    secondary = load_secondary(lab)
    # Connections for `read` take little memory.
    settings = {"role": "primary", "peer": "192.0.2.2", "mode": "read", "size": 0, "depth": 1, "count": 0}
    most = Endpoint.create(node1, "most", connections=64, **settings | {"count": 640})
    most.wait_for_pass()
    assert each_stat(most, "rx_messages") == [10] * 64
    wait_until_idle(secondary)
    for number in range(4):
        Endpoint.create(node1, f"p{number}", connections=63, **settings).wait_for_state("connected", timeout=300)
    most.start()
    assert re.match("connection 5 of 64: .*limit of 256 connections", most.wait_for_failure("rejected", timeout=300))
    secondary.node.wait_until(lambda: len(secondary.connections()) == 252, "its four connections to go")


@pytest.mark.lab(fabric="ib", cables=2)
def test_both_paths_carry_connections_and_each_is_the_others_alternate(lab):
    load_secondary(lab)
    primary = on_two_paths(lab, connections=4, count=0)
    primary.wait_for_state("connected")
    assert each(primary, "path/port") == ["1", "2", "1", "2"]
    primary.node.wait_until(lambda: set(each(primary, "qp/path_mig_state")) == {"armed"}, "all to be armed")
    lab.cables[0].pull()
    primary.node.wait_until(lambda: each(primary, "path/port") == ["2"] * 4, "the migrations")
    wait_for_traffic_on_each(primary)
    primary.write("run", 0)
    primary.wait_for_pass()
    assert each_stat(primary, "migrations") == [1, 0, 1, 0]


@two_cables
@pytest.mark.soak
@pytest.mark.parametrize("down", [0, 1])
def test_on_roce_a_path_that_is_down_is_left_out_and_one_that_fails_fails_the_check(lab, node1, down):
    load_secondary(lab)
    primary = on_two_paths(lab, connections=4, count=0, ack_timeout=16)
    primary.wait_for_state("connected")
    assert ports(primary) == ["rxe0/1", "rxe1/1"] * 2
    lab.cables[down].pull()
    assert primary.wait_for_result() == "fail"
    assert re.match(f"connection [{down + 1}{down + 3}] of 4: ", primary.read("last_error"))

    primary.check(count=40)
    assert ports(primary) == [lab.fabric.port(1 - down)] * 4
    assert f"connection 2 cannot reach {('peer', 'alt_peer')[down]}; it and the rest use" in node1.dmesg()


@two_cables
@on_both_fabrics
@pytest.mark.soak
@pytest.mark.stock_only
def test_two_cables_carry_twice_as_much_as_one(lab, node1, node2):
    bits_per_second, size, seconds = 8_000_000, 16 << 10, 3
    count = seconds * bits_per_second // 8 // size

    def rate(mode, paths):
        settings = {"peer": lab.fabric.address(node2), "device": lab.fabric.port()}
        settings |= second_path(lab) if paths == 2 else {}
        primary = Endpoint.create(
            node1, "rate", role="primary", connections=2, mode=mode, size=size, count=paths * count, **settings
        )
        primary.wait_for_pass()
        assert len(set(ports(primary))) == paths
        measured = paths * count * size * 8e9 / primary.stat("elapsed_ns")
        primary.remove()
        return measured

    with cables.limited(lab, bits_per_second):
        secondary = load_secondary(lab)
        for mode in ("stream", "read", "write"):
            one, two = rate(mode, paths=1), rate(mode, paths=2)
            print(f"{mode}: {one / 1e6:.2f} Mbit/s on one cable, {two / 1e6:.2f} on two: {two / one:.2f} times")
            assert 0.7 * bits_per_second < one < bits_per_second, "the cable is not the limit"
            assert two >= 1.8 * one
        wait_until_idle(secondary)
