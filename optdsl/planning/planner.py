"""Asks each solver for a cost or a refusal."""

from __future__ import annotations

import numpy as np

from optdsl import memory, sessions
from optdsl.analysis import Composite
from optdsl.analysis.shards import Split
from optdsl.errors import ModelError, UnsupportedError, did_you_mean
from optdsl.planning import placement
from optdsl.planning.plan import Plan
from optdsl.solvers import SOLVERS, Refusal, Request, Solver
from optdsl.solvers.sharded import SHARDED_SOLVERS, Consensus, ShardedNewton


@np.errstate(all="ignore")
def make_plan(composite: Composite, request: Request, ask_all: bool = False) -> Plan:
    """The plan, or an UnsupportedError. A forced solver's rivals are asked only for `ask_all`."""
    _check_names(request)
    if request.solver == Consensus.name or sessions.is_remote():
        composite = placement.as_asked(composite, request)
    if not isinstance(composite, Split):
        return _best(SOLVERS, composite, request, ask_all)
    try:
        return _best(SHARDED_SOLVERS, composite, request, ask_all)
    except UnsupportedError as error:
        if request.solver == Consensus.name or request.options.keys() & ShardedNewton.choices.keys():
            raise
        whole = placement.joined(composite.form.model, composite.form.values, error)
        return _best(SOLVERS, whole, request, ask_all)


def _best(kinds: list[type[Solver]], composite: Composite, request: Request, ask_all: bool) -> Plan:
    forced = request.solver != "auto"
    able: list[Solver] = []
    refusals: dict[str, Refusal] = {}
    for kind in kinds:
        if ask_all or not forced or kind.name == request.solver:
            try:
                able.append(_within_memory(kind(composite, request.for_solver(kind.name, kind.choices))))
            except Refusal as refusal:
                # Its frames would keep the solvers' arrays alive after the solve.
                refusal.__traceback__ = refusal.__context__ = refusal.__cause__ = None
                if kind.name not in refusals or isinstance(refusal, _TooLarge):
                    refusals[kind.name] = refusal
    # Methods may share a name. The cheapest that has the options given stands for it.
    able.sort(key=lambda s: (len(request.options.keys() - s.choices.keys()), s.seconds))
    able = list({solver.name: solver for solver in reversed(able)}.values())[::-1]
    for solver in able:
        refusals.pop(solver.name, None)
    if forced and all(kind.name != request.solver for kind in kinds):
        refusals[request.solver] = Refusal("it needs all the rows in one process")
    if request.solver in refusals:
        others = [solver.name for solver in able] if ask_all else _eligible(composite, request)
        hint = f"use {' or '.join(others)}, or leave the choice to auto" if others else None
        reason = refusals[request.solver]
        raise UnsupportedError(f"{request.solver} cannot take this model: {reason}", hint, reason.span)
    if not able and not composite.conflict:
        for name, reason in refusals.items():
            if isinstance(reason, _TooLarge):
                raise UnsupportedError(f"{name} could take this model, but {reason}", memory.REMEDY)
        reason = next(reversed(refusals.values()))
        hint = "docs/solvers.md lists the kinds of model that each solver takes"
        raise UnsupportedError(f"no solver takes this model: {reason}", hint, reason.span)
    # Options are meant for a solver that has them.
    able.sort(key=lambda s: (s.name != request.solver, s.request.options != request.options, s.seconds))
    if able and request.options:
        chosen = max(
            able[:1] if forced else able, key=lambda s: len(request.options.keys() & s.choices.keys())
        )
        for name in request.options.keys() - chosen.choices.keys():
            hint = did_you_mean(name, chosen.choices) or f"it has {', '.join(chosen.choices) or 'none'}"
            raise ModelError(f"{chosen.name} has no option {name!r}", hint)
        if chosen.request is not request:
            type(chosen)(composite, request)  # raises for the value that is not allowed
    return Plan(composite, request, able, refusals)


def _within_memory(solver: Solver) -> Solver:
    if words := memory.shortfall(solver.bytes):
        raise _TooLarge(f"it {words}")
    return solver


class _TooLarge(Refusal):
    """The refusal to report, since that solver would otherwise take the model."""


def _eligible(composite: Composite, request: Request) -> list[str]:
    try:
        return make_plan(composite, Request(tol=request.tol)).eligible
    except UnsupportedError:
        return []


def _check_names(request: Request) -> None:
    names = ["auto", *dict.fromkeys(kind.name for kind in SOLVERS)]
    if request.solver not in names:
        hint = did_you_mean(str(request.solver), names) or f"choose from {', '.join(names)}"
        raise ModelError(f"there is no solver {request.solver!r}", hint)
