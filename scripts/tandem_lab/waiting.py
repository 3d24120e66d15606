# SPDX-License-Identifier: GPL-2.0
"""Bounded waits."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from .errors import Timeout


def wait_until[T](condition: Callable[[], T | None], what: str, timeout: float) -> T:
    """Call `condition` until it returns something true, and return that."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        if waited > timeout:
            raise Timeout(f"waited {timeout:g} s for {what}")
        # Each poll costs the guest time, so poll less often as the wait gets longer.
        time.sleep(min(0.004 + waited / 10, 0.1))
    return value


def in_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    items = list(items)
    pool = ThreadPoolExecutor(max(len(items), 1))
    try:
        return list(pool.map(function, items))
    finally:
        # After an error or Ctrl-C, the other calls end when their guests are switched off.
        pool.shutdown(wait=False)
