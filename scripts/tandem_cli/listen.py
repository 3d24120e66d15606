# SPDX-License-Identifier: GPL-2.0
"""tandem listen: creates or removes a secondary."""

from argparse import Namespace

from . import keys, lasting
from .kernel import prepare_configfs
from .report import ADVICE, FAILED, PASSED, CannotRun, Report

FATAL_ERRORS = ("no_device", "service_in_use")


def run(options: Namespace) -> Report:
    endpoint = lasting.named(options)
    if options.stop:
        return lasting.stop(endpoint, options)
    settings, secret = options.settings | {"role": "secondary"}, keys.given(options)
    prepare_configfs()
    if endpoint.exists():
        lasting.confirm(endpoint, settings, secret)
    else:
        with lasting.created(endpoint, settings, secret):
            endpoint.enable()
            if (code := endpoint.read("error_code")) in FATAL_ERRORS:
                raise CannotRun(endpoint.read("last_error"), ADVICE[code])

    files = {name: endpoint.read(name) for name in ("state", "error_code", "last_error")}
    node = endpoint.node if endpoint.has_channel() else None
    data = {"endpoint": endpoint.name, "service": options.service, "device_path": node, **files}
    status = FAILED if files["state"] == "waiting" else PASSED
    if status == FAILED:
        line = f"{endpoint.name} will listen once a port is usable: {files['last_error']}"
    else:
        line = f"{endpoint.name} listens on service {options.service}, until 'tandem listen --stop' with these options"
    return Report(status, data, [line, node] if node else [line])
