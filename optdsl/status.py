"""How a solve ends, and how it is going."""

from __future__ import annotations

from enum import StrEnum, auto
from typing import NamedTuple


class Status(StrEnum):
    OPTIMAL = auto()
    STATIONARY = auto()
    INFEASIBLE = auto()
    UNBOUNDED = auto()
    ITERATION_LIMIT = auto()
    TIME_LIMIT = auto()
    STALLED = auto()
    INTERRUPTED = auto()

    @property
    def is_solved(self) -> bool:
        return self in (Status.OPTIMAL, Status.STATIONARY)

    def __repr__(self) -> str:
        return repr(self.value)


class Progress(NamedTuple):
    """One checked iterate: an entry of the history, and what a callback receives."""

    iteration: int
    seconds: float
    objective: float
    gap: float
    residual: float
    solver: str
