# SPDX-License-Identifier: GPL-2.0
"""`tandem run` and its shim, with fake_sockets.c in place of the module."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tandem_cli import elf, kernel, run
from tandem_cli.report import CannotRun

TANDEM = "/src/scripts/tandem"
SHIM = f"/src/build/preload/{os.uname().machine}/libtandem-preload.so"
STATIC = "/usr/bin/busybox"
MAIN = "int main(void) { return 0; }"
GO_SECTION = '__attribute__((section(".go.buildinfo"), used)) static const char info[] = "Go";'


@pytest.fixture(scope="module")
def fake(tmp_path_factory):
    subprocess.run(["/src/preload/build"], check=True, timeout=60)
    library = tmp_path_factory.mktemp("fake") / "fake.so"
    source = Path(__file__).with_name("fake_sockets.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True, timeout=60)
    return library


@pytest.fixture
def start(fake, tmp_path):
    def start(*words, **variables):
        environment = {"PATH": os.environ["PATH"], "LD_PRELOAD": str(fake)} | variables
        return subprocess.run(words, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    return start


def script(path, text, mode=0o755):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    path.chmod(mode)
    return path


def compiled(path, source, *flags):
    subprocess.run(["gcc", "-xc", "-", "-o", path, *flags], input=source, text=True, check=True, timeout=60)
    return path


def install(prefix):
    environment = os.environ | {"PREFIX": str(prefix)}
    subprocess.run(["/src/scripts/install", "command", "shim"], env=environment, check=True, timeout=60)
    return prefix / "bin/tandem"


def assert_refuses(done, status, text):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert text in line


REPLACED = """
from socket import *
import os
def is_replaced(*arguments):
    return socket(*arguments).getsockopt(SOL_SOCKET, SO_DOMAIN) == AF_UNIX
for family in (AF_INET, AF_INET6):
    for protocol in (0, IPPROTO_TCP, IPPROTO_MPTCP):
        assert is_replaced(family, SOCK_STREAM, protocol)
assert is_replaced(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC)
assert not os.get_blocking((kept := socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK)).fileno())
assert not is_replaced(AF_INET, SOCK_DGRAM)
assert not is_replaced(AF_NETLINK, SOCK_RAW)
assert socket(AF_INET, SOCK_DGRAM).getsockopt(SOL_SOCKET, SO_PROTOCOL) == IPPROTO_UDP
try:
    socket(AF_INET, SOCK_STREAM, IPPROTO_UDP)
except OSError as error:
    print(error.errno)
"""


def test_the_shim_replaces_tcp_and_nothing_else(start, fake):
    done = start(sys.executable, "-c", REPLACED, LD_PRELOAD=f"{SHIM}:{fake}")
    assert (done.stdout, done.stderr) == (f"{errno.EPROTONOSUPPORT}\n", "")


def test_the_shim_never_falls_back_to_tcp(start, fake):
    variables = {"LD_PRELOAD": f"{SHIM}:{fake}", "FAKE_ERRNO": str(errno.EPROTONOSUPPORT)}
    done = start(sys.executable, "-c", "import socket; socket.socket()", **variables)
    assert done.stderr.endswith("Protocol not supported\n")


def test_the_shim_serves_a_constructor_that_runs_before_its_own(start, fake, tmp_path):
    source = "#include <sys/socket.h>\n#include <unistd.h>\n"
    source += "__attribute__((constructor)) static void early(void) { _exit(socket(AF_INET, SOCK_STREAM, 0)); }"
    early = compiled(tmp_path / "early.so", source, "-shared", "-fPIC")
    assert start("true", LD_PRELOAD=f"{SHIM}:{fake}:{early}").returncode == 3


def test_the_program_gets_its_arguments_as_they_are(start):
    words = ["--json", "--help", "--", "", "a b", "--version", "run", "ü"]
    for before in (["run"], ["run", "--"], ["--json", "run"]):
        assert start(TANDEM, *before, "printf", "[%s]", *words).stdout == "".join(f"[{word}]" for word in words)
    assert start(TANDEM, "run", "cat", "/proc/self/cmdline").stdout == "cat\0/proc/self/cmdline\0"


def test_the_program_takes_the_commands_place(start):
    first, second = start("sh", "-c", f"echo $$; exec {TANDEM} run sh -c 'echo $$'").stdout.split()
    assert first == second
    assert start(TANDEM, "run", "sh", "-c", "exit 42").returncode == 42
    assert start(TANDEM, "run", "sh", "-c", "kill $$").returncode == -signal.SIGTERM


@pytest.mark.parametrize("signals", [[], ["--ignore-signal=HUP,INT,TERM,CHLD,USR1", "--block-signal=TERM,USR2"]])
def test_the_program_inherits_the_callers_signals(start, signals):
    caller, program = ["env", "--default-signal", *signals], ["grep", "^Sig[IB]", "/proc/self/status"]
    expected = start(*caller, *program).stdout
    assert "SigIgn" in expected
    assert start(*caller, TANDEM, "run", *program).stdout == expected


@pytest.mark.parametrize("files", ["", "7</dev/null", "<&-", "2>&-"])
def test_the_program_inherits_the_callers_files_and_no_others(start, files):
    expected = start("sh", "-c", f"ls /proc/self/fd {files}").stdout
    assert start("sh", "-c", f"{TANDEM} run ls /proc/self/fd {files}").stdout == expected != ""


def test_the_environment_gains_only_the_shim_and_only_once(start, fake):
    variables = {"a.b": "c=d", "EMPTY": ""}
    expected = start("env", **variables).stdout.replace(str(fake), f"{fake}:{SHIM}")
    assert start(TANDEM, "run", "env", **variables).stdout == expected
    assert start(TANDEM, "run", TANDEM, "run", "env", **variables).stdout == expected


def test_the_search_passes_over_what_cannot_run(start, tmp_path):
    script(tmp_path / "a/program", "#!/bin/sh\necho a", mode=0o644)
    (tmp_path / "b/program").mkdir(parents=True)
    script(tmp_path / "c d/program", "#!/bin/sh\necho c")
    assert start(TANDEM, "run", "program", PATH="none:a:b:c d").stdout == "c\n"
    assert_refuses(start(TANDEM, "run", "program", PATH="none:a:b"), 126, "'program' is not executable")


@pytest.mark.parametrize(
    "first_line", ["#!/bin/sh", "#! /bin/sh -e", "#!/usr/bin/env sh", "#!/usr/bin/env -S A=b sh -e", "# No interpreter"]
)
def test_a_script_runs_with_the_shim(start, tmp_path, first_line):
    path = script(tmp_path / "a b:c/-script", f'{first_line}\necho "$1"; grep -m1 -o libtandem /proc/$$/maps\n')
    assert start(TANDEM, "run", path, "x y").stdout == "x y\nlibtandem\n"


@pytest.mark.parametrize(
    ("content", "status", "text"),
    [
        (f"#!{STATIC} sh\n", 2, f"'{STATIC}', the interpreter of './program', is statically linked"),
        ("#!/usr/bin/env busybox\n", 2, "'busybox', the interpreter of './program', is statically linked"),
        ("#!/usr/bin/env -S A=b busybox sh\n", 2, "is statically linked"),
        ("#!/no/such\n", 127, "'/no/such', the interpreter of './program', was not found"),
        ("#!sh\n", 127, "'./sh', the interpreter"),
        ("#!/bin/sh\r\n", 127, "'/bin/sh\\r', the interpreter"),
        ("#!/etc/passwd\n", 126, "is not executable"),
        ("#!./program\n", 126, "too many levels of interpreters"),
        ("MZ\0\0", 126, "is neither an ELF program nor a script"),
        ("\x7fELF\2\1", 126, "is neither an ELF program nor a script"),
    ],
)
def test_a_file_that_cannot_work_is_refused(start, tmp_path, content, status, text):
    script(tmp_path / "program", content)
    assert_refuses(start(TANDEM, "run", "./program"), status, text)


@pytest.mark.parametrize(
    ("source", "flags", "status", "text"),
    [
        (MAIN, ["-static"], 2, "is statically linked"),
        (MAIN, ["-static-pie"], 2, "is statically linked"),
        (MAIN + GO_SECTION, ["-s"], 2, "is a Go program"),
        ("void _start(void) {}", ["-m32", "-nostdlib"], 2, "another architecture"),
        (MAIN, ["-Wl,--dynamic-linker=/lib/ld-uClibc.so.0"], 2, "another C library"),
        (MAIN, ["-Wl,--dynamic-linker=/no/ld-musl-x86_64.so.1"], 127, "needs the loader /no/ld-musl"),
    ],
    ids=["static", "static-pie", "go", "32-bit", "uclibc", "no-loader"],
)
def test_a_program_that_would_ignore_the_shim_is_refused(start, tmp_path, source, flags, status, text):
    assert_refuses(start(TANDEM, "run", compiled(tmp_path / "program", source, *flags)), status, text)


@pytest.mark.parametrize(
    ("name", "status"), [("no-such", 127), ("", 127), ("/etc/passwd/x", 127), ("/etc/passwd", 126), ("/etc", 126)]
)
def test_a_name_that_is_no_program_gives_the_shells_status(start, name, status):
    assert_refuses(start(TANDEM, "run", name), status, f"'{name}'")
    done = start(TANDEM, "run", "--json", name)
    assert (done.returncode, sorted(json.loads(done.stdout))) == (status, ["error", "fix"])


@pytest.mark.parametrize("words", [[], ["--"]])
def test_a_program_is_required(start, words):
    done = start(TANDEM, "run", *words)
    assert (done.returncode, "required: PROGRAM" in done.stderr) == (2, True)


def test_damaged_headers_raise_nothing(tmp_path):
    original, chance, results = Path("/usr/bin/true").read_bytes(), random.Random(1), []
    for _ in range(1000):
        content = bytearray(original[: chance.choice([70, 1000, len(original)])])
        for _ in range(4):
            content[chance.randrange(4, min(len(content), 200))] = chance.choice([0, 1, 2, 255])
        with script(tmp_path / "program", bytes(content)).open("rb") as file:
            results.append(elf.read(file))
    assert {type(each) for each in results} == {elf.Elf, type(None)}


def test_an_installation_may_have_a_space_in_its_path(start, tmp_path):
    command = install(tmp_path / "a b")
    done = start(command, "run", "sh", "-c", "echo $LD_LIBRARY_PATH; cd /; cat /proc/self/maps", LD_LIBRARY_PATH="/x")
    assert (done.stdout.splitlines()[0], done.stderr) == (f"/x:{tmp_path}/a b/lib/tandem", "")
    assert f"{tmp_path}/a b/lib/tandem/libtandem-preload.so" in done.stdout


@pytest.mark.parametrize("special", [":", ";", "$LIB"])
def test_a_path_that_the_loader_would_misread_is_refused(start, tmp_path, special):
    assert_refuses(start(install(tmp_path / f"a{special}"), "run", "true"), 2, f"cannot take the '{special}'")


def test_a_shim_that_is_damaged_or_missing_is_refused(start, tmp_path):
    command = install(tmp_path)
    (tmp_path / "lib/tandem/libtandem-preload.so").write_text("damaged")
    assert_refuses(start(command, "run", "true"), 2, "the shim does not load")
    shutil.rmtree(tmp_path / "lib")
    assert_refuses(start(command, "run", "true"), 2, "is missing")


def test_the_program_does_not_start_without_the_sockets(start):
    done = start(TANDEM, "run", "echo", "started", FAKE_ERRNO=str(errno.EOPNOTSUPP))
    assert_refuses(done, 2, "network namespace")


@pytest.mark.parametrize(
    ("number", "sysfs", "in_namespace", "text"),
    [
        (errno.EPROTONOSUPPORT, "/no/such", False, "is not loaded"),
        (errno.EPROTONOSUPPORT, "/", False, "sockets=off"),
        (errno.EPROTONOSUPPORT, "/", True, "network namespace"),
        (errno.EACCES, "/", False, "Permission denied"),
    ],
)
def test_the_reason_for_having_no_sockets_is_named(monkeypatch, number, sysfs, in_namespace, text):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(run.socket, "socket", fail)
    monkeypatch.setattr(kernel, "SYSFS", sysfs)
    monkeypatch.setattr(kernel, "in_network_namespace", lambda: in_namespace)
    with pytest.raises(CannotRun, match=text):
        run.check_sockets()
