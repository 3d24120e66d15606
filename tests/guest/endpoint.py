# SPDX-License-Identifier: GPL-2.0
"""A Tandem endpoint in a guest, used through its sysfs and configfs files.

secondary = Endpoint.load(node2, role="secondary")
primary = Endpoint.create(node1, "first", role="primary", peer=lab.fabric.address(node2))
primary.wait_for_pass()

The harness removes endpoints of both kinds after each test.
"""

from shared_lab import CONFIGFS

LONG_TIMEOUT_MS = 120_000
"""The tests' default `peer_timeout_ms`. It is long, so that a busy host causes no timeout."""


def with_defaults(settings):
    """Add the tests' defaults. A value of None selects the module's own default."""
    return {key: value for key, value in ({"peer_timeout_ms": LONG_TIMEOUT_MS} | settings).items() if value is not None}


def add_key(node, secret="the right secret", name="tandem:test", kind="logon"):
    """Put a key in root's keyring, and return its description."""
    node.run(["keyctl", "add", kind, name, secret, "@u"])
    return name


class Endpoint:
    def __init__(self, node, name="tandem0"):
        self.node, self.name = node, name
        self.folder, self.config = f"/sys/class/tandem/{name}", f"{CONFIGFS}/{name}"

    def __str__(self):
        return f"{self.name} on {self.node}"

    @classmethod
    def load(cls, node, **settings):
        """Make tandem0 by loading the module."""
        node.insmod("ib_tandem", **with_defaults(settings))
        return cls(node)

    @classmethod
    def create(cls, node, name, enable=True, **settings):
        """Make an endpoint in configfs, after loading the module if need be."""
        endpoint = cls(node, name)
        if "ib_tandem" not in node.loaded_modules():
            node.insmod("ib_tandem")
        node.mkdir(endpoint.config)
        endpoint.configure(**with_defaults(settings))
        if enable:
            endpoint.configure(enable=1)
        return endpoint

    def configure(self, **attributes):
        """Write to configfs, in this order."""
        for key, value in attributes.items():
            self.node.write(f"{self.config}/{key}", f"{value}\n")

    def remove(self):
        """Undo `create` or `load`."""
        if self.node.exists(self.config):
            self.node.rmdir(self.config)
        else:
            self.node.rmmod("ib_tandem")

    def read(self, file):
        return self.node.read(f"{self.folder}/{file}")

    def write(self, file, value):
        self.node.write(f"{self.folder}/{file}", f"{value}\n")

    def files(self, folder):
        """The text of each file in a folder such as `path`, by name."""
        return {name: self.read(f"{folder}/{name}") for name in self.node.listdir(f"{self.folder}/{folder}")}

    def stat(self, name):
        return int(self.read(f"stats/{name}"))

    def stats(self):
        return {name: int(value) for name, value in self.files("stats").items()}

    def connections(self):
        return sorted(self.node.listdir(f"{self.folder}/connections"), key=int)

    def wait_for(self, file, *values, timeout=None):
        return self.node.wait_for(f"{self.folder}/{file}", *values, timeout=timeout)

    def wait_for_state(self, *states, timeout=None):
        return self.wait_for("state", *states, timeout=timeout)

    def wait_for_error(self, *codes, timeout=None):
        """Wait for one of these words in `error_code`; return `last_error`."""
        self.wait_for("error_code", *codes, timeout=timeout)
        return self.read("last_error")

    def wait_for_result(self, timeout=None):
        return self.wait_for("result", "pass", "fail", timeout=timeout)

    def wait_for_pass(self, timeout=None):
        assert self.wait_for_result(timeout) == "pass", f"{self}: {self.read('last_error')}"

    def wait_for_failure(self, code, timeout=None):
        """The check must fail with this `error_code`; return `last_error`."""
        outcome = self.wait_for_result(timeout), self.read("error_code")
        assert outcome == ("fail", code), f"{self}: {outcome}: {self.read('last_error')}"
        return self.read("last_error")

    def wait_for_traffic(self):
        """Wait until more messages have been sent or received than now."""
        before = self.stat("tx_messages") + self.stat("rx_messages")
        self.node.wait_until(
            lambda: self.stat("tx_messages") + self.stat("rx_messages") > before, f"traffic on {self.name}"
        )

    def start(self, **settings):
        """Start another check, after changing any of `mode`, `count`, `size` and `depth`."""
        for key, value in (settings | {"run": 1}).items():
            self.write(key, value)

    def check(self, **settings):
        """Run another check, which must pass."""
        self.start(**settings)
        self.wait_for_pass()
