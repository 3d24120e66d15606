# SPDX-License-Identifier: GPL-2.0
"""tandem listen: creates or removes a secondary."""

import os
from argparse import Namespace

from .kernel import CONFIGFS, Endpoint, prepare_configfs
from .report import ADVICE, FAILED, PASSED, CannotRun, Report

FATAL_ERRORS = ("no_device", "service_in_use")


def check_empty(endpoint: Endpoint) -> None:
    """Fail if the endpoint's channel holds messages, which removing the endpoint would discard."""
    if not os.path.isdir(f"{endpoint.folder}/channel"):
        return
    counts = {kind: int(endpoint.read(f"channel/{kind}")) for kind in ("unread", "undelivered")}
    if held := " and ".join(f"{count} {kind}" for kind, count in counts.items() if count):
        raise CannotRun(
            f"{endpoint.name} holds {held} message(s), which stopping would discard",
            f"read /dev/tandem/{endpoint.name} and let the peer read, or give --force",
        )


def stop(endpoint: Endpoint, force: bool) -> Report:
    if not endpoint.exists():
        existing = ", ".join(sorted(os.listdir(CONFIGFS))) or "none"
        raise CannotRun(f"configfs has no endpoint '{endpoint.name}'; those that it has: {existing}", "give --name")
    if not force:
        check_empty(endpoint)
    endpoint.remove()
    return Report(PASSED, {"endpoint": endpoint.name, "state": "removed"}, [f"{endpoint.name} is removed"])


def start(endpoint: Endpoint, settings: dict[str, str]) -> None:
    endpoint.create()
    try:
        endpoint.configure(**settings, enable=1)
        if (code := endpoint.read("error_code")) in FATAL_ERRORS:
            raise CannotRun(endpoint.read("last_error"), ADVICE[code])
    except BaseException:
        endpoint.remove()
        raise


def confirm(endpoint: Endpoint, settings: dict[str, str]) -> None:
    """Accept an existing listener only if it has these settings, and no restriction besides."""
    for key, value in ({"allow": "", "device": "", "pkey": "", "enable": "1"} | settings).items():
        if (present := endpoint.setting(key)) != value.strip():
            raise CannotRun(
                f"{endpoint.name} exists, with {key}={present}",
                f"run 'tandem listen --stop --name {endpoint.name}' first, or give another --name",
            )


def run(options: Namespace) -> Report:
    settings = options.settings | {"role": "secondary"}
    endpoint = Endpoint(options.name or f"listen-{options.service}")
    if options.force and not options.stop:
        raise CannotRun("--force needs --stop")
    prepare_configfs()
    if options.stop:
        return stop(endpoint, options.force)
    (confirm if endpoint.exists() else start)(endpoint, settings)

    files = {name: endpoint.read(name) for name in ("state", "error_code", "last_error")}
    data = {"endpoint": endpoint.name, "service": options.service, **files}
    if files["state"] == "waiting":
        lines = [f"{endpoint.name} will listen once a port is usable: {files['last_error']}"]
        return Report(FAILED, data, lines)
    lines = [f"{endpoint.name} listens on service {options.service}, until 'tandem listen --stop' with these options"]
    return Report(PASSED, data, lines)
