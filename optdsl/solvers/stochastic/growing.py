"""A start for the batch solvers, from stochastic steps on ever larger samples of the rows."""

from __future__ import annotations

import numpy as np

from optdsl.analysis import Composite
from optdsl.arrays import Array
from optdsl.errors import UnsupportedError
from optdsl.solvers.base import Refusal, Request
from optdsl.solvers.stochastic.solver import StochasticGradient

_GROWTH = 4
_FALLING = (1.0, 0.3, 0.1)  # of the rate, in the passes over one sample


def from_growing_sample(composite: Composite, seed: int, x: Array) -> Array:
    """The last sample is a quarter of the rows, or all of a small set. All together cost about one pass."""
    try:
        solver = StochasticGradient(composite, Request(seed=seed, options={"variance_reduction": False}))
    except Refusal as refusal:
        raise UnsupportedError(
            f"this model cannot be sampled: {refusal}", "drop start=", refusal.span
        ) from None
    engine = solver.engine
    with np.errstate(all="ignore"):
        x = solver.begin(x)
        rate, share = solver.first_rate(x), engine.sampled
        while True:
            engine.resample(share)
            before = engine.score()
            for factor in _FALLING:
                engine.rehearse(factor * rate)
            if engine.score() <= before and np.isfinite(point := engine.point()).all():
                x = point
            engine.load(x)
            if share >= 1 / _GROWTH:
                return x
            share, rate = min(share * _GROWTH, 1 / _GROWTH), rate / 2
