# SPDX-License-Identifier: GPL-2.0
"""make demo: runs one check between two nodes, and prints each node's log and counters."""

import argparse
import sys
from collections.abc import Callable

from . import Config, Lab, LabError, Node
from .errors import exit_status
from .fabrics import FABRICS, IB_CM_FABRICS
from .infiniband import InfiniBand

ENDPOINT = "/sys/class/tandem/tandem0"


def load(node: Node, **parameters: str) -> None:
    print(f"node{node.number}# insmod ib_tandem.ko", *(f"{name}={value}" for name, value in parameters.items()))
    node.insmod("ib_tandem", timeout=None, **parameters)


def show_subnet(node: Node) -> None:
    for tool in ("ibstatus", "sminfo", "ibhosts", "ibnetdiscover"):
        print(f"node{node.number}# {tool}\n{node.run([tool]).output}", flush=True)


def report(node: Node, role: str) -> None:
    print(f"\n==> dmesg on {node}, the {role}\n{node.dmesg()}\n\n==> {ENDPOINT} on {node}")
    statistics = [f"stats/{name}" for name in node.listdir(f"{ENDPOINT}/stats")]
    for name in ["state", "result", *statistics]:
        print(f"{name:<22}{node.read(f'{ENDPOINT}/{name}')}")


def demonstrate(lab: Lab) -> None:
    primary, secondary = lab.nodes
    if isinstance(lab.fabric, InfiniBand):
        show_subnet(primary)
    lab.check_kernels(clear_logs=True)
    load(secondary, role="secondary")
    secondary.wait_for(f"{ENDPOINT}/state", "listening")
    load(primary, role="primary", peer=lab.fabric.address(secondary))
    try:
        result = primary.wait_for(f"{ENDPOINT}/result", "pass", "fail")
    finally:
        report(secondary, "secondary")
        report(primary, "primary")
    if result != "pass":
        raise LabError(f"the check failed: {primary.read(f'{ENDPOINT}/last_error')}")
    lab.check_kernels()
    print(f"\n==> Passed: {primary.read(f'{ENDPOINT}/stats/rx_messages')} messages came back, every byte verified")


def run(target: str, demonstration: Callable[[Lab], None], fabrics: list[str] = IB_CM_FABRICS) -> None:
    """Boot the lab that the arguments of this make target ask for."""
    parser = argparse.ArgumentParser(f"make {target}", usage="%(prog)s [FABRIC=" + "|".join(fabrics) + "]")
    parser.add_argument(
        "FABRIC", choices=fabrics, nargs="?", default=Config.fabric, type=lambda name: name.strip().lower()
    )
    config = Config(fabric=parser.parse_args().FABRIC)
    config.build()
    print(f"==> Booting two guests on Debian's kernel, joined by {FABRICS[config.fabric].title}", flush=True)
    with Lab(config) as lab:
        demonstration(lab)


if __name__ == "__main__":
    sys.exit(exit_status(lambda: run("demo", demonstrate)))
