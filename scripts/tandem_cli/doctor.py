# SPDX-License-Identifier: GPL-2.0
"""tandem doctor: examines the node, and names each problem with its fix."""

import errno
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

from . import kernel, ports, programs
from .machine import Machine
from .ports import Port
from .report import ADVICE, FAILED, PASSED, SOCKET_ADVICE, Report, integer

OLDEST = (7, 2)
MAD_DEVICES = "/sys/class/infiniband_mad"
IB_PORT_SM_DISABLED = 1 << 10
LOCK_UP = "Soft-RoCE can lock the machine up on a card that has a page pool, so keep it to test machines"


class Finding(NamedTuple):
    level: str
    """ok, warn or fail."""
    subject: str
    text: str
    fix: str = ""


def examine_kernel(machine: Machine) -> Iterator[Finding]:
    title, fix = f"Linux {machine.release}", "boot Linux 7.2 or later with CONFIG_RUST=y, such as Debian 13's backports"
    if kernel.parse_release(machine.release) < OLDEST:
        yield Finding("fail", "kernel", f"{title} is too old", fix)
    elif machine.has("/sys/module/ib_tandem") or "CONFIG_RUST=y" in (options := machine.configuration().split()):
        yield Finding("ok", "kernel", f"{title}, with Rust")
    elif options:
        yield Finding("fail", "kernel", f"{title} was built without CONFIG_RUST", fix)
    else:
        yield Finding("warn", "kernel", f"{title}; its configuration was not found", "make sure it has CONFIG_RUST=y")


def examine_namespace(machine: Machine) -> Iterator[Finding]:
    if kernel.in_network_namespace(machine.root):
        yield Finding("fail", "namespace", kernel.NAMESPACE, kernel.NAMESPACE_FIX)


def examine_core(machine: Machine) -> Iterator[Finding]:
    if machine.has("/sys/module/ib_core"):
        is_foreign = "O" in machine.read("/sys/module/ib_core/taint")
    elif file := machine.module("ib_core", "filename"):
        is_foreign = file != "(builtin)" and machine.module("ib_core", "intree") != "Y"
    else:
        yield Finding("fail", "ib_core", "this kernel has none", "boot one with CONFIG_INFINIBAND")
        return
    if is_foreign:
        fix = "remove the vendor's RDMA stack (such as OFED), and boot with the kernel's own"
        yield Finding("fail", "ib_core", "it is out of tree, and Tandem is built against the kernel's headers", fix)
    else:
        yield Finding("ok", "ib_core", "the kernel's own")


def examine_module(machine: Machine) -> Iterator[Finding]:
    if machine.has("/sys/module/ib_tandem"):
        yield Finding("ok", "ib_tandem", "loaded")
        if not machine.has(kernel.CONFIGFS):
            yield Finding("fail", "configfs", "not mounted", "mount -t configfs configfs /sys/kernel/config")
        return
    if not machine.module("ib_tandem", "filename"):
        fix = "run 'make install', or with the package see 'dkms status tandem'"
        yield Finding("fail", "ib_tandem", f"not installed for Linux {machine.release}", fix)
        return
    yield Finding("warn", "ib_tandem", "installed, but not loaded", "modprobe ib_tandem")
    is_locked = re.search(r"\[(integrity|confidentiality)]", machine.read("/sys/kernel/security/lockdown"))
    if is_locked or machine.read("/sys/module/module/parameters/sig_enforce") == "Y":
        if signer := machine.module("ib_tandem", "signer"):
            text = f"this kernel demands one that it trusts, and ib_tandem's is by '{signer}'"
            yield Finding("warn", "signature", text, "if the load is refused, enrol that key with 'mokutil --import'")
        else:
            fix = "install with SIGN_KEY= and SIGN_CERT=, or use the DKMS package"
            yield Finding("fail", "signature", "this kernel demands one, and ib_tandem has none", fix)


def may_lack_qp0(machine: Machine, port: Port) -> bool:
    """A multi-plane port has no QP0, and so no issm device. A virtual function may have one that it cannot use."""
    owners = [
        (machine.read(f"{MAD_DEVICES}/{name}/ibdev"), machine.read(f"{MAD_DEVICES}/{name}/port"))
        for name in machine.names(MAD_DEVICES)
        if name.startswith("issm")
    ]
    return (
        (port.device, port.number) not in owners
        or machine.has(f"{port.device_folder}/device/physfn")
        or bool(integer(port.read("cap_mask") or "0") & IB_PORT_SM_DISABLED)
    )


def examine_manager(machine: Machine, port: Port) -> Finding:
    """Query the subnet manager. sysfs is not enough: a port stays active, and keeps `sm_lid`, after it has died."""
    subject, lid = f"SM of {port}", port.read("sm_lid")
    if os.geteuid() or not machine.has(f"{MAD_DEVICES}/abi_version"):
        return Finding(
            "warn", subject, f"last known at LID {lid}; not asked", "as root: modprobe ib_umad, and run this"
        )
    status, output = programs.run("sminfo", "-C", port.device, "-P", port.number)
    if status == programs.MISSING:
        return Finding("warn", subject, f"last known at LID {lid}; not asked", "install infiniband-diags, for sminfo")
    if not status and "SMINFO_MASTER" in output:
        return Finding("ok", subject, f"the master answers at LID {lid}")
    # sminfo needs QP0. Tandem needs only the subnet administrator, which it reaches through QP1.
    status, output = programs.run("saquery", "-C", port.device, "-P", port.number, "-c")
    if not status and "ClassPortInfo" in output:
        return Finding("ok", subject, f"its subnet administrator answers at LID {lid}")
    if may_lack_qp0(machine, port):
        text = f"no answer at LID {lid}, but a virtual function or a multi-plane port may be unable to ask"
        return Finding("warn", subject, text, "run 'tandem selftest', which asks as Tandem does")
    return Finding("fail", subject, f"no master answers at LID {lid}", ADVICE["no_sm"])


def examine_soft_roce(machine: Machine, device: str, netdev: str) -> Iterator[Finding]:
    """Look for two faults of Linux 7.3's Soft-RoCE: a stopped QP1, and the lock-up with page pools."""
    if (queue_pairs := machine.queue_pairs(device)) is None:
        yield Finding("warn", f"QP1 of {device}", "not examined", "install iproute2, for rdma")
    elif any(each.get("state") == "ERR" for each in queue_pairs):
        text = "Soft-RoCE has stopped it, so no connection to or from this node can be made"
        fix = f"rdma link delete {device} && rdma link add {device} type rxe netdev {netdev}"
        yield Finding("fail", f"QP1 of {device}", text, fix)
    try:
        exposed = sorted(machine.page_pools() & machine.lower_netdevs(netdev))
    except OSError as error:
        # A kernel without CONFIG_PAGE_POOL does not know the request.
        if error.errno != errno.EOPNOTSUPP:
            yield Finding("warn", device, f"page pools were not examined ({error.strerror or error})", LOCK_UP)
        return
    if exposed:
        text = f"{', '.join(exposed)} has a page pool, so a QP that fails under traffic can lock the machine up"
        yield Finding("warn", device, text, "keep Soft-RoCE to test machines, or use a card without a page pool")


def examine_port(machine: Machine, port: Port) -> Iterator[Finding]:
    if obstacle := port.obstacle():
        yield Finding("fail", str(port), obstacle.text, obstacle.fix)
    else:
        yield Finding("ok", str(port), port.summary())
        if port.is_infiniband:
            yield examine_manager(machine, port)
        # Older versions of the tool print the word, and newer ones a Boolean.
        if port.details.get("adaptive-moderation") in ("on", True):
            text = "adaptive CQ moderation is on, which can add up to 32 us to each completion of a round trip"
            fix = f"to measure latency: rdma dev set {port.device} adaptive-moderation off"
            yield Finding("warn", str(port), text, fix)
    # Only Soft-RoCE's devices have this file.
    if netdev := machine.read(f"{port.device_folder}/parent"):
        yield from examine_soft_roce(machine, port.device, netdev)


def examine_ports(machine: Machine) -> Iterator[Finding]:
    examined = [list(examine_port(machine, port)) for port in ports.every(machine)]
    if not examined:
        fix = f"load the adapter's driver, or without one: rdma link add rxe0 type rxe netdev NETDEV. {LOCK_UP}"
        yield Finding("fail", "ports", "there is no RDMA device", fix)
    # One working port is enough. Most adapters have an unused port, which deserves only a warning.
    one_works = any(all(finding.level != "fail" for finding in port) for port in examined)
    for finding in (finding for port in examined for finding in port):
        yield finding._replace(level="warn") if one_works and finding.level == "fail" else finding


def last_error(machine: Machine, folder: str, subject: str, advice: dict[str, str]) -> Iterator[Finding]:
    code, text = (machine.read(f"{folder}/{file}") for file in ("error_code", "last_error"))
    if code not in ("", "none"):
        yield Finding("warn", subject, f"{code}: {text}", advice.get(code, ""))


def examine_endpoints(machine: Machine) -> Iterator[Finding]:
    for name in machine.names(kernel.SYSFS):
        folder = f"{kernel.SYSFS}/{name}"
        # With sockets=off, an ordinary endpoint may have that name.
        if name != kernel.SOCKETS or machine.has(f"{folder}/result"):
            yield from last_error(machine, folder, name, ADVICE)
            continue
        yield Finding("ok", name, "on")
        yield from last_error(machine, folder, name, ADVICE | SOCKET_ADVICE)
        for number in sorted(machine.names(f"{folder}/channels"), key=int):
            yield from last_error(machine, f"{folder}/channels/{number}", f"{name}.{number}", ADVICE | SOCKET_ADVICE)


def examine_node(machine: Machine) -> Iterator[Finding]:
    for part in (examine_kernel, examine_namespace, examine_core, examine_module, examine_ports):
        yield from part(machine)


def examine(machine: Machine) -> Report:
    findings = [*examine_node(machine), *examine_endpoints(machine)]
    is_ready = all(finding.level != "fail" for finding in findings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.level:<6}{finding.subject}: {finding.text}")
        lines += [f"      fix: {finding.fix}"] * bool(finding.fix)
    if is_ready:
        lines.append("Ready. Run 'tandem listen' on one node, and 'tandem check' with its address on the other.")
    data = {"ready": is_ready, "findings": [finding._asdict() for finding in findings]}
    return Report(PASSED if is_ready else FAILED, data, lines)


def run(_options: Namespace) -> Report:
    return examine(Machine())
