"""The public face of a model: build it, explain it, solve it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from os import PathLike
from typing import Any

import numpy as np

from optdsl import language, threads
from optdsl.analysis import Composite, NormalForm
from optdsl.arrays import Array
from optdsl.certificates import Verdict, infeasible
from optdsl.errors import ModelError, ShapeError, did_you_mean
from optdsl.expressions import Constraint, Model, Parameter, Values, Variable, as_expression
from optdsl.expressions.spelling import Rewriter
from optdsl.planning import Plan, make_plan
from optdsl.result import Result
from optdsl.solvers import Driver, Request
from optdsl.status import Progress, Status

_THREADED_FROM = 2**19  # entries in the model's largest array


class Problem:
    """A model bound to its data. It prints as `.opt` text."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @property
    def variables(self) -> dict[str, Variable]:
        return {variable.name: variable for variable in self.model.variables}

    @property
    def parameters(self) -> dict[str, Parameter]:
        """Set `problem.parameters[name].value` to solve again with another value."""
        return self.model.parameters

    def __str__(self) -> str:
        return language.model_text(self.model)

    def __repr__(self) -> str:
        return f"<Problem over {', '.join(self.variables)}>"

    def explain(self, solver: str = "auto", **settings: Any) -> Plan:
        """What `solve` would do with the same arguments, and why."""
        request = make_request(solver, **settings)
        return make_plan(self.analyse(Values(seed=request.seed)), request, ask_all=True)

    def solve(
        self,
        solver: str = "auto",
        *,
        tol: float | None = None,
        max_iter: int | None = None,
        time_limit: float | None = None,
        threads: int | None = None,
        seed: int | None = None,
        start: Result | Mapping[Any, Any] | Array = None,
        callback: Callable[[Progress], Any] | None = None,
        progress: bool | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Result:
        """Solve on the data as it is now; docs/solvers.md describes the arguments."""
        started = time.perf_counter()
        request = make_request(solver, tol, max_iter, time_limit, threads, seed, options)
        with self.thread_limit(request):
            plan = make_plan(self.analyse(Values(seed=request.seed)), request)
            return run(plan, start, Driver(request, started, callback, progress))

    def analyse(self, values: Values) -> Composite:
        with np.errstate(all="ignore"):
            return Composite(NormalForm(self.model, values, Rewriter()))

    def thread_limit(self, request: Request) -> Any:
        is_large = any(node.size >= _THREADED_FROM for node in self.model.nodes)
        return threads.limited(request.threads if is_large else 1)


def make_request(
    solver: str = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    time_limit: float | None = None,
    threads_: int | None = None,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Request:
    given = {
        "tol": tol,
        "max_iter": max_iter,
        "time_limit": time_limit,
        "threads": threads_,
        "seed": seed,
    } | keywords
    rules: dict[str, tuple[type, Callable[[Any], bool], str]] = {
        "tol": (Real, lambda value: 0 < value < 1, "a number between 0 and 1, such as 1e-6"),
        "max_iter": (Integral, lambda value: value >= 0, "a whole number, 0 or more"),
        "time_limit": (Real, lambda value: value >= 0, "a number of seconds"),
        "threads": (Integral, lambda value: value >= 1, "a whole number, 1 or more"),
        "seed": (Integral, lambda value: value >= 0, "a whole number, 0 or more"),
    }
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name not in rules:
            raise ModelError(f"there is no setting {name!r}", did_you_mean(name, rules))
        kind, allowed, wanted = rules[name]
        if not (isinstance(value, kind) and allowed(value)):
            raise ModelError(f"{name} is {value!r}", f"give {wanted}")
    if not isinstance(options or {}, Mapping):
        raise ModelError("options must map names to values", "for example options={'order': 'cyclic'}")
    return Request(solver, options=options or {}, **{"threads": threads.available()} | given)


def run(plan: Plan, start: Any, driver: Driver) -> Result:
    """Carry out a plan."""
    composite, form = plan.composite, plan.composite.form
    x = form.layout.pack(_starting_values(form, start))
    if composite.conflict:
        status, verdict = Status.INFEASIBLE, infeasible(composite.conflict)
    else:
        status, x, verdict = driver.run(plan.relay, x), driver.x, driver.verdict
    with np.errstate(all="ignore"):
        duals = _named_duals(form.model, verdict)
    return Result(
        status=status,
        objective=float(form.sense * verdict.objective),
        variables=form.layout.unpack(x),
        solver=driver.history[-1].solver if driver.history else plan.solver,
        iterations=driver.iterations,
        seconds=time.perf_counter() - driver.started,
        tol=plan.request.tol,
        certificate=verdict.certificate,
        gap=float(verdict.gap),
        residual=float(verdict.residual),
        duals=duals,
        history=driver.history,
        message="; ".join(filter(None, [verdict.message, *driver.notes])),
        model=form.model,
        given=tuple((node, form.values.stored(node)) for node in form.model.parameters.values()),
        seed=plan.request.seed,
    )


def _starting_values(form: NormalForm, start: Any) -> dict[Variable, Array]:
    variables = {variable.name: variable for variable in form.model.variables}
    found = {variable: variable.start for variable in variables.values() if variable.start is not None}
    given = getattr(start, "variables", {} if start is None else start)
    if not isinstance(given, Mapping):
        if len(variables) > 1:
            raise ModelError(
                "start must name its variables", "give a Result, or a dict such as {'x': values}"
            )
        given = dict.fromkeys(variables, given)
    for key, value in given.items():
        name = getattr(key, "name", key)
        if name not in variables:
            raise ModelError(
                f"start names {name!r}, which is not a variable", did_you_mean(str(name), variables)
            )
        found[variables[name]] = expression = as_expression(value)
        if expression.shape not in ((), variables[name].shape):
            raise ShapeError(f"{name} has shape {variables[name].shape}, and its start {expression.shape}")
    values = {variable: form.values.numeric(expression) for variable, expression in found.items()}
    for variable, value in values.items():
        if not np.isfinite(value).all():
            raise ModelError(f"the start of {variable.name} is not finite", "give finite numbers")
    return values


def _named_duals(model: Model, verdict: Verdict) -> dict[str | int, Array]:
    """Constraints that share a name, as a chain's links and a family's members do, stack along a first axis."""
    flat, named = verdict.duals(), {}  # type: ignore[var-annotated]
    for position, constraint in enumerate(model.constraints):
        if constraint in flat:
            dual = flat[constraint] + 0.0
            if constraint.left.is_complex or constraint.right.is_complex:
                dual = np.ravel(dual).view(complex)
            dual = np.reshape(dual, constraint.shape)[()]
            named.setdefault(constraint.name or position, []).append(dual)
    return {
        name: duals[0]
        if len(duals) == 1
        else np.array(duals)
        if len({d.shape for d in duals}) == 1
        else duals
        for name, duals in named.items()
    }


def minimize(objective: Any, subject_to: Any = ()) -> Problem:
    """`subject_to` is a constraint, a list of them, or a dict that names them."""
    return Problem(Model(as_expression(objective), False, _constraints(subject_to)))


def maximize(objective: Any, subject_to: Any = ()) -> Problem:
    """As `minimize`."""
    return Problem(Model(as_expression(objective), True, _constraints(subject_to)))


def _constraints(given: Any, name: str | None = None) -> tuple[Constraint, ...]:
    if isinstance(given, Constraint):
        return (replace(given, name=name or given.name),)
    if isinstance(given, Mapping):
        return tuple(constraint for key, item in given.items() for constraint in _constraints(item, key))
    if isinstance(given, bool | np.bool_) or getattr(given, "dtype", None) == np.dtype(
        bool
    ):  # data compared with data
        return () if np.all(given) else _constraints(Constraint.between(1, "<=", 0), name)
    if not isinstance(given, Iterable) or isinstance(given, str) or hasattr(given, "shape"):
        raise ModelError(f"{given!r} is not a constraint", "compare expressions with ==, <= or >=")
    return tuple(constraint for item in given for constraint in _constraints(item, name))


def parse(text: str, /, **bindings: Any) -> Problem:
    """A Problem from model text, with data and params bound by name."""
    return Problem(language.build_model(text, bindings))


def load(path: str | PathLike[str], /, **bindings: Any) -> Problem:
    """A Problem from a model file; the paths in it are relative to that file."""
    return Problem(language.load_model(path, bindings))
