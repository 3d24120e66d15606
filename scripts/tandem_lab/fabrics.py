# SPDX-License-Identifier: GPL-2.0
"""The fabrics, by the name that --fabric and the tests use."""

from .fabric import Fabric, Roce
from .infiniband import InfiniBand, SmallInfiniBand

FABRICS: dict[str, type[Fabric]] = {"roce": Roce, "ib": InfiniBand, "ib-small": SmallInfiniBand}
