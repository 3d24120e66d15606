# SPDX-License-Identifier: GPL-2.0
"""Selects the tests by --kernel, --soak and --release. The other tests are deselected, never skipped."""

import pytest

from tandem_lab.config import KERNELS, Config


def pytest_addoption(parser):
    parser.addoption("--kernel", choices=KERNELS, default="stock", help="the guests' kernel")
    parser.addoption("--soak", action="store_true", help="run the tests marked `soak`, and no others")
    parser.addoption("--release", action="store_true", help="run the tests marked `release`, and no others")
    parser.addoption("--fabric", choices=["roce", "ib", "none"], help="run only the tests in those labs, or in none")
    parser.addoption("--scan-each", action="store_true", help="scan for leaks after every test, not once a lab")


def is_wanted(item):
    marks = {mark.name for mark in item.iter_markers()}
    if ("release" in marks) != item.config.getoption("release"):
        return False
    is_stock = item.config.getoption("kernel") == "stock"
    is_long = "soak" in marks or ("debug_soak" in marks and not is_stock)
    if is_long != item.config.getoption("soak"):
        return False
    if is_stock:
        return "debug_only" not in marks
    return "stock_only" not in marks and bool(marks & {"debug_too", "debug_only"})


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session")
def kernel(pytestconfig):
    """The name that --kernel gave."""
    return pytestconfig.getoption("kernel")


@pytest.fixture(scope="session")
def modules(kernel):
    """The folder of built modules, test modules included."""
    config = Config(kernel=kernel)
    config.build(tests=True)
    return config.modules
