# SPDX-License-Identifier: GPL-2.0
"""The harness of the guest tests notices warnings, leaks and crashes, and cleans up after a test."""

import subprocess
from xml.etree import ElementTree

import pytest

from tandem_lab.kernel_log import ABANDONED_READ, FAILED_ALLOCATION, first_warning


@pytest.mark.debug_too
@pytest.mark.soak
@pytest.mark.guests
def test_harm_is_noticed_and_undone(kernel, modules, tmp_path):
    results = tmp_path / "results.xml"
    command = ["pytest", "tests/guest/faulty.py", "--kernel", kernel, f"--junitxml={results}", "-p", "no:cacheprovider"]
    assert subprocess.run(command, cwd="/src", timeout=1200).returncode == pytest.ExitCode.TESTS_FAILED
    errors = {}
    for case in ElementTree.parse(results).iter("testcase"):
        errors[case.get("name")] = errors.get(case.get("name"), "") + "".join(case.itertext())

    assert errors["test_makes_a_mess"] == errors["test_finds_it_tidied"] == ""
    assert "the kernel of node 1 warned" in errors["test_warns"]
    if kernel == "debug":
        # The scan runs just before the guests are switched off, and names the test that allocated the object.
        assert errors["test_warns"].count(" leaked ") == 1
        assert "test_leaks_by_mistake leaked 1 object(s) on node 1" in errors["test_warns"]
        assert "5a 5a 5a 5a" in errors["test_warns"]
    else:
        assert "Kernel panic - not syncing: sysrq" in errors["test_gets_a_new_guest_and_crashes_it"]
        assert "NMI backtrace for cpu 1" in errors["test_stops_answering"]


@pytest.mark.parametrize(("caller", "is_warning"), [("warn_alloc", False), ("__might_resched", True)])
def test_a_trace_is_a_warning_unless_it_announces_an_expected_failed_allocation(caller, is_warning):
    lines = ["Call Trace:", " <TASK>", " dump_stack_lvl+0x6d/0x90", " dump_stack+0x14/0x16", f" {caller}+0x10b/0x120"]
    log = "".join(f"[  437.619217] {line}\n" for line in lines)
    assert first_warning(log)
    assert bool(first_warning(log, FAILED_ALLOCATION)) == is_warning


@pytest.mark.parametrize(("wanted", "is_warning"), [("a scan area", False), ("a kmemleak_object structure", True)])
def test_kmemleak_may_lack_only_what_it_can_do_without(wanted, is_warning):
    log = f"[  617.452177] kmemleak: Cannot allocate {wanted}\n"
    assert bool(first_warning(log, FAILED_ALLOCATION)) == is_warning


@pytest.mark.parametrize(("function", "is_warning"), [("rxe_completer", False), ("rxe_requester", True)])
def test_an_expected_report_hides_no_other(function, is_warning):
    lines = ["---[ cut here ]---", f"WARNING: a.c:8 at {function}+0xb8e/0xee0", "Call Trace:", "---[ end trace 0 ]---"]
    log = "".join(f"[   16.859011] {line}\n" for line in lines)
    assert bool(first_warning(log, ABANDONED_READ)) == is_warning
    assert first_warning(f"{log}[   17.000000] BUG: KASAN\n{log}", ABANDONED_READ)


@pytest.mark.parametrize("line", ["Call trace:", "Internal error: Oops: 96000004", "Unable to handle kernel NULL"])
def test_arm64_has_its_own_words_for_a_warning(line):
    assert line in first_warning(f"[    7.452177] {line}\n")
