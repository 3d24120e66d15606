# SPDX-License-Identifier: GPL-2.0
"""Usage: rdma_core_suite.py FOLDER DEVICE NAME... Runs those of rdma-core's tests, which are in FOLDER/tests.

FOLDER/DEVICE.json then maps each test to "passed", "skipped" or "failed", and the reason.
"""

import importlib
import json
import multiprocessing
import random
import sys
import unittest
from pathlib import Path


def each_test(suite):
    for item in suite:
        yield from each_test(item) if isinstance(item, unittest.TestSuite) else [item]


def run(test, pipe):
    random.seed(test.id())
    result = unittest.TestSuite([test]).run(unittest.TestResult())
    problems = result.failures + result.errors
    outcome = "failed" if problems else "skipped" if result.skipped else "passed"
    pipe.send((outcome, "\n".join(text for _, text in problems or result.skipped)))


def run_in_child(test):
    """pyverbs can crash when Python collects what an earlier test has left, on any adapter."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=run, args=(test, theirs))
    child.start()
    child.join()
    return ours.recv() if ours.poll() else ("failed", f"the process ended with status {child.exitcode}")


folder, device, *names = sys.argv[1:]
sys.path[:0] = [folder, f"{folder}/tests"]
sys.argv[1:] = ["--dev", device]
importlib.import_module("args_parser").parser.parse_args()
suite = unittest.defaultTestLoader.loadTestsFromNames([f"tests.{name}" for name in names])
results = {test.id().removeprefix("tests."): run_in_child(test) for test in each_test(suite)}
Path(folder, f"{device}.json").write_text(json.dumps(results))
