"""Limits the BLAS thread pools for the length of a solve.

NumPy and SciPy each bring a pool, and the idle one's spinning threads slow the busy one, so SciPy's
gets one thread. On small arrays threads only cost, so both do. The limits are process-wide: the first
of several solves at once sets them, and the last to end restores them.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_lock = threading.Lock()
_holders = 0
_original: dict[Any, int] = {}


def available() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pools(scipy_is_loaded: bool) -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """At most `count` threads, and never more than the host program allows."""
    global _holders
    with _lock:
        if not _holders:
            for pool in _pools("scipy.linalg" in sys.modules):
                is_scipys = "scipy" in os.path.basename(os.path.dirname(pool.filepath))
                if (wanted := 1 if is_scipys else count) < (current := pool.num_threads):
                    _original[pool] = current
                    pool.set_num_threads(wanted)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            while _original and not _holders:
                pool, current = _original.popitem()
                pool.set_num_threads(current)
