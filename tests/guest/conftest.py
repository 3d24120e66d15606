# SPDX-License-Identifier: GPL-2.0
"""Fixtures for tests in guests: `lab`, `node1` and `node2`. See Documentation/developer/lab.rst.

Tests that want the same kind of lab run one after another in the same guests.
"""

import contextlib
import dataclasses

import pytest
import sockets
from channel import Loop
from shared_lab import SharedLab

from tandem_lab import Config, LabError
from tandem_lab.fabrics import IB_CM_FABRICS
from tandem_lab.waiting import in_parallel

NEXT_TEST = pytest.StashKey[pytest.Item | None]()
HAS_FAILED = pytest.StashKey[bool]()


def lab_config(item):
    """The lab that a test wants, from its `lab` marks and its `fabric` and `profile` parameters, if any."""
    if item is None or "lab" not in item.fixturenames:
        return None
    settings = {}
    for mark in reversed(list(item.iter_markers("lab"))):
        settings |= mark.kwargs
    if hasattr(item, "callspec"):
        settings |= {name: value for name, value in item.callspec.params.items() if name in ("fabric", "profile")}
    return dataclasses.replace(item.config.default_lab, **settings)


def loses_leaks(item):
    """Whether the leaks of earlier tests can no longer be found once this test has run."""
    return bool(item.get_closest_marker("resets") or item.get_closest_marker("ruins_guests"))


def pytest_generate_tests(metafunc):
    if "each_fabric" in metafunc.fixturenames:
        # ib-small is the same adapter as ib with tighter limits, so ib can be left to soak.
        fabrics = [pytest.param(name, marks=[pytest.mark.soak] * (name == "ib")) for name in IB_CM_FABRICS]
        metafunc.parametrize("fabric", fabrics)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        lab = lab_config(item)
        return config.getoption("fabric") in (None, lab.fabric.removesuffix("-small") if lab else "none")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    for item in filter(lab_config, items):
        item.add_marker("guests")

    def order(item):
        config = lab_config(item)
        # Tests that reset a guest go first, because a reset would hide the leaks of earlier tests.
        place = 0 if item.get_closest_marker("resets") else 2 if item.get_closest_marker("ruins_guests") else 1
        return (config is not None, config or Config(), place)

    items.sort(key=order)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    item.stash[NEXT_TEST] = nextitem
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        item.stash[HAS_FAILED] = True
    if report.failed and call.when == "call" and "lab" in item.funcargs:
        for node in item.funcargs["lab"].nodes:
            with contextlib.suppress(LabError):
                report.sections.append((f"dmesg of {node}", "\n".join(node.dmesg().splitlines()[-100:])))
    return report


@pytest.fixture(scope="session")
def live_labs(modules):
    """Holds the one lab that is running, if any."""
    labs = []
    yield labs
    for shared in labs:
        shared.lab.close()


@pytest.fixture
def fabric():
    """Parametrise this name to run a test on other fabrics."""
    return Config.fabric


@pytest.fixture
def each_fabric(lab):
    """Asking for this runs the test once on every fabric: roce, ib-small and, under `soak`, ib. It is `lab.fabric`."""
    return lab.fabric


@pytest.fixture
def lab(request, live_labs, fabric):
    test = request.node
    config = lab_config(test)
    if not live_labs:
        live_labs.append(SharedLab(config))
    (shared,) = live_labs
    shared.begin(test.nodeid, may_leak=bool(test.get_closest_marker("leaks")))

    yield shared.lab

    following = test.stash.get(NEXT_TEST, None)
    # A failed test may have left damage that the harness cannot see, such as a stopped QP1.
    last = lab_config(following) != config or request.session.shouldfail or HAS_FAILED in test.stash
    try:
        if test.get_closest_marker("ruins_guests"):
            problems = shared.discard()
        else:
            problems = shared.end(scan=last or loses_leaks(following) or test.config.getoption("scan_each"))
    except BaseException:
        last = True
        raise
    finally:
        if last or shared.broken:
            live_labs.pop().lab.close()
    if problems:
        pytest.fail("\n\n".join(problems), pytrace=False)


@pytest.fixture
def node1(lab):
    return lab.nodes[0]


@pytest.fixture
def node2(lab):
    return lab.nodes[1]


@pytest.fixture
def loop(lab, node1):
    """A channel with both ends on node 1."""
    return Loop(lab, node1)


@pytest.fixture
def ip_network(lab):
    """The nodes have their IP addresses on the first cable. On InfiniBand that takes IPoIB."""
    in_parallel(lab.fabric.start_ip, lab.nodes)
    yield
    in_parallel(lab.fabric.stop_ip, lab.nodes)


@pytest.fixture
def user_verbs(lab):
    """Programs can use the devices through libibverbs and librdmacm."""
    in_parallel(lambda node: node.modprobe("ib_uverbs", "rdma_ucm"), lab.nodes)


@pytest.fixture
def sockets_on(lab, ip_network):
    """Every node has loaded the module with sockets=on."""
    sockets.load(*lab.nodes)
