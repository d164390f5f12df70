"""From a model's text and its bindings to a Model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from optdsl.arrays import Shape
from optdsl.data.contents import opened, read_text
from optdsl.errors import ModelError, ParseError, did_you_mean, located
from optdsl.expressions import Constraint, Expression, Literal, Model, Variable
from optdsl.expressions.graph import shape_of
from optdsl.language import inference
from optdsl.language.files import Files
from optdsl.language.parsing import normalized, parse
from optdsl.language.scope import Scope, binding_key, is_scalar
from optdsl.language.tree import Node, Source


def build_model(
    text: str, bindings: Mapping[str, Any], file: str = "<model>", folder: Path | None = None
) -> Model:
    """`file` names the text in messages, and `load` looks in `folder`."""
    text = normalized(text)
    source = parse(text, file)
    files = Files(folder)
    scope = Scope(source, text, file, bindings, files)
    try:
        unknown = _undeclared_variable(source, scope)
        if unknown is None:
            return _model(source, scope)
        mentioned = inference.undeclared_names(source)
        symmetric = inference.meets_a_cone(source, unknown.value)

        def trial(shape: Shape, met: dict[Shape, None]) -> Model:
            watching = _Watching(source, text, file, bindings, files)
            watching.met = met
            is_square = len(shape) == 2 and shape[0] == shape[1]
            watching.values[unknown.value] = watching.apply(
                scope.span(unknown), Variable, shape, unknown.value, symmetric=symmetric and is_square
            )
            return _model(source, watching)

        used = [value for name, value in bindings.items() if name in scope.declared or name in mentioned]
        shapes = [shape_of(value) for value in used]
        return inference.best_fit(trial, unknown.value, scope.span(unknown), shapes)
    except RecursionError:
        hint = "put each declaration before its first use"
        raise ParseError("the model's definitions nest too deeply", hint) from None


def read_model(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike) or {"\n", "\0"} & set(os.fspath(path)):
        raise ModelError(
            "a model file is named by its path", "build a model from text with optdsl.parse(text)"
        )
    with opened(Path(os.path.expanduser(path))) as (stream, _):
        return read_text(stream, os.fspath(path)).decode()


def load_model(path: str | os.PathLike[str], bindings: Mapping[str, Any]) -> Model:
    """The model in a file, whose own paths are relative to that file."""
    return build_model(read_model(path), bindings, os.fspath(path), Path(path).parent)


class _Watching(Scope):
    """Notes the shapes of the data that the variable meets."""

    met: dict[Shape, None]

    def meet(self, operands: Any) -> None:
        nodes = [operand for operand in operands if isinstance(operand, Expression)]
        if not all(node.is_constant for node in nodes):
            self.met.update((node.shape, None) for node in nodes if node.is_constant)


def _undeclared_variable(source: Source, scope: Scope) -> Node | None:
    if any(item.keyword == "var" for item in scope.declared.values()):
        return None
    if any(isinstance(value, Expression) and not value.is_constant for value in scope.bindings.values()):
        return None
    mentioned = inference.undeclared_names(source)
    unbound = {name: node for name, node in mentioned.items() if binding_key(name, scope.bindings) is None}
    if len(unbound) > 1:
        names = list(unbound)
        spare = [key for key in scope.bindings if key not in mentioned and key not in scope.declared]
        hint = "bind all but the variable, or declare the variables with var"
        for name in names:
            if close := did_you_mean(name, spare):
                hint = f"for {name}, {close} Otherwise {hint}"
                break
        cause = f"{len(names)} names have no value, and only one can be the variable: {', '.join(names[:20])}"
        raise ModelError(cause, hint, scope.span(unbound[names[1]]))
    return next(iter(unbound.values()), None)


def _model(source: Source, scope: Scope) -> Model:
    for item in scope.declared.values():
        scope.named(item.name)
    objective = scope.formula(source.objective.formula)
    constraints: list[Constraint] = []
    labels: set[str | None] = set()
    for label, formula in source.requirements:
        name, span = label and label.value, scope.span(formula)
        if label and name in labels:
            raise ModelError(f"two constraints are named {name}", "give each its own name", scope.span(label))
        labels.add(name)
        constraints += [
            Constraint(rule.left, rule.relation, rule.right, rule.shape, name, span)
            for rule in scope.constraints(formula)
        ]
    _refuse_near_misses(scope)
    names = {name: scope.values[name] for name in scope.declared}
    names |= {name: value for name, value in scope.values.items() if not isinstance(value, Literal)}
    with located(scope.span(source.objective.formula)):
        return Model(
            objective,
            source.objective.sense.value == "maximize",
            tuple(constraints),
            names,
            scope.text,
            scope.files.paths(),
        )


def _refuse_near_misses(scope: Scope) -> None:
    """A spare binding is harmless, unless it was meant to replace a value that the model then used."""
    for key in scope.bindings.keys() - scope.used:
        value = scope.bindings[key]
        for name, item in scope.declared.items():
            if item.keyword == "let" and name == key and is_scalar(value) and scope.values[name].is_constant:
                cause = f"{name} is bound, but a let cannot be replaced"
                raise ModelError(cause, f"declare it as param {name} = ...", scope.span(item.name))
            if item.keyword != "param" or binding_key(name, scope.bindings) or key in scope.declared:
                continue
            if is_scalar(value) == (not scope.values[name].shape) and _alike(key.casefold(), name.casefold()):
                cause = f"the binding {key} is not used, while the param {name} keeps its default"
                hint = f"did you mean {name!r}? If not, bind {name} too, or leave {key} out"
                raise ModelError(cause, hint, scope.span(item.name))


def _alike(first: str, second: str) -> bool:
    shorter, longer = sorted((first, second), key=len)
    if len(shorter) < 3:
        return shorter == longer.strip("_")
    is_short_for = longer.startswith(shorter) and longer.rstrip("_").isalpha()  # lam and lambda_
    is_shuffled = sorted(first) == sorted(second)
    return (
        is_short_for
        or is_shuffled
        or SequenceMatcher(None, first, second).ratio() >= 0.65 + 0.1 * (len(longer) > 3)
    )
