# SPDX-License-Identifier: GPL-2.0
"""Programs that make mistakes, take all that they can, or lose their adapter. The kernel must not suffer."""

import itertools
import os
import re
import time

import pytest
from c_programs import install
from situations import load_primary, load_secondary, resources

from tandem_lab.users import as_user

pytestmark = [pytest.mark.lab(fabric="ib", cables=2), pytest.mark.usefixtures("user_verbs")]

SEED = int(os.environ.get("TANDEM_SEED", "1"))
MIB = 1 << 20
CGROUP = "/sys/fs/cgroup"
OUT_OF_MEMORY = "Cannot allocate memory"


@pytest.fixture
def misuse(lab):
    return install(lab, "verbs_misuse", "ibverbs")


def hoard(node, command):
    """Returns the job, which keeps its objects, and how many of each kind it has got."""
    job = node.start(command)
    node.wait_until(lambda: "holding" in job.output or not job.running, "the program to reach its limits", 300)
    assert job.running, job.output
    return job, {kind: int(count) for kind, count in re.findall(rf"(\S+): (\d+), then {OUT_OF_MEMORY}", job.output)}


def kilobytes(node, path, name):
    return int(re.search(rf"{name}:\s+(\d+) kB", node.read(path))[1])


def pinned_bytes(node, job):
    return 1024 * kilobytes(node, f"/proc/{job.pid}/status", "VmPin")


def pinned_pages(node):
    """Those of the whole machine. kmemleak does not see pages."""
    node.write("/proc/sys/vm/stat_refresh", 1)
    acquired, released = map(int, re.findall(r"nr_foll_pin_\w+ (\d+)", node.read("/proc/vmstat")))
    return acquired - released


def kill(job):
    job.kill()
    job.wait(check=False)


@pytest.mark.debug_too
def test_each_mistake_ends_in_its_error(node1, misuse):
    output = node1.run(as_user(misuse, "requests")).output
    assert dict(line.split(": ", 1) for line in output.splitlines()) == {
        "inline data": "success",
        "it wrote": "arrived",
        "inline data in the kernel": "refused: Bad address",
        "too much inline data": "refused: Invalid argument",
        "past the region's end": "local protection error",
        "longer than any message": "local length error",
        "another PD's key": "local protection error",
        "a deregistered key": "local protection error",
        "a read into read-only memory": "local protection error",
        "the kernel's key": "local protection error",
        "a local invalidation": "refused: Invalid argument",
        "a write to read-only memory": "remote access error",
        "unmapped after registering": "success",
        "an unmapped region": "Bad address",
        "a read-only region": "Bad address",
        "a region in the kernel": "Bad address",
        "a region that wraps around": "Invalid argument",
        "an enormous region": OUT_OF_MEMORY,
    }
    assert re.search(r"process \d+: post_send refused: more SGEs or inline data than the QP", node1.dmesg())
    assert pinned_pages(node1) == 0


@pytest.mark.parametrize(("kind", "most"), [("large-mr", 15), ("deep-qp", 3)])
def test_regions_and_queues_count_towards_the_limit_on_locked_memory(node1, misuse, kind, most):
    job, counts = hoard(node1, ["prlimit", f"--memlock={16 * MIB}", *as_user(misuse, "hoard", kind)])
    assert 0 < counts[kind] <= most
    assert 16 * MIB * counts[kind] // (counts[kind] + 1) - MIB < pinned_bytes(node1, job) <= 16 * MIB
    assert "refused: over the limit of RLIMIT_MEMLOCK" in node1.dmesg()


@pytest.mark.parametrize(
    "expected",
    [
        # The program has made one PD and one CQ before.
        pytest.param({"cq": 2047, "qp": 1024}, id="queues"),
        pytest.param({"pd": 16383, "ah": 65536, "srq": 256, "mr": 16384}, id="others", marks=pytest.mark.soak),
    ],
)
def test_the_kernel_connects_while_a_program_has_every_object(lab, node1, misuse, expected):
    idle = resources(node1)
    job, counts = hoard(node1, [misuse, "hoard", *expected])
    assert counts == expected
    load_secondary(lab)
    load_primary(lab).wait_for_pass()
    node1.rmmod("ib_tandem")
    kill(job)
    assert resources(node1) == idle


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["large-mr", "deep-qp"])
def test_root_gets_half_of_the_memory_and_gives_it_back(lab, node1, misuse, kind):
    half, counts = 512 * kilobytes(node1, "/proc/meminfo", "MemTotal"), []
    for _ in range(2):
        job, count = hoard(node1, [misuse, "hoard", kind])
        assert half - 8 * MIB < pinned_bytes(node1, job) <= half
        counts.append(count)
        kill(job)
    assert counts[0] == counts[1]
    assert "over the limit of half of the machine's memory" in node1.dmesg()


@pytest.mark.soak
def test_the_cgroup_pays_for_queues_and_can_limit_objects(node1, misuse):
    group = f"{CGROUP}/verbs"
    node1.run(f"""set -e; [ -e {CGROUP}/cgroup.procs ] || mount -t cgroup2 none {CGROUP}
        echo +memory +rdma >{CGROUP}/cgroup.subtree_control
        mkdir {group}; echo softhca0 hca_object=12 >{group}/rdma.max""")
    job = node1.start(f"echo $$ >{group}/cgroup.procs; exec {misuse} hoard deep-qp")
    node1.wait_until(lambda: "holding" in job.output, "the program to reach its limit")
    assert "deep-qp: 10, then" in job.output
    assert int(re.search(r"^kernel (\d+)", node1.read(f"{group}/memory.stat"), re.M)[1]) > 0.9 * pinned_bytes(
        node1, job
    )
    kill(job)
    node1.rmdir(group)


def fuzz(node, program, seed, seconds):
    """Returns the job `seconds` after every kind of work request has succeeded, and some have failed."""
    job = node.start(as_user(program, seed))
    successes = {f"opcode {opcode}" for opcode in (0, 1, 2, 3, 4, 128, 129)}
    # A local protection error, a flush and a remote access error.
    failures = {f"status {status}" for status in (4, 5, 10)}
    node.wait_until(lambda: not job.running or successes | failures <= set(job.output.splitlines()), "completions")
    time.sleep(seconds)
    assert job.running and pinned_bytes(node, job) > 0, job.output
    return job


@pytest.mark.debug_too
@pytest.mark.parametrize(("rounds", "seconds"), [(1, 0), pytest.param(10, 5, marks=pytest.mark.soak)])
def test_random_commands_leave_nothing_after_a_kill_or_an_unplug(lab, node1, rounds, seconds):
    program, seeds = install(lab, "verbs_fuzz", "ibverbs"), itertools.count(2 * rounds * SEED)
    for _ in range(rounds):
        idle = resources(node1)
        job = fuzz(node1, program, next(seeds), seconds)
        kill(job)
        node1.wait_until(lambda idle=idle: resources(node1) == idle and not pinned_pages(node1), "its objects to go")

        job = fuzz(node1, program, next(seeds), seconds)
        lab.fabric.remove_device(node1)
        node1.wait_until(lambda job=job: "the device has gone" in job.output, "the program to notice")
        assert (pinned_bytes(node1, job), pinned_pages(node1)) == (0, 0)
        kill(job)
        lab.fabric.bring_up(node1)
        lab.fabric.wait_until_ready(node1)
