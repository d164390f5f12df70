"""The duality gap of a `Decomposition`. The entries' subgradients are shrunk until the norm admits them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from optdsl.analysis.decomposition import Decomposition
from optdsl.analysis.normal_form import Condition
from optdsl.arrays import EPSILON, Array, times
from optdsl.certificates.conjugates import PenaltyDual
from optdsl.certificates.multipliers import multipliers
from optdsl.certificates.verdict import DUALITY_GAP, Verdict, relative
from optdsl.expressions import Constraint
from optdsl.status import Status


class Candidate(NamedTuple):
    """A point within the bounds, with a guess at the dual point. The arrays are flat."""

    L: Array
    S: Array
    size: float  # the norm of L, with its weight
    slopes: Array  # in L, of everything but the norm
    prices: Array  # the link's part of those slopes


class DecompositionCertifier:
    def __init__(self, model: Decomposition, tol: float) -> None:
        self.model, self.tol = model, tol
        self.is_exact = model.link is not None and isinstance(model.link.part, Condition)

    def _primal(self, point: Candidate) -> tuple[float, float, float]:
        """The objective less its constant, the same with S moved to meet an equality, and the residual."""
        model, (L, S) = self.model, point[:2]
        objective = point.size + model.costs(L, S)
        if not (self.is_exact and model.link):
            return objective, objective, 0.0
        misses = model.misses(L, S)
        sizes = np.abs(L) + np.abs(times(model.link.ratio, S)) + np.abs(model.link.target)
        residual = float(np.max(np.abs(misses) / (sizes + (sizes.mean() or 1.0))))
        return objective, point.size + model.costs(L, S - misses / model.link.ratio), residual

    def _scale(self, objective: float) -> float:
        return min(abs(objective), abs(objective + self.model.composite.constant))

    def glance(self, point: Candidate, dual_size: float) -> Verdict:
        """The gap is only a forecast, from an estimate of the dual norm of the slopes."""
        objective, feasible, residual = self._primal(point)
        error = abs(feasible - objective) + abs(point.size + point.slopes @ point.L)
        error += max(dual_size / self.model.weight - 1, 0) * point.size
        return Verdict(
            objective + self.model.composite.constant, relative(error, self._scale(objective)), residual
        )

    def check(self, point: Candidate) -> Verdict:
        model, link = self.model, self.model.link
        objective, feasible, residual = self._primal(point)
        own, other = PenaltyDual(model.own), PenaltyDual(model.other)
        pulls = _admitted(own, point.slopes - point.prices), np.empty(0)
        parts = [(own, point.L, pulls[0])]
        if link:
            pulls = pulls[0], _admitted(other, -link.ratio * point.prices)
            parts.append((other, point.S, pulls[1]))
            point = point._replace(prices=pulls[1] / -link.ratio)
        point = point._replace(slopes=pulls[0] + point.prices)
        dual_size = model.atom.dual_size(point.slopes.reshape(model.variable.shape))
        at_most = min(model.weight / dual_size, 1.0) if dual_size else 1.0
        fits = [dual.fit(x, v, at_most) for dual, x, v in parts]
        scale = min(fit.scale for fit in fits)
        fits = [
            fit if fit.scale <= scale * (1 + 8 * EPSILON) else dual.fit(x, v, scale)
            for fit, (dual, x, v) in zip(fits, parts, strict=True)
        ]
        gap = point.size + scale * float(point.slopes @ point.L) + sum(fit.gap for fit in fits)
        if link:
            misses, prices = model.misses(point.L, point.S), scale * point.prices
            if self.is_exact:
                gap -= float(prices @ misses)
            else:
                gap += float(np.sum((misses - times(link.softness, prices)) ** 2 / link.softness)) / 2
        if any(fit.excess.any() for fit in fits) or gap != gap:
            gap = math.inf
        # The optimum lies between the dual value and the feasible one.
        gap = max(feasible, objective) - min(objective - gap, objective)
        rounding = 64 * EPSILON * (point.size + float(np.abs(point.slopes) @ np.abs(point.L)))
        proved = residual <= self.tol and gap <= max(self.tol * self._scale(objective), rounding)

        def duals() -> dict[Constraint, Array]:
            composite = model.composite
            x, v = model.joined(point.L, point.S), model.joined(*pulls)
            found = multipliers(composite, composite.penalty, x, v, None)
            if link and isinstance(link.part, Condition):
                found[link.part.origin] = model.row_duals(point.prices)
            return found

        facts = objective + model.composite.constant, relative(gap, self._scale(objective)), residual
        return Verdict(*facts, Status.OPTIMAL if proved else None, DUALITY_GAP, duals=duals)


def _admitted(dual: PenaltyDual, pull: Array) -> Array:
    """The pull without the rounding that takes it out of the conjugate's domain."""
    admitted = np.clip(pull, dual.low, dual.high)
    for cost in dual.penalty.group_costs:
        members = cost.groups.members[(cost.weights > 0)[cost.groups.owner]]
        admitted[members] = pull[members]
    return admitted
