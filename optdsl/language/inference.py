"""The variable of a model that declares none: its name, and the shape that fits all that it meets.

Shapes are tried, not derived, so a new function needs no rule for going from its result back to its operand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import product

from optdsl.arrays import Shape
from optdsl.atoms import Elementwise
from optdsl.errors import ModelError, ShapeError, Span
from optdsl.expressions import Call, Expression, Model
from optdsl.expressions.arithmetic import Broadcasting
from optdsl.language.scope import CONSTANTS, size_names
from optdsl.language.tree import Node, Source

_MAX_TRIALS = 64

Trial = Callable[[Shape, dict[Shape, None]], Model]  # builds with a shape, and notes the shapes that it meets


def formulas(source: Source) -> Iterator[Node]:
    for statement in source.declarations:
        for item in statement:
            yield from (*(item.shape or ()), *([item.default] if item.default else ()))
    yield source.objective.formula
    yield from (requirement.formula for requirement in source.requirements)


def free_names(node: Node, looped: frozenset[str] = frozenset()) -> Iterator[Node]:
    if node.kind == "name" and node.value not in looped:
        yield node
    if node.kind == "family":
        looped |= {loop.value for loop in node.children[1:]}
    for child in node.children:
        yield from free_names(child, looped)


def undeclared_names(source: Source) -> dict[str, Node]:
    """The first use of each name that only a binding can give a value."""
    items = [item for statement in source.declarations for item in statement]
    known = {*CONSTANTS, *(name for item in items for name in (item.name.value, *size_names(item)))}
    found: dict[str, Node] = {}
    for formula in formulas(source):
        for node in free_names(formula):
            if node.value not in known:
                found.setdefault(node.value, node)
    return found


def meets_a_cone(source: Source, name: str) -> bool:
    """Whether the name, or a let, stands in a semidefinite constraint or under logdet."""
    names = {name} | {
        item.name.value for items in source.declarations for item in items if item.keyword == "let"
    }
    return any(
        free.value in names
        for formula in formulas(source)
        for node in formula.walk()
        if (node.kind == "call" and node.value.value == "logdet")
        or (node.kind == "comparison" and any(symbol.value in (">>", "<<") for symbol in node.value))
        for free in free_names(node)
    )


def best_fit(trial: Trial, name: str, span: Span, data_shapes: Iterable[Shape]) -> Model:
    """The model in which the least has to be broadcast; of equals, the one with the fewest axes."""
    met: dict[Shape, None] = {}
    outcomes: dict[Shape, Model | ModelError] = {}
    stretches: dict[Shape, tuple[int, int]] = {}

    def attempt(shape: Shape, met: dict[Shape, None]) -> tuple[int, int] | None:
        if shape not in outcomes:
            try:
                outcomes[shape] = model = trial(shape, met)
                if counts := _stretches(model, shape):
                    stretches[shape] = counts
            except ModelError as error:
                outcomes[shape] = error
        return stretches.get(shape)

    while len(outcomes) < _MAX_TRIALS:
        # A trial may fail before it meets any data, so the other data's sizes are the last resort.
        pools = [met] if stretches else [met, met | dict.fromkeys(data_shapes)]
        untried = (shape for pool in pools for shape in _candidates(pool) if shape not in outcomes)
        shape = next(untried, None)
        if shape is None or attempt(shape, met) == (0, 0):
            break
    declare = f"declare it, as in var {name}[n]"
    if not stretches:
        # The trial that came furthest found the model's real fault.
        errors = [error for error in outcomes.values() if isinstance(error, ModelError)]
        if not errors:
            raise ShapeError(f"no shape of {name} fits all that it meets", declare, span)
        furthest = max(errors, key=lambda error: error.span.stop if error.span else 0)
        if isinstance(furthest, ShapeError):
            furthest.hint = f"no shape of {name} fits all that it meets; check the data, or {declare}"
        raise furthest
    best = min(stretches, key=lambda shape: (stretches[shape], len(shape)))
    longer = [tuple(size + (k == axis) for k, size in enumerate(best)) for axis in range(len(best))]
    if any(attempt(shape, {}) == stretches[best] for shape in longer):
        raise ShapeError(f"nothing in the model fixes the shape of {name}", declare, span)
    chosen = outcomes[best]
    assert isinstance(chosen, Model)
    return chosen


def _candidates(met: dict[Shape, None]) -> Iterator[Shape]:
    sizes = list(dict.fromkeys(size for shape in met for size in shape))
    yield ()
    yield from ((size,) for size in sizes)
    yield from met
    yield from product(sizes, repeat=2)


def _stretches(model: Model, tried: Shape) -> tuple[int, int] | None:
    """How often the variable is repeated to fill an array of data, and how often the reverse happens.

    None where broadcasting would only hide data of the wrong length.
    """
    meetings: list[tuple[tuple[Expression, ...], Shape]]
    meetings = [((rule.left, rule.right), rule.shape) for rule in model.constraints]
    meetings += [
        (node.args, node.shape)
        for node in model.nodes
        if isinstance(node, Call)
        and not node.is_constant
        and issubclass(node.function, Broadcasting | Elementwise)
    ]
    variable = data = 0
    for sides, shape in meetings:
        if any(side.is_constant and side.shape for side in sides):
            variable += any(not side.is_constant and side.shape != shape for side in sides)
            data += any(side.is_constant and side.shape not in ((), shape) for side in sides)
    meets_matrix = any(side.is_constant and side.ndim > 1 for sides, _ in meetings for side in sides)
    hides_a_clash = (variable and not tried) or (data and len(tried) > 1 and not meets_matrix)
    return None if hides_a_clash else (variable, data)
