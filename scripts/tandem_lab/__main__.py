# SPDX-License-Identifier: GPL-2.0
"""The command line of scripts/lab."""

import argparse
import os
import sys

from .architectures import ARCHITECTURES
from .config import KERNELS, PROFILES, SMC_KERNEL, Config
from .errors import LabError, exit_status
from .fabrics import FABRICS
from .lab import Lab
from .packages import package_names
from .scripts import run_script
from .shares import Share
from .shells import run_shells
from .waiting import in_parallel

DESCRIPTION = """Boot guests joined by an RDMA fabric, with all that ib_tandem.ko depends on loaded. Run the bash
file SCRIPT (or standard input, unless it is a terminal) as root on every node at once, or else open a shell on each.
Scripts get $NODE, $MODULES, the shared folder $SHARED, and `barrier NAME`, which waits for all nodes."""
SHARE_HELP = "let the guests read and write DIR, at the same path; may be repeated. Scripts start in the first DIR"
PACKAGE_HELP = "give the guests a Debian package and its dependencies; may be repeated, or be a list: qperf,strace"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/lab", usage="%(prog)s [options] [SCRIPT]", description=DESCRIPTION, allow_abbrev=False
    )
    parser.add_argument("--fabric", choices=FABRICS, default=Config.fabric, help="default: %(default)s")
    parser.add_argument("--nodes", type=int, choices=(1, 2), default=Config.nodes, help="default: %(default)s")
    parser.add_argument("--cables", type=int, choices=(1, 2), default=Config.cables, help="default: %(default)s")
    parser.add_argument("--kernel", choices=(*KERNELS, SMC_KERNEL), default=Config.kernel, help="default: %(default)s")
    parser.add_argument(
        "--release", metavar="NAME", default="", help="another Debian kernel: 7.2, 7.3, 7.3-rt, 7.3-16k"
    )
    parser.add_argument("--arch", choices=ARCHITECTURES, default=Config.arch, help="default: %(default)s")
    parser.add_argument("--profile", choices=PROFILES, default=Config.profile, help="the driver to imitate; only on ib")
    parser.add_argument("--strict-dma", action="store_true", help="make a missing DMA map or sync show; only on ib")
    parser.add_argument("--page-pool", action="store_true", help="cards with which Soft-RoCE can lock up")
    parser.add_argument("--share", metavar="DIR", type=Share.parse, action="append", default=[], help=SHARE_HELP)
    parser.add_argument("--package", metavar="NAME", type=package_names, action="extend", default=[], help=PACKAGE_HELP)
    clock = parser.add_mutually_exclusive_group()
    clock.add_argument("--icount", action="store_true", help="one CPU, whose clock counts 1 ns per instruction")
    clock.add_argument("--kvm", action="store_true", help="use KVM instead of software emulation")
    parser.add_argument("--script-fd", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.strict_dma and not arguments.fabric.startswith("ib"):
        parser.error("--strict-dma needs the software adapter: add --fabric ib")
    if arguments.profile and arguments.fabric != "ib":
        parser.error(f"--profile needs --fabric ib, and the fabric is {arguments.fabric}")
    return arguments


def main() -> None:
    options = vars(parse_arguments())
    descriptor = options.pop("script_fd")
    config = Config(shares=tuple(options.pop("share")), packages=tuple(options.pop("package")), **options)
    script = None
    if descriptor is not None or not os.isatty(0):
        with open(descriptor or 0, "rb") as file:
            script = file.read()

    config.build()
    print(f"==> Booting {config.nodes} node(s): {config.kernel_name} kernel, {config.fabric} fabric", file=sys.stderr)
    with Lab(config) as lab:
        in_parallel(lab.fabric.serve_programs, lab.nodes)
        if script is None:
            run_shells(lab)
        elif failures := run_script(lab, script):
            raise LabError("\n".join(failures + lab.warnings()))
        lab.check_kernels()


sys.exit(exit_status(main))
