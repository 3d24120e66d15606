# SPDX-License-Identifier: GPL-2.0
"""SO_BUSY_POLL: a receive spins before it sleeps."""

from socket import MSG_DONTWAIT, SO_RCVTIMEO

import pytest
from channel import fails_with, sleeps_in
from socket_user import Network

SO_BUSY_POLL = 46
FOR_EVER_US = 2**31 - 1
TIMEOUT = 0.2


def cpu_seconds(process):
    return process("__import__('time').process_time()")


def spins_until_the_timeout(end):
    before = cpu_seconds(end.process)
    with fails_with("EAGAIN"):
        end.recv(1)
    return cpu_seconds(end.process) - before > TIMEOUT / 2


def waiting_reader(end):
    """A receive that spins, or that sleeps because another task has wanted its CPU."""
    node, reader = end.process.node, end.start("recv_once", 1)
    task = f"{end.process.job.pid}/task/{reader.thread}"

    def system_ticks():
        return int(node.read(f"/proc/{task}/stat").rpartition(")")[2].split()[12])

    node.wait_until(lambda: system_ticks() >= 10 or sleeps_in(node, task, "sys_recv"), "the reader to wait")
    return reader


def test_a_receive_spins_until_data_or_a_signal(lab, sockets_on):
    net = Network(lab)
    listener = net.listen()
    listener.set(SO_BUSY_POLL, FOR_EVER_US)
    near, far = net.connect(listener), listener.accept()
    assert far.get(SO_BUSY_POLL) == FOR_EVER_US

    with fails_with("EAGAIN"):
        far.recv(1, MSG_DONTWAIT)
    reader = waiting_reader(far)
    near.send(b"x")
    assert reader.result() == 1
    reader = waiting_reader(far)
    net.server(f"interrupt({reader.thread})")
    with fails_with("EINTR"):
        reader.result()


@pytest.mark.soak
def test_a_spin_ends_with_the_timeout_or_its_own_limit(lab, node2, sockets_on):
    _near, far = Network(lab).pair()
    far.set(SO_BUSY_POLL, FOR_EVER_US)
    far.set_timeout(SO_RCVTIMEO, TIMEOUT)
    node2.wait_until(lambda: spins_until_the_timeout(far), "a spin that no other task cuts short")
    for microseconds in (1000, 0):
        far.set(SO_BUSY_POLL, microseconds)
        node2.wait_until(lambda: not spins_until_the_timeout(far), "a receive that sleeps")
