"""Powers: |t|, t², √t and tᵖ, with the sums `l1` and `sumsq`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array
from optdsl.atoms.base import Elementwise, Reduction
from optdsl.atoms.linear import Sum
from optdsl.expressions import Call, Curvature, Expression, Sign, as_expression, builder
from optdsl.expressions.arithmetic import MatMul, Multiply, sparse_or_numeric
from optdsl.expressions.spelling import is_number, operand_of, scaled, spelling, unscaled


class OfModulus:
    """For atoms that take a complex entry by its modulus, and keep sparse data sparse."""

    nonnegative = even = takes_complex = True

    @classmethod
    def gives_complex(cls, args: Any) -> bool:
        return False


class Abs(OfModulus, Elementwise):
    """|x|"""

    name = "abs"
    keeps_zeros = True
    degree = 1
    slope_range = (-1.0, 1.0)

    def value(self, t: Array) -> Array:
        return np.abs(t)

    def slope(self, t: Array) -> Array:
        return np.sign(t)

    def bend(self, t: Array) -> Array:
        return np.zeros_like(t)

    def subgradients(self, t: Array) -> tuple[Array, Array]:
        return 2.0 * (t > 0) - 1, 1 - 2.0 * (t < 0)

    def prox(self, t: Array, step: Array) -> Array:
        return t - np.minimum(np.maximum(t, -step), step)

    def conjugate(self, s: Array) -> Array:
        return np.zeros_like(s)

    inverse_slope = conjugate


class Square(Elementwise):
    """x²"""

    name = "square"
    smooth = quadratic = nonnegative = even = takes_complex = keeps_zeros = True
    degree = 2

    def value(self, t: Array) -> Array:
        return t * t

    def slope(self, t: Array) -> Array:
        return 2 * t

    def bend(self, t: Array) -> Array:
        return 2.0

    def prox(self, t: Array, step: Array) -> Array:
        return t / (1 + 2 * step)

    def conjugate(self, s: Array) -> Array:
        return s * s / 4

    def conjugate_terms(self) -> tuple[Array, Array]:
        return 0.0, 0.5


class Sqrt(Elementwise):
    """√x"""

    name = "sqrt"
    curvature, monotone = Curvature.CONCAVE, Sign.NONNEGATIVE
    smooth = nonnegative = strictly_convex = keeps_zeros = True
    domain, slope_range = (0.0, math.inf), (-math.inf, 0.0)

    def value(self, t: Array) -> Array:
        return np.sqrt(t)

    def slope(self, t: Array) -> Array:
        return 0.5 / np.sqrt(t)

    def bend(self, t: Array) -> Array:
        return -0.25 / (t * np.sqrt(t))

    def conjugate(self, s: Array) -> Array:
        return 0.25 / np.abs(s)


class Power(Elementwise):
    """xᵖ for a constant p, also written x^p. Unless p is a whole number, x must not be negative."""

    name = "power"
    smooth = True
    p: Array

    def __post_init__(self) -> None:
        p = self.p
        whole = np.all(p == np.round(p))
        self._even = bool(np.all((p > 0) & (p % 2 == 0)))
        self.nonnegative = not whole or bool(np.all(p % 2 == 0))
        self.domain = (-math.inf if whole else 0.0, math.inf)
        self.monotone = Sign.UNKNOWN if whole else Sign.of(p)
        if not whole and np.all(p < 1):
            self.slope_range, self.strictly_convex = (-math.inf, 0.0), True
        if self._even or (not whole and np.all((p >= 1) | (p <= 0))):
            self.curvature = Curvature.CONVEX
        else:
            self.curvature = Curvature.CONCAVE if np.all((p > 0) & (p < 1)) else Curvature.UNKNOWN

    def curvature_given(self, *signs: Sign) -> Curvature:
        bends_up = Sign.NONNEGATIVE in signs[0] and np.all((self.p >= 1) | (self.p <= 0))
        return Curvature.CONVEX if bends_up else self.curvature

    def sign(self, *signs: Sign) -> Sign:
        return Sign.NONNEGATIVE if self.nonnegative or Sign.NONNEGATIVE in signs[0] else Sign.UNKNOWN

    def direction(self, slot: int, *signs: Sign) -> Sign:
        if self._even:
            return signs[0]
        # A fractional power rises only from 0 on, which proves nothing of an operand that may be below.
        usable = Sign.NONNEGATIVE in signs[0] or (self.domain[0] == 0 and np.all(self.p < 1))
        return Sign.of(self.p) if usable else Sign.UNKNOWN

    def value(self, t: Array) -> Array:
        return t**self.p

    def slope(self, t: Array) -> Array:
        return self.p * t ** np.where(self.p == 0, 0, self.p - 1)

    def bend(self, t: Array) -> Array:
        factor = self.p * (self.p - 1)
        return factor * t ** np.where(factor == 0, 0, self.p - 2)


@builder("^")
def raise_to(base: Any, exponent: Any) -> Expression:
    from optdsl.atoms.exponential import Exp, Log

    base, exponent = as_expression(base), as_expression(exponent)
    if is_number(exponent, 2):
        return Square.call(base)
    return Power.call(base, exponent) if exponent.is_constant else Exp.call(exponent * Log.call(base))


class L1(OfModulus, Reduction):
    """Σ|x|"""

    name = "l1"
    raw = True
    axis: int | None = None

    def value(self, x: Any) -> Array:
        return abs(sparse_or_numeric(x)).sum(axis=self.axis)


class SumSq(OfModulus, Reduction):
    """Σ|x|²"""

    name = "sumsq"
    raw = True
    axis: int | None = None

    def value(self, x: Any) -> Array:
        x = abs(sparse_or_numeric(x))
        return (x.multiply(x) if sp.issparse(x) else x * x).sum(axis=self.axis)


@spelling(L1)
def _sum_of_moduli(call: Call) -> Expression:
    return Sum.call(abs(call.operands[0]), **call.settings)


@spelling(SumSq)
def _sum_of_squares(call: Call) -> Expression:
    (x,) = call.operands
    return Sum.call(Square.call(abs(x) if x.is_complex else x), **call.settings)


@spelling(Power)
def _named_power(call: Call) -> Expression | None:
    (t,), p = call.operands, call.settings["p"]
    if is_number(p, 1):
        return t
    return Square.call(t) if is_number(p, 2) else Sqrt.call(t) if is_number(p, 0.5) else None


@spelling(Square)
def _square_of_a_modulus(call: Call) -> Expression | None:
    factor, core = unscaled(call.operands[0])
    if factor is not None and not core.is_affine:
        return Square.call(factor) * Square.call(core)
    t = operand_of(core, Abs)
    return None if t is None or t.is_complex else Square.call(t)


@spelling(Multiply, MatMul)
def _times_itself(call: Call) -> Expression | None:
    (left_factor, left), (right_factor, right) = map(unscaled, call.operands)
    if left is not right or (call.function is MatMul and call.ndim):
        return None
    squares = scaled(left_factor, scaled(right_factor, Square.call(left)))
    return Sum.call(squares) if call.function is MatMul else squares
