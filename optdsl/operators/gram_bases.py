"""Finds the basis, if there is one, in which a Gram operator AᵀWA is diagonal, or nearly so."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from optdsl.arrays import Array, Shape, compact, is_scalar, take
from optdsl.operators.base import Operator
from optdsl.operators.combinations import Product, Stacked
from optdsl.operators.grid import Differences
from optdsl.operators.pairs import Embedding, Paired
from optdsl.operators.selection import Scatter, Selection
from optdsl.operators.transforms import (
    Convolution,
    Cosine,
    Fourier,
    Orthogonal,
    as_complex,
    as_pairs,
    filtered,
    transform,
)

ENTRIES, FOURIER, COSINE = "plain", "Fourier", "cosine"


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Tᵀ diag(values) T, where T transforms the first `ndim` axes of an array shaped `grid`.

    In the plain basis the values are flat; in the others they broadcast to the grid. One that is not `exact`
    is a preconditioner: it ignores an image's borders, or takes uneven weights by their mean.
    """

    values: Array
    basis: str = ENTRIES
    grid: Shape = ()
    ndim: int = 0
    exact: bool = True
    on_pairs: bool = False  # the grid's last axis holds complex numbers, so the values need no symmetry
    periodic: Array = None  # Fourier values that differ from these cosine ones only at the borders

    def apply(self, x: Array) -> Array:
        return self._scaled(x, self._gains)

    def solve(self, y: Array) -> Array:
        """By the pseudoinverse."""
        return self._scaled(y, self._inverse_gains)

    @cached_property
    def _gains(self) -> Array:
        if self.basis != FOURIER:
            return self.values
        if self.on_pairs:
            return np.broadcast_to(self.values, self.grid)[..., 0].copy()
        half = (slice(None),) * (self.ndim - 1) + (slice(self.grid[self.ndim - 1] // 2 + 1),)
        return np.ascontiguousarray(self.values[half])

    @cached_property
    def _inverse_gains(self) -> Array:
        gains = np.asarray(self._gains, dtype=float)
        least = 0.0 if self.basis == ENTRIES else 1e-28 * gains.max()  # a squared rounding error
        return np.divide(1, gains, out=np.zeros(gains.shape), where=gains > least)

    def _scaled(self, x: Array, gains: Array) -> Array:
        axes = tuple(range(self.ndim))
        if self.basis == ENTRIES:
            return gains * x
        if self.basis == COSINE:
            return transform("idctn", gains * transform("dctn", x.reshape(self.grid), axes), axes).reshape(-1)
        if not self.on_pairs:
            return filtered(x.reshape(self.grid), gains, axes).reshape(-1)
        spectrum = transform("fftn", as_complex(x).reshape(self.grid[:-1]), axes)
        return as_pairs(transform("ifftn", gains * spectrum, axes))

    def plus(self, other: Spectrum) -> Spectrum | None:
        host, guest = sorted((self, other), key=lambda part: (FOURIER, COSINE, ENTRIES).index(part.basis))
        values, exact, periodic = guest.values, host.exact and guest.exact, guest.periodic
        if guest.basis == ENTRIES and host.basis != ENTRIES:
            values = periodic = np.mean(guest.values)
            exact &= is_scalar(compact(guest.values))
        elif (guest.grid, guest.ndim) != (host.grid, host.ndim):
            return None
        elif guest.basis != host.basis:
            values, exact = guest.periodic, False
        if values is None:
            return None
        periodic = None if periodic is None or host.periodic is None else periodic + host.periodic
        on_pairs = host.on_pairs or guest.on_pairs
        return replace(host, values=host.values + values, exact=exact, on_pairs=on_pairs, periodic=periodic)

    def times(self, factor: Array) -> Spectrum:
        periodic = None if self.periodic is None else factor * self.periodic
        return replace(self, values=factor * self.values, periodic=periodic)


def gram_spectrum(operator: Operator, weights: Array = 1.0, diagonal: Array = 0.0) -> Spectrum | None:
    """Of AᵀWA + diag(diagonal)."""
    found = _between(operator, Spectrum(weights))
    return found and found.plus(Spectrum(diagonal))


def _between(operator: Operator, middle: Spectrum | None) -> Spectrum | None:
    """AᵀMA"""
    if middle is None:
        return None
    if isinstance(operator, Product):
        return _between(operator.inner, _between(operator.outer, middle))
    if middle.basis != ENTRIES:
        return _around_a_transform(operator, middle)
    weights = middle.values
    if isinstance(operator, Stacked):
        pairs = zip(operator.parts, operator.places, strict=True)
        parts = (_between(part, replace(middle, values=take(weights, rows))) for part, rows in pairs)
        return reduce(lambda total, part: total and part and total.plus(part), parts)
    if isinstance(operator, Selection) and operator.index is None:
        return replace(middle, values=weights * operator.scale**2)
    if (
        isinstance(operator, Selection | Embedding)
        or isinstance(operator, Scatter)
        and operator.gather.is_injective
    ):
        return replace(middle, values=operator.column_squares(weights))
    if isinstance(operator, Paired) and isinstance(operator.operator, Selection):
        return replace(
            middle, values=operator.column_squares(weights), exact=middle.exact and _pairs_agree(weights)
        )
    if not isinstance(operator, Orthogonal | Convolution | Differences):
        return None
    is_even = is_scalar(weights := compact(weights))
    if isinstance(operator, Orthogonal):
        return replace(middle, values=weights) if is_even else _in_the_basis(operator, weights, middle.exact)
    if isinstance(operator, Convolution):
        flat = Spectrum(
            np.mean(weights), FOURIER, operator.grid, len(operator.axes), middle.exact and is_even
        )
        return _around_a_transform(operator, flat)
    return replace(_laplacian(operator).times(np.mean(weights)), exact=middle.exact and is_even)


def _around_a_transform(operator: Operator, middle: Spectrum) -> Spectrum | None:
    if isinstance(operator, Selection) and operator.index is None:
        squares = compact(operator.scale**2)
        return replace(
            middle.times(np.mean(squares)), exact=middle.exact and is_scalar(compact(operator.scale))
        )
    if isinstance(operator, Paired) and isinstance(factor := operator.operator, Selection):
        is_even = is_scalar(factor.scale) and middle.grid[-1] == 2 and middle.ndim < len(middle.grid)
        return replace(middle.times(np.mean(np.abs(factor.scale) ** 2)), exact=middle.exact and is_even)
    if isinstance(operator, Embedding) and middle.ndim < len(middle.grid) and middle.grid[-1] == 2:
        values = np.broadcast_to(middle.values, middle.grid)[..., 0]
        values = (values + _mirrored(values, middle.ndim)) / 2 if middle.on_pairs else values
        return Spectrum(values, middle.basis, middle.grid[:-1], middle.ndim, middle.exact)
    if not isinstance(operator, Convolution | Orthogonal):
        return None
    if (operator.grid, len(operator.axes)) != (middle.grid, middle.ndim):
        return None
    if isinstance(operator, Convolution) and middle.basis == FOURIER:
        return replace(middle, values=middle.values * np.abs(operator.response("fftn")) ** 2)
    if isinstance(operator, Fourier if middle.basis == FOURIER else Cosine) and operator.inverse:
        return Spectrum(np.broadcast_to(middle.values, middle.grid).reshape(-1), exact=middle.exact)
    return None


def _in_the_basis(operator: Orthogonal, weights: Array, exact: bool) -> Spectrum | None:
    values, ndim = weights.reshape(operator.grid), len(operator.axes)
    if isinstance(operator, Cosine):
        if operator.inverse:
            return Spectrum(np.mean(weights), exact=False)
        return Spectrum(values, COSINE, operator.grid, ndim, exact)
    values = values.mean(axis=-1, keepdims=True)
    values = _mirrored(values, ndim) if operator.inverse else values
    return Spectrum(values, FOURIER, operator.grid, ndim, exact and _pairs_agree(weights), on_pairs=True)


def _laplacian(differences: Differences) -> Spectrum:
    ndim = max(2, max(differences.axes) + 1)

    def values(turn: float) -> Array:
        total = np.zeros((1,) * len(differences.grid))
        for axis in differences.axes:
            size = differences.grid[axis]
            shape = [size if k == axis else 1 for k in range(total.ndim)]
            total = total + 4 * np.sin(turn * np.arange(size) / size).reshape(shape) ** 2
        return total

    return Spectrum(values(np.pi / 2), COSINE, differences.grid, ndim, periodic=values(np.pi))


def _mirrored(values: Array, ndim: int) -> Array:
    """The value of each frequency's negative."""
    axes = tuple(range(ndim))
    return np.roll(np.flip(values, axes), 1, axes)


def _pairs_agree(weights: Array) -> bool:
    return is_scalar(weights) or np.array_equal(weights[::2], weights[1::2])
