"""Exponentials and logarithms."""

from __future__ import annotations

import math

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.base import Elementwise
from optdsl.expressions import Call, Curvature, Expression, Sign
from optdsl.expressions.spelling import spelling


def x_log_x(x: Array) -> Array:
    """With 0 log 0 = 0."""
    return x * np.log(np.maximum(x, 1e-320))


class Exp(Elementwise):
    """eˣ"""

    name = "exp"
    smooth = nonnegative = strictly_convex = takes_complex = True
    monotone = Sign.NONNEGATIVE
    slope_range = (0.0, math.inf)

    def value(self, t: Array) -> Array:
        return np.exp(t)

    slope = bend = value

    def conjugate(self, s: Array) -> Array:
        return x_log_x(s) - s


class Log(Elementwise):
    """The natural logarithm."""

    name = "log"
    smooth = strictly_convex = True
    curvature, monotone = Curvature.CONCAVE, Sign.NONNEGATIVE
    domain, slope_range = (0.0, math.inf), (-math.inf, 0.0)

    def value(self, t: Array) -> Array:
        return np.log(t)

    def slope(self, t: Array) -> Array:
        return 1 / t

    def bend(self, t: Array) -> Array:
        return -1 / (t * t)

    def prox(self, t: Array, step: Array) -> Array:
        root = 0.5 * (np.abs(t) + np.sqrt(t * t + 4 * step))  # the roots multiply to -step
        return (t >= 0) * root + (t < 0) * step / root

    def conjugate(self, s: Array) -> Array:
        return -1 - np.log(np.abs(s))


class Log1p(Elementwise):
    """log(1 + x), accurate for small x."""

    name = "log1p"
    smooth = strictly_convex = keeps_zeros = True
    curvature, monotone = Curvature.CONCAVE, Sign.NONNEGATIVE
    domain, slope_range = (-1.0, math.inf), (-math.inf, 0.0)

    def value(self, t: Array) -> Array:
        return np.log1p(t)

    def slope(self, t: Array) -> Array:
        return 1 / (1 + t)

    def bend(self, t: Array) -> Array:
        return -1 / (1 + t) ** 2

    def conjugate(self, s: Array) -> Array:
        return -1 - s - np.log(np.abs(s))


@spelling(Log)
def _log_of_exp(call: Call) -> Expression | None:
    (inner,) = call.operands
    return inner.operands[0] if isinstance(inner, Call) and inner.function is Exp else None
