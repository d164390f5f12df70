"""Sparse LDLᵀ of the quasi-definite system [P + diag(d), Aᵀ; A, −diag(1/w)] (Vanderbei, 1995), by qdldl."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array
from optdsl.operators.row_stack import RowStack
from optdsl.solvers.base import SPARSE_RATE
from optdsl.solvers.linear.base import OUT_OF_REACH, System

_SURELY_IN_REACH = 1500  # an order at which even a full factor takes under a second


class SparseLDL(System):
    description = "sparse LDL"
    _factors: Any = None

    @classmethod
    def least_seconds(cls, stack: RowStack) -> float:
        return (
            1e-4
            + (stack.dense.entries.size / 2e8 if stack.dense else 0.0)
            + 40 * stack.sparse.nnz / SPARSE_RATE
        )

    @cached_property
    def _upper(self) -> Array:
        """The diagonal is last in each column."""
        corner = sp.eye_array(self.width, format="csc")
        if self.quadratic:
            corner = corner + sp.triu(self.quadratic.as_sparse, 1, format="csc")
        rows = sp.hstack([self.stack.as_sparse, sp.eye_array(self.height, format="csr")], format="csr")
        corner.sort_indices()
        rows.sort_indices()
        parts = np.r_[corner.data, rows.data], np.r_[corner.indices, rows.indices]
        order = self.width + self.height
        return sp.csc_matrix(
            (*parts, np.r_[corner.indptr, corner.nnz + rows.indptr[1:]]), shape=(order, order)
        )

    def seconds(self, solves: float) -> float:
        if not self.is_formed:
            return math.inf
        upper = self._upper
        order = upper.shape[0]
        degrees = np.diff(upper.indptr) + np.bincount(upper.indices, minlength=order) - 2.0
        # Eliminating one side fills the other; the ordering does at least about that well.
        work = (
            min(np.sum(part**2) for part in (degrees[: self.width], degrees[self.width :])) + 10 * upper.nnz
        )
        if order > _SURELY_IN_REACH:
            envelope = self._envelope_work(degrees)
            if envelope > 10 * OUT_OF_REACH * SPARSE_RATE:
                return math.inf
            work += 0.05 * envelope
        filled = 2 * upper.nnz + 0.3 * math.sqrt(work * order)
        return 1e-4 + work / SPARSE_RATE + solves * (1e-5 + 2 * filled / SPARSE_RATE)

    def _envelope_work(self, degrees: Array) -> float:
        """A bound on the factorisation's work: that of a profile ordering, with the hubs put last."""
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        ordinary = np.flatnonzero(degrees <= 10 * np.median(degrees) + 30)
        pattern = sp.csr_array(self._upper)[ordinary][:, ordinary]
        pattern.data[:] = 1
        pattern = pattern + pattern.T
        place = np.argsort(reverse_cuthill_mckee(pattern, symmetric_mode=True))
        reach = place - np.minimum.reduceat(place[pattern.indices], pattern.indptr[:-1])
        hubs = len(degrees) - len(ordinary)
        return float(np.sum(reach**2.0) + hubs**3 / 3)

    @cached_property
    def _own_diagonal(self) -> Array:
        return self.quadratic.as_sparse.diagonal() if self.quadratic else 0.0

    def factor(self, weights: Array) -> bool:
        import qdldl

        upper = self._upper
        diagonal = np.r_[weights[: self.width] + self._own_diagonal, -1 / weights[self.width :]]
        upper.data[upper.indptr[1:] - 1] = diagonal
        try:
            if self._factors is None:
                self._factors = qdldl.Solver(upper, upper=True)
            else:
                self._factors.update(upper, upper=True)
        except (ValueError, RuntimeError):
            return False
        return True

    def solve(self, forces: Array, targets: Array) -> tuple[Array, Array]:
        both = self._factors.solve(np.concatenate([forces, targets]))
        return both[: self.width], both[self.width :]
