"""Functions whose epigraph is the perspective of a sum: quad_over_lin, geo_mean and the p-norms."""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.atoms.base import Atom, Opposite, Reduction
from optdsl.atoms.exponential import Log
from optdsl.atoms.groups import Groups
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.linear import Sum
from optdsl.atoms.powers import Power, Square, SumSq
from optdsl.atoms.smooth_powers import AbsPower
from optdsl.errors import DataError, ShapeError
from optdsl.expressions import Call, Curvature, Expression, Literal, Sign, Values
from optdsl.expressions.spelling import operand_of, spelling


class QuadOverLin(Atom):
    """Σa² / b, for a number b above 0."""

    name = "quad_over_lin"
    arity = 2
    nonnegative = True

    @classmethod
    def shape(cls, a: Expression, b: Expression) -> Shape:
        if b.size != 1:
            raise ShapeError(f"quad_over_lin divides by one number, and {b.words()} has shape {b.shape}")
        return ()

    def direction(self, slot: int, *signs: Sign) -> Sign:
        return Sign.NONPOSITIVE if slot else signs[0]

    def value(self, a: Array, b: Array) -> Array:
        total, divisor = np.sum(a * a), np.sum(b)
        return total / divisor if divisor > 0 else np.float64(0 if total == divisor == 0 else math.inf)

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        (a, b), level = operands, lift.variable()
        lift.perspective(Square(), a, b, level, np.zeros(a.size, dtype=np.intp))
        return level


class OfLines(Reduction):
    """A reduction that is bounded line by line."""

    # Not a field here: a subclass has it, in its own place among the settings.
    axis = cast("int | None", None)

    def _level(self, lift: Lifting, x: Expression) -> tuple[Expression, Array]:
        """A new variable of the result's shape, and the line of each entry of x."""
        lines = Groups.along(x.shape, self.axis)
        owner = np.empty(x.size, dtype=np.intp)
        owner[lines.members] = lines.owner
        return lift.variable(np.shape(self.value(np.ones(x.shape)))), owner

    def _kept(self, x: Array) -> Array:
        return np.reshape(self.value(x), np.sum(x, axis=self.axis, keepdims=True).shape)


class GeoMean(OfLines):
    """The n-th root of the product of n entries, none of them negative."""

    name = "geo_mean"
    nonnegative = True
    curvature, monotone = Curvature.CONCAVE, Sign.NONNEGATIVE
    axis: int | None = None

    @classmethod
    def shape(cls, x: Expression, axis: Literal | None = None, **others: Expression) -> Shape:
        if not x.size:
            raise ShapeError(f"{x.words()} has no entries, so it has no mean")
        return super().shape(x, axis)

    def value(self, x: Array) -> Array:
        return np.exp(np.mean(np.log(x), axis=self.axis))

    def derivative(self, x: Array) -> Array:
        means = self._kept(x)
        return means / x * (means.size / x.size)

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        level, owner = self._level(lift, operands[0])
        lift.perspective(Opposite(Log()), operands[0], level, 0 * level, owner)
        return level


class PNorm(OfLines):
    """(Σ|x|ᵖ)^(1/p), for p above 1."""

    name, spelled = "norm(x, p)", "norm"
    nonnegative = even = True
    p: Array
    axis: int | None = None

    def value(self, x: Array) -> Array:
        largest = np.max(np.abs(x), axis=self.axis, keepdims=True, initial=1e-300)
        total = np.sum((np.abs(x) / largest) ** self.p, axis=self.axis)
        return np.reshape(largest, np.shape(total)) * total ** (1 / self.p)

    def derivative(self, x: Array) -> Array:
        return np.sign(x) * (np.abs(x) / np.maximum(self._kept(x), 1e-300)) ** (self.p - 1)

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        (x,), (level, owner) = operands, self._level(lift, operands[0])
        lift.require(abs(x) <= (sizes := lift.variable(x.shape)))
        lift.perspective(Power(self.p), sizes, level, level, owner)
        return level


@spelling(QuadOverLin)
def _over_a_constant(call: Call) -> Expression | None:
    a, b = call.operands
    if not b.is_constant:
        return None
    if not np.all(Values().numeric(b) > 0):
        raise DataError(
            f"quad_over_lin divides by {b.words()}, which is not positive", "give a number above 0"
        )
    return SumSq.call(a) / Sum.call(b)


@spelling(Power)
def _root_of_a_sum_of_powers(call: Call) -> Expression | None:
    (total,) = call.operands
    powers = operand_of(total, Sum)
    if not isinstance(powers, Call) or not isinstance(total, Call) or "p" not in powers.settings:
        return None
    p, root = (Values().numeric(node.settings["p"]) for node in (powers, call))
    if p.ndim or root.ndim or not math.isclose(p * root, 1, rel_tol=1e-14):
        return None
    is_even = powers.function is AbsPower or (powers.function is Power and p > 1 and p % 2 == 0)
    return PNorm.call(powers.operands[0], powers.settings["p"], **total.settings) if is_even else None


@spelling(Power)
def _power_of_a_norm(call: Call) -> Expression | None:
    (size,) = call.operands
    if not isinstance(size, Call) or size.function is not PNorm:
        return None
    settings = dict(size.settings)
    if not np.array_equal(Values().numeric(p := settings.pop("p")), Values().numeric(call.settings["p"])):
        return None
    return Sum.call(AbsPower.call(size.operands[0], p), **settings)
