# SPDX-License-Identifier: GPL-2.0
"""tandem doctor: examines the node, and names each problem with its fix."""

import contextlib
import errno
import json
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

from . import kernel, page_pools, programs
from .report import ADVICE, FAILED, PASSED, Report

OLDEST = (7, 3)
DEVICES = "/sys/class/infiniband"
LOCK_UP = "Soft-RoCE can lock the machine up on a card that has a page pool, so keep it to test machines"


class Finding(NamedTuple):
    level: str
    """ok, warn or fail."""
    subject: str
    text: str
    fix: str = ""


class Machine:
    """The node to examine. Tests give a `root` folder with made-up files."""

    def __init__(self, root: str = "") -> None:
        self.root = root
        self.release = self.read("/proc/sys/kernel/osrelease")

    def read(self, path: str) -> str:
        """The file's text, or "" if it is missing or unreadable."""
        with contextlib.suppress(OSError):
            return kernel.read(self.root + path)
        return ""

    def has(self, path: str) -> bool:
        return os.path.exists(self.root + path)

    def names(self, folder: str) -> list[str]:
        return sorted(os.listdir(self.root + folder)) if self.has(folder) else []

    def module(self, name: str, field: str) -> str:
        """What modinfo says of the installed module."""
        status, output = programs.run("modinfo", "-F", field, name)
        return "" if status else output

    def queue_pairs(self, device: str) -> list[dict[str, object]] | None:
        """What the `rdma` tool says of the device's QP1, or None if the tool is missing or fails."""
        status, output = programs.run("rdma", "-j", "resource", "show", "qp", "link", f"{device}/1", "type", "GSI")
        return None if status else list(json.loads(output or "[]"))

    def page_pools(self) -> set[str]:
        return page_pools.netdevs()

    def lower_netdevs(self, netdev: str) -> set[str]:
        """The netdev itself and, for a VLAN, a bond or the like, the netdevs under it."""
        lower = [name[6:] for name in self.names(f"/sys/class/net/{netdev}") if name.startswith("lower_")]
        return {netdev}.union(*map(self.lower_netdevs, lower))

    def configuration(self) -> str:
        if self.has("/proc/config.gz"):
            import gzip

            with gzip.open(f"{self.root}/proc/config.gz", "rt") as file:
                return file.read()
        return self.read(f"/boot/config-{self.release}") or self.read(f"/lib/modules/{self.release}/build/.config")


def examine_kernel(machine: Machine) -> Iterator[Finding]:
    title, fix = f"Linux {machine.release}", "boot Linux 7.3 or later with CONFIG_RUST=y, such as Debian 13's backports"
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


def examine_manager(machine: Machine, device: str, number: str) -> Finding:
    """Query the subnet manager. sysfs is not enough: a port stays active, and keeps `sm_lid`, after it has died."""
    subject, lid = f"SM of {device}/{number}", machine.read(f"{DEVICES}/{device}/ports/{number}/sm_lid")
    if os.geteuid() or not machine.has("/sys/class/infiniband_mad/abi_version"):
        return Finding(
            "warn", subject, f"last known at LID {lid}; not asked", "as root: modprobe ib_umad, and run this"
        )
    status, output = programs.run("sminfo", "-C", device, "-P", number)
    if status == programs.MISSING:
        return Finding("warn", subject, f"last known at LID {lid}; not asked", "install infiniband-diags, for sminfo")
    if status or "SMINFO_MASTER" not in output:
        return Finding("fail", subject, f"no master answers at LID {lid}", ADVICE["no_sm"])
    return Finding("ok", subject, f"the master answers at LID {lid}")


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


def examine_port(machine: Machine, device: str, number: str) -> Iterator[Finding]:
    folder, subject = f"{DEVICES}/{device}/ports/{number}", f"{device}/{number}"
    state, physical = (machine.read(f"{folder}/{file}").partition(": ")[2] for file in ("state", "phys_state"))
    is_infiniband = machine.read(f"{folder}/link_layer") == "InfiniBand"
    if "RNIC" in machine.read(f"{DEVICES}/{device}/node_type"):
        yield Finding("fail", subject, "iWARP, which Tandem does not support", "use an InfiniBand or RoCE port")
    elif is_infiniband and state in ("INIT", "ARMED"):
        yield Finding("fail", subject, "it has a link, but no subnet manager has activated it", ADVICE["no_sm"])
    elif not state.startswith("ACTIVE"):
        fix = ADVICE["link_down"] if is_infiniband else "bring its netdev up, and " + ADVICE["link_down"]
        yield Finding("fail", subject, f"down ({physical})", fix)
    elif is_infiniband:
        yield Finding("ok", subject, f"InfiniBand, active, LID {machine.read(f'{folder}/lid')}")
        yield examine_manager(machine, device, number)
    elif netdev := machine.read(f"{folder}/gid_attrs/ndevs/0"):
        yield Finding("ok", subject, f"RoCE, active, on {netdev}")
    else:
        yield Finding("ok", subject, "RoCE, active")
    # Only Soft-RoCE's devices have this file.
    if netdev := machine.read(f"{DEVICES}/{device}/parent"):
        yield from examine_soft_roce(machine, device, netdev)


def examine_ports(machine: Machine) -> Iterator[Finding]:
    ports = [
        list(examine_port(machine, device, number))
        for device in machine.names(DEVICES)
        for number in machine.names(f"{DEVICES}/{device}/ports")
    ]
    if not ports:
        fix = f"load the adapter's driver, or without one: rdma link add rxe0 type rxe netdev NETDEV. {LOCK_UP}"
        yield Finding("fail", "ports", "there is no RDMA device", fix)
    # One working port is enough. Most adapters have an unused port, which deserves only a warning.
    one_works = any(all(finding.level != "fail" for finding in port) for port in ports)
    for finding in (finding for port in ports for finding in port):
        yield finding._replace(level="warn") if one_works and finding.level == "fail" else finding


def examine_endpoints(machine: Machine) -> Iterator[Finding]:
    for name in machine.names(kernel.SYSFS):
        code, text = (machine.read(f"{kernel.SYSFS}/{name}/{file}") for file in ("error_code", "last_error"))
        if code not in ("", "none"):
            yield Finding("warn", name, f"{code}: {text}", ADVICE.get(code, ""))


def examine(machine: Machine) -> Report:
    parts = (examine_kernel, examine_namespace, examine_core, examine_module, examine_ports, examine_endpoints)
    findings = [finding for part in parts for finding in part(machine)]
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
