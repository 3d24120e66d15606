# SPDX-License-Identifier: GPL-2.0
"""The guests' ordinary user."""

USER = 1000
"""Its user and group ID."""


def as_user(*words: object) -> list[str]:
    """A command for `node.run` or `node.start` that runs as USER, without capabilities."""
    return ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", *map(str, words)]
