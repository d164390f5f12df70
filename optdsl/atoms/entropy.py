"""Entropy and the Kullback-Leibler divergence."""

from __future__ import annotations

import math

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.base import Elementwise, Opposite
from optdsl.atoms.exponential import Log
from optdsl.atoms.layouts import reshape
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.linear import Sum
from optdsl.errors import DataError
from optdsl.expressions import Call, Curvature, Expression, Values
from optdsl.expressions.arithmetic import Divide, MatMul, Multiply
from optdsl.expressions.spelling import operand_of, operands_of, scaled, spelling, unscaled


class Entropy(Elementwise):
    """−x log x, which is 0 at 0."""

    name = "entropy"
    smooth = keeps_zeros = True
    curvature = Curvature.CONCAVE
    domain = (0.0, math.inf)

    def value(self, t: Array) -> Array:
        return -t * np.log(t + (t == 0))

    def slope(self, t: Array) -> Array:
        return -1 - np.log(np.maximum(t, 1e-300))

    def bend(self, t: Array) -> Array:
        return -1 / np.maximum(t, 1e-300)

    def conjugate(self, s: Array) -> Array:
        return np.exp(s - 1)

    inverse_slope = conjugate


class Divergence(Elementwise):
    """a log(a/b) − a + b, with 0 log 0 = 0."""

    name = "kl"
    arity = 2
    smooth = nonnegative = True

    def value(self, a: Array, b: Array) -> Array:
        from scipy.special import kl_div

        return kl_div(a, b)

    def partials(self, a: Array, b: Array) -> tuple[Array, Array]:
        return np.log(np.maximum(a, 1e-300) / b), 1 - np.where(a == 0, 0, a / b)

    def second_partials(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        return 1 / np.maximum(a, 1e-300), -1 / b, np.where(a == 0, 0, a / b**2)

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        a, b = operands
        zeros = np.zeros(np.broadcast_shapes(a.shape, b.shape))
        if a.is_constant:
            lift.require(reshape(b + zeros, -1)[np.flatnonzero(Values().numeric(a) + zeros == 0)] >= 0)
            return _against_data(a, b)
        if b.is_constant:
            is_zero = Values().numeric(b) + zeros == 0
            lift.require(reshape(a + zeros, -1)[np.flatnonzero(is_zero)] == 0)
            return _against_data(a, b + is_zero) * (1.0 - is_zero)
        level = lift.variable(zeros.shape)
        lift.perspective(Opposite(Entropy()), a + zeros, b + zeros, level, np.arange(zeros.size))
        return level - a + b


def _against_data(a: Expression, b: Expression) -> Expression:
    if b.is_constant:
        return b - a - b * Entropy.call(a / b)
    return b - a * Log.call(b) - (Entropy.call(a) + a)


@spelling(Divergence)
def _with_one_side_known(call: Call) -> Expression | None:
    """A zero in the data leaves a constraint behind, which only the epigraph can state."""
    known = [side for side in call.operands if side.is_constant]
    if not known:
        return None
    least = np.min(Values().numeric(known[0]), initial=1.0)
    if least < 0:
        raise DataError(f"{known[0].words()} has a negative entry", "kl takes amounts that are not negative")
    return _against_data(*call.operands) if least > 0 else None


@spelling(Multiply, MatMul)
def _times_its_logarithm(call: Call) -> Expression | None:
    """t * log(t) and t * log(t / b), also as products of vectors and with constant factors."""
    if call.function is MatMul and call.ndim:
        return None
    for left, right in (call.operands, call.operands[::-1]):
        (first, t), (second, logarithm) = unscaled(left), unscaled(right)
        if t.is_constant or (inner := operand_of(logarithm, Log)) is None:
            continue
        factor, core = unscaled(inner)
        if core is t:
            product = -Entropy.call(inner) if factor is None else -Entropy.call(inner) / factor
        elif (ratio := operands_of(inner, Divide)) and ratio[0] is t:
            product = Divergence.call(*ratio) + t - ratio[1]
        else:
            continue
        product = scaled(first, scaled(second, product))
        return Sum.call(product) if call.function is MatMul else product
    return None
