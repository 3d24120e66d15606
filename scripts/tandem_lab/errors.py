# SPDX-License-Identifier: GPL-2.0
"""What can go wrong in a lab."""


class LabError(Exception):
    pass


class Timeout(LabError):
    pass


class NodeDown(LabError):
    """The guest crashed, or was switched off."""


class CommandFailed(LabError):
    pass
