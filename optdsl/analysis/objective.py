"""All of an objective that has derivatives: the losses of affine maps, and the formulas.

local = Objective(composite).at(x)
local.loss, local.gradient, local.bend(direction)    # without the penalty
local.value                                          # with it
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from optdsl.analysis.composite import Composite
from optdsl.analysis.hessian import hessian
from optdsl.analysis.normal_form import Formula
from optdsl.analysis.smooth import Curvatures, Point
from optdsl.analysis.streaming import streamed
from optdsl.analysis.tape import Noise, Tape, Trace
from optdsl.arrays import Array, spread, times
from optdsl.atoms import Elementwise
from optdsl.expressions import Call, Curvature, Expression

_PROBES = 8


class Outer(NamedTuple):
    """Σ weights * atom(root + offset) for a convex atom, or Σ weights * root with none.

    Gauss-Newton's matrix keeps the curvature of these atoms, and drops that of the roots.
    """

    root: Expression
    weights: Array
    atom: Any = None
    offset: Array = 0.0

    def value(self, t: Array) -> float:
        return float(
            np.sum(times(self.weights, t if self.atom is None else self.atom.value(t + self.offset)))
        )

    def slopes(self, t: Array) -> Array:
        slopes = 1.0 if self.atom is None else self.atom.slope(t + self.offset)
        return spread(times(self.weights, slopes), len(t))

    def bends(self, t: Array) -> Array:
        return 0.0 if self.atom is None else times(self.weights, self.atom.bend(t + self.offset))


class Objective:
    """`extra` are further terms, such as those of an augmented Lagrangian."""

    def __init__(self, composite: Composite, extra: Sequence[Outer] = ()) -> None:
        self.composite, self.smooth, self.penalty = composite, composite.smooth, composite.penalty
        self.outers = [*(self._outer(part) for part in composite.loose if isinstance(part, Formula)), *extra]
        self.tape = Tape(composite.form, [outer.root for outer in self.outers]) if self.outers else None
        self.is_convex = composite.form.objective.is_convex and not extra
        self.has_wavy_loss = any(
            loss.atom.curvature is Curvature.UNKNOWN and not loss.is_coupled for loss in self.smooth.losses
        )
        self.has_gauss_newton = bool(self.outers) and all(outer.atom is not None for outer in self.outers)

    def _outer(self, formula: Formula) -> Outer:
        node = formula.expression
        if isinstance(node, Call) and len(node.operands) == 1 and node.operands[0].shape == node.shape:
            atom = self.composite.form.values.function(node)
            is_loss = isinstance(atom, Elementwise) and atom.smooth and atom.curvature is Curvature.CONVEX
            if is_loss and np.all(formula.weights >= 0):
                return Outer(node.operands[0], formula.weights, atom.flattened(node.shape))
        return Outer(node, formula.weights)

    def at(self, x: Array, u: Array | None = None) -> Local:
        return Local(self, Point(self.smooth, x, u))

    def with_gradient_at(self, x: Array) -> Local:
        """The same, where the gradient will be wanted too: a tall matrix is then read once for both."""
        return Local(self, streamed(self.smooth, x))


class Local:
    """The objective around one point. Each part is computed once, and only if asked for."""

    def __init__(self, objective: Objective, point: Point) -> None:
        self.objective, self.point, self.x = objective, point, point.x

    @cached_property
    def trace(self) -> Trace:
        assert self.objective.tape is not None
        return self.objective.tape.at(self.x)

    @cached_property
    def _outers(self) -> list[tuple[Outer, Array]]:
        outers = self.objective.outers
        return list(zip(outers, self.trace.outputs, strict=True)) if outers else []

    @cached_property
    def loss(self) -> float:
        """Infinite outside the domain."""
        loss = self.point.loss + sum(outer.value(t) for outer, t in self._outers)
        return loss if loss == loss else math.inf

    @cached_property
    def value(self) -> float:
        return self.loss + self.objective.penalty.value(self.x)

    def value_without(self, count: int) -> float:
        """The value less the last `count` outer terms."""
        formulas = sum(outer.value(t) for outer, t in self._outers[: len(self._outers) - count])
        return self.point.loss + formulas + self.objective.penalty.value(self.x)

    @cached_property
    def size(self) -> float:
        """The sum of the terms' absolute values: changes far below it are lost in rounding."""
        formulas = sum(abs(outer.value(t)) for outer, t in self._outers)
        return abs(self.point.loss) + formulas + abs(self.value - self.loss)

    @cached_property
    def cotangents(self) -> list[Array]:
        return self.trace.backward([outer.slopes(t) for outer, t in self._outers])

    @cached_property
    def gradient(self) -> Array:
        if not self._outers:
            return self.point.gradient
        return self.point.gradient + self.trace.tape.packed(self.cotangents)

    @cached_property
    def curvatures(self) -> Curvatures:
        return self.point.smooth.curvatures(self.point.u)

    @cached_property
    def _outer_bends(self) -> list[Array]:
        return [outer.bends(t) for outer, t in self._outers]

    def bend(self, direction: Array, gauss_newton: bool = False) -> Array:
        """The Hessian, or Gauss-Newton's matrix, times a direction."""
        design = self.point.smooth.design
        product = design.adjoint(self.curvatures.apply(design.apply(direction))) if design.shape[0] else 0.0
        return product + (self.formulas_bend(direction, gauss_newton) if self._outers else 0 * direction)

    def formulas_bend(
        self, direction: Array, gauss_newton: bool = False, noise: Noise | None = None
    ) -> Array:
        trace = self.trace
        tangents = trace.forward(direction, noise)
        weights = [times(*pair) for pair in zip(self._outer_bends, trace.of_roots(tangents), strict=True)]
        if noise is not None:
            weights = [
                w + noise(outer.slopes(t)) for w, (outer, t) in zip(weights, self._outers, strict=True)
            ]
        second_order = None if gauss_newton else (self.cotangents, tangents)
        return trace.tape.packed(trace.backward(weights, second_order, noise))

    def hessian(self, index: Array, gauss_newton: bool = False) -> Array:
        """The dense matrix of `bend` on the entries at `index`."""
        design, matrix = self.point.smooth.design, np.zeros((len(index),) * 2)
        product: Any = self.bend
        if design.shape[0] and self._losses_are_readable:
            matrix = hessian(design, index, self.curvatures)
            product = self.formulas_bend if self._outers else None
        for row, j in enumerate(index if product else ()):
            unit = np.zeros(len(self.x))
            unit[j] = 1
            matrix[row] += product(unit, gauss_newton)[index]
        return matrix

    @property
    def _losses_are_readable(self) -> bool:
        smooth = self.point.smooth
        return all(map(smooth.is_explicit, smooth.losses)) and bool(np.all(self.curvatures.diagonal >= 0))

    @cached_property
    def units(self) -> Array:
        """A positive stand-in for the Hessian's diagonal, with the ridge. Formulas are probed at random."""
        smooth, random = self.point.smooth, np.random.default_rng(0)
        units = np.zeros(len(self.x)) + self.objective.penalty.ridge
        if smooth.height:
            rough = smooth.curvatures(self.point.u, caution=1.0).rough_diagonal()
            if self.objective.has_wavy_loss:  # at an inflection, the slopes still say how far is far
                rough = np.maximum(rough, self.point.dual**2 * smooth.height / (self.size or 1))
            units += smooth.design.column_squares(spread(rough, smooth.height))

        def signs(count: int) -> Array:
            return random.choice([-1.0, 1.0], count)

        if any(outer.atom is not None for outer in self.objective.outers):
            roots = [(np.sqrt(b), len(t)) for b, (_, t) in zip(self._outer_bends, self._outers, strict=True)]
            pulls = (
                self.trace.backward([root * signs(size) for root, size in roots]) for _ in range(_PROBES)
            )
            units += sum(self.trace.tape.packed(pull) ** 2 for pull in pulls) / _PROBES
        if self._outers and not self.objective.has_gauss_newton:
            sizes = np.where(self.x != 0, np.abs(self.x), 1.0)  # probes of x's own sizes suit any units
            sizes = np.maximum(sizes, 1e-3 * np.median(sizes))
            probes = (self.formulas_bend(sizes * signs(len(sizes))) ** 2 for _ in range(_PROBES // 2))
            units = np.maximum(units, np.sqrt(sum(probes) / (_PROBES // 2)) / sizes)
        return positive(units)


def positive(diagonal: Array) -> Array:
    """The diagonal, with a typical entry in place of each that is no use as a scale."""
    usable = np.isfinite(diagonal) & (diagonal > 1e-290)
    return (
        diagonal
        if usable.all()
        else np.where(usable, diagonal, np.median(diagonal[usable]) if usable.any() else 1)
    )
