"""The loss of quantile regression (Koenker and Bassett, 1978)."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.base import Elementwise
from optdsl.atoms.extremes import Maximum
from optdsl.atoms.powers import Abs
from optdsl.errors import ModelError
from optdsl.expressions import Call, Expression, Sign, Values
from optdsl.expressions.spelling import spelling, unscaled


class Pinball(Elementwise):
    """max(q x, (q − 1) x)"""

    name = "pinball"
    nonnegative = True
    degree = 1
    q: Array

    def __post_init__(self) -> None:
        if not np.all((self.q >= 0) & (self.q <= 1)):
            raise ModelError("the q of pinball must lie between 0 and 1", "for the 90th percentile, give 0.9")
        self.slope_range = (self.q - 1, self.q)

    def direction(self, slot: int, *signs: Sign) -> Sign:
        return signs[0]

    def value(self, t: Array) -> Array:
        return np.maximum(self.q * t, (self.q - 1) * t)

    def slope(self, t: Array) -> Array:
        return (self.q - (t < 0)) * (t != 0)

    def subgradients(self, t: Array) -> tuple[Array, Array]:
        return self.q - (t <= 0), self.q - (t < 0)

    def prox(self, t: Array, step: Array) -> Array:
        return t - np.minimum(np.maximum(t, (self.q - 1) * step), self.q * step)

    def bend(self, t: Array) -> Array:
        return np.zeros_like(t)

    conjugate = inverse_slope = Abs.conjugate


@spelling(Maximum)
def _of_two_multiples(call: Call) -> Expression | None:
    (first, t), (second, same) = map(unscaled, call.operands)
    if t is not same or not t.is_affine:
        return None
    one, other = [1.0 if factor is None else Values().numeric(factor) for factor in (first, second)]
    low, high = np.minimum(one, other), np.maximum(one, other)
    if not np.all((low <= 0) & (high >= 0) & (low < high)):
        return None
    if np.ndim(low):
        return Pinball.call(t, high / (high - low)) * (high - low)
    return abs(t) * float(high) if low == -high else Pinball.call(t, high / (high - low)) * float(high - low)
