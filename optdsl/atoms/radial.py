"""The Gaussian kernel matrix of the rows of data."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, Shape
from optdsl.errors import DataError, ShapeError
from optdsl.expressions import Expression, Function
from optdsl.expressions.values import numeric, with_numbers
from optdsl.operators import Matrix
from optdsl.operators.radial import Points, RadialKernel

_NARROW = 8  # cells for each stored entry, up to which the dense product is by far the quicker


class Rbf(Function):
    """The matrix exp(−gamma ‖xᵢ − zⱼ‖²), computed as needed. The zⱼ are the rows of `centres`, or of x."""

    name = "rbf"
    raw = data_only = True
    gamma: Any
    centres: Any = None

    @classmethod
    def shape(cls, x: Expression, gamma: Expression, centres: Expression | None = None) -> Shape:
        centres = x if centres is None else centres
        if x.ndim not in (1, 2) or gamma.ndim:
            cause = f"{x.words()} has shape {x.shape}, and {gamma.words()} has shape {gamma.shape}"
            raise ShapeError(f"rbf takes rows of data and one number: {cause}", "write rbf(X, gamma)")
        if centres.ndim != x.ndim or centres.shape[1:] != x.shape[1:]:
            raise ShapeError(f"{x.words()} and {centres.words()} have different numbers of columns")
        return x.shape[0], centres.shape[0]

    def value(self, x: Any) -> RadialKernel:
        if not 0 <= (gamma := float(numeric(self.gamma))) < np.inf:
            raise DataError(f"the gamma of rbf is {gamma:g}", "give a positive number, such as 1/columns")
        sides = [x] if self.centres is None or self.centres is x else [x, self.centres]
        rows = _coordinates([with_numbers(side) for side in sides])
        # Distances are the same about any origin, and lose the fewest digits about the mean.
        origin = None if sp.issparse(rows[-1]) or not rows[-1].size else rows[-1].mean(axis=0)
        points = [Points(gamma**0.5 * (side if origin is None else side - origin)) for side in rows]
        if not all(np.isfinite(side.squares).all() for side in points):
            raise DataError("the data of rbf holds an infinite or huge value", "correct or drop it")
        return RadialKernel(points[0], points[-1])


def _coordinates(sides: list[Any]) -> list[Array]:
    """All dense or all sparse. A shift that all rows share, as standardising makes, changes no distance."""
    if all(isinstance(side, Matrix) and np.all(side.left == 1) for side in sides) and np.array_equal(
        sides[0].right, sides[-1].right
    ):
        sides = [side.entries for side in sides]
    if all(sp.issparse(side) and _NARROW * side.nnz < np.prod(side.shape, dtype=float) for side in sides):
        return [sp.csr_array(side, dtype=float) for side in sides]
    return [numeric(side).reshape(side.shape[0], *side.shape[1:] or [1]) for side in sides]
