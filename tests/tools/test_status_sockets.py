# SPDX-License-Identifier: GPL-2.0
"""`tandem status`, `dump`, `diff` and `doctor` with sockets=on, against folders that stand in for the module."""

import json
import shutil
from pathlib import Path

import pytest

from tandem_cli import doctor, dump, kernel, main, sockets
from tandem_cli.machine import Machine

DUMPS = Path(__file__).parent / "dumps"
HEADER = "Type State Recv-Q Send-Q Local Peer UID Inode Channel"
TABLE = f"""{HEADER}
seqpacket ESTAB 5 6 [2001:db8::2]:7000 [2001:db8::1]:40000 1000 12 10
stream FIN-WAIT-1 0 9 192.0.2.2:6379 192.0.2.1:40001 1000 0 9
stream LISTEN 1 511 0.0.0.0:6379 * 1000 11 -"""
NO_ERROR = {"error_code": "none", "last_error": ""}


def fill(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")


def endpoint_files(name="primary.txt"):
    return {path.partition("/")[2]: value for path, value in dump.load(str(DUMPS / name)).items()}


def channel(role, **changes):
    folders = ("stats/", "path/", "qp/", "requested/", "adapter/")
    files = {path: value for path, value in endpoint_files().items() if path.startswith(folders)}
    return files | NO_ERROR | {"role": role, "peer": "192.0.2.1", "state": "connected", "connection_count": 1} | changes


def process(root, pid, name, files):
    fill(root / f"proc/{pid}", {"comm": name})
    (root / f"proc/{pid}/fd").mkdir()
    for fd, target in files.items():
        (root / f"proc/{pid}/fd/{fd}").symlink_to(target)


def tandem(line):
    return main.execute(main.parser().parse_args(line.split()))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The folder of the sockets, with two channels."""
    folder = tmp_path / "sys/class/tandem/sockets"
    fill(folder, NO_ERROR | {"state": "listening", "connection_count": 2, "buffer_bytes": 4096})
    fill(folder / "channels/10", channel("secondary"))
    fill(folder / "channels/9", channel("primary", state="connecting", error_code="no_listener", last_error="refused"))
    fill(tmp_path / "proc", {"net/tandem": TABLE})
    process(tmp_path, 100, "server", {0: "/dev/null", 3: "socket:[11]", 4: "socket:[12]", 5: "socket:[13]"})
    process(tmp_path, 20, 'a"\x1b[2J\nb', {7: "socket:[11]"})
    # A process whose files cannot be listed.
    fill(tmp_path / "proc/30", {"comm": "other"})
    monkeypatch.setattr(kernel, "SYSFS", str(folder.parent))
    monkeypatch.setattr(sockets, "PROC", str(tmp_path / "proc"))
    return folder


def test_status_lists_the_channels_and_the_sockets(folder):
    lines = [" ".join(line.split()) for line in tandem("status").lines]
    assert lines[0] == "Sockets: listening, 2 connection(s), 4096 bytes of buffers"
    assert [line.split()[:3] for line in lines[2:4]] == [
        ["9", "primary", "connecting"],
        ["10", "secondary", "connected"],
    ]
    assert lines[4:] == [
        "sockets.9: no_listener: refused",
        "",
        "TYPE STATE RECV-Q SEND-Q LOCAL PEER UID CHANNEL PROCESS",
        r'stream LISTEN 1 511 0.0.0.0:6379 * 1000 - users:(("a\"\u001b[2J\nb",pid=20,fd=7),("server",pid=100,fd=3))',
        'seqpacket ESTAB 5 6 [2001:db8::2]:7000 [2001:db8::1]:40000 1000 10 users:(("server",pid=100,fd=4))',
        "stream FIN-WAIT-1 0 9 192.0.2.2:6379 192.0.2.1:40001 1000 9",
    ]


def test_status_has_numbers_in_json(folder):
    data = json.loads(json.dumps(tandem("status").data))
    assert (data["endpoints"], data["sockets"]["buffer_bytes"]) == ({}, 4096)
    failed = data["sockets"]["channels"]["9"]
    assert (failed["last_error"], failed["connection_count"], failed["stats"]["errors"]) == ("refused", 1, 0)
    listener, connection, _ = data["sockets"]["list"]
    assert (listener["peer"], listener["channel"], listener["send_q"]) == (None, None, 511)
    assert (connection["channel"], connection["processes"]) == (10, [{"name": "server", "pid": 100, "fd": 4}])


def test_status_shows_what_is_named(folder):
    fill(folder.parent / "other", endpoint_files())
    both, other, alone = (tandem(f"status {name}") for name in ("", "other", "sockets"))
    assert both.lines == [*other.lines, "", *alone.lines]
    assert (list(other.data), list(both.data["endpoints"])) == (["endpoints"], ["other"])


def test_status_tells_an_empty_list_from_a_hidden_one(folder, tmp_path):
    fill(tmp_path / "proc", {"net/tandem": HEADER})
    report = tandem("status")
    assert (report.data["sockets"]["list"], report.lines[-1]) == ([], "No socket is listening or connected.")
    (tmp_path / "proc/net/tandem").unlink()
    report = tandem("status")
    assert (report.data["sockets"]["list"], "network namespace" in report.lines[-1]) == (None, True)


def test_a_channel_that_closes_while_it_is_read_is_left_out(folder):
    (folder / "channels/9/state").unlink()
    (folder / "channels/9/state").symlink_to("gone")
    assert list(tandem("status").data["sockets"]["channels"]) == ["10"]


def test_an_ordinary_endpoint_may_be_called_sockets(folder):
    shutil.rmtree(folder)
    fill(folder, endpoint_files())
    report = tandem("status")
    assert (list(report.data), report.lines[1].split()[:2]) == (["endpoints"], ["sockets", "primary"])


@pytest.mark.parametrize("as_json", [False, True])
def test_diff_compares_a_dump_of_a_channel(folder, tmp_path, as_json):
    shutil.rmtree(folder / "channels/9")
    report = tandem("dump")
    (tmp_path / "dump").write_text(json.dumps(report.data) if as_json else "\n".join(report.lines))
    report = tandem(f"diff {tmp_path}/dump {DUMPS}/secondary.json")
    assert (report.status, [each["a"] for each in report.data["connections"]]) == (0, ["sockets/channels/10"])


def test_doctor_shows_a_channels_error_with_advice_for_sockets(folder, tmp_path, monkeypatch):
    monkeypatch.undo()
    assert list(doctor.examine_endpoints(Machine(str(tmp_path)))) == [
        ("ok", "sockets", "on", ""),
        ("warn", "sockets.9", "no_listener: refused", "load ib_tandem with sockets=on on the peer"),
    ]
