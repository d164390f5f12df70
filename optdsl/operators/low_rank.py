"""Matrices held as factors, and products that touch only some of a matrix's entries."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl import threads
from optdsl.arrays import Array, Shape
from optdsl.codegen import Program, vector_kernel
from optdsl.operators.matrix import Matrix
from optdsl.operators.singular import Factors, largest_singular_value

_LEAST_SHARE = 2e6  # multiply-adds that pay for a thread
_DENSE_WORK = 1e9  # multiply-adds of a Gram matrix, up to which a norm is found directly
_LANCZOS_TOL = 1e-7
_CHUNK = 2**14  # entries


class LowRank(Matrix):
    """A matrix too large to write out unasked. `numpy.asarray` writes it out."""

    def __init__(self, factors: Factors) -> None:
        U, s, Vt = self.factors = factors
        super().__init__(sp.csr_array((len(U), Vt.shape[1])), U * s, np.ascontiguousarray(Vt.T))
        self.ndim, self.dtype = 2, U.dtype

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self.to_dense().astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"<{self}>"

    def __str__(self) -> str:
        return "{:,} × {:,} matrix of rank {}".format(*self.shape, self.rank)

    @property
    def nonzeros(self) -> int:
        """The entries whose row and column are not all zero."""
        return int(self.left.any(axis=1).sum()) * int(self.right.any(axis=1).sum())

    def to_dense(self) -> Array:
        return self.left @ self.right.T

    def __getitem__(self, key: Any) -> Array:
        """As NumPy indexes, at the cost of the entries that are picked."""
        rows, columns = (
            np.broadcast_to(axis, self.shape)[key] for axis in np.indices(self.shape, sparse=True)
        )
        picked = np.empty(np.shape(rows))
        for start in range(0, picked.size, _CHUNK):
            part = slice(start, start + _CHUNK)
            picked.flat[part] = np.einsum(
                "ek,ek->e", self.left[rows.flat[part]], self.right[columns.flat[part]]
            )
        return picked[()]


@vector_kernel
def sampled_product(
    out: Array, A: Array, B: Array, starts: Array, columns: Array, first: int, last: int
) -> None:
    for i in range(first, last):
        for e in range(starts[i], starts[i + 1]):
            j, total = columns[e], 0.0
            for k in range(A.shape[1]):
                total += A[i, k] * B[j, k]
            out[e] = total


@vector_kernel
def sparse_products(
    left: Array, right: Array, values: Array, A: Array, B: Array, starts: Array, columns: Array, first: int,
    last: int,
) -> None:  # fmt: skip
    """left += G @ B and right += Gᵀ @ A, in one pass over G. Either may have no columns."""
    for i in range(first, last):
        for e in range(starts[i], starts[i + 1]):
            j, value = columns[e], values[e]
            for k in range(B.shape[1]):
                left[i, k] += value * B[j, k]
            for k in range(A.shape[1]):
                right[j, k] += value * A[i, k]


class Pattern:
    """Some entries of a matrix, in ascending flat order. G below is zero but for `values` there."""

    program = Program.of([sampled_product, sparse_products])

    def __init__(self, shape: Shape, positions: Array) -> None:
        self.shape, self.count = shape, len(positions)
        self.starts = np.searchsorted(positions, np.arange(shape[0] + 1) * shape[1]).astype(np.uint64)
        self.columns = (positions % shape[1]).astype(np.uint32)

    def _shares(self, width: int) -> list[tuple[int, int]]:
        """Runs of rows with about equally many entries."""
        parts = threads.shares(self.count, self.count * width, _LEAST_SHARE)
        cuts = [*np.searchsorted(self.starts, [first for first, _ in parts]).tolist(), self.shape[0]]
        return list(zip(cuts, cuts[1:], strict=False))

    def entries(self, A: Array, B: Array, out: Array) -> None:
        """Those of A @ Bᵀ."""
        arrays = out, np.ascontiguousarray(A), np.ascontiguousarray(B), self.starts, self.columns
        shares = self._shares(A.shape[1])
        threads.in_parallel(self.program[sampled_product], [(*arrays, *rows) for rows in shares])

    def products(self, values: Array, A: Array = None, B: Array = None) -> tuple[Array, Array]:
        """G @ B and Gᵀ @ A."""
        A, B = (
            np.empty((size, 0)) if side is None else np.ascontiguousarray(side)
            for size, side in zip(self.shape, (A, B), strict=True)
        )
        shares, left = self._shares(A.shape[1] + B.shape[1]), np.zeros((len(A), B.shape[1]))
        rights = [np.zeros((len(B), A.shape[1])) for _ in shares]
        arrays = values, A, B, self.starts, self.columns
        tasks = [(left, right, *arrays, *rows) for right, rows in zip(rights, shares, strict=True)]
        threads.in_parallel(self.program[sparse_products], tasks)
        return left, sum(rights[1:], rights[0])

    @cached_property
    def _structure(self) -> tuple[Array, Array]:
        kind = sp.get_index_dtype(maxval=max(self.count, *self.shape))
        return self.columns.astype(kind), self.starts.astype(kind)

    def matrix(self, values: Array) -> Array:
        return sp.csr_array((values, *self._structure), shape=self.shape)

    def norm(self, values: Array, V: Array) -> float:
        """G's largest singular value, or a little more. The orthonormal V may span a cluster at the top.

        Lanczos iteration would be slow to resolve that cluster, so it only bounds GᵀG outside of V.
        """
        from scipy.sparse.linalg import LinearOperator, eigsh

        if not 0 < (scale := np.max(np.abs(values), initial=0)) < np.inf:
            return float(scale)
        G, width = self.matrix(values / scale), self.shape[1]
        if np.prod(self.shape, dtype=float) * min(self.shape) <= _DENSE_WORK or min(self.shape) < 50:
            return scale * largest_singular_value(G.toarray())

        def outside(v: Array) -> Array:
            return v - V @ (V.T @ v)

        # The shift keeps the map from vanishing, which ARPACK takes for an error.
        rest = LinearOperator((width, width), lambda v: outside(G.T @ (G @ outside(v))) + v, dtype=float)
        start = np.random.default_rng(0).standard_normal(width)
        top = eigsh(rest, 1, which="LA", v0=start, ncv=40, tol=_LANCZOS_TOL, return_eigenvectors=False)[0]
        image = G.T @ (G @ V)
        coupling: Array = np.linalg.qr(outside(image), mode="r")
        beyond = top * (1 + _LANCZOS_TOL) - 1
        bound = np.block([[V.T @ image, coupling.T], [coupling, beyond * np.eye(len(coupling))]])
        return float(scale * np.sqrt(np.max(np.linalg.eigvalsh(bound), initial=beyond)))
