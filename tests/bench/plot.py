# SPDX-License-Identifier: GPL-2.0
"""The plot of a streamed message's cost against its size. Each kernel has a panel."""

import subprocess
from pathlib import Path

from guest import SOURCES, CountingGuest, Work
from report import Report
from targets import SIZES

from tandem_lab import LabError


def measure(
    report: Report, guest: CountingGuest, sizes: tuple[int, ...] = SIZES, volume: int = 8 << 20, most: int = 5000
) -> None:
    """Each peer streams about `volume` bytes at each size, in at most `most` messages."""
    peers, kernel = guest.peers(), guest.config.kernel
    print(f"\n{'stream, bytes':<14}" + "".join(f"{peer:>12}" for peer in peers))
    lines = [" ".join(["size", *peers])]
    for size in sizes:
        work = Work("stream", size, min(most, volume // size))
        costs = {peer: round(run(work).elapsed / work.count) for peer, run in peers.items()}
        print(f"{size:<14}" + "".join(f"{cost:>12,}" for cost in costs.values()), flush=True)
        lines.append(" ".join(map(str, [size, *costs.values()])))
        report.results.setdefault("sizes", {}).setdefault(kernel, []).append({"size": size} | costs)
    (report.folder / f"sizes-{kernel}.dat").write_text("\n".join(lines) + "\n")


def draw(folder: Path, *kernels: str) -> None:
    command = ["gnuplot", "-e", f"kernels='{' '.join(kernels)}'", str(SOURCES / "sizes.gnuplot")]
    if subprocess.run(command, cwd=folder, check=False).returncode:
        raise LabError("gnuplot failed")
