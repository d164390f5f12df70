"""The ε-insensitive loss of support vector regression, and its square."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.base import Elementwise
from optdsl.atoms.extremes import Maximum, Pos
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.powers import Abs, Square
from optdsl.expressions import Call, Expression
from optdsl.expressions.arithmetic import Add, Negate
from optdsl.expressions.spelling import operand_of, operands_of, spelling


class Insensitive(Elementwise):
    """max(|x| − epsilon, 0)"""

    name = "insensitive"
    nonnegative = even = True
    slope_range = (-1.0, 1.0)
    epsilon: Array

    def value(self, t: Array) -> Array:
        return np.maximum(np.abs(t) - self.epsilon, 0.0)

    def slope(self, t: Array) -> Array:
        return np.sign(t) * (np.abs(t) > self.epsilon)

    def bend(self, t: Array) -> Array:
        return np.zeros_like(t)

    def subgradients(self, t: Array) -> tuple[Array, Array]:
        edge = np.maximum(self.epsilon, 0.0)
        return 1.0 * (t > edge) - (t <= -edge), 1.0 * (t >= edge) - (t < -edge)

    def prox(self, t: Array, step: Array) -> Array:
        edge = np.maximum(self.epsilon, 0.0)
        return np.sign(t) * np.maximum(np.minimum(np.abs(t), edge), np.abs(t) - step)

    def conjugate(self, s: Array) -> Array:
        return np.maximum(self.epsilon, 0.0) * np.abs(s) + np.minimum(self.epsilon, 0.0)

    def inverse_slope(self, s: Array) -> Array:
        return np.maximum(self.epsilon, 0.0) * np.sign(s)

    def conjugate_terms(self) -> tuple[Array, Array] | None:
        return (np.maximum(self.epsilon, 0.0), 0.0) if np.all(np.isfinite(self.epsilon)) else None

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        edge = np.maximum(self.epsilon, 0.0)
        return Pos.call(operands[0] - edge) + Pos.call(-operands[0] - edge) + (edge - self.epsilon)


class SquaredInsensitive(Elementwise):
    """max(|x| − epsilon, 0)²"""

    name = "squared_insensitive"
    nonnegative = even = True
    epsilon: Array

    def __post_init__(self) -> None:
        self.smooth = bool(np.all(self.epsilon >= 0))

    def value(self, t: Array) -> Array:
        return np.maximum(np.abs(t) - self.epsilon, 0.0) ** 2

    def slope(self, t: Array) -> Array:
        return 2 * np.sign(t) * np.maximum(np.abs(t) - self.epsilon, 0.0)

    def bend(self, t: Array) -> Array:
        return 2.0 * (np.abs(t) >= self.epsilon)

    def envelope(self, t: Array) -> Array:
        return np.full_like(t, 2.0)

    def prox(self, t: Array, step: Array) -> Array:
        excess = np.maximum(np.abs(t) - self.epsilon, 0.0)
        return np.sign(t) * np.maximum(np.abs(t) - excess * 2 * step / (1 + 2 * step), 0.0)

    def conjugate(self, s: Array) -> Array:
        size = np.maximum(np.abs(s), -2 * self.epsilon)
        return self.epsilon * size + size * size / 4

    def conjugate_terms(self) -> tuple[Array, Array] | None:
        return (self.epsilon, 0.5) if self.smooth and np.all(np.isfinite(self.epsilon)) else None

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        excess = lift.variable(np.broadcast_shapes(operands[0].shape, np.shape(self.epsilon)))
        lift.require(abs(operands[0]) <= excess + self.epsilon)
        return excess**2


def _less_a_constant(node: Expression) -> tuple[Expression, Expression] | None:
    """(t, c) with node = t − c."""
    parts = sorted(operands_of(node, Add), key=lambda part: part.is_constant)
    if not parts or not parts[1].is_constant:
        return None
    negated = operand_of(parts[1], Negate)
    return parts[0], -parts[1] if negated is None else negated


def _are_opposite(first: Expression, second: Expression) -> bool:
    """For t and −t, or a − b and b − a."""
    if operand_of(first, Negate) is second or operand_of(second, Negate) is first:
        return True
    left, right = operands_of(first, Add), operands_of(second, Add)
    return bool(left and right) and any(
        all(map(_are_opposite, left, order)) for order in (right, right[::-1])
    )


@spelling(Pos)
def _beyond_a_tube(call: Call) -> Expression | None:
    """pos(|t| − c), and pos(max(t − c, −t − c))."""
    (inner,) = call.operands
    if (split := _less_a_constant(inner)) and (t := operand_of(split[0], Abs)) is not None:
        return Insensitive.call(t, split[1]) if t.is_affine and not t.is_complex else None
    if sides := operands_of(inner, Maximum):
        up, down = map(_less_a_constant, sides)
        if up and down and up[1] is down[1] and up[0].is_affine and _are_opposite(up[0], down[0]):
            return Insensitive.call(*up)
    return None


@spelling(Square)
def _squared(call: Call) -> Expression | None:
    (inner,) = call.operands
    if isinstance(inner, Call) and inner.function is Insensitive:
        return SquaredInsensitive.call(*inner.operands, **inner.settings)
    return None
