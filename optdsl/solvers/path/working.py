"""Solves the model on a working set by proximal Newton steps. A subclass minimises each quadratic model."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from itertools import islice

import numpy as np

from optdsl.analysis import Composite, Point, Separable, Smooth
from optdsl.arrays import Array, spread
from optdsl.certificates.conjugates import PenaltyDual, loss_gap
from optdsl.solvers.cd.columns import Columns
from optdsl.solvers.cd.model import Model
from optdsl.solvers.cd.sketch import Sketch
from optdsl.solvers.cd.subproblem import Subproblem, Tactics

_STEPS = 50
_SWEEPS = 500
_MOST_ELIMINATED = 12


class Deferred(Point):
    """A point whose u can wait, to be taken in one product with those of others."""

    def __init__(self, smooth: Smooth, x: Array) -> None:
        self.smooth, self.x = smooth, x

    @cached_property
    def u(self) -> Array:  # type: ignore[override]
        return self.smooth.design.apply(self.x)


class WorkingSet:
    """`held` marks the penalty's blocks that may move, and `index` lists their entries."""

    only_grows = False
    stretch = 0.0  # the next start lies beyond the last solution by this many times the last step

    def __init__(self, composite: Composite, columns: Columns) -> None:
        self.smooth, self.constant, self.columns = composite.smooth, composite.constant, columns
        self.held, self.index = np.zeros(len(composite.penalty.blocks), dtype=bool), np.empty(0, np.intp)
        self.iterations = 0
        self.is_over: Callable[[], bool] = bool

    def hold(self, wanted: Array, penalty: Separable) -> bool:
        """Make the working set cover the blocks in the mask `wanted`. False if they are too many."""
        raise NotImplementedError

    def propose(self, local: Separable, point: Point, slopes: Array, progress: float, needed: float) -> Array:
        """The minimiser of a quadratic model at `point`, whose gradient on the working set is `slopes`.

        The last step multiplied the gap by `progress`, and it has yet to be multiplied by `needed`.
        """
        raise NotImplementedError

    def solve(self, penalty: Separable, x: Array, tol: float) -> Point:
        """Entries outside the working set stay as they are in x."""
        local, point = penalty.restricted(self.index), self.point_at(x)
        dual, before = PenaltyDual(local), math.inf
        outside = penalty.value(x) - local.value(x[self.index])
        for _ in range(_STEPS if len(self.index) else 0):
            z, slopes = point.x[self.index], self.columns.adjoint(point.dual)
            fit, objective = dual.fit(z, -slopes), point.loss + local.value(z) + outside
            gap = fit.gap + loss_gap(point, fit.scale, None)[0]
            if fit.excess.any():
                gap += np.abs(fit.excess).sum() * (np.abs(z).mean() or math.inf)
            target = 0.7 * tol * min(abs(objective), abs(objective + self.constant))
            if gap <= target or math.isnan(gap) or self.is_over():
                break
            progress = gap / before if before < math.inf else 0.0
            new = self._search(local, point, self.propose(local, point, slopes, progress, target / gap))
            if new is point:
                break
            point, before = new, gap
        return point

    def point_at(self, x: Array, z: Array = None) -> Point:
        """With z on the working set. u is taken afresh, so that a certificate sees no built-up error."""
        if z is None:
            z = x[self.index]
        else:
            x = x.copy()
            x[self.index] = z
        if len(z) == len(x) and self.smooth.is_quadratic and self.only_grows:
            return Deferred(self.smooth, x)
        is_covered = len(z) and np.count_nonzero(z) == np.count_nonzero(x)
        return Point(self.smooth, x, self.columns.apply(z) if is_covered else None)

    def _search(self, local: Separable, point: Point, target: Array) -> Point:
        z = point.x[self.index]
        slack = 1e-14 * (abs(point.loss) + abs(local.value(z)))
        for _ in range(12 if (target != z).any() else 0):
            new = self.point_at(point.x, target)
            if new.loss - point.loss + local.change(z, target) <= slack:
                return new
            target = local.clip(z + 0.3 * (target - z))
        return point


class Swept(WorkingSet):
    """By coordinate descent, which takes any separable penalty and any number of columns."""

    def __init__(self, composite: Composite, columns: Columns, sketch: Sketch | None, seed: int) -> None:
        super().__init__(composite, columns)
        self._swept = Columns(sketch) if sketch else columns
        order = "cyclic" if self.smooth.design.is_dense else "shuffled"
        self._tactics = Tactics(order, True, True, np.random.default_rng(seed))
        self._curvatures = self.smooth.curvatures(np.zeros(self.smooth.height))
        self._allows_single = True

    def hold(self, wanted: Array, penalty: Separable) -> bool:
        index, free = penalty.blocks.chosen(np.flatnonzero(wanted)).members, penalty.is_free
        self._size = len(index)
        if 0 < (count := int(free[index].sum())) <= _MOST_ELIMINATED:
            index, self._size = index[np.argsort(free[index], kind="stable")], len(index) - count
        self.held, self.index = wanted, index
        if len(index):
            self.columns.select(index)
        return True

    def propose(self, local: Separable, point: Point, slopes: Array, progress: float, needed: float) -> Array:
        z, size = point.x[self.index], self._size
        if progress > 0.9:
            self._swept, self._allows_single = self.columns, False
        if self._swept is not self.columns:
            self._swept.select(self.index)
        if not self.smooth.is_quadratic:
            self._curvatures = self.smooth.curvatures(point.u, 1e-3 * progress)
        gradient = np.concatenate([slopes[:size], (slopes + spread(local.linear, len(z)))[size:]])
        model = Model(self._swept, self._curvatures, gradient, size, self._allows_single)
        if not size:
            return z + model.completed(z[:0])
        penalised = local if size == len(z) else local.restricted(np.arange(size))
        subproblem = Subproblem(model, penalised, z[:size], self._tactics)
        if not subproblem.is_accurate:
            return self.propose(local, point, slopes, 1.0, needed)
        reduction = min(max(0.3 * needed, 1e-5 if self.smooth.is_quadratic else 1e-3), 0.3)
        for _ in islice(subproblem.sweeps(reduction), _SWEEPS):
            self.iterations += 1
            if self.is_over():
                break
        return np.concatenate([subproblem.x, z[size:] + model.completed(subproblem.x - z[:size])[size:]])
