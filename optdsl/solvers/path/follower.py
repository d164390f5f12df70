"""The walk along a path: prediction, screening, and certificates in batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from optdsl.analysis import Composite, Face, Point, Separable
from optdsl.arrays import Array, norm
from optdsl.certificates import GapCertifier, Verdict
from optdsl.solvers.base import Request
from optdsl.solvers.cd.columns import columns_of
from optdsl.solvers.cd.sketch import Sketch
from optdsl.solvers.path.active_set import Pivoted
from optdsl.solvers.path.recalling import Recalling
from optdsl.solvers.path.working import Swept, WorkingSet

_SCREENED_FROM = 200  # entries of x
_SKETCHED_FROM = 2**19  # entries of the design
_BATCH_ENTRIES = 2**21  # of the vectors that wait for one exact product
_MOST_RECALLED = 3
_ROUNDS = 40


class Visit(NamedTuple):
    position: float
    point: Point
    gradient: Array  # good enough to screen by


class Follower:
    """The penalties must differ from `composite`'s only in their weights, which vary with a `position`."""

    def __init__(self, composite: Composite, request: Request, x: Array) -> None:
        self.composite, self.request, self.smooth = composite, request, composite.smooth
        design, penalty = self.smooth.design, composite.penalty
        self._screens = penalty.size > _SCREENED_FROM
        is_coupled = any(loss.is_coupled for loss in self.smooth.losses)
        is_large = self._screens and design.is_dense and design.cost >= _SKETCHED_FROM
        self._sketch = Sketch.of(design) if is_large and not is_coupled else None
        self._blur = 0.0  # the sketch's error in a block's pressure, for a dual of unit length
        if self._sketch:
            self._blur = 1.3 * np.sqrt(penalty.blocks.sums(self._sketch.units[penalty.blocks.members] ** 2))
        start = Point(self.smooth, penalty.clip(x))
        self._columns = columns_of(design)
        self._working = (
            Pivoted(composite, self._columns, start) if Pivoted.takes(composite) else self._swept()
        )
        self._trail = [Visit(math.nan, start, start.gradient)]
        self._surprise = 0.0  # the usual error of a predicted pressure
        self.batch = max(_BATCH_ENTRIES // max(design.shape), 1)

    def _swept(self) -> WorkingSet:
        return Swept(self.composite, self._columns, self._sketch, self.request.seed)

    def visit(self, position: float, penalty: Separable) -> tuple[Point, int]:
        """A point that is probably optimal, and the iterations that it took."""
        x, expected = self._predicted(position, penalty)
        visit, iterations = self._settle(Visit(position, self._trail[-1].point, expected), x, penalty)
        if self._screens:
            self._surprise = norm(visit.gradient - expected) / math.sqrt(len(x))
        self._trail = [self._trail[-1], visit]
        return visit.point, iterations

    def _predicted(self, position: float, penalty: Separable) -> tuple[Array, Array]:
        older, last = self._trail[0], self._trail[-1]
        places = np.array([older.position, last.position, position])
        if (
            not self.smooth.is_quadratic
        ):  # a quadratic's path is piecewise linear, and others' nearly so in logs
            places = np.log(places)
        stretch = (places[2] - places[1]) / (places[1] - places[0])
        if not 0 < stretch < 3 or (self.smooth.is_quadratic and not self._screens):
            return last.point.x, last.gradient
        x, index = last.point.x.copy(), self._working.index
        face = Face(penalty.restricted(index), x[index])
        x[index] = face.clip(face.x + stretch * face.movable * (face.x - older.point.x[index]))
        gradient = last.gradient + stretch * (last.gradient - older.gradient) if self._screens else None
        return x, gradient

    def _settle(self, visit: Visit, x: Array, penalty: Separable, afresh: bool = False) -> tuple[Visit, int]:
        """Solve on working sets until no other entry wants to move. `afresh` trusts no kept gradient."""
        iterations, tol = 0, self.request.tol / (10 if afresh else 1)
        for turn in range(_ROUNDS):
            if not self._screen(visit, x, penalty, is_first=not turn):
                break
            working, before = self._working, self._working.iterations
            point = WorkingSet.solve(working, penalty, x, tol) if afresh else working.solve(penalty, x, tol)
            iterations, x, gradient = iterations + working.iterations - before, point.x, None
            if self._screens:
                gradient = self._sketch.adjoint(point.dual) if self._sketch and not afresh else point.gradient
            visit = Visit(visit.position, point, gradient)
        return visit, iterations

    def _screen(self, visit: Visit, x: Array, penalty: Separable, is_first: bool) -> bool:
        """Choose the working set. False if the last one was enough."""
        held = self._working.held
        if not self._screens:
            if not held.all():
                self._hold(np.ones_like(held), penalty, visit.point)
            return is_first
        pressures = penalty.pressures(x, -visit.gradient) + self._blur * norm(visit.point.dual)
        if not is_first and not np.any((pressures > 0) & ~held):
            return False
        wanted = pressures > -2.5 * self._surprise
        moving = np.count_nonzero(pressures == math.inf)
        most = moving + max(moving if is_first else np.count_nonzero(held), 50)
        if np.count_nonzero(wanted) > most:
            wanted = pressures >= np.partition(pressures, -most)[-most]
        self._hold(wanted if is_first else wanted | held, penalty, visit.point)
        return True

    def _hold(self, wanted: Array, penalty: Separable, last: Point) -> None:
        if not self._working.hold(wanted, penalty, last):
            self._working = self._swept()
            self._working.hold(wanted, penalty, last)

    def certify(self, points: Sequence[Point], penalties: Sequence[Separable]) -> list[tuple[Array, Verdict]]:
        """Each point's verdict on the exact gradient, after one more attempt at any that falls short."""
        checked = []
        for point, penalty in zip(self._with_gradients(points), penalties, strict=True):
            composite = copy(self.composite)
            composite.penalty = penalty
            verdict = GapCertifier(composite, self.request.tol).check(point)
            if verdict.status is None and math.isfinite(verdict.objective):
                visit = Visit(math.nan, point, point.gradient)
                point = self._settle(visit, point.x, penalty, afresh=True)[0].point
                verdict = GapCertifier(composite, self.request.tol).check(point, final=True)
            checked.append((point.x, verdict))
        return checked

    def _with_gradients(self, points: Sequence[Point]) -> Sequence[Point]:
        """The same pass takes the products that a certificate needs for an intercept."""
        smooth, design = self.smooth, self.smooth.design
        if len(points) == 1:
            return points
        if lacking := [point for point in points if "gradient" not in vars(point)]:
            gradients = design.adjoints(np.array([point.dual for point in lacking]))
            for point, gradient in zip(lacking, gradients, strict=True):
                point.gradient = gradient
        free = np.flatnonzero(self.composite.penalty.is_free)
        if not (self._sketch and 0 < len(free) <= _MOST_RECALLED):
            return points
        columns, distinct = design.columns(free).to_dense().T, points[: 1 if smooth.is_quadratic else None]
        asked = np.array([columns * smooth.curvatures(point.u).diagonal for point in distinct])
        answers = design.adjoints(asked.reshape(-1, smooth.height)).reshape(len(distinct), len(free), -1)
        for k, point in enumerate(points):
            point.smooth = copy(smooth)
            point.smooth.design = Recalling(design, asked[k % len(asked)], answers[k % len(asked)])
        return points
