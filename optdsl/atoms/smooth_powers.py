"""Powers above 1 of |t| and of max(t, 0). The power smooths the kink, so each is one smooth loss."""

from __future__ import annotations

import math

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.base import Elementwise
from optdsl.atoms.exponential import Exp
from optdsl.atoms.extremes import Pos
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.powers import Abs, Power, Square
from optdsl.expressions import Call, Expression, Sign, Values
from optdsl.expressions.spelling import operand_of, spelling


class SquaredPos(Elementwise):
    """max(x, 0)², of which the squared hinge and expectiles are made."""

    name = "pos(x)^2"
    smooth = nonnegative = True
    monotone = Sign.NONNEGATIVE
    slope_range = (0.0, math.inf)
    square_of = Pos

    def value(self, t: Array) -> Array:
        return np.maximum(t, 0.0) ** 2

    def slope(self, t: Array) -> Array:
        return 2 * np.maximum(t, 0.0)

    def bend(self, t: Array) -> Array:
        return 2.0 * (t > 0)

    def envelope(self, t: Array) -> Array:
        return 2.0 * (t >= 0) + 0.02 * (t < 0)

    def prox(self, t: Array, step: Array) -> Array:
        return np.minimum(t, t / (1 + 2 * step))

    def conjugate(self, s: Array) -> Array:
        return s * s / 4

    def conjugate_terms(self) -> tuple[Array, Array]:
        return 0.0, 0.5

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        lift.require(operands[0] <= (excess := lift.variable(operands[0].shape)))
        return excess**2


class AbsPower(Elementwise):
    """|x|ᵖ for p > 1."""

    name = "abs(x)^p"
    smooth = nonnegative = even = True
    p: Array

    def value(self, t: Array) -> Array:
        return np.abs(t) ** self.p

    def slope(self, t: Array) -> Array:
        return self.p * np.sign(t) * np.abs(t) ** (self.p - 1)

    def bend(self, t: Array) -> Array:
        """Below p = 2 it is infinite at 0, and is capped there."""
        size = np.abs(t)
        return (
            self.p * (self.p - 1) * np.maximum(size, 1e-14 * np.max(size, initial=0) or 1.0) ** (self.p - 2)
        )

    def envelope(self, t: Array) -> Array:
        return self.bend(t) / np.minimum(self.p - 1, 1)

    def conjugate(self, s: Array) -> Array:
        return (self.p - 1) * (np.abs(s) / self.p) ** (self.p / (self.p - 1))

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        """Newton steps overshoot the kink of the slope at 0, so a constraint takes its place."""
        size = lift.variable(np.broadcast_shapes(operands[0].shape, np.shape(self.p)))
        lift.require((abs(operands[0]) if self.even else operands[0]) <= size)
        return lift.within_domain(Power(self.p), size)


class PosPower(AbsPower):
    """max(x, 0)ᵖ for p > 1."""

    name = "pos(x)^p"
    even = False
    monotone = Sign.NONNEGATIVE
    slope_range = (0.0, math.inf)

    def value(self, t: Array) -> Array:
        return np.maximum(t, 0.0) ** self.p

    def slope(self, t: Array) -> Array:
        return self.p * np.maximum(t, 0.0) ** (self.p - 1)

    def bend(self, t: Array) -> Array:
        return super().bend(t) * (t > 0)


@spelling(Square)
def _square_of_a_positive_part(call: Call) -> Expression | None:
    t = operand_of(call.operands[0], Pos)
    return None if t is None else SquaredPos.call(t)


@spelling(Power)
def _power_of_a_kink(call: Call) -> Expression | None:
    (base,), p = call.operands, call.settings["p"]
    for kink, power in ((Abs, AbsPower), (Pos, PosPower)):
        if (t := operand_of(base, kink)) is not None and not t.is_complex and np.all(Values().numeric(p) > 1):
            return power.call(t, p)
    return None


@spelling(Power)
def _power_of_an_exponential(call: Call) -> Expression | None:
    t = operand_of(call.operands[0], Exp)
    return None if t is None or t.is_complex else Exp.call(call.settings["p"] * t)
