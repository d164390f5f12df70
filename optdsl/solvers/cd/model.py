"""The quadratic model of the smooth part on a working set, stored for coordinate descent."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl.analysis import Curvatures
from optdsl.analysis.hessian import Factorization
from optdsl.arrays import Array
from optdsl.operators.storage import compressed
from optdsl.solvers.base import BLAS_RATE, CACHED_RATE, SPARSE_RATE
from optdsl.solvers.cd import kernels
from optdsl.solvers.cd.columns import Columns

_SINGLE_FROM = 200_000  # stored entries, from which single precision pays for its narrower reach
_HESSIAN_SWEEPS = 12  # the Hessian is formed if that costs no more than this many sweeps


class Model:
    """g @ d + d @ H @ d / 2 in the step d of the first `size` entries of the working set.

    The other entries have no penalty, and are minimised out exactly. For an intercept that is the same as
    centring the columns, without which uncentred data would take coordinate descent very many sweeps.

    The step starts at zero, so single precision errs by a share of the step, not of x. The next model is
    built from an exact gradient, and makes up for it.
    """

    def __init__(
        self, columns: Columns, curvatures: Curvatures, gradient: Array, size: int, allows_single: bool
    ) -> None:
        self.columns, self.curvatures, self.size = columns, curvatures, size
        held, count = columns.held, len(gradient)
        rate = SPARSE_RATE if held is not None and held.is_sparse else CACHED_RATE
        self.sweep_seconds = 2 * columns.stored / rate
        self.is_hessian = (
            held is None
            or bool(curvatures.coupled)
            or (
                count**2 <= columns.stored
                and self.hessian_seconds(count) <= _HESSIAN_SWEEPS * self.sweep_seconds
            )
        )
        lefts, rights = [np.empty((size, 0))], [np.empty((size, 0))]
        if held is None or self.is_hessian:
            whole = columns.hessian(curvatures, np.arange(count), keep_sparse=count > 200)
            stored, against_free = whole[:size, :size], whole[:, size:]
            against_free = against_free.toarray() if sp.issparse(whole) else against_free
            self.sweep_seconds = stored.size / (SPARSE_RATE if sp.issparse(whole) else CACHED_RATE)
        else:
            dtype = np.float32 if allows_single and columns.stored >= _SINGLE_FROM else np.float64
            factor = held.columns(columns.slots[:size], np.sqrt(curvatures.diagonal), dtype)
            stored = factor.entries
            if factor.rank:
                half = stored.T @ factor.left + factor.right @ (factor.left.T @ factor.left) / 2
                lefts, rights = [half, factor.right], [factor.right, half]
            free = (
                held.columns(columns.slots[size:], curvatures.diagonal).to_dense().T if count > size else ()
            )
            against_free = np.array([columns.adjoint(column) for column in free]).reshape(-1, count).T
        self._coupling, self._free_gradient = against_free[:size], gradient[size:]
        self.gradient, self._solved = gradient[:size], np.empty((0, size))
        if count > size:
            self._free = Factorization(against_free[size:])
            self._solved = self._free.solve(self._coupling.T)
            self.gradient = self.gradient - self._free_gradient @ self._solved
            lefts, rights = [*lefts, self._coupling], [*rights, -self._solved.T]
        self.left, self.right = (np.ascontiguousarray(np.hstack(parts)) for parts in (lefts, rights))
        self.is_sparse, self.storage = sp.issparse(stored), _by_columns(stored)
        self.state, self.extra = np.zeros(stored.shape[0], stored.dtype), np.zeros(self.left.shape[1])
        self.arrays = (self.storage, self.state, self.left, self.right, self.extra, self.gradient.copy())

    def hessian_seconds(self, count: int) -> float:
        """The time to form the Hessian on `count` entries."""
        columns = self.columns
        if columns.held is None or not columns.held.is_sparse:
            return columns.height * count * (count / 2 / BLAS_RATE + 2 / CACHED_RATE)
        stored = columns.stored * count / len(columns.index)
        return (stored * (4 + stored / max(columns.height, 1) / 2) + count**2) / SPARSE_RATE

    def hessian(self, chosen: Array) -> Array:
        whole = self.columns.hessian(self.curvatures, chosen)
        return whole - self._coupling[chosen] @ self._solved[:, chosen] if len(self._solved) else whole

    def images(self, program: Any, directions: Array) -> Array:
        """How `state` would change along each row of `directions`."""
        images = np.zeros((len(directions), len(self.state)), self.state.dtype)
        program[kernels.add_images](self.storage, directions, images)
        return images

    def along(self, directions: Array, images: Array) -> tuple[Array, Array]:
        """The model's gradient and Hessian in the coordinates of `directions`, at the current step."""
        images = images.astype(float)
        probes, lefts = (directions if self.is_hessian else images), directions @ self.left
        slopes = directions @ self.gradient + probes @ self.state + lefts @ self.extra
        return slopes, probes @ images.T + lefts @ (directions @ self.right).T

    def advance(self, direction: Array, image: Array) -> None:
        self.state += image
        self.extra += direction @ self.right

    def completed(self, step: Array) -> Array:
        """`step` followed by the best step of the entries that were minimised out."""
        if not len(self._solved):
            return step
        return np.concatenate([step, -self._free.solve(self._free_gradient + step @ self._coupling)])


def _by_columns(stored: Array) -> tuple[Array, Array, Array]:
    if sp.issparse(stored):
        return compressed(stored)
    height, width = stored.shape
    starts = np.arange(width + 1, dtype=np.uint64) * np.uint64(height)
    return stored.ravel(order="F"), np.empty(0, np.uint32), starts
