"""Newton's direction for formulas and for losses that are not convex.

The damping is Levenberg and Marquardt's, scaled as in Moré, 1978. Gauss-Newton's matrix gives way to the
Hessian once the fit stops improving quickly, as in Fletcher and Xu, 1987.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice

import numpy as np

from optdsl.analysis.conjugate_gradients import conjugate_gradients
from optdsl.analysis.objective import Local, positive
from optdsl.arrays import EPSILON, Array
from optdsl.solvers.descent.search import Rule, Search, Site, Work

_DENSE_AT_ONCE, _DENSE_AT_MOST = 30, 1000  # unknowns
_POLISH = 1e6  # a small model is worth a step or two beyond the tolerance: its unknowns are what users read


def differences(local: Local) -> Callable[[Array], Array]:
    """Hessian products from one more gradient each."""
    units = local.units
    size = np.sqrt(EPSILON * (local.size + (local.x @ (units * local.x)) + 1e-300))

    def product(direction: Array) -> Array:
        length = size / np.sqrt(direction @ (units * direction))
        return (local.objective.at(local.x + length * direction).gradient - local.gradient) / length

    return product


class DampedNewton(Rule):
    is_costly = True

    def __init__(self, gauss_newton: bool, by_differences: bool = False) -> None:
        self.allows_gauss_newton, self.by_differences = gauss_newton, by_differences
        self.damping, self.dense_up_to = 1e-3, _DENSE_AT_ONCE
        self.is_fitting = True  # the last step took a large share off the objective
        self.is_dense = self.bent_down = False
        self.scale: Array = 0.0

    def direction(self, site: Site, search: Search) -> Work:
        if (
            not search.iterations and search.objective.has_wavy_loss
        ):  # a long first step would end on a plateau
            self.damping, self.scale = max(self.damping, 1.0), search.units
        self.is_dense = len(site.index) <= self.dense_up_to and not self.by_differences
        if self.is_dense:
            yield None
            return self._factorised(site)
        return (yield from self._iterated(site, search))

    def _factorised(self, site: Site) -> Array:
        index, step = site.index, np.zeros(len(site.x))
        self.scale = self.scale + step
        tried = [True] if self.is_fitting else [False, True]
        for gauss_newton in tried if self.allows_gauss_newton else [False]:
            matrix = site.add_penalty_hessian(site.local.hessian(index, gauss_newton))
            matrix = np.nan_to_num(matrix, posinf=0, neginf=0)
            # An unknown whose curvature fades stays damped for a while, or it would run off to a plateau.
            scale = np.maximum(np.abs(matrix.diagonal()), 0.5 * self.scale[index])
            units = np.where(scale > 1e-290, scale, self._blind_scale(site)[index]) ** -0.5
            strengths, axes = np.linalg.eigh(matrix * units * units[:, None])
            if strengths[0] > 0:
                break
        self.scale[index] = scale
        strengths = np.maximum(np.abs(strengths) + self.damping, EPSILON * np.abs(strengths).max())
        step[index] = -units * (axes @ ((units * site.gradient[index]) @ axes / strengths))
        return step

    @staticmethod
    def _blind_scale(site: Site) -> Array:
        """For unknowns of no curvature: that at which a step would change the objective by its own size."""
        return positive(site.gradient**2 / (site.local.size or 1))

    def _iterated(self, site: Site, search: Search) -> Work:
        local, gradient = site.local, site.gradient
        units = local.units if search.iterations < 5 else search.units
        gauss_newton = self.allows_gauss_newton and (self.is_fitting or self.bent_down)
        bend = differences(local) if self.by_differences else lambda v: local.bend(v, gauss_newton)

        def product(direction: Array) -> Array:
            return (
                site.masked(bend(direction) + site.penalty_bend(direction)) + self.damping * units * direction
            )

        closeness = (gradient @ (gradient / units)) / (local.size or 1)
        wanted, count = min(max(closeness**0.5, 1e-8), 0.03), 0
        iterates = conjugate_gradients(product, lambda residual: residual / units, -gradient)
        step, self.bent_down = -gradient / units, False
        for count, iterate in enumerate(islice(iterates, min(2 * len(site.index), 500)), 1):  # noqa: B007
            step, self.bent_down = iterate.step, not iterate.is_convex
            if iterate.remaining <= wanted:
                break
            yield None
        if 2 * count >= len(site.index) and len(site.index) <= _DENSE_AT_MOST:
            self.dense_up_to = len(site.index)
        return step

    def learn(self, old: Site, new: Site, length: float) -> None:
        fall, promised = old.local.value - new.local.value, -(old.gradient @ (new.x - old.x))
        self.is_fitting = fall > 0.2 * old.local.size
        if length < 1 and np.all(new.free >= old.free):
            self.damping = max(self.damping, 1e-14) * min(2 / length, 30)
        elif fall > 0.25 * promised or fall < 1e-12 * old.local.size:
            self.damping = max(self.damping / (10 if fall > 0.45 * promised else 3), 1e-18)

    def forget(self) -> bool:
        self.damping, self.scale = max(1e3 * self.damping, 1e-9), 0.0
        return self.damping < 1e4

    def forecast(self, search: Search) -> float:
        return search.promised * (_POLISH if self.is_dense else 1)
