# SPDX-License-Identifier: GPL-2.0
"""Selects the tests by --kernel, --soak and --last-release. The other tests are deselected, never skipped."""

import pytest

from tandem_lab import LabError
from tandem_lab.architectures import ARCHITECTURES
from tandem_lab.config import KERNELS, Config


def pytest_addoption(parser):
    parser.addoption("--kernel", choices=KERNELS, default="stock", help="the guests' kernel")
    parser.addoption("--release", metavar="NAME", default="", help="another Debian kernel in place of the stock one")
    parser.addoption("--arch", choices=ARCHITECTURES, default=Config.arch, help="the guests' architecture")
    parser.addoption("--soak", action="store_true", help="run the tests marked `soak`, and no others")
    parser.addoption("--last-release", action="store_true", help="run the tests marked `release`, and no others")
    parser.addoption(
        "--fabric", choices=["roce", "ib", "iwarp", "none"], help="run only the tests in those labs, or in none"
    )
    parser.addoption("--scan-each", action="store_true", help="scan for leaks after every test, not once a lab")


def pytest_configure(config):
    try:
        config.default_lab = Config(**{name: config.getoption(name) for name in ("kernel", "release", "arch")})
    except LabError as error:
        raise pytest.UsageError(error) from None


def is_wanted(item):
    marks = {mark.name for mark in item.iter_markers()}
    if ("release" in marks) != item.config.getoption("last_release"):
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
def default_lab(pytestconfig):
    """The Config of a lab with the kernel that --kernel, --release and --arch chose."""
    return pytestconfig.default_lab


@pytest.fixture(scope="session")
def modules(default_lab):
    """The folder of built modules, test modules included."""
    default_lab.build(tests=True)
    return default_lab.modules
