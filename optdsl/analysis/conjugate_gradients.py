"""Conjugate gradients: to a tolerance on a definite matrix, or step by step on one that may not be."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from optdsl.arrays import Array

Map = Callable[[Array], Array]


class Iterate(NamedTuple):
    step: Array
    remaining: float  # the residual's squared size in the preconditioner's norm, as a share of the first
    is_convex: bool = True


def solve_definite(
    product: Map, right: Array, tol: float, most: int | None = None, precondition: Map | None = None
) -> Array:
    """The solution of product(x) = right, to `tol` in the residual or as far as `most` products get."""
    from scipy.sparse.linalg import LinearOperator, cg

    shape = (len(right), len(right))
    near = None if precondition is None else LinearOperator(shape, precondition, dtype=float)
    return cg(LinearOperator(shape, product, dtype=float), right, rtol=tol, maxiter=most, M=near)[0]


def conjugate_gradients(product: Map, precondition: Map, pull: Array) -> Iterator[Iterate]:
    """Ever better solutions of product(step) = pull, each of which points along the pull.

    A direction that bends down, or not at all, is followed as if it bent up, and is the last.
    """
    step, residual = np.zeros(len(pull)), pull
    direction = precondition(residual)
    first = size = float(residual @ direction)
    while size > 0:
        bent = product(direction)
        curvature = float(direction @ bent)
        if not curvature > 1e-14 * size:
            length = size / max(-curvature, 1e-8 * size) if np.isfinite(curvature) else 1.0
            yield Iterate(step + length * direction, size / first, False)
            return
        step, residual = step + size / curvature * direction, residual - size / curvature * bent
        preconditioned, previous = precondition(residual), size
        size = float(residual @ preconditioned)
        yield Iterate(step, size / first)
        direction = preconditioned + size / previous * direction
