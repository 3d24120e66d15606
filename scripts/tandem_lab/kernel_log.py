# SPDX-License-Identifier: GPL-2.0
"""Reading a kernel's log."""

import re

# The first lines of the reports of the kernel's checkers. A driver's pr_warn() or pr_err() does not match.
WARNING = re.compile(
    r"""^\[[ \d.]+\]\ +(
        WARNING: | BUG[: ] | kernel\ BUG | Oops | Kernel\ panic | UBSAN: | ODEBUG:
        | Call\ [Tt]race: | Internal\ error: | Unable\ to\ handle\ kernel
        | -+\[\ cut\ here | INFO:\ (task|trying) | rcu:\ INFO: | watchdog:\ BUG | unregister_netdevice:\ waiting
        | rust_kernel:\ panicked | kmemleak:\ (Cannot|Kernel\ memory\ leak\ detector\ disabled)
    )""",
    re.MULTILINE | re.VERBOSE,
)
# The reports of a failed allocation. kmemleak keeps working without a scan area.
FAILED_ALLOCATION = re.compile(
    r"Call [Tt]race:(?=(?:.*\n){1,6}.* (warn_alloc|__kmem_cache_create_args)\+)|kmemleak: Cannot allocate a scan area"
)
# Soft-RoCE's report of a READ that it gave up half way, from its first line to its last.
ABANDONED_READ = re.compile(r"(-+\[ cut here.*\n.* )?WARNING: .* rxe_completer\+(?:.*\n){1,80}?.* end trace ")


def format_record(record: bytes) -> str:
    """A record of /dev/kmsg, as dmesg prints it."""
    header, _, text = record.partition(b"\n")[0].partition(b";")
    message = text.decode("unicode_escape").encode("latin-1").decode(errors="replace")
    seconds = int(header.split(b",")[2]) / 1e6
    return "\n".join(f"[{seconds:12.6f}] {line}" for line in message.split("\n"))


def first_warning(log: str, expected: re.Pattern[str] | None = None) -> str | None:
    """The first report of a checker that is not `expected`, with the lines that follow it."""
    if expected:
        log = expected.sub("", log)
    match = WARNING.search(log)
    return "\n".join(log[match.start() :].splitlines()[:150]) if match else None
