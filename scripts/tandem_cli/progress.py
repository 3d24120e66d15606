# SPDX-License-Identifier: GPL-2.0
"""A progress bar on standard error, if that is a terminal."""

import contextlib
import os
import sys

WIDTH = 24


class Progress:
    def __init__(self, steps: int) -> None:
        self._steps, self._done, self._share, self._title = steps, -1, 0.0, ""

    def next_step(self, title: str) -> None:
        self._done, self._share, self._title = self._done + 1, 0.0, title

    def show(self, share: float, note: str) -> None:
        """`share` is the completed fraction of the current step. The bar never moves backwards."""
        self._share = max(self._share, min(share, 1))
        whole = (self._done + self._share) / self._steps
        self._draw(f"[{'#' * round(WIDTH * whole):.<{WIDTH}}] {whole:4.0%} {self._title}: {note}")

    def clear(self) -> None:
        self._draw("")

    @staticmethod
    def _draw(line: str) -> None:
        # The terminal may have hung up.
        with contextlib.suppress(OSError):
            if sys.stderr.isatty():
                columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                print(f"\r{line[: columns - 1]}\033[K", end="", file=sys.stderr, flush=True)
