"""A ridge plus losses of rows, seen from the dual: one multiplier α a row.

Row i costs  max over low ≤ α ≤ high of  α (uᵢ − centre) − kink |α| − bend α²/2,  at u = design @ x.
Bounds and entry costs of x have that form too, so they become further rows, after those of the losses.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from optdsl import operators
from optdsl.analysis.composite import Composite
from optdsl.analysis.normal_form import Term
from optdsl.analysis.smooth import Loss, Smooth
from optdsl.arrays import Array, equals, spread, take, times
from optdsl.atoms import Elementwise
from optdsl.expressions import Curvature
from optdsl.operators import Operator, Selection

LOW, HIGH, CENTRE, KINK, BEND = range(5)


def has_simple_conjugate(atom: Any) -> bool:
    return (
        isinstance(atom, Elementwise)
        and Curvature.CONVEX in atom.curvature
        and atom.offers("conjugate")
        and atom.conjugate_terms() is not None
    )


def slope_ends(atom: Any, factor: Array) -> tuple[Array, Array]:
    """The range of factor times the atom's slope."""
    ends = [times(factor, end) for end in atom.slope_range]
    return np.minimum(*ends), np.maximum(*ends)


def write_conjugate(table: Array, atom: Any, weights: Array, scale: Array, offset: Array) -> None:
    """Fill the columns LOW to BEND for weights * atom(scale * u + offset)."""
    kink, bend = atom.conjugate_terms()
    table[:, LOW], table[:, HIGH] = slope_ends(atom, weights * scale)
    scale = np.where(scale == 0, 1.0, scale)
    table[:, CENTRE] = -offset / scale
    if not equals(kink, 0):
        table[:, KINK] = kink / np.abs(scale)
    if not equals(bend, 0):
        table[:, BEND] = bend / (np.where(weights == 0, 1.0, weights) * scale**2)


class RowDual:
    """For a composite whose loose parts are all terms. Each loss has a slice of rows of its own."""

    def __init__(self, composite: Composite) -> None:
        self.composite, self.penalty = composite, composite.penalty
        self.losses: list[Loss] = []
        self.height = 0
        blocks = []
        kinked = Smooth(composite.layout, [part for part in composite.loose if isinstance(part, Term)])
        for group in (kinked, composite.smooth):
            for loss in group.losses:
                is_whole = isinstance(loss.rows, slice) and loss.rows == slice(0, group.height)
                blocks.append(block := group.design if is_whole else group.design.rows(loss.rows))
                if not equals(loss.tilt, 0):
                    pull = block.adjoint(spread(loss.factor * loss.tilt, block.shape[0]))
                    self.penalty = replace(self.penalty, linear=self.penalty.linear - pull)
                rows = slice(self.height, self.height + block.shape[0])
                self.losses.append(replace(loss, rows=rows, tilt=0.0))
                self.height = rows.stop
        self.design = operators.stacked(blocks)
        self.free = np.flatnonzero(self.penalty.is_free)

    @cached_property
    def free_columns(self) -> Array:
        return self.design.columns(self.free).to_dense() if len(self.free) else np.empty((self.height, 0))

    @cached_property
    def _charged(self) -> list[Array]:
        """The entries under each entry cost, and then those with a bound."""
        penalty = self.penalty
        bounded = spread(np.isfinite(penalty.lower) | np.isfinite(penalty.upper), penalty.size)
        return [*(np.flatnonzero(cost.weights) for cost in penalty.entry_costs), np.flatnonzero(bounded)]

    @cached_property
    def own_rows(self) -> Operator:
        return Selection(self.penalty.size, np.concatenate(self._charged))

    def table(self, width: int) -> Array:
        """A line for each row, the penalty's own included, with zeros after BEND up to `width`."""
        table = np.zeros((self.height + self.own_rows.shape[0], width))
        for loss in self.losses:
            write_conjugate(table[loss.rows], loss.atom, loss.weights, loss.scale, loss.offset)
        rest = table[self.height :]
        for cost, index in zip(self.penalty.entry_costs, self._charged, strict=False):
            part = cost.restricted(index)
            write_conjugate(rest[: len(index)], part.atom, part.weights, part.scale, -part.scale * part.shift)
            rest = rest[len(index) :]
        lower, upper = (take(end, self._charged[-1]) for end in (self.penalty.lower, self.penalty.upper))
        below, above = np.isfinite(lower), np.isfinite(upper)
        rest[:, LOW], rest[:, HIGH] = np.where(below, -np.inf, 0), np.where(above, np.inf, 0)
        lower, upper = np.where(below, lower, upper), np.where(above, upper, lower)
        rest[:, CENTRE], rest[:, KINK] = (lower + upper) / 2, (upper - lower) / 2
        return table
