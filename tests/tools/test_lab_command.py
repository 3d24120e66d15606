# SPDX-License-Identifier: GPL-2.0
"""scripts/lab, as a user runs it. A boot is slow, so each test checks several things."""

import os
import pty
import select
import signal
import subprocess
from pathlib import Path

import pytest

from tandem_lab import Config, Lab, wait_until
from tandem_lab.shares import Share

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
        (["--share"], "--share needs a value"),
        (["--share="], "cannot share '': there is no such folder"),
        (["--share", LAB], "there is no such folder"),
        (["--share", "/tmp/../usr/"], "cannot share '/usr': the guests need their own /usr"),
        (["--share=~"], "cannot share '/tmp'"),
        (["--package", "--nodes"], "such as strace, not '--nodes'"),
        (["--package=gcc", "--arch=arm64"], "--package needs --arch amd64"),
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


def test_a_folder_with_a_line_break_is_refused(tmp_path):
    (tmp_path / "a\n").mkdir()
    (tmp_path / "link").symlink_to("a\n")
    assert "its path has a line break" in lab("--share", tmp_path / "link", input="").stderr


@pytest.mark.soak
@pytest.mark.guests
def test_both_nodes_work_in_shared_folders(tmp_path):
    project, results = tmp_path / "my, prøject's $HOME", tmp_path / "results"
    project.mkdir()
    results.mkdir()
    (tmp_path / "link").symlink_to(results)
    (project / "hello.c").write_text('int puts(const char *); int main(void) { puts("hello"); }')
    script = """
        set -e
        pwd
        [ $NODE = 2 ] || { touch hello.c; make -s hello; }
        barrier built
        ./hello >../link/from$NODE
        python3 -c 'import mmap; mmap.mmap(0, 0)[0] = ord("j")' <>../results/from$NODE
        touch ../outside
    """
    result = lab("--share", ".", "--share=../link/", input=script, cwd=project)
    assert sorted(result.stdout.splitlines()) == [f"[1] {project}", f"[2] {project}"]
    assert result.returncode == 0
    assert {file.name: file.read_text() for file in results.iterdir()} == {"from1": "jello\n", "from2": "jello\n"}
    assert sorted(os.listdir(project)) == ["hello", "hello.c"]
    assert not (tmp_path / "outside").exists()


@pytest.mark.soak
@pytest.mark.guests
def test_a_share_gets_a_mount_point_in_the_read_only_root(tmp_path):
    # Only /tmp is private here, so the folder is given these paths directly.
    paths = [Path("/projects/a"), Path("/projects/b"), Path("/usr/local/app")]
    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        with Lab(Config(nodes=1, shares=tuple(Share(descriptor, paths[0], path) for path in paths))) as guests:
            (node,) = guests.nodes
            for path in paths:
                node.write(path / path.name, "")
                with pytest.raises(OSError, match="Read-only"):
                    node.write(path.parent / "outside", "")
            assert node.run(["ls", "/usr/local"]).output.split() == sorted(["app", *os.listdir("/usr/local")])
    finally:
        os.close(descriptor)
    assert sorted(os.listdir(tmp_path)) == ["a", "app", "b"]


@pytest.mark.soak
@pytest.mark.guests
def test_packages_are_at_their_normal_paths():
    # numpy finds its BLAS only through the alternatives and the linker's cache.
    script = "type -p strace; strace -o /dev/null python3 -c 'import numpy; print(numpy.linalg.det(numpy.eye(2)))'"
    result = lab("--nodes=1", "--package", "strace,gcc", "--package=python3-numpy", input=script)
    assert (result.returncode, result.stdout) == (0, "[1] /usr/bin/strace\n[1] 1.0\n")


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
def test_a_terminal_gets_a_shell_on_each_node(tmp_path):
    terminal, device = pty.openpty()
    process = subprocess.Popen([LAB, "--share", tmp_path], stdin=device, stdout=device, stderr=device)
    screen = bytearray()

    def shows(text):
        while select.select([terminal], [], [], 0)[0]:
            screen.extend(os.read(terminal, 4096))
        assert process.poll() is None, screen.decode()
        return text in screen

    try:
        for keys, answer in [
            (b"", b"node1:~/" + bytes(tmp_path.relative_to("/tmp"))),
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
