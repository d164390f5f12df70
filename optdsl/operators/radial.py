"""The Gaussian kernel matrix of some points, whose entries are computed as they are needed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, equals, is_scalar, spread, take
from optdsl.errors import DataError
from optdsl.operators.base import Operator
from optdsl.operators.matrix import Matrix
from optdsl.operators.storage import row_chunks

_KEPT = 2**25  # entries of a matrix that is stored once it has been multiplied by
_WRITTEN_OUT = 2**28  # entries that may be asked for at once
_PANEL = 2**21  # entries that are computed at a time
_CANCELS_FROM = 1e4  # a squared norm from which ‖p‖² + ‖q‖² − 2 p·q loses too many digits
_UNDERFLOW = -700.0  # subnormal numbers are slow, and the entry is 0 to any use


class Points:
    """Rows, dense or sparse, with their squared norms and a factor each."""

    def __init__(self, rows: Array, factors: Array = 1.0, squares: Array = None) -> None:
        self.rows, self.factors = rows, factors
        self.squares = (rows * rows).sum(axis=1) if squares is None else squares

    def __len__(self) -> int:
        return len(self.squares)

    def __getitem__(self, index: Array | slice) -> Points:
        return Points(self.rows[index], take(self.factors, index), self.squares[index])

    def scaled(self, factors: Array) -> Points:
        return Points(self.rows, self.factors * factors, self.squares)

    @cached_property
    def extended(self) -> Array:
        """So that one product with (2p, −1, −‖p‖²) gives the exponents."""
        return np.vstack([self.rows.T, self.squares, np.ones(len(self))])


class RadialKernel(Operator):
    """Entry (i, j) is exp(−‖pᵢ − qⱼ‖²) times the factors of pᵢ and qⱼ."""

    def __init__(self, p: Points, q: Points) -> None:
        self.p, self.q, self.shape = p, q, (len(p), len(q))
        self.explicit = len(p) * len(q) <= _WRITTEN_OUT
        self._stored: Array = None

    @property
    def T(self) -> RadialKernel:
        return RadialKernel(self.q, self.p)

    def scaled(self, rows: Array, columns: Array = 1.0) -> RadialKernel:
        return RadialKernel(self.p.scaled(rows), self.q.scaled(columns))

    @cached_property
    def definiteness(self) -> int:
        if self.p.rows is not self.q.rows:
            return 0
        left, right = (spread(side.factors, len(side)) for side in (self.p, self.q))
        ratio = (left @ right) / (right @ right) if right.any() else 0.0
        return (-1 if ratio < 0 else 1) * np.allclose(left, ratio * right, rtol=1e-14, atol=0)

    def times_entries(self, other: object) -> RadialKernel | None:
        """The entrywise product, if `other` is a row, a column or a matrix held as their product."""
        if isinstance(other, Matrix) and other.rank == 1 and other.is_sparse and not other.entries.nnz:
            return self.scaled(other.left[:, 0], other.right[:, 0])
        if isinstance(other, np.ndarray) and other.shape == (self.shape[0], 1):
            return self.scaled(other[:, 0])
        if isinstance(other, np.ndarray) and other.shape in ((self.shape[1],), (1, self.shape[1])):
            return self.scaled(1.0, other.reshape(-1))
        return None

    def times(self, other: Array) -> RadialKernel | Array:
        """The product with a stored matrix, which is still a kernel if that is diagonal."""
        if sp.issparse(other) and other.shape == (self.shape[1],) * 2:
            diagonal = other.diagonal()
            if other.count_nonzero() == np.count_nonzero(diagonal):
                return self.scaled(1.0, diagonal)
        return (
            self.matrix().times(other.matrix() if isinstance(other, Operator) else Matrix(other)).to_dense()
        )

    def among(self, index: Array) -> RadialKernel:
        """The rows and columns at `index`."""
        return RadialKernel(self.p[index], self.q[index])

    def rows(self, index: Array | slice) -> RadialKernel:
        return RadialKernel(self.p[index], self.q)

    def lines(self, index: Array | slice) -> Array:
        """Some rows, written out."""
        p, q = self.p[index], self.q
        if not sp.issparse(p.rows):
            entries = np.column_stack([2 * p.rows, -np.ones(len(p)), -p.squares]) @ q.extended
        else:
            is_narrow = p.rows.shape[1] <= len(q)
            products = q.rows @ (2 * p.rows.T).toarray() if is_narrow else (q.rows @ (2 * p.rows.T)).toarray()
            entries = np.subtract(products.T, q.squares, order="C")
            entries -= p.squares[:, None]
        largest = max(p.squares.max(initial=0), q.squares.max(initial=0))
        if largest > _CANCELS_FROM:
            i, j = np.nonzero(entries > -40 - 1e-12 * largest)
            for some in row_chunks(len(i), p.rows.size // max(len(p), 1)):
                entries[i[some], j[some]] = -Points(p.rows[i[some]] - q.rows[j[some]]).squares
        if 4 * largest > -_UNDERFLOW:
            np.maximum(entries, _UNDERFLOW / 2, out=entries)
        np.exp(entries, out=entries)
        for factors in (p.factors if is_scalar(p.factors) else p.factors[:, None], q.factors):
            if not equals(factors, 1):
                entries *= factors
        return entries

    def panels(self, count: int) -> Iterator[slice]:
        """Cuts `count` rows into runs that are quick to compute, and small enough to hold."""
        step = max(_PANEL // max(self.shape[1], 1), 8)
        return (slice(start, start + step) for start in range(0, count, step))

    def apply(self, x: Array) -> Array:
        return self.T.adjoint(x) if self.shape[0] * self.shape[1] > _KEPT else self.matrix().apply(x)

    def adjoint(self, y: Array) -> Array:
        if self.shape[0] * self.shape[1] <= _KEPT:
            return self.matrix().adjoint(y)
        used = np.flatnonzero(y.reshape(len(y), -1).any(axis=1))
        parts = ((y[used[some]].T @ self.lines(used[some])).T for some in self.panels(len(used)))
        return sum(parts, np.zeros((self.shape[1], *y.shape[1:])))

    def columns(self, index: Array) -> Matrix:
        if len(index) * self.shape[0] > _WRITTEN_OUT:
            hint = "a kernel matrix this large works in quad_form, and in products with @"
            raise DataError(f"the {self} would have to be written out here", hint)
        return Matrix(self.T.lines(index).T) if self._stored is None else self._stored.columns(index)

    def matrix(self) -> Matrix:
        whole = self._stored or self.columns(np.arange(self.shape[1]))
        if whole.cost <= _KEPT:
            self._stored = whole
        return whole

    def column_squares(self, weights: Array = 1.0) -> Array:
        weights = spread(weights, self.shape[0])
        return sum(weights[some] @ self.lines(some) ** 2 for some in self.panels(self.shape[0]))

    @property
    def cost(self) -> float:
        entries = self.shape[0] * self.shape[1]
        return entries if entries <= _KEPT else entries * (8 + self.p.rows.size / len(self.p) / 4)

    def __str__(self) -> str:
        return "Gaussian kernel matrix {:,} × {:,}, computed as needed".format(*self.shape)
