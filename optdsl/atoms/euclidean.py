"""The Euclidean norm: of a whole array, of its rows or columns, and of listed groups."""

from __future__ import annotations

import math

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.atoms.base import Reduction
from optdsl.atoms.entries import CONIC, GROUP_SCALE, GROUP_WEIGHT, RIDGE, entry_prox
from optdsl.atoms.groups import Groups, Listed, Norm
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.linear import Sum
from optdsl.atoms.powers import Sqrt, Square
from optdsl.atoms.roots import ROOT_STEPS, discount, false_position
from optdsl.codegen import kernel
from optdsl.expressions import Call, Expression, Sign
from optdsl.expressions.convexity import infer
from optdsl.expressions.spelling import operand_of, spelling, unscaled


@kernel
def euclidean_size(table: Array, first: int, last: int, x: Array) -> float:
    total = 0.0
    for j in range(first, last):
        total += (table[j, GROUP_SCALE] * x[j]) ** 2
    return math.sqrt(total)


@kernel
def ridged_prox(
    table: Array, first: int, last: int, point: Array, steps: Array, out: Array, size: float
) -> float:
    """The entries' prox with w‖x‖ replaced by w‖x‖² / (2 size). Returns size / ‖out‖ - 1."""
    for j in range(first, last):
        shrink = size / (size + steps[j] * table[first, GROUP_WEIGHT] * table[j, GROUP_SCALE] ** 2)
        out[j] = entry_prox(table, j, shrink * point[j], shrink * steps[j])
    return size / euclidean_size(table, first, last, out) - 1


@kernel
def euclidean_prox(table: Array, first: int, last: int, point: Array, steps: Array, out: Array) -> None:
    closed_form = table[first, CONIC] > 0
    for j in range(first, last):
        out[j] = entry_prox(table, j, point[j], steps[j])
        closed_form &= steps[j] == steps[first]
    high = euclidean_size(table, first, last, out)
    if high == 0 or table[first, GROUP_WEIGHT] == 0:
        return
    factor = 0.0
    if closed_form:
        step = steps[first] / (1 + steps[first] * table[first, RIDGE])
        factor = max(0.0, 1 - step * table[first, GROUP_WEIGHT] * table[first, GROUP_SCALE] ** 2 / high)
    else:
        # ‖x‖ is the least of ‖x‖²/(2η) + η/2, so the answer is the ridged prox whose norm is its own η.
        low = 1e-30 * high
        at_high = ridged_prox(table, first, last, point, steps, out, high)
        at_low = ridged_prox(table, first, last, point, steps, out, low)
        for _ in range(ROOT_STEPS if at_low < 0 else 0):
            factor = 1.0
            size = false_position(low, at_low, high, at_high) if at_high > 0 else high
            miss = ridged_prox(table, first, last, point, steps, out, size)
            if abs(miss) < 1e-15 or not low < size < high:
                break
            if miss < 0:
                low, at_low, at_high = size, miss, at_high * discount(miss, at_low)
            else:
                high, at_high, at_low = size, miss, at_low * discount(miss, at_high)
    for j in range(first, last):
        out[j] = factor * out[j] + 0.0  # never -0


class Euclidean(Norm):
    isotropic = True
    group_size, group_prox = euclidean_size, euclidean_prox

    @staticmethod
    def sizes(t: Array, groups: Groups) -> Array:
        return np.sqrt(groups.sums(t * t))

    @staticmethod
    def dual_sizes(s: Array, groups: Groups) -> Array:
        return Euclidean.sizes(s, groups)

    @staticmethod
    def shrunk(t: Array, steps: Array, groups: Groups) -> Array:
        sizes = Euclidean.sizes(t, groups)
        return t * (np.maximum(sizes - steps, 0) / np.where(sizes > 0, sizes, 1))[groups.owner] + 0.0

    @staticmethod
    def group_epigraph(lift: Lifting, x: Expression, groups: Groups) -> Expression:
        lift.cones(x, sizes := lift.variable((len(groups),)), groups)
        return sizes

    @staticmethod
    def subgradient(t: Array, near: Array, groups: Groups) -> Array:
        sizes = Euclidean.sizes(t, groups)
        divisor = np.where(sizes > 0, sizes, np.maximum(Euclidean.sizes(near, groups), 1))
        return np.where((sizes > 0)[groups.owner], t, near) / divisor[groups.owner]

    @staticmethod
    def bend(t: Array, directions: Array, groups: Groups) -> Array:
        sizes = Euclidean.sizes(t, groups)
        inverse = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)[groups.owner, None]
        unit = t[:, None] * inverse
        return inverse * (directions - unit * groups.sums(unit * directions)[groups.owner])


class L2(Euclidean, Reduction):
    """√Σ|x|²"""

    name = "l2"
    empty = 0.0
    axis: int | None = None

    def grouping(self, shape: Shape) -> tuple[Groups, Array]:
        return Groups.along(shape, self.axis), 1.0

    def value(self, x: Array) -> Array:
        return np.sqrt(np.sum(np.abs(x) ** 2, axis=self.axis))

    def combine(self, total: Array, t: Array) -> Array:
        return np.hypot(total, t)

    def share(self, t: Array, total: Array) -> Array:
        return t / (total + (total == 0))


class GroupL1(Euclidean, Listed):
    """Σ weights[g] * ‖x_g‖₂. `groups` is one label an entry, or a list of index lists."""

    name = "group_l1"


@spelling(Sqrt)
def _root_of_squares(call: Call) -> Expression | None:
    outside, total = unscaled(call.operands[0])
    if (entries := operand_of(total, Sum)) is None or not isinstance(total, Call):
        return None
    inside, squares = unscaled(entries)
    factors = [factor for factor in (inside, outside) if factor is not None]
    t = operand_of(squares, Square)
    if isinstance(squares, Call) and hasattr(squares.function, "square_of"):
        t = squares.function.square_of.call(*squares.operands)
    if t is None or any(Sign.NONNEGATIVE not in infer(f).sign for f in factors):
        return None
    size = L2.call(t if inside is None else Sqrt.call(inside) * t, **total.settings)
    return size if outside is None else Sqrt.call(outside) * size


@spelling(Square)
def _squared_norm(call: Call) -> Expression | None:
    size = call.operands[0]
    if (t := operand_of(size, L2)) is None or not isinstance(size, Call):
        return None
    return Sum.call(Square.call(abs(t) if t.is_complex else t), **size.settings)
