# SPDX-License-Identifier: GPL-2.0
"""What `listen` and `connect` share: creating, confirming and removing an endpoint that outlasts the command."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator

from . import keys
from .kernel import CONFIGFS, Endpoint, prepare_configfs
from .report import PASSED, CannotRun, Report

COMMANDS = {"secondary": "listen", "primary": "connect"}
"""The command that makes and stops an endpoint, by role."""
UNLESS_GIVEN = {"allow": "", "device": "", "pkey": "", "connect_timeout_ms": "0", "enable": "1"}
"""The values that an existing endpoint must have, unless the command line gives others."""


def named(options: Namespace) -> Endpoint:
    if options.force and not options.stop:
        raise CannotRun("--force needs --stop")
    return Endpoint(options.name or f"{options.command}-{options.service}")


def role(endpoint: Endpoint) -> str:
    return endpoint.setting("role").lower()


def stop_first(endpoint: Endpoint) -> str:
    command = COMMANDS.get(role(endpoint), "listen")
    return f"run 'tandem {command} --stop --name {endpoint.name}' first, or give another --name"


def check_empty(endpoint: Endpoint) -> None:
    """Fail if the endpoint's channel holds messages, which removing the endpoint would discard."""
    if not endpoint.has_channel():
        return
    counts = {kind: int(endpoint.read(f"channel/{kind}")) for kind in ("unread", "undelivered")}
    if held := " and ".join(f"{count} {kind}" for kind, count in counts.items() if count):
        raise CannotRun(
            f"{endpoint.name} holds {held} message(s), which stopping would discard",
            f"read {endpoint.node} and let the peer read, or give --force",
        )


def stop(endpoint: Endpoint, options: Namespace) -> Report:
    prepare_configfs()
    if not endpoint.exists():
        existing = ", ".join(sorted(os.listdir(CONFIGFS))) or "none"
        raise CannotRun(f"configfs has no endpoint '{endpoint.name}'; those that it has: {existing}", "give --name")
    present = role(endpoint)
    if (command := COMMANDS.get(present, options.command)) != options.command:
        raise CannotRun(
            f"{endpoint.name} is a {present}, which 'tandem {options.command}' does not stop",
            f"run 'tandem {command} --stop --name {endpoint.name}'",
        )
    if not options.force:
        check_empty(endpoint)
    endpoint.remove()
    what = f"{endpoint.name}, a loopback endpoint," if present == "loopback" else endpoint.name
    return Report(PASSED, {"endpoint": endpoint.name, "state": "removed"}, [f"{what} is removed"])


@contextlib.contextmanager
def created(endpoint: Endpoint, settings: dict[str, str], secret: bytes | None) -> Iterator[None]:
    """Create and configure the endpoint, for the body to enable. Remove it if the body raises."""
    is_ours = True
    try:
        try:
            endpoint.create()
        except CannotRun as error:
            # Another command may have just created it.
            is_ours = not isinstance(error.__cause__, OSError)
            raise
        endpoint.configure(**settings | keys.install(endpoint.name, secret))
        yield
    except BaseException:
        if is_ours:
            endpoint.remove()
        raise


def confirm(endpoint: Endpoint, settings: dict[str, str], secret: bytes | None) -> None:
    """Accept an existing endpoint only if it has these settings, and no restriction besides."""
    for key, value in ({"role": ""} | UNLESS_GIVEN | settings).items():
        if key != "key" and (present := endpoint.setting(key)) != value.strip():
            raise CannotRun(f"{endpoint.name} exists, with {key}={present}", stop_first(endpoint))
    # A module from before the setting `key` may still be loaded.
    has_key = os.path.exists(f"{endpoint.config}/key") and bool(endpoint.setting("key"))
    wants_key = secret is not None or "key" in settings
    if has_key and wants_key:
        # Equal descriptions prove nothing: the module has a copy of what the key held at the time.
        raise CannotRun(f"{endpoint.name} exists, with a key that cannot be compared to this one", stop_first(endpoint))
    if has_key or wants_key:
        raise CannotRun(f"{endpoint.name} exists, {'with' if has_key else 'without'} a key", stop_first(endpoint))
