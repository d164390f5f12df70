"""The walk along a path: prediction, screening, and certificates in batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy

import numpy as np

from optdsl.analysis import Composite, Point, Separable
from optdsl.arrays import Array
from optdsl.certificates import GapCertifier, Verdict
from optdsl.solvers.base import Request
from optdsl.solvers.cd.columns import Columns, columns_of
from optdsl.solvers.path.active_set import Pivoted
from optdsl.solvers.path.recalling import Recalling
from optdsl.solvers.path.screening import Screen
from optdsl.solvers.path.working import Swept, WorkingSet

_SCREENED_FROM = 200  # entries of x
_WHOLE_IF_TALL = 1500
_MARGIN, _LUMP = 1.5, 2.2  # in errors of the predicted gradient
_RECALLED_FROM = 2**19  # entries of the design
_BATCH_ENTRIES = 2**21  # of the vectors that wait for one exact product
_MOST_RECALLED = 3
_ROUNDS = 40


class Follower:
    """The penalties must differ from `composite`'s only in their weights, which vary with a `position`."""

    def __init__(self, composite: Composite, request: Request, x: Array) -> None:
        self.composite, self.request, self.smooth = composite, request, composite.smooth
        design, penalty = self.smooth.design, composite.penalty
        start, pivots = Point(self.smooth, penalty.clip(x)), Pivoted.takes(composite)
        # On a tall design one Hessian of all the columns costs less than screening them.
        is_tall = design.is_dense and self.smooth.is_quadratic and pivots and design.shape[0] > 4 * len(x)
        is_screened = len(x) > (_WHOLE_IF_TALL if is_tall else _SCREENED_FROM)
        self._screen = Screen(composite, start) if is_screened else None
        self._columns = Columns(design) if is_tall and not is_screened else columns_of(design)
        self._working = Pivoted(composite, self._columns, start) if pivots else self._swept()
        self._kinks = sum(
            cost.shift * (cost.weights > 0) for cost in penalty.entry_costs if np.any(cost.shift)
        )
        self._trail = [(math.nan, start)] * 2
        self.is_over: Callable[[], bool] = bool  # asked often, so that a limit acts in mid-solve
        self.batch = max(_BATCH_ENTRIES // max(design.shape), 1)

    def _swept(self) -> WorkingSet:
        sketch = self._screen.sketch if self._screen else None
        return Swept(self.composite, self._columns, sketch, self.request.seed)

    def visit(self, position: float, penalty: Separable) -> tuple[Point, int]:
        """A point that is probably optimal, and the iterations that it took."""
        (first, older), (second, last) = self._trail
        # A quadratic's path is piecewise linear, and others are more nearly so in the logarithm.
        a, b, c = (t if self.smooth.is_quadratic else math.log(t) for t in (first, second, position))
        stretch = (c - b) / (b - a) if a != b and 0 < (c - b) / (b - a) < 3 else 0.0
        x = last.x
        if stretch:
            x, side = x + stretch * (x - older.x), x - self._kinks
            keeps_side = (x - self._kinks) * side > 0 if penalty.entry_costs else side != 0
            x = penalty.clip(np.where(keeps_side, x, self._kinks))
        if self._screen:
            self._screen.predict(position, stretch)
        self._working.stretch = stretch
        point, iterations = self._settle(last, x, penalty)
        self._trail = [self._trail[1], (position, point)]
        return point, iterations

    def _settle(self, point: Point, x: Array, penalty: Separable, afresh: bool = False) -> tuple[Point, int]:
        """Solve on working sets until no other entry wants to move. `afresh` trusts no kept gradient."""
        iterations, tol, screen = 0, self.request.tol / (10 if afresh else 1), self._screen
        for turn in range(_ROUNDS):
            held = self._working.held
            if screen:
                pressures = penalty.pressures(x, -(point.gradient if afresh else screen.gradient))
                if turn and not np.any((pressures + (not afresh) * screen.blur(point) > 0) & ~held):
                    break
                self._hold(self._wanted(pressures, screen.surprise, turn, point), penalty)
            elif not held.all():
                self._hold(np.ones_like(held), penalty)
            working, before = self._working, self._working.iterations
            working.is_over = self.is_over
            point = WorkingSet.solve(working, penalty, x, tol) if afresh else working.solve(penalty, x, tol)
            iterations, x, working.stretch = iterations + working.iterations - before, point.x, 0.0
            if not screen or self.is_over():
                break
            if not afresh:
                bounds = screen.measure(point, pressures, working.held & working.only_grows)
                if not np.any((bounds > 0) & ~working.held):
                    break
        return point, iterations

    def _wanted(self, pressures: Array, surprise: float, turn: int, point: Point) -> Array:
        """The blocks that move or nearly do. A set that only grows does so in lumps, which cost less."""
        assert self._screen
        held, only_grows = self._working.held, self._working.only_grows
        pressures = pressures + self._screen.blur(point) if turn else pressures
        wanted = pressures > -_MARGIN * surprise
        if only_grows:
            if not np.any(wanted & ~held):
                return held
            wanted = pressures > -_LUMP * surprise
        moving = np.count_nonzero(pressures == math.inf)
        most = moving + max(int(np.count_nonzero(held) if turn else moving), 50)
        if np.count_nonzero(wanted) > most:
            wanted = pressures >= np.partition(pressures, -most)[-most]
        return wanted | held if turn or only_grows else wanted

    def _hold(self, wanted: Array, penalty: Separable) -> None:
        if wanted is not self._working.held and not self._working.hold(wanted, penalty):
            self._working = self._swept()
            self._working.hold(wanted, penalty)

    def certify(self, points: Sequence[Point], penalties: Sequence[Separable]) -> list[tuple[Array, Verdict]]:
        """Each point's verdict on the exact gradient, after one more attempt at any that falls short."""
        checked = []
        for point, penalty in zip(self._with_gradients(points), penalties, strict=True):
            composite = copy(self.composite)
            composite.penalty = penalty
            verdict = GapCertifier(composite, self.request.tol).check(point)
            if verdict.status is None and math.isfinite(verdict.objective) and not self.is_over():
                point = self._settle(point, point.x, penalty, afresh=True)[0]
                verdict = GapCertifier(composite, self.request.tol).check(point, final=True)
            checked.append((point.x, verdict))
        return checked

    def _with_gradients(self, points: Sequence[Point]) -> Sequence[Point]:
        """The same pass takes the products that a certificate needs for an intercept."""
        smooth, design = self.smooth, self.smooth.design
        if len(points) <= 1:
            return points
        if deferred := [point for point in points if "u" not in vars(point)]:
            for point, u in zip(deferred, design.images(np.array([p.x for p in deferred])), strict=True):
                point.u = u
        if lacking := [point for point in points if "gradient" not in vars(point)]:
            gradients = design.adjoints(np.array([point.dual for point in lacking]))
            for point, gradient in zip(lacking, gradients, strict=True):
                point.gradient = gradient
        free = np.flatnonzero(self.composite.penalty.is_free)
        is_plain = design.is_dense and not any(loss.is_coupled for loss in smooth.losses)
        if not (is_plain and design.cost >= _RECALLED_FROM and 0 < len(free) <= _MOST_RECALLED):
            return points
        block = design.columns(free)
        columns, distinct = block.to_dense().T, points[: 1 if smooth.is_quadratic else None]
        asked = np.array([columns * smooth.curvatures(point.u).diagonal for point in distinct])
        answers = design.adjoints(asked.reshape(-1, smooth.height)).reshape(len(distinct), len(free), -1)
        for k, point in enumerate(points):
            point.smooth = copy(smooth)
            point.smooth.design = Recalling(
                design, (free, block), asked[k % len(asked)], answers[k % len(asked)]
            )
        return points
