"""Largest and smallest values: of two arrays entry by entry, and within one."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.atoms.base import Elementwise, Reduction
from optdsl.atoms.euclidean import L2
from optdsl.atoms.layouts import with_axes_kept
from optdsl.atoms.linear import Sum
from optdsl.atoms.powers import L1, Abs, OfModulus
from optdsl.errors import ModelError, ShapeError
from optdsl.expressions import Call, Curvature, Expression, Literal, Sign, Values, as_expression, builder
from optdsl.expressions.arithmetic import sparse_or_numeric
from optdsl.expressions.spelling import is_number, spelling
from optdsl.expressions.values import numeric


class Pos(Elementwise):
    """max(x, 0)"""

    name = "pos"
    nonnegative = keeps_zeros = True
    monotone = Sign.NONNEGATIVE
    degree = 1
    slope_range = (0.0, 1.0)

    def value(self, t: Array) -> Array:
        return np.maximum(t, 0.0)

    def slope(self, t: Array) -> Array:
        return 1.0 * (t > 0)

    def subgradients(self, t: Array) -> tuple[Array, Array]:
        return 1.0 * (t > 0), 1.0 * (t >= 0)

    def prox(self, t: Array, step: Array) -> Array:
        return t - np.minimum(np.maximum(t, 0.0), step)

    bend = Abs.bend
    conjugate = inverse_slope = Abs.conjugate


@builder("relu")
def relu(x: Any) -> Expression:
    """max(x, 0)"""
    return Pos.call(x)


@builder("hinge")
def hinge(x: Any) -> Expression:
    """max(1 − x, 0)"""
    return Pos.call(1 - as_expression(x))


class Maximum(Elementwise):
    name, spelled = "max(a, b)", "max"
    arity = 2
    monotone = Sign.NONNEGATIVE

    def value(self, a: Array, b: Array) -> Array:
        return np.maximum(a, b)

    def at_most(self, bound: Expression, *operands: Expression) -> list[tuple[Expression, Expression]]:
        return [(operand, bound) for operand in operands]

    def partials(self, a: Array, b: Array) -> tuple[Array, Array]:
        return 1.0 * (a >= b), 1.0 * (a < b)

    def second_partials(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        return 0.0, 0.0, 0.0

    def sign(self, *signs: Sign) -> Sign:
        return (signs[0] | signs[1]) & Sign.NONNEGATIVE | signs[0] & signs[1]


class Max(Reduction):
    name, spelled = "max(x)", "max"
    raw = True
    monotone = Sign.NONNEGATIVE
    axis: int | None = None

    @classmethod
    def shape(cls, x: Expression, axis: Literal | None = None, **others: Expression) -> Shape:
        if not x.size:
            raise ShapeError(f"{x.words()} has no entries, so none is largest or smallest")
        return super().shape(x, axis)

    def value(self, x: Any) -> Array:
        return numeric(sparse_or_numeric(x).max(axis=self.axis))

    def at_most(self, bound: Expression, *operands: Expression) -> list[tuple[Expression, Expression]]:
        return [(operands[0], with_axes_kept(bound, operands[0].shape, self.axis))]

    def combine(self, total: Array, t: Array) -> Array:
        return np.maximum(total, t)

    def share(self, t: Array, total: Array) -> Array:
        return 1.0 * (t == total)

    def derivative(self, x: Array) -> Array:
        """Each result's slope in the entries that it reduces. Ties share it."""
        largest = x == x.max(axis=self.axis, keepdims=True)
        return largest / largest.sum(axis=self.axis, keepdims=True)

    def sign(self, *signs: Sign) -> Sign:
        return signs[0]


class Minimum(Maximum):
    name, spelled = "min(a, b)", "min"
    curvature = Curvature.CONCAVE

    def value(self, a: Array, b: Array) -> Array:
        return np.minimum(a, b)


class Min(Max):
    name, spelled = "min(x)", "min"
    curvature = Curvature.CONCAVE

    def value(self, x: Any) -> Array:
        return numeric(sparse_or_numeric(x).min(axis=self.axis))


class Linf(OfModulus, Reduction):
    """The largest |x|."""

    name = "linf"
    raw = True
    axis: int | None = None

    def value(self, x: Any) -> Array:
        x = sparse_or_numeric(x)
        return Max(self.axis).value(abs(x)) if np.prod(x.shape) else L1(self.axis).value(x)


def _extreme(within: type[Max], between: type[Maximum], operands: tuple[Any, ...], axis: Any) -> Expression:
    if len(operands) < 2:
        return within.call(*operands, **({} if axis is None else {"axis": axis}))
    if axis is not None:
        raise ModelError(f"{within.spelled} takes several arrays or an axis, not both")
    return reduce(between.call, operands)


@builder("max")
def largest(*x: Any, axis: Any = None) -> Expression:
    """The largest entry of one array; or, of two or more, the largest at each position."""
    return _extreme(Max, Maximum, x, axis)


@builder("min")
def smallest(*x: Any, axis: Any = None) -> Expression:
    """The smallest entry of one array; or, of two or more, the smallest at each position."""
    return _extreme(Min, Minimum, x, axis)


@builder("norm")
def norm(x: Any, p: Any = 2, axis: Any = None) -> Expression:
    """(Σ|x|ᵖ)^(1/p), for p from 1 to inf. A matrix counts as its entries."""
    order, along = Values().numeric(as_expression(p)), {} if axis is None else {"axis": axis}
    if order.ndim or not order >= 1:
        raise ModelError(f"the p of norm is {order}", "give one number from 1 to inf")
    if named := {1: L1, 2: L2, np.inf: Linf}.get(float(order)):
        return named.call(x, **along)
    return Sum.call(Abs.call(x) ** float(order), **along) ** float(1 / order)


@spelling(Min, Minimum)
def _as_a_maximum(call: Call) -> Expression:
    opposite = Max if call.function is Min else Maximum
    return -opposite.call(*(x if is_number(x, 0) else -x for x in call.operands), **call.settings)


@spelling(Maximum)
def _against_a_constant(call: Call) -> Expression | None:
    for floor, t in (call.operands, call.operands[::-1]):
        if is_number(floor, 0):
            return Pos.call(t)
        if floor.is_constant and np.all(np.isfinite(Values().numeric(floor))):
            return Pos.call(t - floor) + floor
    return None


@spelling(Linf)
def _largest_modulus(call: Call) -> Expression:
    return Max.call(abs(call.operands[0]), **call.settings)
