"""Newton's direction for convex losses of many rows, from a sample of them.

Byrd, Chin, Neveitt and Nocedal, "On the use of stochastic Hessian information", 2011. Gradients are exact,
and BFGS corrections from them make up for the sample's error and for a factor's age.
"""

from __future__ import annotations

import math
from itertools import islice

import numpy as np

from optdsl.analysis import Curvatures, Smooth
from optdsl.analysis.conjugate_gradients import conjugate_gradients
from optdsl.analysis.hessian import hessian
from optdsl.analysis.objective import positive
from optdsl.arrays import Array, spread
from optdsl.operators import Operator
from optdsl.operators.features import features_of
from optdsl.solvers.base import BLAS_RATE, OVERHEAD, SPARSE_RATE, STREAM_RATE
from optdsl.solvers.descent.damped import differences
from optdsl.solvers.descent.first_order import Secants
from optdsl.solvers.descent.preconditioners import (
    Factorised,
    Kronecker,
    Map,
    class_curvatures,
    gram,
    important_rows,
    low_rank,
)
from optdsl.solvers.descent.search import Rule, Search, Site, Work

_LARGEST_FACTOR = 5000
_ADVANCE = 12  # products' worth of time that may go into a factor before any is spent on iterating
_RANK = 30
_SLOW = 0.05  # the share of the last decrement that is left after a slow step


def sample_size(design: Operator, unknowns: int) -> int:
    """Enough rows that a step gains about two digits; all, where a sample would save little."""
    rows = design.shape[0]
    entries = max(design.cost / max(rows, 1), 1) / max(
        design.shape[1], 1
    )  # the share of a row that is filled
    size = max(min(100 * unknowns / entries, 0.1 * rows), 0.01 * rows, 6 * unknowns / entries)
    return int(size) if 2 * size < rows and design.cost > 1e6 else rows


def factor_seconds(design: Operator, rows: int, unknowns: int) -> float:
    if not design.explicit or unknowns > _LARGEST_FACTOR:
        return math.inf
    filled = design.cost / max(design.shape[0] * design.shape[1], 1) * unknowns
    if design.is_dense:
        forming = rows * unknowns * (unknowns / 3 / BLAS_RATE + 3 / STREAM_RATE)
    else:
        forming = rows * filled * (3 * filled + 10) / SPARSE_RATE
    return forming + unknowns**3 / 3 / BLAS_RATE + 1e-8 * unknowns**2


class SampledNewton(Rule):
    is_costly = True

    def __init__(
        self, smooth: Smooth, seed: int, share: float | None, preconditioner: str | None, by_differences: bool
    ) -> None:
        self.smooth, self.random = smooth, np.random.default_rng(seed)
        self.wanted, self.by_differences = preconditioner, by_differences
        self.features = features_of(smooth.design) if preconditioner in (None, "factorised") else None
        self.design = self.features.matrix if self.features else smooth.design
        can_sample = smooth.design.explicit and (smooth.is_one_sum or self.features)
        self.rows = rows = self.design.shape[0]
        if can_sample:
            self.rows = (
                max(int(min(share, 1) * rows), 1) if share else sample_size(self.design, self.design.shape[1])
            )
        rate = STREAM_RATE if self.design.is_dense else SPARSE_RATE
        passes = (
            max(smooth.design.cost / self.design.cost / 8, 1) if self.features and self.design.cost else 1
        )
        self.pair_seconds = 2 * passes * self.design.cost / rate + 1e-8 * smooth.height + OVERHEAD
        self.credit = _ADVANCE * self.pair_seconds
        self.secants, self.caution, self.is_single = Secants(20), 1.0, True
        self.inverse: Map | None = None  # a factor, and the entries that it covers
        self.covered: Array = None
        self.formed_at = math.inf  # the decrement when the factor was formed
        self.deflation: Map | None = None
        self.decrement, self.ratio, self.length = math.inf, 1.0, 1.0

    def forecast(self, search: Search) -> float:
        site = search.site
        if self.inverse is None or site.face is not None:
            return search.promised * min(self.ratio, 1)
        return (site.gradient @ self.inverse(site.gradient)) / 2

    def direction(self, site: Site, search: Search) -> Work:
        self.credit += self.pair_seconds
        if site.face is not None and not np.array_equal(site.free, self.covered):
            self.inverse = self.deflation = None
        step = None if self.inverse is None else self._corrected(site)
        if step is None or self._is_stale(-(site.gradient @ step), site):
            step = self._corrected(site) if self._refactor(site, search) else step
        if step is None:
            step = yield from self._iterated(site, search)
        decrement = -(site.gradient @ step)
        self.ratio, self.decrement = (
            decrement / self.decrement if 0 < self.decrement < math.inf else 1.0,
            decrement,
        )
        self.formed_at = self.formed_at or decrement
        return step

    def _corrected(self, site: Site) -> Array:
        assert self.inverse is not None
        return -self.secants.solve(site, self.inverse, rescale=isinstance(self.inverse, Kronecker))

    def _is_stale(self, decrement: float, site: Site) -> bool:
        """Whether a new factor would repay its cost. It gets a larger sample if the sample was at fault."""
        is_slow = decrement > _SLOW * self.decrement or self.length != 1
        has_moved = self.formed_at > 1e-3 * site.local.size and not self.smooth.is_quadratic
        if isinstance(self.inverse, Kronecker):
            return has_moved and decrement < 0.1 * self.formed_at
        if is_slow and (not has_moved or self.length < 0.3):
            self._grow()
        return is_slow or (has_moved and self.formed_at > 0.3 * site.local.size)

    def _grow(self) -> None:
        self.rows = 4 * self.rows if 8 * self.rows < self.design.shape[0] else self.design.shape[0]

    def _sample(self, weights: Array) -> tuple[Array | None, Array]:
        height = self.design.shape[0]
        return (
            (None, weights)
            if self.rows >= height
            else important_rows(spread(weights, height), self.rows, self.random)
        )

    def _curvatures(self, site: Site) -> Curvatures:
        return self.smooth.curvatures(site.local.point.u, self.caution)

    def _refactor(self, site: Site, search: Search) -> bool:
        """Form a factor if the time spent so far warrants it."""
        if self.by_differences or self.wanted not in (None, "factorised"):
            return False
        count = len(site.index)
        is_sampled = self.smooth.is_one_sum and not self.features
        seconds = factor_seconds(self.smooth.design, self.rows if is_sampled else self.smooth.height, count)
        if self.features and site.face is None and seconds > 2 * self.pair_seconds and self._kronecker(site):
            return True
        if seconds > self.credit and not (self.wanted and seconds < math.inf):
            return False
        self.credit -= seconds
        curvatures, index = self._curvatures(site), None if site.face is None else site.index
        if not all(map(self.smooth.is_explicit, self.smooth.losses)):
            return False
        if curvatures.coupled or not is_sampled:
            inverse = Factorised(site, hessian(self.smooth.design, index, curvatures), lambda: search.units)
        else:
            rows, weights = self._sample(curvatures.diagonal)
            self.is_single &= seconds > 5 * OVERHEAD
            inverse = Factorised(
                site, gram(self.design, rows, weights, index, self.is_single), lambda: search.units
            )
            if self.is_single and not (inverse.is_sound and inverse.factors.smallest_pivot > 1e-4):
                self.is_single = False
                inverse = Factorised(
                    site, gram(self.design, rows, weights, index, False), lambda: search.units
                )
        self.inverse, self.covered, self.formed_at = inverse, site.free, 0.0
        self.secants.clear()
        return True

    def _kronecker(self, site: Site) -> bool:
        assert self.features is not None
        design, (width, classes) = self.design, self.features.places.shape
        if (parts := class_curvatures(self._curvatures(site), design.shape[0], classes)) is None:
            return False
        if (
            factor_seconds(design, self.rows, width) + 30 * width**3 / BLAS_RATE
            > 3 * _ADVANCE * self.pair_seconds
        ):
            features = design.column_squares(parts[0])
        else:
            features = gram(design, *self._sample(parts[0]), None, single=False)
        self.inverse, self.formed_at = (
            Kronecker(self.features.places, features, parts[1], site.penalty.ridge),
            0.0,
        )
        return True

    def _iterated(self, site: Site, search: Search) -> Work:
        """Conjugate gradients, on a sample of the rows for as long as that gains quickly."""
        design, curvatures, gradient = self.smooth.design, self._curvatures(site), site.gradient
        if search.iterations > 2 and (self.ratio > 0.3 or self.length < 0.5):
            self._grow()
        if self.smooth.is_one_sum and not self.features and self.rows < design.shape[0]:
            rows, weights = self._sample(curvatures.diagonal)
            design, curvatures = design.rows(rows), Curvatures(weights, [])
        rough = spread(curvatures.rough_diagonal(), design.shape[0])
        units = positive(design.column_squares(rough) + site.penalty_diagonal())
        if self.wanted == "none":
            units = np.ones(len(units))
        by_differences = differences(site.local) if self.by_differences else None

        def product(v: Array) -> Array:
            v = site.masked(v)
            bent = by_differences(v) if by_differences else design.adjoint(curvatures.apply(design.apply(v)))
            self.credit += self.pair_seconds * design.shape[0] / max(self.smooth.height, 1)
            return site.masked(bent + site.penalty_bend(v))

        if self.wanted == "low-rank" and search.iterations % 3 == 0:
            self.deflation, self.covered = (
                low_rank(product, units, min(_RANK, len(units)), self.random),
                site.free,
            )
        deflation = self.deflation
        precondition = (lambda r: site.masked(deflation(r))) if deflation else (lambda r: r / units)
        closeness = min(self.decrement * min(self.ratio, 1) / (site.local.size or 1), 1)
        wanted = max(0.1 * closeness**0.5, 1e-3 if design is not self.smooth.design or site.face else 1e-6)
        step = -gradient / units
        for iterate in islice(conjugate_gradients(product, precondition, -gradient), 250):
            step = iterate.step
            if iterate.remaining <= wanted:
                break
            yield None
        return step

    def learn(self, old: Site, new: Site, length: float) -> None:
        self.secants.add(old, new)
        self.length = length
        self.caution = max(self.caution / 10, 1e-12) if length >= 1 else min(self.caution * 30, 1.0)

    def forget(self) -> bool:
        could_improve = self.secants.clear() or self.rows < self.design.shape[0] or self.is_single
        self.rows, self.is_single, self.inverse, self.caution = self.design.shape[0], False, None, 1.0
        return could_improve
