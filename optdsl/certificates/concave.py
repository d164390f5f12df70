"""Checks for smooth + separable models that are not convex term by term."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from optdsl.analysis import Composite, Curvatures, Point
from optdsl.analysis.hessian import Factorization, hessian
from optdsl.analysis.objective import Objective
from optdsl.arrays import Array, spread
from optdsl.certificates.gap import GapCertifier
from optdsl.certificates.repair import is_affordable
from optdsl.certificates.stationarity import StationarityCertifier
from optdsl.certificates.verdict import DUALITY_GAP, Verdict, relative
from optdsl.status import Status


def certifier_for(composite: Composite, tol: float) -> GapCertifier | ConcaveCertifier:
    return (GapCertifier if composite.penalty.is_convex else ConcaveCertifier)(composite, tol)


class ConcaveCertifier:
    """For a convex loss with a concave penalty: `stationary`, or `optimal` if the loss curves more."""

    def __init__(self, composite: Composite, tol: float) -> None:
        self.composite, self.tol = composite, tol
        self._stationarity = StationarityCertifier(Objective(composite), tol)

    def check(
        self, point: Point, prices: Array = None, final: bool = False, support: object = None
    ) -> Verdict:
        composite, penalty = self.composite, self.composite.penalty
        value = point.loss + penalty.value(point.x)
        objective, pull = value + composite.constant, penalty.violations(point.x, -point.gradient)
        size = min(abs(value), abs(objective))
        curvature = (
            np.mean(point.smooth.curvatures(point.u, 1.0).rough_diagonal()) if point.smooth.height else 0.0
        )
        diagonal = curvature * point.smooth.design.column_norms**2 + penalty.ridge
        forecast = float(np.sum(pull**2 / np.where(diagonal > 0, diagonal, np.inf)))
        if not final and not forecast <= 1e-2 * self.tol * size:
            return Verdict(objective, relative(forecast, size) ** 0.5)
        verdict = self._stationarity.check(self._stationarity.objective.at(point.x), final=final)
        if verdict.status is not Status.STATIONARY or self._margin is None:
            return verdict
        # Strong convexity bounds the fall that is left by the pull, in the norm of the inverse margin.
        gap = relative(0.5 * float(pull @ self._margin.solve(pull)), size)
        if gap > self.tol:
            return verdict if final else replace(verdict, status=None, gap=gap)
        return replace(verdict, status=Status.OPTIMAL, gap=gap, certificate=DUALITY_GAP)

    @cached_property
    def _margin(self) -> Factorization | _Diagonal | None:
        """The least curvature of the loss less the most concavity of the penalty, if that is positive."""
        smooth, penalty = self.composite.smooth, self.composite.penalty
        own = spread(penalty.ridge, penalty.size) - sum(
            cost.weights * cost.scale**2 * cost.atom.concavity for cost in penalty.entry_costs
        )
        if np.all(own > 0):
            return _Diagonal(own)
        if not (
            smooth.is_quadratic
            and smooth.height >= np.sum(own <= 0)
            and is_affordable(smooth.design, len(own))
        ):
            return None
        curvatures: Curvatures = smooth.curvatures(np.zeros(smooth.height))
        matrix = hessian(smooth.design, None, curvatures) + np.diag(own)
        factors = Factorization(matrix, shifts=(0.0,))
        return factors if factors.smallest_pivot > 1e-10 else None


class _Diagonal:
    def __init__(self, diagonal: Array) -> None:
        self.diagonal = diagonal

    def solve(self, right: Array) -> Array:
        return right / self.diagonal
