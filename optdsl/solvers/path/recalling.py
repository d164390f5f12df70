"""A map with some adjoint products taken in advance."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import EPSILON, Array, norm
from optdsl.operators import Matrix, Operator


class Recalling(Operator):
    """`inner`, whose adjoint takes each row of `asked` to that of `answers`, and their span with them."""

    def __init__(self, inner: Operator, known: tuple[Array, Matrix], asked: Array, answers: Array) -> None:
        self.inner, self.asked, self.answers, self.shape = inner, asked, answers, inner.shape
        self._index, self._columns = known

    def apply(self, x: Array) -> Array:
        return self.inner.apply(x)

    def adjoint(self, y: Array) -> Array:
        if np.isfinite(y).all():
            asked = self.asked
            weights = np.linalg.lstsq(asked.T, y)[0] if asked[1:].size else asked @ y / norm(asked) ** 2
            if norm(weights @ self.asked - y) <= 64 * EPSILON * norm(y):
                return weights @ self.answers
        return self.inner.adjoint(y)

    def columns(self, index: Array) -> Matrix:
        return self._columns if np.array_equal(index, self._index) else self.inner.columns(index)

    def rows(self, index: Array | slice) -> Operator:
        return self.inner.rows(index)

    def column_squares(self, weights: Array = 1.0) -> Array:
        return self.inner.column_squares(weights)

    @property
    def cost(self) -> float:
        return self.inner.cost

    def __str__(self) -> str:
        return str(self.inner)
