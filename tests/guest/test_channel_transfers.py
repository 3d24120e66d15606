# SPDX-License-Identifier: GPL-2.0
"""Stock tools on the device: a reader gets one writer's transfer, and a clean end only if it got all of it."""

import os
import signal

import pytest
from channel import MIB, User, both_fabrics, device, fails_with, sleeps_in

pytestmark = both_fabrics

ABORTED = "Software caused connection abort"


def dropped(end):
    return int(end.read("channel/dropped_transfers")), int(end.read("channel/dropped_bytes"))


@pytest.mark.debug_too
def test_a_killed_writer_is_no_end_of_file(loop):
    half = "head -c 1000 /dev/zero"
    writers = [
        f"bash -c 'exec >$0; {half}; kill -9 $$' $NEAR",
        # The shell keeps the file open, and closes it in good order.
        "{ bash -c 'printf %1000s; kill $$'; true; } >$NEAR",
        # A child outlives the script, and closes the file in good order.
        f"mkfifo go; bash -c 'exec >$0; {half}; read <go & kill -9 $$' $NEAR; echo >go; rm go",
        # The write is refused, and the file is closed in good order.
        f"{{ {half}; dd if=/dev/zero bs=2M count=1; }} >$NEAR",
    ]
    for writer in writers:
        lines = loop.shell(f"{{ {writer}; }} 2>/dev/null; cat $FAR | wc -c; echo ${{PIPESTATUS[0]}}")
        assert lines == [f"cat: {device(loop.far)}: {ABORTED}", "1000", "1"], writer
    # A child that only inherited the file has no part in the transfer.
    assert loop.shell("{ echo whole; bash -c 'kill -9 $$'; } 2>/dev/null >$NEAR; cat $FAR") == ["whole"]


def test_a_process_with_threads_that_exits_has_not_been_killed(loop, node1):
    writer = User(node1)
    writer.open(loop.near).write(b"whole")
    writer.start("os._exit(0)")
    writer.job.wait()
    assert loop.shell("cat $FAR") == ["whole"]


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_what_a_reader_leaves_is_dropped_and_its_writer_is_told(loop, node1):
    since = node1.mark()
    script = "head -c 9M /dev/zero >$NEAR & head -c 9 $FAR >/dev/null; wait $!; echo $?; echo next >$NEAR; cat $FAR"
    assert [line.rpartition(": ")[2] for line in loop.shell(script)] == ["Broken pipe", "1", "next"]
    node1.wait_for_log("near-secondary: the reader left before the end of a transfer; the rest is dropped", since)
    transfers, before = dropped(loop.far)
    assert transfers == 1

    # This writer has gone already, and the second file holds its own transfer.
    script = "{ echo len=7 secret; echo more; } >$NEAR; echo next >$NEAR; head -c 6 $FAR; cat $FAR"
    assert loop.shell(script) == ["len=7 next"]
    assert dropped(loop.far) == (2, before + len("secret\nmore\n"))


def test_a_writer_hears_of_its_readers_leaving_in_whichever_call_comes_next(loop):
    for call in ("write", "fsync", "close"):
        writer = loop.user.open(loop.near, access=os.O_WRONLY)
        writer.write(b"read", b"unread")
        writer.fsync()
        assert loop.shell("head -c 4 $FAR") == ["read"]
        assert writer.call("poll", 0, None)
        with fails_with("EPIPE"):
            writer.write(b"late") if call == "write" else getattr(writer, call)()
        # It stays broken, and does not hold up the next transfer.
        if call != "close":
            with fails_with("EPIPE"):
                writer.write(b"later")
        assert loop.shell("echo next >$NEAR; cat $FAR") == ["next"]


def test_nobody_fails_if_only_the_end_was_left(loop):
    script = """set -e; mkdir -p tar; cd tar; echo A >a; echo B >b
        for name in a b; do tar cf $NEAR $name; done; rm a b
        for _ in 1 2; do tar xvf $FAR; done
        exec 3>$NEAR; echo open >&3; head -n 1 $FAR; exec 3>&-
        echo next >$NEAR; cat $FAR"""
    assert loop.shell(script) == ["a", "b", "open", "next"]
    assert dropped(loop.far) == dropped(loop.near) == (0, 0)


def test_a_reader_that_has_read_nothing_drops_nothing(loop):
    assert loop.shell("echo kept >$NEAR; : <$FAR; : <>$FAR; cat $FAR") == ["kept"]


def test_a_supervisor_keeps_the_transfer_for_the_next_reader(loop):
    script = """exec 3<$FAR; { echo len=7 secret; echo second; echo third; } >$NEAR
        head -c 6 $FAR; dd if=$FAR bs=99 count=1 status=none; cat $FAR"""
    assert loop.shell(script) == ["len=7 second", "third"]
    assert dropped(loop.far) == (1, len("secret\n"))
    # Programs that share one open file continue where the last one stopped, unless that one died.
    script = """{ echo head body; echo torn message; echo last; } >$NEAR
        { head -c 5; head -c 5; bash -c 'read -N 4; kill -9 $$'; cat; } <$FAR 2>/dev/null"""
    assert loop.shell(script) == ["head body", "last"]


def test_an_empty_file_is_a_transfer(loop):
    script = """echo A >a; : >none; echo B >b; for name in a none b; do cat $name >$NEAR; done
        for _ in 1 2 3; do echo "[$(cat $FAR)]"; done"""
    assert loop.shell(script) == ["[A]", "[]", "[B]"]


def test_an_open_that_fails_is_no_transfer(loop):
    script = "dd oflag=direct of=$NEAR </dev/null; echo first >$NEAR; cat $FAR"
    assert [line.rpartition(": ")[2] for line in loop.shell(script)] == ["Invalid argument", "first"]


def test_thousands_of_transfers_wait_for_their_reader(loop):
    loop.shell("for number in {1..1100}; do echo $number >$NEAR; done")
    assert loop.far.read("channel/unread") == "1100"
    reader = loop.user.open(loop.far)
    expected = "[each for number in range(1, 1101) for each in (b'%d\\n' % number, b'')]"
    assert loop.user(f"[os.read({reader}, 99) for _ in range(2200)] == {expected}")


def test_the_backlog_is_shown_in_bytes(loop):
    writer = loop.user.open(loop.near)
    loop.user(f"[os.write({writer}, bytes(size)) for size in (700_001, 700_002, 3)]")
    loop.far.wait_for("channel/unread_bytes", "700001")
    loop.near.wait_for("channel/unsent_bytes", "700005")
    loop.user.open(loop.far).read(1)
    assert (loop.far.read("channel/unread_bytes"), loop.near.read("channel/undelivered")) == ("700000", "2")


def test_only_the_last_close_waits(loop):
    writer, count = loop.fill(100_000)
    loop.user(f"os.close(os.dup({writer}))")
    assert loop.user("os.waitpid(os.posix_spawn('/usr/bin/true', ['true'], {}), 0)[1]") == 0
    closing = writer.start("os.close").blocked()
    assert loop.user.open(loop.far).call("receive", [100_000]) == count
    closing.result()


@pytest.mark.stock_only
def test_a_close_outlasts_a_stop_and_the_freezer(loop, node1):
    node1.run("head -c 1600000 /dev/zero >/tmp/file")
    cat = node1.start(f"exec cat /tmp/file >{device(loop.near)}")
    node1.wait_until(lambda: sleeps_in(node1, cat.pid, "filp_flush"), "cat to wait in close")
    cat.kill(signal.SIGSTOP)
    node1.wait_until(lambda: "(idle)" in node1.read(f"/proc/{cat.pid}/status"), "cat to see the signal")
    cat.kill(signal.SIGCONT)
    freeze = "cd /sys/power; echo 0 >/sys/module/suspend/parameters/pm_test_delay; echo freezer >pm_test"
    node1.run(f"{freeze}; echo freeze >state; echo none >pm_test")
    assert cat.running
    assert loop.shell("wc -c <$FAR") == ["1600000"]
    assert cat.wait().output == ""


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_io_uring_leaves_a_write_to_a_full_channel_pending(loop):
    writer, reader = loop.open()
    writing = writer.start("write_to_ring", 3).blocked("io_cqring_wait")
    assert loop.user(f"[len(os.read({reader}, MIB)) for _ in range(3)]") == [MIB] * 3
    finished_at_once, results = writing.result()
    assert finished_at_once < 3 and results == [MIB] * 3


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_a_file_that_only_io_uring_holds_ends_as_its_writer_did(loop, node1):
    for ending, error in [("os._exit(0)", []), ("os.kill(os.getpid(), 9)", [f"cat: {device(loop.far)}: {ABORTED}"])]:
        writer = User(node1)
        file = writer.open(loop.near, access=os.O_WRONLY)
        file.write(b"sent\n")
        file.call("Ring().register")
        file.close()
        writer.start(ending)
        writer.job.wait(check=False)
        assert loop.shell("cat $FAR; true") == ["sent", *error]


@pytest.mark.debug_too
@pytest.mark.debug_soak
def test_a_killed_process_does_not_wait_in_its_rings_thread(loop, node1):
    writer = User(node1)
    file = writer.open(loop.near, access=os.O_WRONLY)
    writer(f"[os.write({file}, bytes(MIB)) for _ in range(2)]")
    # The channel is full now, so this write stays pending and keeps the file open.
    file.call("Ring(Ring.SQPOLL).write", MIB)
    file.close()
    # A signal for one thread, as from a crash, is not left pending in the others.
    writer.start("libc('tgkill', os.getpid(), os.getpid(), 9)")
    writer.job.wait(check=False)
    assert loop.shell("cat $FAR >/dev/null; true") == [f"cat: {device(loop.far)}: {ABORTED}"]
