# SPDX-License-Identifier: GPL-2.0
"""Parses the command line, runs one command and prints its report."""

import argparse
import importlib
import itertools
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from .report import COULD_NOT_RUN, LARGEST_SIZE, PASSED, CannotRun, Interrupted, Report, integer, printable, version

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
RESERVED = ("role", "peer", "enable", "service", "mode", "count", "size")
"""The settings that --set refuses, because a command or a dedicated option sets them."""


class Version(argparse.Action):
    def __call__(self, *_: object) -> NoReturn:
        sys.exit(show(Report(PASSED, {"version": version()}, [f"tandem {version()}"]), "--json" in sys.argv))


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CannotRun(message, f"see '{self.prog} --help'")


def between(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"expected {least} to {most}, not {text}")
        return value

    return number


def items(text: str) -> list[str]:
    if not (found := [item.strip().lower() for item in text.split(",") if item.strip()]):
        raise argparse.ArgumentTypeError("expected a comma-separated list")
    return found


def sizes(text: str) -> list[str]:
    """Parse a list of sizes. Refuse "65,536": the user may mean one size, but the comma would make it two."""
    for number in re.findall(r"(?<!\w)\d+(?:,\d+\b)+", text):
        groups = number.split(",")
        for run in (groups, *itertools.pairwise(groups)):
            if may_be_one_size(run, alone=run is groups):
                choice = f"write {''.join(run)} for one size, or '{', '.join(run)}' for several"
                raise argparse.ArgumentTypeError(f"'{','.join(run)}' is ambiguous: {choice}")
    return items(text)


def may_be_one_size(groups: Sequence[str], alone: bool) -> bool:
    """Whether the groups could be one size with thousands separators. `alone`: no other number is next to them."""
    if not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", ",".join(groups)):
        return False
    if any(group.startswith("0") for group in groups):
        return True
    # Powers of two, as in 64,512, are a list.
    if all(int(group).bit_count() == 1 for group in groups):
        return False
    whole = int("".join(groups))
    return whole <= LARGEST_SIZE and (alone or whole.bit_count() == 1)


def non_empty(text: str) -> str:
    """The module takes an empty value as "all". An unset shell variable must not lift a restriction."""
    if not text.strip():
        raise argparse.ArgumentTypeError("the value is empty; to mean all, leave the option out")
    return text


def key_file(text: str) -> str:
    """An unset shell variable must not turn authentication off."""
    if not text.strip():
        raise argparse.ArgumentTypeError("the value is empty; give a file, or - for standard input")
    return text


def setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not '{text}'")
    key = key.strip().lower()
    if not value.strip():
        raise argparse.ArgumentTypeError(f"{key} is empty; for its default, leave it out")
    if key in RESERVED:
        raise argparse.ArgumentTypeError(f"{key} is decided by the command or by an option of its own")
    return key, value


def parser() -> Parser:
    top = Parser("tandem", description="Check kernel RDMA between two nodes.", epilog="See tandem(8).")
    top.add_argument("--version", action=Version, nargs=0, help="print the version")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, purpose: str) -> Parser:
        return commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")

    status = command("status", "show the endpoints, their connections, and the sockets")
    listen = command("listen", "make a secondary, which serves checks until it is stopped")
    connect = command("connect", "make a channel to a peer, and print the path of its device")
    check = command("check", "exchange verified messages with a peer; show latency and bandwidth")
    selftest = command("selftest", "run every mode at the edge sizes, and write a report")
    dump = command("dump", "print every file of the endpoints, for diff")
    diff = command("diff", "name what disagrees between two ends' dumps")
    doctor = command("doctor", "examine the kernel, modules, ports and subnet manager")
    run = command("run", "run a program with its TCP sockets replaced by Tandem's")

    run.usage = "%(prog)s [-h] [--json] [--] PROGRAM [ARGUMENT ...]"
    run.add_argument("program", metavar="PROGRAM", nargs="?", help="the words after it are its own arguments")

    for each in (status, dump):
        each.add_argument("endpoints", metavar="ENDPOINT", nargs="*", help="default: all")
    for name in "AB":
        diff.add_argument(name, help="a dump, as text or JSON; - is standard input")

    for each, name, role in ((listen, "listen", "secondary"), (connect, "connect", "primary")):
        each.add_argument("--stop", action="store_true", help=f"remove the {role}")
        each.add_argument("--force", action="store_true", help="with --stop: discard messages that its channel holds")
        each.add_argument("--name", help=f"the endpoint's name (default {name}-SERVICE)")
    listen.add_argument(
        "--allow", metavar="LIST", type=non_empty, help="the addresses or subnets that may connect (default all)"
    )
    listen.add_argument("--mode", type=str.lower, help="'channel' also serves a channel")

    peer = "host name, IP address, LID, GID or port GUID"
    connect.add_argument("peer", metavar="PEER", nargs="?", type=str.strip, help=f"{peer}; not needed with --stop")
    silence = "a connection or a silent peer"
    for each, event in ((connect, "the first connection"), (check, silence), (selftest, silence)):
        each.add_argument(
            "--timeout",
            metavar="S",
            type=between(float, 0.1, 3600),
            default=10.0,
            help=f"seconds to wait for {event} (default 10)",
        )

    option = check.add_argument
    option("peer", metavar="PEER", type=str.strip, help=peer)
    option("--mode", dest="modes", metavar="LIST", type=items, default="ping,stream", help="default %(default)s")
    option(
        "--size",
        "--sizes",
        dest="sizes",
        metavar="LIST",
        type=sizes,
        default="64,1k,16k,256k,1M",
        help="default %(default)s",
    )
    option("--depth", metavar="N", help="most sends in flight on each connection")
    option(
        "--connections",
        metavar="N",
        type=between(integer, 1, 64),
        help="queue pairs to use at once, 1 to 64 (default 1)",
    )
    option("--dump", metavar="FILE", help="write a dump of the last connection")
    length = check.add_mutually_exclusive_group().add_argument
    length(
        "--seconds",
        metavar="S",
        type=between(float, 0.001, 3600),
        default=0.5,
        help="about how long to measure each size (default 0.5)",
    )
    length("--count", metavar="N", type=between(integer, 1, 2**64 - 1), help="send exactly N messages of each size")

    option = selftest.add_argument
    option("peer", metavar="PEER", nargs="?", type=str.strip, help=f"{peer} (default: loopback on each port)")
    option("--mode", dest="modes", metavar="LIST", type=items, help="default: the four checks and channel")
    option("--size", "--sizes", dest="sizes", metavar="LIST", type=sizes, help="default: each mode's edge sizes")
    option(
        "--time-limit",
        metavar="S",
        type=between(float, 0.1, 86400),
        default=600.0,
        help="seconds after which to stop and report (default 600)",
    )

    for each in (listen, connect, check, selftest):
        each.add_argument(
            "--key-file", metavar="FILE", type=key_file, help="the secret that both ends share; - is standard input"
        )
        each.add_argument("--device", type=non_empty, help="RDMA device, device/port, or a netdev to stay on")
        each.add_argument("--service", metavar="N", type=between(integer, 1, 65535), default=7470, help="default 7470")
        each.add_argument(
            "--set",
            metavar="KEY=VALUE",
            type=setting,
            action="append",
            default=[],
            help="any other parameter of ib_tandem",
        )
    for each in (top, status, listen, connect, check, selftest, dump, diff, doctor, run):
        each.add_argument("--json", action="store_true", help="print one JSON object")
    return top


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """This command's own words, and the command line of the program after `run`, which argparse must not see."""
    operands = [index for index, word in enumerate(words) if word == "--" or not word.startswith("-")]
    if len(operands) < 2 or words[operands[0]] != "run":
        return words, []
    own, program = words[: operands[1]], words[operands[1] :]
    return own, program[1:] if program[0] == "--" else program


def interrupt(number: int, _frame: object) -> NoReturn:
    # A second signal must not cut the clean-up short.
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise Interrupted(f"interrupted by {signal.Signals(number).name}")


def execute(options: argparse.Namespace) -> Report:
    keys = ("device", "service", "allow", "mode", "depth", "connections")
    given = {key: getattr(options, key, None) for key in keys}
    options.settings = dict(getattr(options, "set", []))
    options.settings |= {key: str(value) for key, value in given.items() if value is not None}
    try:
        # Importing only one command keeps the start quick on a slow node.
        report: Report = importlib.import_module(f"{__package__}.{options.command}").run(options)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CannotRun.of(error) from error
    return report


def show(report: Report, as_json: bool) -> int:
    if report.status >= COULD_NOT_RUN:
        cause, fix = report.data["error"], report.data["fix"]
        for line in [f"error: {cause}", *[f"  fix: {fix}"] * bool(fix)]:
            print(printable(line), file=sys.stderr)
    for line in [json.dumps(report.data, indent=2)] if as_json else map(printable, report.lines):
        print(line)
    sys.stdout.flush()
    return report.status


def parse_and_execute() -> int:
    words, program = split(sys.argv[1:])
    # Look for --json before parsing, so that a bad command line is reported as JSON too.
    as_json = "--json" in words
    try:
        options = parser().parse_args(words)
        options.program = program
        options.json = as_json = as_json or options.json
        return show(execute(options), as_json)
    except CannotRun as error:
        return show(Report(error.status, {"error": error.cause, "fix": error.fix}, []), as_json)


def main() -> int:
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    try:
        return parse_and_execute()
    except BrokenPipeError:
        # Otherwise Python reports the broken pipe again when it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_RUN
