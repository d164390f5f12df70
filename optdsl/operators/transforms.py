"""The orthonormal Fourier and cosine transforms, and circular convolution."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl import threads
from optdsl.arrays import Array, Shape
from optdsl.operators.base import Operator
from optdsl.operators.matrix import Matrix
from optdsl.operators.selection import Selection

_THREAD_SHARE = 2**17  # entries of a transform for which a thread pays
_FEW_TAPS = 25  # up to here a convolution is as cheap written out as by transforms
_SMALL = 2**16  # entries of a convolution that may be written out, whatever its kernel


def transform(name: str, x: Array, axes: tuple[int, ...], **keywords: Any) -> Array:
    """The orthonormal transform of that name in scipy.fft, on this solve's threads."""
    import scipy.fft

    if not axes or not x.size:
        return x
    workers = len(threads.shares(x.size, x.size, _THREAD_SHARE))
    return getattr(scipy.fft, name)(x, axes=axes, norm="ortho", workers=workers, **keywords)


def as_complex(pairs: Array) -> Array:
    """A flat vector of (real, imaginary) pairs as complex numbers, with no copy if it is contiguous."""
    return np.ascontiguousarray(pairs, dtype=float).view(complex)


def as_pairs(numbers: Array) -> Array:
    return np.ascontiguousarray(numbers, dtype=complex).reshape(-1).view(float)


class Orthogonal(Operator):
    """A transform over the first `ndim` axes of an array shaped `grid`. Its adjoint is its inverse."""

    explicit = False
    title: str

    def __init__(self, grid: Shape, ndim: int, inverse: bool = False) -> None:
        self.grid, self.axes, self.inverse = grid, tuple(range(ndim)), inverse
        self.shape = (math.prod(grid),) * 2

    def _run(self, x: Array, inverse: bool) -> Array:
        raise NotImplementedError

    def apply(self, x: Array) -> Array:
        return self._run(x, self.inverse)

    def adjoint(self, y: Array) -> Array:
        return self._run(y, not self.inverse)

    @property
    def T(self) -> Orthogonal:
        return type(self)(self.grid, len(self.axes), not self.inverse)

    def then(self, outer: Operator) -> Operator | None:
        return Selection(self.shape[0]) if outer.key == self.T.key else None

    def columns(self, index: Array) -> Matrix:
        columns = np.zeros((len(index), self.shape[0]))
        for column, position in zip(columns, index, strict=True):
            column[position] = 1
            column[:] = self.apply(column)
        return Matrix(columns.T)

    def column_squares(self, weights: Array = 1.0) -> Array:
        """Exact for equal weights, and close for others: each column is spread over all the rows."""
        return np.full(self.shape[1], np.mean(weights))

    @property
    def cost(self) -> float:
        return 0.4 * self.shape[0] * math.log2(self.shape[0] + 1)

    @property
    def is_dense(self) -> bool:
        return False

    @property
    def key(self) -> Hashable:
        return (type(self), self.grid, self.axes, self.inverse)

    def __str__(self) -> str:
        sizes = " × ".join(str(self.grid[axis]) for axis in self.axes)
        return f"{'inverse ' * self.inverse}{self.title} transform of {sizes}"


class Fourier(Orthogonal):
    """On complex numbers as pairs, so the grid's last axis has size 2."""

    title = "Fourier"

    def _run(self, x: Array, inverse: bool) -> Array:
        return as_pairs(
            transform("ifftn" if inverse else "fftn", as_complex(x).reshape(self.grid[:-1]), self.axes)
        )


class Cosine(Orthogonal):
    title = "cosine"

    def _run(self, x: Array, inverse: bool) -> Array:
        return transform("idctn" if inverse else "dctn", x.reshape(self.grid), self.axes).reshape(-1)


def wrapped_positions(small: Shape, grid: Shape) -> Array:
    """Where a kernel's entries lie, flat, in an array shaped `grid` whose first entry is its centre."""
    offsets = [index - size // 2 for index, size in zip(np.indices(small), small, strict=True)]
    return np.ravel_multi_index(tuple(offsets), grid, mode="wrap").reshape(-1)


class Convolution(Operator):
    """Circular convolution of an array shaped `grid`, over its first axes, with a real kernel."""

    def __init__(self, grid: Shape, kernel: Array) -> None:
        self.grid, self.kernel, self.axes = grid, kernel, tuple(range(kernel.ndim))
        self.shape = (math.prod(grid),) * 2
        self.explicit = (kernel.ndim == 1 and kernel.size <= _FEW_TAPS) or kernel.size * self.shape[
            0
        ] <= _SMALL

    def response(self, name: str) -> Array:
        """The factor on each coefficient of the transform fftn or rfftn."""
        sizes = self.grid[: self.kernel.ndim]
        spread_out = np.zeros(sizes)
        spread_out.flat[wrapped_positions(self.kernel.shape, sizes)] = self.kernel.reshape(-1)
        gains = transform(name, spread_out, self.axes) * math.sqrt(spread_out.size)
        return gains.reshape(gains.shape + (1,) * (len(self.grid) - gains.ndim))

    @cached_property
    def _gains(self) -> Array:
        return self.response("rfftn")

    @cached_property
    def _adjoint_gains(self) -> Array:
        return self._gains.conj()

    def apply(self, x: Array) -> Array:
        return filtered(x.reshape(self.grid), self._gains, self.axes).reshape(-1)

    def adjoint(self, y: Array) -> Array:
        return filtered(y.reshape(self.grid), self._adjoint_gains, self.axes).reshape(-1)

    def columns(self, index: Array) -> Matrix:
        taps = np.nonzero(self.kernel)
        places = [np.reshape(at, (-1, 1)) for at in np.unravel_index(index, self.grid)]
        for axis in self.axes:
            places[axis] = places[axis] + taps[axis] - self.kernel.shape[axis] // 2
        rows = np.ravel_multi_index(tuple(places), self.grid, mode="wrap").reshape(-1)
        values, starts = np.tile(self.kernel[taps], len(index)), len(taps[0]) * np.arange(len(index) + 1)
        return Matrix(
            sp.csc_array((values, rows, starts), shape=(self.shape[0], len(index))).sorted_indices()
        )

    def column_squares(self, weights: Array = 1.0) -> Array:
        if np.ndim(weights) == 0:
            return np.full(self.shape[1], weights * np.sum(self.kernel**2))
        squares = Convolution(self.grid, self.kernel**2).adjoint(weights)
        return np.where(squares > 1e-13 * squares.max(), squares, 0)  # the transforms' rounding is no weight

    @property
    def cost(self) -> float:
        return self.shape[0] * (self.kernel.size if self.explicit else _FEW_TAPS)

    @property
    def key(self) -> Hashable:
        return (Convolution, self.grid, id(self.kernel))

    def __str__(self) -> str:
        return f"convolution with a kernel of {' × '.join(map(str, self.kernel.shape))}"


def filtered(x: Array, gains: Array, axes: tuple[int, ...]) -> Array:
    """The real array x, with each coefficient of its real Fourier transform multiplied by its gain."""
    spectrum = transform("rfftn", x, axes)
    spectrum *= gains
    return transform("irfftn", spectrum, axes, s=[x.shape[axis] for axis in axes], overwrite_x=True)
