# SPDX-License-Identifier: GPL-2.0
"""The fabrics, by the name that --fabric and the tests use."""

from .fabric import Fabric, Iwarp, Roce
from .infiniband import InfiniBand, SmallInfiniBand

FABRICS: dict[str, type[Fabric]] = {"roce": Roce, "ib": InfiniBand, "ib-small": SmallInfiniBand, "iwarp": Iwarp}
IB_CM_FABRICS = [name for name in FABRICS if name != "iwarp"]
"""Those that `ib_tandem` runs on."""
