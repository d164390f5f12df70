"""Dense Cholesky after eliminating the unknowns that lie in one row each, as a loss's own variables do."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from optdsl.arrays import Array
from optdsl.operators.row_stack import Dense, RowStack
from optdsl.solvers.linear.base import System
from optdsl.solvers.linear.normal import DenseColumns

_FEWEST = 100  # such unknowns that are worth the bookkeeping


class Condensed(System):
    """Each such unknown only softens its row."""

    description = "dense Cholesky, without the unknowns that lie in one row"
    takes_any_pattern = False

    @classmethod
    def least_seconds(cls, stack: RowStack) -> float:
        return 0.0 if stack.dense and stack.sparse.nnz >= _FEWEST else math.inf

    @cached_property
    def _is_single(self) -> Array:
        assert self.stack.dense
        is_single = np.bincount(self.stack.sparse.indices, minlength=self.width) <= 1
        is_single[self.stack.dense.columns] = False
        return is_single

    @cached_property
    def _parts(self) -> tuple[RowStack, DenseColumns]:
        sparse, dense, is_kept = self.stack.sparse, self.stack.dense, ~self._is_single
        assert dense
        columns = (np.cumsum(is_kept) - 1)[dense.columns]
        kept = RowStack(sparse[:, is_kept], Dense(np.arange(self.height)[dense.rows], columns, dense.entries))
        return RowStack(sparse[:, self._is_single], None), DenseColumns(kept, None)

    def seconds(self, solves: float) -> float:
        if not self.is_formed or self.quadratic or self._is_single.sum() < _FEWEST:
            return math.inf
        return 1e-4 + self._parts[1].seconds(solves)

    def factor(self, weights: Array) -> bool:
        (singles, inner), own = self._parts, weights[: self.width]
        self._softness = 1 / own[self._is_single]
        rows = 1 / (1 / weights[self.width :] + singles.row_squares(self._softness))
        return inner.factor(np.concatenate([own[~self._is_single], rows]))

    def solve(self, forces: Array, targets: Array) -> tuple[Array, Array]:
        (singles, inner), is_single, x = self._parts, self._is_single, np.empty(self.width)
        x[~is_single], y = inner.solve(
            forces[~is_single], targets - singles.apply(self._softness * forces[is_single])
        )
        x[is_single] = self._softness * (forces[is_single] - singles.adjoint(y))
        return x, y
