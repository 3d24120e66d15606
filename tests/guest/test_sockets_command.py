# SPDX-License-Identifier: GPL-2.0
"""The `tandem` command with the sockets. Python starts slowly in a guest, so each test checks several things."""

import json
import re
import struct
import subprocess

import pytest
from endpoint import LONG_TIMEOUT_MS
from sockets import USER, address, as_user, load, status, table, wait_for_listener

SERVER = """
import os, signal, socket
with open("/proc/self/comm", "w") as name:
    name.write("a\\x1b[2Jb")
listener = socket.create_server(("", 7000), backlog=5)
connection, _ = listener.accept()
assert socket.socket(fileno=os.dup(connection.fileno())).proto == socket.IPPROTO_TCP
assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL, 1) == bytes([socket.IPPROTO_TCP])
seqpacket = socket.socket(socket.AF_INET, socket.SOCK_SEQPACKET, 253)
assert seqpacket.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == 253
connection.sendall(b"hello\\n")
signal.pause()
"""
CLIENT = "exec 3<>/dev/tcp/{}/7000; read -ru 3 word; echo unread >&3; echo $word; read -ru 3 word"
NET_BIND_SERVICE = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)
"""The value of security.capability that `setcap cap_net_bind_service=ep` writes."""


def refusal(node, command):
    job = node.run(command, check=False)
    assert job.status == 2, job.output
    (line,) = job.output.splitlines()
    return line


def test_run_says_why_there_are_no_sockets(node1):
    command = as_user("tandem", "run", "echo", "started")
    assert "ib_tandem is not loaded" in refusal(node1, command)
    node1.insmod("ib_tandem")
    assert "sockets=off" in refusal(node1, command)
    node1.rmmod("ib_tandem")
    load(node1)
    assert "network namespace" in refusal(node1, ["unshare", "--net", *command])
    assert node1.run(command).output == "started\n"


@pytest.mark.soak
def test_run_refuses_a_program_that_would_gain_privileges(node1):
    load(node1)
    modes = {"setuid": 4755, "setgid": 2755, "capable": 755, "secret": 711}
    node1.run("; ".join(f"install -m {mode} /usr/bin/grep /tmp/{name}" for name, mode in modes.items()))
    node1.run(["python3", "-c", f"import os; os.setxattr('/tmp/capable', 'security.capability', {NET_BIND_SERVICE})"])
    for name, text in zip(modes, ["is setuid", "is setgid", "has file capabilities", "is not readable"], strict=True):
        assert text in refusal(node1, as_user("tandem", "run", f"/tmp/{name}"))
    assert "real and effective IDs" in refusal(node1, f"setpriv --ruid={USER} tandem run true")
    # Root gains nothing, so its loader takes the shim.
    for name in ("setuid", "capable"):
        assert "libtandem-preload" in node1.run(f"tandem run /tmp/{name} libtandem /proc/self/maps").output


def test_the_commands_beside_a_users_connection(lab, node1, node2, sockets_on):
    server = node2.start(as_user("tandem", "run", "python3", "-c", SERVER))
    wait_for_listener(node2, 7000)
    client = node1.start(as_user("tandem", "run", "bash", "-c", CLIENT.format(address(node2))))
    node1.wait_until(lambda: client.output or not server.running, "the server's greeting")
    assert client.output == "hello\n", server.output
    (row,) = node2.wait_until(lambda: table(node2, state="ESTAB", recv_q=7), "the client's answer")

    text = node2.run(as_user("tandem", "status")).output
    holder = re.escape(f'users:(("a\\u001b[2Jb",pid={server.pid},fd=')
    assert re.search(rf"^stream +LISTEN +0 +5 +0.0.0.0:7000 +\* +{USER} +- +{holder}3\)\)$", text, re.M), text
    assert re.search(rf"^stream +ESTAB +7 +0 +{row.local} +{row.peer} +{USER} +{row.channel} +{holder}", text, re.M)
    assert re.search(rf"^{row.channel} +secondary +connected +rxe0/1 +{address(node1)} +1 ", text, re.M), text
    data = json.loads(node1.run("tandem status --json").output)
    ((number, channel),), (connection,) = data["sockets"]["channels"].items(), data["sockets"]["list"]
    assert (channel["role"], channel["error_code"], connection["channel"]) == ("primary", "none", int(number))
    assert (connection["local"], connection["processes"]) == (row.peer, [{"name": "bash", "pid": client.pid, "fd": 3}])

    node1.run("tandem dump >$SHARED/a")
    node2.run("tandem dump --json >$SHARED/b")
    command = ["/src/scripts/tandem", "diff", lab.shared / "a", lab.shared / "b"]
    assert f"sockets/channels/{row.channel} agree" in subprocess.check_output(command, text=True, timeout=60)

    timeout = f"--timeout {LONG_TIMEOUT_MS // 1000}"
    assert "sockets: on" in node1.run("tandem doctor").output
    assert node2.run("tandem listen --name sockets", check=False).status == 2
    assert node2.run("tandem listen --service 7469", check=False).status == 2
    node2.run(f"tandem listen --set peer_timeout_ms={LONG_TIMEOUT_MS}")
    node1.run(f"tandem check {address(node2)} --mode ping --size 64 --count 1 {timeout}")
    node2.run(f"tandem listen --stop && tandem selftest --mode ping --size 64 {timeout}")
    assert (client.running, table(node2, state="ESTAB")) == (True, [row])
    assert node2.listdir("/sys/class/tandem") == ["sockets"]
    assert status(node2).read("state") == "listening"
