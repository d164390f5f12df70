"""The sum of the largest entries."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array, Shape, times
from optdsl.atoms.base import Reduction
from optdsl.atoms.extremes import Pos
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.linear import Sum
from optdsl.errors import ModelError
from optdsl.expressions import Expression, Sign


class SumLargest(Reduction):
    """The sum of the k largest entries. A fraction of k counts that share of the next one."""

    name = "sum_largest"
    monotone = Sign.NONNEGATIVE
    axis = None
    k: Array

    @classmethod
    def shape(cls, x: Expression, axis: None = None, **others: Expression) -> Shape:  # type: ignore[override]
        return ()

    def __post_init__(self) -> None:
        if np.ndim(self.k) or not self.k > 0:
            raise ModelError(f"the k of sum_largest is {self.k}", "give one number above 0")

    def sign(self, *signs: Sign) -> Sign:
        return signs[0]

    def value(self, x: Array) -> Array:
        return np.sum(times(self.derivative(x), x))

    def derivative(self, x: Array) -> Array:
        shares = np.empty(np.size(x))
        shares[np.argsort(-x, axis=None)] = np.clip(self.k - np.arange(len(shares)), 0, 1)
        return shares.reshape(np.shape(x))

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        (x,) = operands
        if self.k >= x.size:
            return Sum.call(x)
        level = lift.variable()
        return Sum.call(Pos.call(x - level)) + level * float(self.k)
