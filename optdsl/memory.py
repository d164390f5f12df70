"""Whether a plan's arrays can fit, asked before they are made."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

REMEDY = "check the sizes; a larger model needs a larger machine"
_ALWAYS_FITS = 2**28  # bytes


def capacity() -> float:
    """The least of the machine's memory, its container's limit and this process's; infinite if unknown."""
    limits = [math.inf]
    with suppress(AttributeError, ImportError):  # Windows has neither
        import resource

        limits += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
        limits += [resource.getrlimit(resource.RLIMIT_AS)[0]]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


def shortfall(needed: float) -> str | None:
    """Words for a refusal, if so many bytes cannot fit."""
    if needed <= _ALWAYS_FITS or needed <= (there := capacity()):
        return None
    return f"would need about {needed / 1e9:,.1f} GB of memory, and there are {there / 1e9:,.1f} GB"
