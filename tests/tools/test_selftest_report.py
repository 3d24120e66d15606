# SPDX-License-Identifier: GPL-2.0
"""`tandem selftest` on a made-up machine, with a stand-in for the module's endpoint and for the clock."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from test_doctor import HEALTHY, PORT, make

from tandem_cli import check, edges, hosts, kernel, kernel_log, keys, main, selftest, tos
from tandem_cli.kernel_log import Line
from tandem_cli.report import CannotRun, Fault, Interrupted

RUST = Path(__file__).parents[2] / "rust"
DEVICE = PORT.removesuffix("/ports/1")
ADAPTER = {f"{DEVICE}/fw_ver": "28.39.1002", f"{DEVICE}/board_id": "MT_0000000838"}
ADAPTER |= {f"{DEVICE}/device/driver": "-> ../drivers/mlx5_core"}
MORE_PORTS = {name.replace("mlx5_0", "mlx5_1"): text for name, text in HEALTHY.items()}
MORE_PORTS |= {f"{DEVICE}/ports/2/state": "1: DOWN", f"{DEVICE}/ports/2/phys_state": "3: Disabled"}
SIZES = {mode: edges.sizes(mode, 4096) for mode in edges.MODES}


class World:
    """Stands in for the Bench, its endpoint and the kernel's log. A test replaces `behave`."""

    name = "tandem-check-1"
    is_readable = True

    def __init__(self):
        self.endpoint, self.settings, self.exists = self, {}, False
        self.is_enabled = self.has_connected = False
        self.now, self.trials, self.lines = 0, [], []

    def behave(self, peer, mode, size):
        pass

    def run(self, peer, mode, size):
        self.trials.append((peer or self.settings["device"], mode, size))
        self.is_enabled, self.has_connected = True, True
        self.behave(peer, mode, size)

    def fail(self, code, text="it broke", seconds=0):
        self.now, self.has_connected = self.now + seconds, code not in (*selftest.UNREACHABLE, "rejected")
        raise Fault(code, text)

    def read(self, folder):
        device = self.settings["device"].partition("/")[0] or "mlx5_0"
        path = {"device": device, "port": "1", "netdev": "eth0", "mtu": "1024"}
        return {"path": path, "adapter": {"queue_depth": "32768"}}[folder]

    def ends(self):
        return {"primary": {"qp": {"state": "ERR", "max_inline_data": "128"}, "requested": {"max_inline_data": "96"}}}

    def new_lines(self):
        lines, self.lines = self.lines, []
        return lines

    def disable(self):
        self.is_enabled = False

    def configure(self, **settings):
        self.settings |= settings

    def create(self):
        self.exists = True

    def remove(self):
        self.exists = False

    def close(self):
        pass


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World()

    def tandem(arguments="", changes=ADAPTER):
        monkeypatch.setattr(selftest, "Machine", lambda: make(tmp_path, changes))
        report = main.execute(main.parser().parse_args(["selftest", *arguments.split()]))
        assert not world.exists
        return SimpleNamespace(
            status=report.status, text="\n".join(report.lines), **json.loads(json.dumps(report.data))
        )

    world.tandem = tandem
    for name in ("Bench", "KernelLog"):
        monkeypatch.setattr(selftest, name, lambda *_: world)
    monkeypatch.setattr(selftest, "time", SimpleNamespace(monotonic=lambda: world.now))
    monkeypatch.setattr(selftest.os, "sysconf", lambda _: 4096)
    monkeypatch.setattr(kernel, "prepare_configfs", lambda: None)
    monkeypatch.setattr(check, "remove_abandoned", lambda: None)
    monkeypatch.setattr(hosts, "addresses", lambda peer, _: peer.split("+"))
    monkeypatch.setattr(tos, "apply", lambda *_: tos.Choice())
    monkeypatch.setattr(keys, "install", lambda name, secret: {"key": f"tandem:{name}"} if secret else {})
    return world


def rows(report):
    return {(target["name"], row["mode"]): row for target in report.targets for row in target["modes"]}


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("protocol/wire/frame.rs", "MAX_FRAME", edges.FRAME),
        ("protocol/wire/layout.rs", "MAX_PIECE", edges.LARGEST_TRANSFER),
        ("tandem/channel/user.rs", "PIECE", edges.CHANNEL_PIECE),
        ("tandem/connection/carrying.rs", "LONG", edges.CHANNEL_LONG),
        ("protocol/wire/seal.rs", "SEAL", edges.SEAL),
        ("protocol/wire.rs", "MAX_MESSAGE", edges.LARGEST_SIZE),
    ],
)
def test_the_edges_are_the_modules(file, name, value):
    number, shift = re.search(rf"const {name}: usize = (\d+)(?: << (\d+))?;", (RUST / file).read_text()).groups("0")
    assert int(number) << int(shift) == value


def test_each_inline_size_of_the_library_is_an_edge():
    asked = set(map(int, re.findall(r"inline_size: (\d+)", (RUST / "rdma/device/driver.rs").read_text())))
    assert {96, 128} <= asked - {0} <= set(edges.INLINE_LIMITS)


def test_the_sizes_lie_on_both_sides_of_each_edge():
    # A ping of 56 bytes makes a frame of 96, and one of 32728 fills a frame.
    assert {0, 1, 56, 57, 984, 985, 32728, 32729, 1 << 20} <= set(SIZES["ping"])
    assert {0, 4096, 4097, 131072, 131073} <= set(SIZES["read"])
    assert (SIZES["channel"][0], SIZES["channel"][-1]) == (1, 1 << 20)
    assert {16384, 16385} <= set(edges.sizes("write", 16384)) - set(SIZES["write"])


def test_loopback_covers_each_usable_port(world):
    report = world.tandem("", ADAPTER | MORE_PORTS)
    ports = ("mlx5_0/1", "mlx5_1/1")
    assert world.trials == [(port, mode, size) for port in ports for mode in SIZES for size in SIZES[mode]]
    assert (report.status, report.counts) == (0, {"passed": len(world.trials), "failed": 0, "not_run": 0})
    for fact in ("7.3.4", "mlx5_core", "28.39.1002", "MT_0000000838", "queue_depth=32768", "mlx5_0/2: down (Disabled)"):
        assert fact in report.text


@pytest.mark.parametrize(
    ("device", "used", "status"),
    [("mlx5_1", ["mlx5_1/1"], 0), ("mlx5_0:1", ["mlx5_0/1"], 0), ("eth0", ["eth0"], 0), ("mlx5_0/2", [], 1)],
)
def test_device_narrows_the_loopback(world, device, used, status):
    assert world.tandem(f"--device {device} --mode ping --size 1", MORE_PORTS).status == status
    assert [port for port, _, _ in world.trials] == used


def test_a_peers_channel_is_left_alone_and_is_no_pass(world):
    report = world.tandem("node2", MORE_PORTS)
    assert {port for port, mode, _ in world.trials if mode == "channel"} == {"mlx5_0/1"}
    channel = rows(report)["node2", "channel"]
    assert (report.status, channel["passed"], channel["not_run"]) == (0, [], SIZES["channel"])
    assert report.counts["passed"] == len(world.trials)
    assert "node2: channel: a peer sends nothing back" in report.text


def test_it_goes_on_after_failures_and_shows_each_kind_once(world):
    def behave(peer, mode, size):
        if mode in ("ping", "stream") and 56 < size <= 88:
            world.lines += [Line(3, 1.0, "mlx5_core: bad WQE"), Line(4, 1.0, "firewall: dropped a private packet")]
            world.lines += [Line(4, 1.0, "ib_tandem: payroll: no_path"), Line(6, 1.0, f"ib_tandem: {world.name}: REQ")]
            world.fail("verbs", f"posting {size + 40} bytes: EINVAL")
        if (mode, size) == ("read", 0):
            world.fail("transport")

    world.behave = behave
    report = world.tandem()
    assert (report.status, report.counts["failed"], report.counts["not_run"]) == (1, 7, 0)
    verbs, transport = report.failures
    assert (verbs["repeated"], transport["repeated"], len(verbs["cases"])) == ("verbs", None, 6)
    assert verbs["log"] == ["[1.000] mlx5_core: bad WQE", f"[1.000] ib_tandem: {world.name}: REQ"]
    for fact in ("stream of 57 87-88 bytes", "posting 97 bytes", "state=ERR", "requested: max_inline_data=96"):
        assert fact in report.text
    assert not re.search("private|payroll", report.text)


def test_a_failure_that_does_not_recur_is_still_a_failure(world):
    world.behave = lambda *_: len(world.trials) == 3 and world.fail("corrupt")
    report = world.tandem("--mode ping")
    assert (report.status, report.counts["failed"], report.failures[0]["repeated"]) == (1, 1, "pass")


@pytest.mark.parametrize("code", ["no_answer", "no_listener", "auth_failed", "verbs"])
def test_an_absent_peer_costs_one_timeout(world, code):
    def behave(peer, mode, size):
        if peer:
            world.now, world.has_connected = world.now + 10, False
            raise Fault(code, "nobody")

    world.behave = behave
    report = world.tandem("node2")
    assert (report.status, report.seconds, report.counts["failed"]) == (1, 10, 1)
    assert rows(report)["node2", "write"]["reason"] == f"there was no connection ({code})"
    assert report.ports["mlx5_0/1"]["limits"] == {"queue_depth": "32768"}


def test_each_address_of_a_host_is_tried(world):
    world.behave = lambda peer, *_: peer == "a" and world.fail("no_path")
    report = world.tandem("a+b --mode ping")
    assert (report.status, report.targets[0]["address"], report.failures) == (0, "b", [])


def test_slow_failures_or_a_refusal_end_only_their_mode(world):
    def behave(peer, mode, size):
        if mode == "ping" and size > 984:
            world.fail("peer_timeout", seconds=10)
        if mode == "read":
            world.fail("rejected")

    world.behave = behave
    found = rows(world.tandem("node2"))
    assert [found["node2", mode]["failed"] for mode in ("ping", "read")] == [[985, 1024], [0]]
    assert found["node2", "write"]["passed"] == SIZES["write"]


def test_the_time_limit_is_no_pass(world):
    world.behave = lambda *_: setattr(world, "now", world.now + 1)
    report = world.tandem("--time-limit 4.5")
    assert (report.status, report.result, report.counts["passed"]) == (1, "incomplete", 5)
    assert "the time limit of 4.5 s" in rows(report)["loopback mlx5_0/1", "channel"]["reason"]


def test_an_interruption_keeps_the_results_so_far(world):
    def behave(peer, mode, size):
        if mode == "stream":
            raise Interrupted("interrupted by SIGINT")

    world.behave = behave
    report = world.tandem()
    assert (report.status, report.error, report.counts["passed"]) == (2, "interrupted by SIGINT", len(SIZES["ping"]))


def test_a_module_that_does_not_load_still_gives_a_report(world, monkeypatch):
    def refuse():
        world.lines.append(Line(4, 2.0, "rust_rdma: Unknown symbol ib_cm_listen"))
        raise CannotRun("ib_tandem did not load")

    monkeypatch.setattr(kernel, "prepare_configfs", refuse)
    report = world.tandem()
    assert (report.status, report.result, report.counts["passed"]) == (2, "incomplete", 0)
    for fact in ("28.39.1002", "Unknown symbol ib_cm_listen", "error: ib_tandem did not load"):
        assert fact in report.text


def test_without_a_fit_port_it_cannot_run(world):
    report = world.tandem("", {f"{DEVICE}/node_type": "4: RNIC"})
    assert (report.status, report.error, "mlx5_0/1: iWARP" in report.text) == (2, "no port can carry Tandem", True)


def test_the_key_stays_out_of_the_report(world, tmp_path):
    (tmp_path / "key").write_text("swordfish")
    report = world.tandem(f"node2 --key-file {tmp_path}/key")
    assert (report.settings["key"], "swordfish" in str(report), "key" in world.settings) == ("given", False, True)


@pytest.mark.parametrize(("text", "size"), [("0x40", 64), ("64 kib", 65536), ("1_000", 1000), ("1mb", 1 << 20)])
def test_a_size_is_read_as_the_module_reads_it(text, size):
    assert edges.parse(text) == size


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--mode pong", "expected one of ping"),
        *((f"--size {size}", "expected 0 to 1M") for size in ("2M", "-1", "0x_", "1.5k", "9" * 5000)),
        ("--mode channel --size 0", "no message of 0 bytes"),
        ("node2 --mode channel", "only in loopback"),
        ("--set connect=manual", "connection manager"),
        ("--set peer_timeout_ms=100", "decided by --timeout"),
    ],
    ids=lambda value: value[:24],
)
def test_what_would_test_nothing_is_refused(world, arguments, cause):
    with pytest.raises(CannotRun, match=cause):
        world.tandem(arguments)


def test_the_log_survives_an_overrun_and_leaves_out_what_programs_wrote(monkeypatch):
    records = [
        BrokenPipeError(),
        b"3,7,1500000,-,caller=T1;rxe0: bad\n DEVICE=n2\n",
        b"14,8,2,-;rdma",
        BlockingIOError(),
    ]

    def read(*_):
        if isinstance(record := records.pop(0), Exception):
            raise record
        return record

    monkeypatch.setattr(kernel_log, "KMSG", "/dev/null")
    log = kernel_log.KernelLog()
    with monkeypatch.context() as patch:
        patch.setattr(kernel_log.os, "read", read)
        lines = log.new_lines()
    log.close()
    assert lines == [Line(3, 1.5, "rxe0: bad")]


def test_a_long_log_keeps_errors_and_the_drivers_lines_wherever_they_are():
    lines = [Line(6, number, f"ib_tandem: it: step {number}") for number in range(100)]
    lines[40], lines[41] = Line(6, 40, "mlx5_0: dump_cqe"), Line(3, 41, "ib_tandem: it: no_memory")
    shown = [*map(str, lines[:11]), "(29 more lines)", *map(str, lines[40:42]), "(47 more lines)"]
    repeats = [line._replace(seconds=100) for line in lines[:5]]
    assert selftest.shorten(lines + repeats) == [*shown, *map(str, lines[-11:])]


def test_a_failure_shows_what_the_driver_said_as_the_size_before_it_ended(world):
    def behave(peer, mode, size):
        if world.trials[2:] == [("mlx5_0/1", "ping", 3)]:
            world.fail("verbs")
        world.lines += [Line(6, size, f"mlx5_0: after {size}"), Line(6, size, f"ib_tandem: {world.name}: pass")]

    world.behave = behave
    (failure,) = world.tandem("--mode ping --size 1,2,3").failures
    assert failure["log"] == ["[2.000] mlx5_0: after 2"]
