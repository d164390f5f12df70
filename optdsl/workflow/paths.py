"""Solves a model at many values of one param."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any, overload

import numpy as np

from optdsl.analysis import Composite
from optdsl.arrays import Array
from optdsl.expressions import Expression
from optdsl.planning import make_plan
from optdsl.result import Result
from optdsl.running import Outcome, result_of, run, starting_point, thread_limit
from optdsl.solvers import CoordinateDescent, Driver, Refusal, Request
from optdsl.solvers.path import Follower
from optdsl.status import Progress, Status
from optdsl.workflow.grid import default_grid
from optdsl.workflow.varying import Varied, Weighting, checked_values

_FACTORED_UP_TO = 1500  # unknowns for which a kept factor beats any solver that starts again


@dataclass(frozen=True, eq=False, repr=False)
class Path(Sequence[Result]):
    """A Result for each of `values`. It is cut short only by Ctrl-C or a callback."""

    param: str
    values: Array
    results: list[Result]

    def __len__(self) -> int:
        return len(self.results)

    @overload
    def __getitem__(self, key: int) -> Result: ...
    @overload
    def __getitem__(self, key: slice) -> Path: ...
    @overload
    def __getitem__(self, key: str | Expression) -> Array: ...
    def __getitem__(self, key: Any) -> Any:
        """A Result by its position, or a variable or let at every value, along a new first axis."""
        if isinstance(key, str | Expression):
            return np.array([result[key] for result in self.results])
        if isinstance(key, slice):
            return Path(self.param, self.values[key], self.results[key])
        return self.results[key]

    def columns(self) -> dict[str, list[Any]]:
        return {
            self.param: self.values.tolist(),
            "status": [str(result.status) for result in self],
            "objective": [result.objective for result in self],
            "gap": [result.gap for result in self],
            "nonzeros": [result.nonzeros for result in self],
        }

    def frame(self) -> Any:
        """A polars frame with a row a value: its status, objective, gap and count of nonzeros."""
        import polars as pl

        return pl.DataFrame(self.columns())

    def __repr__(self) -> str:
        solved = sum(result.status.is_solved for result in self)
        return f"<Path over {self.param}: {len(self)} values, {solved} solved>"

    def _repr_html_(self) -> str:
        return str(self.frame()._repr_html_())


@dataclass
class Walk:
    """How the solves of one path are run. The request's time limit is for all of them together."""

    varied: Varied
    request: Request
    started: float
    callback: Callable[[Progress], Any] | None = None
    progress: bool | None = None
    stop: Event = field(default_factory=Event)  # ends the paths on other threads

    def grid(self, values: Any, count: int, ratio: float | None) -> Array:
        if values is not None:
            return checked_values(self.varied.parameter, values)
        exact = replace(self.request, tol=min(self.request.tol, 1e-9))
        quiet, null = (replace(self, request=r, callback=None) for r in (self.request, exact))
        with thread_limit(self.varied.model, self.request, blas=1):
            return default_grid(
                self.varied, lambda v: (null if v == np.inf else quiet).solve(v, None), count, ratio
            )

    def solve(self, value: Array, start: Any) -> Result:
        now, request = time.perf_counter(), self.request
        if request.time_limit is not None:
            request = replace(request, time_limit=max(request.time_limit - (now - self.started), 0))
        with thread_limit(self.varied.model, request):
            plan = make_plan(self.varied.at(value), request)
            return run(plan, start, Driver(request, now, self._watch, self.progress))

    def _watch(self, progress: Progress) -> Any:
        return self.stop.is_set() or self.callback is not None and self.callback(progress)

    def _is_over(self) -> bool:
        limit = self.request.time_limit
        return self.stop.is_set() or limit is not None and time.perf_counter() - self.started >= limit

    def path(self, values: Array, start: Any = None) -> Path:
        found: dict[int, Result] = {}
        try:
            # Its products are small and many, and BLAS's waiting threads would hold up its own.
            with thread_limit(self.varied.model, self.request, blas=1):
                found.update(self._followed(values, start))
            for k, value in enumerate(values):
                if k not in found or found[k].status is not Status.OPTIMAL:
                    found[k] = self.solve(value, found.get(k, start))
                if found[k].status is Status.INTERRUPTED:
                    break
                if found[k].status not in (Status.INFEASIBLE, Status.UNBOUNDED):
                    start = found[k]
        except KeyboardInterrupt:
            if not found:
                raise
        order = sorted(found)
        return Path(self.varied.parameter.name, values[order], [found[k] for k in order])

    def _followed(self, values: Array, start: Any) -> Iterator[tuple[int, Result]]:
        """Those that a follower reaches, from the largest value down."""
        if values.ndim > 1 or self.callback is not None:
            return
        order = [int(k) for k in np.argsort(-values, kind="stable") if 0 < values[k] < np.inf]
        weighting = self.varied.weighting(values[order[0]]) if order[1:] else None
        if weighting is None or not can_follow(weighting.composite, self.request):
            return
        track = Track(self.varied, weighting, self.request, start)
        for first in range(0, len(order), track.follower.batch):
            batch = order[first : first + track.follower.batch]
            yield from zip(batch, track.solve(values[batch], self._is_over), strict=False)


def can_follow(composite: Composite, request: Request) -> bool:
    if request.solver not in ("auto", "cd") or request.options or request.max_iter is not None:
        return False
    try:
        CoordinateDescent(composite, request)
    except Refusal:
        return False
    smooth, penalty = composite.smooth, composite.penalty
    if not smooth.losses or not np.isfinite(smooth.value(np.zeros(smooth.height))):
        return False
    if not penalty.is_smooth or request.solver == "cd":
        return True
    return penalty.size <= _FACTORED_UP_TO and not any(loss.is_coupled for loss in smooth.losses)


class Track:
    """A follower, with what turns its points into Results."""

    def __init__(self, varied: Varied, weighting: Weighting, request: Request, start: Any) -> None:
        self.varied, self.weighting, self.request = varied, weighting, request
        self.form = weighting.composite.form
        with np.errstate(all="ignore"):
            self.follower = Follower(weighting.composite, request, starting_point(self.form, start))

    def solve(self, values: Array, is_over: Callable[[], bool] = bool) -> list[Result]:
        """Those that are begun in time. One that is not certified has the status `stalled`."""
        penalties, visits, marks = [], [], [time.perf_counter()]
        with np.errstate(all="ignore"):
            for value in values:
                if is_over():
                    break
                penalties.append(self.weighting.penalty(value))
                visits.append(self.follower.visit(value, penalties[-1]))
                marks.append(time.perf_counter())
            checked = self.follower.certify([point for point, _ in visits], penalties)
        share, results = (time.perf_counter() - marks[-1]) / max(len(visits), 1), []
        for k, (x, verdict) in enumerate(checked):
            iterations, seconds = visits[k][1], marks[k + 1] - marks[k] + share
            objective, name = self.form.sense * verdict.objective, CoordinateDescent.name
            history = [Progress(iterations, seconds, objective, verdict.gap, verdict.residual, name)]
            outcome = Outcome(verdict.status or Status.STALLED, x, verdict, iterations, seconds, history, [])
            results.append(
                result_of(self.form, self.varied.values_at(values[k]), self.request, name, outcome)
            )
        return results
