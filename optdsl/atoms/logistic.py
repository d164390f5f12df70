"""The logistic loss and its derivative, the sigmoid."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.base import Elementwise
from optdsl.atoms.exponential import Exp, Log, Log1p, x_log_x
from optdsl.expressions import Call, Curvature, Expression, Sign
from optdsl.expressions.arithmetic import Add, Divide, Negate
from optdsl.expressions.spelling import one_plus, operand_of, operands_of, other_than, spelling


def _sigmoid(t: Array) -> Array:
    return 1 / (1 + np.exp(np.minimum(-t, 709)))


def _sigmoid_slope(t: Array) -> Array:
    small = np.exp(-np.abs(t))
    return small / (1 + small) ** 2


class Logistic(Elementwise):
    """log(1 + eˣ)"""

    name = "logistic"
    smooth = nonnegative = strictly_convex = True
    monotone = Sign.NONNEGATIVE
    slope_range = (0.0, 1.0)

    def value(self, t: Array) -> Array:
        return np.maximum(t, 0) + np.log1p(np.exp(-np.abs(t)))

    def slope(self, t: Array) -> Array:
        return _sigmoid(t)

    def bend(self, t: Array) -> Array:
        return _sigmoid_slope(t)

    def conjugate(self, s: Array) -> Array:
        return x_log_x(s) + (1 - s) * np.log1p(-np.minimum(s, 1 - 2**-53))


class Sigmoid(Elementwise):
    """1 / (1 + e⁻ˣ)"""

    name = "sigmoid"
    smooth = nonnegative = True
    curvature, monotone = Curvature.UNKNOWN, Sign.NONNEGATIVE

    def value(self, t: Array) -> Array:
        return _sigmoid(t)

    def slope(self, t: Array) -> Array:
        return _sigmoid_slope(t)

    def bend(self, t: Array) -> Array:
        return -_sigmoid_slope(t) * np.tanh(t / 2)


@spelling(Log, Log1p)
def _log_of_one_plus_exp(call: Call) -> Expression | None:
    power = call.operands[0] if call.function is Log1p else one_plus(call.operands[0])
    t = None if power is None else operand_of(power, Exp)
    return None if t is None else Logistic.call(t)


@spelling(Log)
def _log_of_sigmoid(call: Call) -> Expression | None:
    t = operand_of(call.operands[0], Sigmoid)
    return None if t is None else -Logistic.call(-t)


@spelling(Divide)
def _sigmoid_written_out(call: Call) -> Expression | None:
    top, bottom = call.operands
    power = one_plus(bottom)
    if power is None or (t := operand_of(power, Exp)) is None:
        return None
    return Sigmoid.call(t) if top is power else top * Sigmoid.call(-t)


@spelling(Add)
def _one_minus_sigmoid(call: Call) -> Expression | None:
    negated = other_than(operands_of(call, Add), 1)
    chance = None if negated is None else operand_of(negated, Negate)
    t = None if chance is None else operand_of(chance, Sigmoid)
    return None if t is None else Sigmoid.call(-t)
