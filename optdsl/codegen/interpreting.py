"""Runs kernels as plain Python, for a process that solves one small model and would mostly wait for Numba."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

_deadline: ContextVar[float] = ContextVar("interpreting", default=0.0)

# Decorators, Numba's imports and the one intrinsic that such kernels use, which is only a hint.
_FOR_NUMBA = re.compile(
    r"^@njit.*|^from (numba|llvmlite)\b.*|^@intrinsic\ndef prefetch.*\n(?:(?: .*)?\n)*", re.M
)


@contextmanager
def interpreting(seconds: float) -> Iterator[None]:
    """Programs that allow it stay uncompiled for this long, which bounds what a wrong guess costs."""
    token = _deadline.set(time.perf_counter() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def is_interpreting() -> bool:
    return time.perf_counter() < _deadline.get()


@cache
def interpreted(source: str) -> dict[str, Callable[..., Any]]:
    functions: dict[str, Any] = {"prefetch": lambda array, index: None}
    exec(compile(_FOR_NUMBA.sub("", source), "<kernels>", "exec"), functions)
    return functions
