# SPDX-License-Identifier: GPL-2.0
"""Running one bash script on every node at once."""

import sys

from .errors import NodeDown
from .lab import Lab
from .node import Node
from .waiting import in_parallel


def run_script(lab: Lab, script: bytes) -> list[str]:
    """Print each line of output behind its node's number, and return what failed."""
    path = lab.shared / ".script"
    path.write_bytes(script)
    enter = ["env", "-C", str(lab.config.shares[0].path)] if lab.config.shares else []

    def run(node: Node) -> str | None:
        try:
            job = node.start([*enter, "bash", str(path)])
            for line in job.lines():
                sys.stdout.write(f"[{node.number}] {line}\n")
                sys.stdout.flush()
        except NodeDown:
            return f"{node} went down during the script"
        finally:
            (lab.shared / f".barrier/ended-{node.number}").touch()
        return f"the script ended with status {job.status} on {node}" if job.status else None

    return [failure for failure in in_parallel(run, lab.nodes) if failure]
