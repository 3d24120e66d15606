# SPDX-License-Identifier: GPL-2.0
"""QEMU guests joined by an RDMA fabric. Runs inside scripts/in-root; see Documentation/developer/lab.rst."""

from .config import Config
from .errors import CommandFailed, LabError, NodeDown, Timeout
from .job import Job
from .lab import Cable, Lab
from .node import Node
from .waiting import wait_until

__all__ = ["Cable", "CommandFailed", "Config", "Job", "Lab", "LabError", "Node", "NodeDown", "Timeout", "wait_until"]
