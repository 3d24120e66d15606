# SPDX-License-Identifier: GPL-2.0
"""The lab's exceptions."""

import signal
import sys
from collections.abc import Callable


class LabError(Exception):
    pass


class Timeout(LabError):
    pass


class NodeDown(LabError):
    """The guest crashed, or was switched off."""


class CommandFailed(LabError):
    pass


def exit_status(main: Callable[[], None]) -> int:
    """Run a command's main function, and end without a traceback if the lab fails or the user interrupts."""
    try:
        main()
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (LabError, OSError) as error:
        sys.stdout.flush()
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
