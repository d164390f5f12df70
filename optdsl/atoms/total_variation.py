"""Total variation of a signal or an image (Rudin, Osher and Fatemi, 1992)."""

from __future__ import annotations

from typing import Any

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.atoms.base import Proximal
from optdsl.atoms.differences import Diff
from optdsl.atoms.euclidean import L2
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.linear import Sum
from optdsl.errors import ShapeError
from optdsl.expressions import Call, Expression, Linear, Literal, Values
from optdsl.expressions.arithmetic import Add, Negate
from optdsl.expressions.indexing import Index
from optdsl.expressions.spelling import operand_of, operands_of, spelling
from optdsl.operators import Operator
from optdsl.operators.grid import Differences


class Gradient(Linear):
    """An image's forward differences down and across, along a new first axis; zero past the last pixel."""

    name = "gradient"

    @classmethod
    def shape(cls, x: Expression) -> Shape:
        if x.ndim not in (2, 3):
            cause = f"gradient takes an image, and {x.words()} has shape {x.shape}"
            raise ShapeError(cause, "for a vector, use diff")
        return (2, *x.shape)

    def value(self, x: Array) -> Array:
        return Differences(x.shape, (0, 1), padded=True).apply(x).reshape(2, *x.shape)

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        return Differences(call.shape[1:], (0, 1), padded=True)


class TotalVariation(Proximal):
    """Σ|x[i + 1] − x[i]| of a vector. Of an image, the sum over its pixels of the norm of `gradient`.

    A third axis holds colour channels, which share one norm.
    """

    name = "tv"
    nonnegative = takes_complex = True

    @classmethod
    def gives_complex(cls, args: Any) -> bool:
        return False

    @classmethod
    def shape(cls, x: Expression) -> Shape:
        if not 1 <= x.ndim <= 3:
            cause = f"tv takes a vector or an image, and {x.words()} has shape {x.shape}"
            raise ShapeError(cause, "a colour image has the shape (rows, columns, channels)")
        return ()

    def value(self, x: Array) -> Array:
        if x.ndim == 1:
            return np.sum(np.abs(np.diff(x)))
        return np.sum(L2(_within_a_pixel(x.ndim)).value(Gradient().value(x)))

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        return Sum.call(abs(Diff.call(operands[0])))


def _within_a_pixel(ndim: int) -> Any:
    return 0 if ndim == 2 else (0, 3)


@spelling(TotalVariation)
def _as_norms_of_differences(call: Call) -> Expression | None:
    """Only a real vector's has an exact prox, so only that stays an atom."""
    (x,) = call.operands
    if x.ndim > 1:
        return Sum.call(L2.call(Gradient.call(x), axis=Literal(_within_a_pixel(x.ndim))))
    return Sum.call(abs(Diff.call(x))) if x.is_complex else None


@spelling(Add)
def _difference_of_slices(call: Call) -> Expression | None:
    """u[1:] - u[:-1] or u[:, :-1] - u[:, 1:], of an image."""
    first, second = call.operands[0], operand_of(call.operands[1], Negate)
    if second is None or not (image := operands_of(first, Index)) or image[0].ndim < 2:
        return None
    if operand_of(second, Index) is not image[0]:
        return None
    (x,), cuts = image, [_cut(first), _cut(second)]
    for axis, size in enumerate(x.shape):
        later, earlier = {axis: range(1, size)}, {axis: range(size - 1)}
        if cuts in ([later, earlier], [earlier, later]):
            return Diff.call(x, axis=axis) if cuts[0] == later else -Diff.call(x, axis=axis)
    return None


def _cut(indexed: Any) -> dict[int, range] | None:
    """What is kept of each axis that is not kept whole, if the key is all slices."""
    items: list[Any] = [getattr(item, "value", None) for item in indexed.settings["key"].args]
    if not all(isinstance(item, slice) for item in items):
        return None
    pairs = enumerate(zip(indexed.operands[0].shape, items, strict=False))
    return {axis: kept for axis, (size, item) in pairs if (kept := range(size)[item]) != range(size)}
