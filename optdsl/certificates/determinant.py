"""The duality gap of penalty(X) − weight * logdet(X), and the rays along which it falls for ever.

The dual point is the penalty's subgradient nearest to weight * X⁻¹. The penalty then has no gap of its own,
and what is left is of second order in the distance to the optimum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from optdsl.analysis import Composite
from optdsl.analysis.determinant import Block, BlockPoint
from optdsl.arrays import EPSILON, Array
from optdsl.certificates.conjugates import PenaltyDual
from optdsl.certificates.multipliers import multipliers
from optdsl.certificates.verdict import DUALITY_GAP, Verdict, relative, unbounded
from optdsl.expressions import Constraint
from optdsl.status import Status


def block_gap(point: BlockPoint) -> float:
    block = point.block
    logdet = block.factorise(point.held / (block.weight * block.counts))[1]
    gap = point.held @ point.x - block.weight * (block.order + point.logdet + logdet)
    return max(float(gap), 0.0) if math.isfinite(gap) else math.inf


def is_ray(block: Block, direction: Array) -> bool:
    """For a semidefinite direction: logdet grows for ever along it, so the penalty must grow too."""
    slope, size = PenaltyDual(block.penalty).far_slope(np.where(direction, direction, 0.0))
    return bool(direction.any() and math.isfinite(size) and slope <= 16 * EPSILON * size)


def runs_away(point: BlockPoint) -> bool:
    """Tries the iterate itself, and the direction in which it is largest in the units of its inverse."""
    block = point.block
    if is_ray(block, point.x):
        return True
    units = np.sqrt(point.inverse.diagonal())
    leading = np.linalg.eigh(block.matrix(point.x) * units * units[:, None])[1][:, -1]
    guesses = (np.where(np.abs(leading) > cut, leading, 0) / units for cut in (0, 1e-7, 1e-3))
    return any(is_ray(block, guess[block.rows] * guess[block.columns]) for guess in guesses)


class DeterminantCertifier:
    """`implied` are the constraints that every positive definite matrix meets strictly."""

    def __init__(self, composite: Composite, blocks: Sequence[Block], implied: list[Constraint], tol: float):
        self.composite, self.implied, self.tol = composite, implied, tol
        self._zero = np.zeros(composite.layout.size)
        self._outside = composite.penalty.constant  # the penalty's value off the blocks
        if len(blocks) > 1:
            values = composite.penalty.entry_values(self._zero)
            for block in blocks:
                values[block.index] = 0
            self._outside += float(values.sum())

    def joined(self, points: Sequence[BlockPoint], part: str = "x") -> Array:
        whole = self._zero.copy()
        for point in points:
            whole[point.block.index] = getattr(point, part)
        return whole

    def unbounded(self, objective: float = math.inf) -> Verdict:
        return unbounded(objective, [variable.name for variable in self.composite.layout.slices])

    def check(self, points: Sequence[BlockPoint], gaps: Sequence[float]) -> Verdict:
        composite = self.composite
        varying = sum(point.objective for point in points) + self._outside
        objective = varying + composite.constant
        size = min(abs(varying), abs(objective))
        rounding = 32 * EPSILON * sum(p.block.weight * (p.block.order + abs(p.logdet)) for p in points)

        def duals() -> dict[Constraint, Array]:
            x, pull = self.joined(points), self.joined(points, "pull")
            idle = {constraint: np.zeros(constraint.shape) for constraint in self.implied}
            return multipliers(composite, composite.penalty, x, pull, None) | idle

        status = Status.OPTIMAL if sum(gaps) <= max(self.tol * size, rounding) else None
        return Verdict(objective, relative(sum(gaps), size), 0.0, status, DUALITY_GAP, duals=duals)
