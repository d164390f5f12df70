"""The Hessian of a sum of log-sum-exps: a diagonal, less the square of a map that takes weighted means."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from optdsl.arrays import Array
from optdsl.operators.base import Operator
from optdsl.operators.matrix import Matrix


class Deflated(Operator):
    """diag(bound) - Mᵀ diag(weights) M. It is semidefinite, so `bound` lies above it.

    A subclass gives M by `means` and `shared_out`, and `diagonal`, the diagonal of the whole.
    """

    diagonal: Array
    block_size: int | None = None  # where the matrix is block diagonal

    def __init__(self, bound: Array, weights: Array) -> None:
        self.bound, self.weights, self.shape = bound, weights, (len(bound), len(bound))

    def means(self, x: Array) -> Array:
        raise NotImplementedError

    def shared_out(self, y: Array) -> Array:
        """The adjoint of `means`."""
        raise NotImplementedError

    def means_of_columns(self, block: Matrix) -> Matrix:
        raise NotImplementedError

    def mean_block(self) -> Array:
        raise NotImplementedError

    def apply(self, x: Array) -> Array:
        return self.bound * x - self.shared_out(self.weights * self.means(x))

    def adjoint(self, y: Array) -> Array:
        return self.apply(y)

    def congruent(self, block: Matrix) -> Array:
        """BᵀHB as a dense array, without forming H."""
        matrix = self._congruent(block)
        # A column that the means cancel keeps a trace of curvature, lest rounding in its slope move it far.
        matrix.flat[:: len(matrix) + 1] += 1e-13 * block.column_squares(self.bound)
        return matrix

    def _congruent(self, block: Matrix) -> Array:
        return block.gram(self.bound) - self.means_of_columns(block).gram(self.weights)

    def columns(self, index: Array) -> Matrix:
        columns = np.zeros((len(index), self.shape[0]))
        columns[np.arange(len(index)), index] = 1
        for column in columns:
            column[:] = self.apply(column)
        return Matrix(columns.T)

    @cached_property
    def column_norms(self) -> Array:
        """The diagonal is near enough, since these only set scales."""
        return self.diagonal

    @property
    def cost(self) -> float:
        return 5.0 * self.shape[0]

    def __str__(self) -> str:
        return "diagonal less weighted means"
