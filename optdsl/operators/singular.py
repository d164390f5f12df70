"""The leading singular triplets of a matrix that changes little from one call to the next.

Subspace iteration, as in Halko, Martinsson and Tropp, "Finding structure with randomness", 2011.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from optdsl.arrays import Array, Shape, norm

_SMALL = 48  # rows or columns, below which a whole decomposition is the quicker
_SPARE = 6  # vectors beyond those wanted: they speed up the rest, and show that none is missing
_GRAM_REACH = 1e-3  # singular values above this share of the largest keep ten digits in the Gram matrix


class Factors(NamedTuple):
    """The matrix (U * s) @ Vt, as `numpy.linalg.svd` gives it: s falls, and U and Vt are orthonormal."""

    U: Array
    s: Array
    Vt: Array

    @staticmethod
    def of(matrix: Array, shape: Shape) -> Factors:
        """Of a matrix of this shape, or one number for all its entries; less what is only rounding."""
        if isinstance(matrix, Factors):
            return matrix
        if np.shape(matrix) != shape:
            return Factors.of_product(np.full((shape[0], 1), matrix), np.ones((shape[1], 1)))
        return decomposed(matrix, 1e-3 * norm(matrix)).significant(1e-6)

    @staticmethod
    def of_product(A: Array, B: Array) -> Factors:
        """Of A @ Bᵀ."""
        U, V = orthonormal(A), orthonormal(B)
        core = Factors(*np.linalg.svd((U.T @ A) @ (B.T @ V), full_matrices=False)).significant(1e-15)
        return Factors(U @ core.U, core.s, core.Vt @ V.T)

    def significant(self, share: float) -> Factors:
        return self.with_values(np.where(self.s > share * np.max(self.s, initial=0), self.s, 0))

    def with_values(self, s: Array) -> Factors:
        """The same vectors with other singular values, less those that are zero."""
        kept = s != 0
        return Factors(self.U[:, kept], s[kept], self.Vt[kept])

    def dense(self) -> Array:
        return (self.U * self.s) @ self.Vt


def orthonormal(columns: Array, outside: Array = None) -> Array:
    """A basis for the columns' part `outside` an orthonormal one, less directions that are only rounding.

    Two rounds on the Gram matrix are as accurate as Householder's QR, and several times as quick.
    """
    lengths = np.sqrt(np.einsum("ik,ik->k", columns, columns))
    basis = columns / np.where(lengths > 0, lengths, 1)
    for cut in (1e-14, 0.1):
        basis = basis if outside is None else basis - outside @ (outside.T @ basis)
        squares, axes = np.linalg.eigh(basis.T @ basis)
        basis = basis @ (axes[:, squares > cut] / np.sqrt(squares[squares > cut]))
    return basis


def largest_singular_value(matrix: Array) -> float:
    if not (scale := np.max(np.abs(matrix), initial=0)) or not np.isfinite(scale):
        return float(scale)
    tall = (matrix if len(matrix) >= matrix.shape[1] else matrix.T) / scale
    return float(scale * np.sqrt(np.linalg.eigvalsh(tall.T @ tall)[-1]))


def decomposed(matrix: Array, floor: float = 0.0) -> Factors:
    """At least the triplets above `floor`, and a few more. A high floor allows the cheaper Gram matrix."""
    if len(matrix) < matrix.shape[1]:
        V, s, Ut = decomposed(matrix.T, floor)
        return Factors(Ut.T, s, V.T)
    if matrix.shape[1] >= _SMALL and floor > 0.1 * _GRAM_REACH * norm(matrix):
        squares, V = np.linalg.eigh(matrix.T @ matrix)
        if floor**2 > _GRAM_REACH**2 * squares[-1]:
            count = min(np.sum(squares > floor**2) + _SPARE, np.sum(squares > 1e-12 * squares[-1]))
            s, V = np.sqrt(squares[::-1][:count]), np.ascontiguousarray(V[:, ::-1][:, :count])
            return Factors(matrix @ V / s, s, V.T)
    return Factors(*np.linalg.svd(matrix, full_matrices=False))


class PartialSVD:
    """Starts each call from the last one's vectors, and decomposes the whole where that would be quicker."""

    def __init__(self) -> None:
        self._rows: Array = None
        self._random = np.random.default_rng(0)
        self._failures = self._pause = 0

    def above(self, matrix: Array, floor: float, error: float = 0.0) -> Factors:
        """At least the triplets above `floor`, with residuals of at most `error`, or else of rounding."""
        found = None
        if self._pause:
            self._pause -= 1
        elif min(matrix.shape) >= _SMALL and floor > 0:
            found = self._iterated(matrix, floor, error)
            self._failures = 0 if found else self._failures + 1
            self._pause = min(self._failures // 2, 8)
        found = found or decomposed(matrix, floor)
        self._rows = found.Vt[: np.count_nonzero(found.s > floor) + _SPARE - 1]
        return found

    def _iterated(self, matrix: Array, floor: float, error: float) -> Factors | None:
        """None if it would cost more than about half of a whole decomposition."""
        width, budget = matrix.shape[1], 0.75 * min(matrix.shape) + 50
        is_warm = self._rows is not None and self._rows.shape[1] == width
        rows = self._rows if is_warm else np.empty((0, width))
        rows = np.vstack([rows, self._random.standard_normal((1 if len(rows) else 2 * _SPARE, width))])
        if 4 * len(rows) > min(matrix.shape):
            return None
        image, passes = matrix @ rows.T, int(is_warm)
        while (budget := budget - image.shape[1]) > 0:
            basis = np.linalg.qr(image)[0]
            V, s, turn = np.linalg.svd(matrix.T @ basis, full_matrices=False)
            U, image, passes = basis @ turn.T, matrix @ V, passes + 1
            wanted = np.count_nonzero(s > floor)
            if wanted + _SPARE // 2 > len(s):
                if 8 * len(s) > min(matrix.shape):
                    return None
                image, passes = np.hstack([image, matrix @ self._random.standard_normal(V.shape)]), 0
                continue
            residuals = np.linalg.norm(image - U * s, axis=0)
            # A triplet counts by how far it is above the floor, or could be.
            stakes = np.clip(s + residuals - floor, 0, None) / np.maximum(s + residuals, floor)
            if passes > 1 and norm(stakes * residuals) <= max(error, 1e-13 * s[0]):
                return Factors(U, s, V.T)
        return None
