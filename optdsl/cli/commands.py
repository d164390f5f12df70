"""One function a command. Each prints through `show` and returns the exit status."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from optdsl.cli.arguments import SOLVED, UNSOLVED
from optdsl.cli.bindings import gather, split_data
from optdsl.language import build_model, inputs, read_model
from optdsl.problem import Problem
from optdsl.workflow.saving import check_content, check_destination, result_json, save, to_json

Show = Callable[[str], None]


def solve(arguments: Namespace, show: Show) -> int:
    destination = arguments.out
    if destination is not None:
        check_destination(destination, [arguments.model, *(split_data(flag)[1] for flag in arguments.data)])
    problem = _problem(arguments)
    if destination is not None:
        check_destination(destination, problem.model.files)
        check_content(destination, problem.model)
    result = problem.solve(**_solver_keywords(arguments))
    show(result_json(result) if arguments.json else str(result))
    if destination is not None:
        save(result, destination)
    return SOLVED if result.status.is_solved else UNSOLVED


def explain(arguments: Namespace, show: Show) -> int:
    plan = _problem(arguments).explain(**_solver_keywords(arguments))
    if arguments.json:
        show(to_json(plan.as_dict() | ({"source": plan.source} if arguments.code else {})))
    elif arguments.code:
        show(f"{plan}\n\n{plan.source or f'# {plan.solver} needs no generated code for this model'}")
    else:
        show(str(plan))
    return SOLVED


def _problem(arguments: Namespace) -> Problem:
    text = read_model(arguments.model)
    bindings = gather(arguments.data, arguments.set, inputs(text, arguments.model))
    return Problem(build_model(text, bindings, arguments.model, Path(arguments.model).parent))


def _solver_keywords(arguments: Namespace) -> dict[str, Any]:
    names = ("solver", "tol", "max_iter", "time_limit", "threads", "seed")
    options = {name: _option(text) for name, text in arguments.option}
    return {name: getattr(arguments, name) for name in names} | {"options": options}


def _option(text: str) -> Any:
    """A number, true, false, or else a word."""
    try:
        return json.loads(text.lower())
    except ValueError:
        return text
