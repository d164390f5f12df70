"""Huber's loss."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.base import Elementwise
from optdsl.atoms.lifting import Lifting
from optdsl.errors import ModelError
from optdsl.expressions import Expression


class Huber(Elementwise):
    """x²/2 within d of zero, and d(|x| − d/2) beyond."""

    name = "huber"
    smooth = nonnegative = even = True
    d: Array = 1.0

    def __post_init__(self) -> None:
        if np.any(self.d <= 0):
            raise ModelError("the d of huber must be positive", "for a loss with no quadratic part, use abs")
        self.slope_range = (-self.d, self.d)

    def value(self, t: Array) -> Array:
        inside = np.minimum(np.abs(t), self.d)
        return inside * (np.abs(t) - inside / 2)

    def slope(self, t: Array) -> Array:
        return np.minimum(np.maximum(t, -self.d), self.d)

    def bend(self, t: Array) -> Array:
        return 1.0 * (np.abs(t) <= self.d)

    def envelope(self, t: Array) -> Array:
        return 1 / np.maximum(np.abs(t) / self.d, 1)

    def prox(self, t: Array, step: Array) -> Array:
        return t - step * np.minimum(np.maximum(t / (1 + step), -self.d), self.d)

    def conjugate(self, s: Array) -> Array:
        return s * s / 2

    def conjugate_terms(self) -> tuple[Array, Array]:
        return 0.0, 1.0

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        inside = lift.variable(np.broadcast_shapes(operands[0].shape, np.shape(self.d)))
        return inside**2 / 2 + abs(operands[0] - inside) * self.d
