"""The sorted l1 norm (Bogdan, van den Berg, Sabatti, Su and Candès, "SLOPE", 2015)."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.atoms.base import Proximal
from optdsl.atoms.extremes import Pos
from optdsl.atoms.layouts import reshape
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.linear import Sum
from optdsl.errors import ModelError, ShapeError
from optdsl.expressions import Expression


class Slope(Proximal):
    """Σ w[i] * (the i-th largest |x|), for weights that never rise and are not negative."""

    name = "slope"
    nonnegative = even = follows_cones = True
    w: Array

    @classmethod
    def shape(cls, x: Expression, w: Expression) -> Shape:
        if w.size not in (1, x.size):
            raise ShapeError(
                f"{x.words()} has {x.size} entries, and {w.words()} has {w.size}", "give one weight an entry"
            )
        return ()

    def __post_init__(self) -> None:
        self.w = np.ravel(self.w)
        if np.any(np.diff(self.w, append=0) > 0) or not np.isfinite(self.w).all():
            hint = (
                "they go with the entries from the largest to the smallest, so sort them in descending order"
            )
            raise ModelError("the weights of slope must be finite, not negative, and never rise", hint)

    def value(self, x: Array) -> Array:
        return np.sum(self.w * np.sort(np.abs(x), axis=None)[::-1])

    def prox(self, t: Array, step: float) -> Array:
        from scipy.optimize import isotonic_regression

        sizes = np.abs(t).ravel()
        order = np.argsort(-sizes)
        sizes[order] = np.maximum(isotonic_regression(sizes[order] - step * self.w, increasing=False).x, 0)
        return np.sign(t) * sizes.reshape(t.shape) + 0.0

    def dual_size(self, s: Array) -> float:
        largest = np.cumsum(np.sort(np.abs(s), axis=None)[::-1])
        return float(np.max(largest / np.cumsum(np.broadcast_to(self.w, s.size)))) if s.any() else 0.0

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        """A sum of multiples of the sums of the k largest moduli, for each k where the weights drop."""
        weights = np.broadcast_to(self.w, operands[0].size)
        drops = -np.diff(weights, append=0)
        counts = np.flatnonzero(drops) + 1
        sizes, levels = lift.variable((len(weights),)), lift.variable((len(counts),))
        lift.require(abs(reshape(operands[0], -1)) <= sizes)
        return (Sum.call(Pos.call(sizes[None, :] - levels[:, None]), axis=1) + levels * counts) @ drops[
            counts - 1
        ]
