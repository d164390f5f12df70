"""Minimises an expectation: the model's objective, averaged over a stream of batches of rows."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from optdsl import language, threads
from optdsl.analysis import Composite
from optdsl.arrays import Array
from optdsl.certificates import Verdict, infeasible
from optdsl.errors import ModelError, ShapeError, UnsupportedError
from optdsl.expressions import Model, Values
from optdsl.result import Result
from optdsl.running import Outcome, analyse, make_request, result_of, starting_point
from optdsl.solvers import Refusal, Request
from optdsl.solvers.stochastic import StochasticGradient
from optdsl.solvers.stochastic.minibatch import Minibatch
from optdsl.status import Status

_STEADY_BATCHES = 10  # after about so many, the rate falls as 1/√k


def solve_stream(
    model: str | Callable[[Any], Any],
    batches: Iterable[Any],
    data: Mapping[str, Any] | None = None,
    *,
    start: Any = None,
    max_iter: int | None = None,
    time_limit: float | None = None,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
) -> Result:
    """One pass of `sg` over each batch, holding one at a time; see docs/stochastic.md.

    `model` is text, whose names each batch and `data` bind; or a function from a batch to a Problem.
    """
    started = time.perf_counter()
    request = make_request("sg", max_iter=max_iter, time_limit=time_limit, seed=seed, options=options)
    if unknown := request.options.keys() - {"step", "batch"}:
        raise ModelError(f"a stream has no option {min(unknown)!r}", "it has step and batch")
    models = (_model_of(model, batch, data or {}) for batch in islice(batches, max_iter))
    composites = (analyse(each, Values(seed=request.seed)) for each in models)
    if (first := next(composites, None)) is None:
        raise ModelError("the stream gave no batch", "an iterator can be read only once")
    x, status = starting_point(first.form, start), Status.ITERATION_LIMIT
    if first.conflict:
        outcome = Outcome(Status.INFEASIBLE, x, infeasible(first.conflict), 0, 0.0, [], [])
        return result_of(first.form, first.form.values, request, "sg", outcome)
    with np.errstate(all="ignore"), threads.limited(1):
        learner = _Learner(first, request, x)
        try:
            for _ in learner.follow(composites):
                if time_limit is not None and time.perf_counter() - started >= time_limit:
                    status = Status.TIME_LIMIT
                    break
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        x, form = learner.engine.penalty.clip(learner.average), learner.engine.rows.form
        verdict = Verdict(learner.engine.objective(x), message="the objective is that of the last batch")
    outcome = Outcome(status, x, verdict, learner.seen, time.perf_counter() - started, [], [])
    return result_of(form, form.values, request, "sg", outcome)


def _model_of(model: str | Callable[[Any], Any], batch: Any, data: Mapping[str, Any]) -> Model:
    if not isinstance(model, str):
        return model(batch).model
    if not isinstance(batch, Mapping):
        raise ModelError(f"a batch is a {type(batch).__name__}", "yield dicts, such as {'X': X, 'y': y}")
    return language.build_model(model, {**data, **batch})


class _Learner:
    """Steps of θ/√k. The answer is the average of the iterates, in which later ones count for more."""

    def __init__(self, first: Composite, request: Request, x: Array) -> None:
        self.request = replace(request, options={**request.options, "variance_reduction": False})
        solver = self._solver(first)
        solver.is_fused = False  # the penalty then reaches the unknowns that a batch leaves out
        assert isinstance(solver.engine, Minibatch)
        self.engine, self.shapes, self.seen = solver.engine, _shapes(first), 0
        self.average = solver.begin(x)
        self.rate = solver.first_rate(self.average)

    def _solver(self, composite: Composite) -> StochasticGradient:
        try:
            return StochasticGradient(composite, self.request, least_batch=32)
        except Refusal as refusal:
            raise UnsupportedError(f"sg cannot take this model: {refusal}", span=refusal.span) from None

    def follow(self, others: Iterable[Composite]) -> Iterator[None]:
        yield from self._learn()
        for composite in others:
            if _shapes(composite) != self.shapes:
                cause = f"batch {self.seen + 1} has the variables {_shapes(composite)}, not {self.shapes}"
                raise ShapeError(cause, "give sizes as fixed params, so that no batch decides them")
            self.engine.take_over(self._solver(composite).rows)
            yield from self._learn()

    def _learn(self) -> Iterator[None]:
        engine, rate = self.engine, self.rate / math.sqrt(1 + self.seen / _STEADY_BATCHES)
        before = engine.score()
        for _ in engine.sweep(lambda fraction: np.full_like(fraction, rate)):
            yield
        self.seen += 1
        if engine.score() <= before + 10 * abs(before) + 1e-300 and np.isfinite(x := engine.point()).all():
            self.average = self.average + 4 / (self.seen + 3) * (x - self.average)
        else:
            self.rate /= 4
            engine.load(self.average)


def _shapes(composite: Composite) -> list[tuple[int, ...]]:
    return [variable.shape for variable in composite.form.model.variables]
