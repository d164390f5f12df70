"""Cholesky factors, dense or banded, of what is left once the rows or the columns are eliminated."""

from __future__ import annotations

import math
from functools import cached_property
from typing import ClassVar

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array
from optdsl.operators.row_stack import RowStack
from optdsl.operators.storage import compressed
from optdsl.solvers.base import BLAS_RATE, SPARSE_RATE, STREAM_RATE
from optdsl.solvers.linear.bands import NARROWEST, add_to_band, factor_band, solve_band
from optdsl.solvers.linear.base import OUT_OF_REACH, Normal, System

_LARGEST_ORDER = 12_000
_WIDEST_BAND = 24


class DenseGram:
    """Solves with extra + diag(d) + Aᵀ diag(w) A."""

    def __init__(self, stack: RowStack, extra: RowStack | None = None) -> None:
        self.stack, self.extra = stack, extra

    def seconds(self, solves: float) -> float:
        stack, order = self.stack, self.stack.shape[1]
        if order > _LARGEST_ORDER:
            return math.inf
        seconds = 2e-5 + order**3 / 4 / BLAS_RATE + (3 + solves) * order**2 / STREAM_RATE
        if stack.sparse.nnz:
            seconds += 2e-4 + 3 * np.sum(np.diff(stack.sparse.indptr) ** 2.0) / SPARSE_RATE
        if stack.dense:
            seconds += stack.dense.entries.size * (stack.dense.entries.shape[1] + 40) / BLAS_RATE
        return seconds

    @cached_property
    def _extra(self) -> Array:
        return self.extra.as_dense() if self.extra else None

    def factor(self, diagonal: Array, weights: Array) -> bool:
        from scipy.linalg import lapack

        gram = self.stack.gram(weights)
        if self.extra:
            gram += self._extra
        gram.reshape(-1)[:: len(gram) + 1] += diagonal
        self.root, failed = lapack.dpotrf(gram.T, lower=1, overwrite_a=1, clean=0) if len(gram) else (gram, 0)
        return not failed

    def inverse(self, b: Array) -> Array:
        from scipy.linalg import blas

        return blas.dtrsv(self.root, blas.dtrsv(self.root, b, lower=1), lower=1, trans=1) if len(b) else b


class BandedGram:
    """As `DenseGram`, where every row's entries lie close together. A diagonal is the narrowest band."""

    def __init__(self, stack: RowStack, extra: RowStack | None = None) -> None:
        self.stack, self.extra, self.band_width = stack, extra, math.inf
        if not (stack.dense or (extra and extra.dense)):
            sparse = stack.sparse
            sparse.sort_indices()
            filled = np.flatnonzero(np.diff(sparse.indptr))
            spans = sparse.indices[sparse.indptr[filled + 1] - 1] - sparse.indices[sparse.indptr[filled]]
            self.band_width = 1 + int(spans.max(initial=0))
            if extra:
                self.lower = sp.tril(extra.sparse, format="coo")
                self.band_width = max(
                    self.band_width, 1 + int((self.lower.row - self.lower.col).max(initial=0))
                )

    def seconds(self, solves: float) -> float:
        if self.band_width > _WIDEST_BAND:
            return math.inf
        return (
            2e-5 + self.stack.shape[1] * (self.band_width + 2) * (self.band_width + 2 * solves) / SPARSE_RATE
        )

    def factor(self, diagonal: Array, weights: Array) -> bool:
        self.band, sparse = np.zeros((len(diagonal), max(int(self.band_width), NARROWEST))), self.stack.sparse
        self.band[:, 0] = diagonal
        if self.extra:
            self.band[self.lower.col, self.lower.row - self.lower.col] += self.lower.data
        add_to_band(self.band, *compressed(sparse), weights)
        return factor_band(self.band)

    def inverse(self, b: Array) -> Array:
        solve_band(self.band, b)
        return b


class DenseColumns(Normal):
    description = "dense Cholesky"
    gram_kind: ClassVar[type[DenseGram | BandedGram]] = DenseGram

    @cached_property
    def gram(self) -> DenseGram | BandedGram:
        return self.gram_kind(self.stack, self.quadratic)

    def seconds(self, solves: float) -> float:
        if not self.is_formed:
            return math.inf
        is_in_reach = self.gram.seconds(0) < OUT_OF_REACH
        return self.gram.seconds(solves) + 2 * solves * self.product_seconds if is_in_reach else math.inf

    def factor(self, weights: Array) -> bool:
        self.row_weights = weights[self.width :]
        return self.gram.factor(weights[: self.width], self.row_weights)

    def inverse(self, b: Array) -> Array:
        return self.gram.inverse(b)


class BandedColumns(DenseColumns):
    description = "banded Cholesky"
    takes_any_pattern = False
    gram_kind = BandedGram


class DenseRows(System):
    """Eliminates x, whose own block must be diagonal, and so solves for the multipliers."""

    description = "diagonal plus low rank"
    gram_kind: ClassVar[type[DenseGram | BandedGram]] = DenseGram

    @cached_property
    def gram(self) -> DenseGram | BandedGram:
        return self.gram_kind(self.stack.T)

    def seconds(self, solves: float) -> float:
        if not self.is_formed or self.quadratic or self.height >= self.width:
            return math.inf
        is_in_reach = self.gram.seconds(0) < OUT_OF_REACH
        return self.gram.seconds(solves) + 2 * solves * self.product_seconds if is_in_reach else math.inf

    def factor(self, weights: Array) -> bool:
        self.softness = 1 / weights[: self.width]
        return self.gram.factor(1 / weights[self.width :], self.softness)

    def solve(self, forces: Array, targets: Array) -> tuple[Array, Array]:
        y = self.gram.inverse(self.stack.apply(self.softness * forces) - targets)
        return self.softness * (forces - self.stack.adjoint(y)), y


class BandedRows(DenseRows):
    description = "banded Cholesky over the rows"
    takes_any_pattern = False
    gram_kind = BandedGram
