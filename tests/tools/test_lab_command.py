# SPDX-License-Identifier: GPL-2.0
"""scripts/lab, as a user runs it. A boot is slow, so each test checks several things."""

import os
import pty
import select
import signal
import subprocess

import pytest

from tandem_lab import Config, wait_until

LAB = "/src/scripts/lab"

pytestmark = pytest.mark.usefixtures("modules")


@pytest.fixture(autouse=True)
def no_guest_is_left(monkeypatch):
    # Otherwise the lab would rebuild the list of modules without the test modules.
    monkeypatch.setenv("TANDEM_TESTS", "1")
    yield
    assert subprocess.run(["pgrep", "qemu-system"]).returncode == 1


def lab(*arguments, **options):
    return subprocess.run([LAB, *arguments], capture_output=True, text=True, timeout=600, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nodes", "3"], "--nodes: invalid choice"),
        (["--fabric=token-ring"], "--fabric: invalid choice"),
        (["--kernel"], "--kernel: expected one argument"),
        (["--icount", "--kvm"], "not allowed with"),
        (["--profile", "mlx5"], "--profile needs --fabric ib"),
        (["--fabric", "ib", "--profile", "mlx4"], "--profile: invalid choice"),
        (["--arch", "riscv64"], "--arch: invalid choice"),
        (["--release", "../stock"], "such as 7.2, 7.3-rt or 7.3-16k, not '../stock'"),
        (["--release", "7.3-arm64"], "not '7.3-arm64'"),
        (["--release", "7.2", "--kernel", "debug"], "only one debug kernel"),
        (["--arch", "arm64", "--kernel", "smc"], "only one smc kernel"),
        (["--arch", "arm64", "--kvm"], "need --arch amd64"),
        (["no such.sh"], "cannot read the script 'no such.sh'"),
        ([LAB, LAB], "more than one SCRIPT"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    result = lab(*arguments, input="")
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({}, "stock"),
        ({"kernel": "debug"}, "debug"),
        ({"release": "7.3-rt"}, "7.3-rt"),
        ({"arch": "arm64"}, "7.3-arm64"),
        ({"arch": "arm64", "release": "7.3-16k"}, "7.3-16k-arm64"),
    ],
)
def test_each_kernel_has_folders_of_its_own(choice, name):
    config = Config(**choice)
    assert (str(config.kernel_dir), str(config.modules)) == (f"/cache/kernel/{name}", f"/src/build/{name}")


@pytest.mark.soak
@pytest.mark.guests
def test_a_script_runs_on_both_nodes_and_a_failure_ends_the_lab(tmp_path):
    (tmp_path / "my script").write_text("""
        for round in 1 2; do
            echo $round >$SHARED/from$NODE
            barrier written
            echo "round $round: $(<$SHARED/from$((3 - NODE)))"
            barrier read
        done
        ls $MODULES/lab_fault.ko /sys/class/infiniband
        busybox ping -c1 -w20 198.51.100.$((3 - NODE)) >/dev/null && echo second cable
        sleep 1000 &
        [ $NODE = 1 ] || exit 7
        barrier never || printf 'went on'
    """)
    result = lab("--cables", "2", "my script", cwd=tmp_path)
    lines = result.stdout.splitlines()
    for text in ("round 1: 1", "round 2: 2", "/src/build/stock/lab_fault.ko", "rxe0", "rxe1", "second cable"):
        assert {f"[1] {text}", f"[2] {text}"} <= set(lines)
    assert lines[-2:] == ["[1] barrier never: node 2's script ended without reaching it", "[1] went on"]
    assert result.stderr.endswith("error: the script ended with status 7 on node 2\n")
    assert result.returncode == 1


@pytest.mark.soak
@pytest.mark.guests
def test_a_kernel_warning_fails_a_script_that_succeeds():
    result = lab(
        "--nodes=1", "--icount", input="nproc; cat /sys/class/net/eth0/mtu; insmod $MODULES/lab_fault.ko warn=1"
    )
    assert result.stdout == "[1] 1\n[1] 9000\n"
    assert "error: the kernel of node 1 warned" in result.stderr
    assert result.returncode == 1


@pytest.mark.soak
@pytest.mark.guests
def test_a_terminal_gets_a_shell_on_each_node():
    terminal, device = pty.openpty()
    process = subprocess.Popen([LAB], stdin=device, stdout=device, stderr=device)
    screen = bytearray()

    def shows(text):
        while select.select([terminal], [], [], 0)[0]:
            screen.extend(os.read(terminal, 4096))
        assert process.poll() is None, screen.decode()
        return text in screen

    try:
        for keys, answer in [
            (b"", b"node1:"),
            (b"echo $((NODE * 111)); sh -c 'echo $((6 * 7)); exec sleep 1000'\n", b"111\r\n42\r\n"),
            (b"\x03", b"^C"),
            (b"\x1d", b"node2:"),
            (b"echo $((NODE * 111))\n", b"222"),
            (b"\x1decho $((NODE * 300 + 33))\n", b"333"),
        ]:
            os.write(terminal, keys)
            wait_until(lambda answer=answer: shows(answer), repr(answer), 300)
        os.write(terminal, b"exit\n")
        assert process.wait(60) == 0
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(60)
        os.close(terminal)
        os.close(device)
