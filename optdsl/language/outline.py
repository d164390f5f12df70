"""What a caller may want to know about a model's text before it binds anything."""

from __future__ import annotations

from typing import Any, NamedTuple

from optdsl.errors import ModelError
from optdsl.expressions import Literal, Values
from optdsl.language.files import Files
from optdsl.language.inference import undeclared_names
from optdsl.language.parsing import normalized, parse
from optdsl.language.scope import Scope, size_names


class Input(NamedTuple):
    """A name that a binding can reach."""

    keyword: str | None  # data or param; None for a name that is only used
    axes: int | None  # as declared
    is_optional: bool  # it has a default, or is a size that the data give


def inputs(text: str, file: str = "<model>") -> dict[str, Input]:
    source = parse(normalized(text), file)
    items = [item for statement in source.declarations for item in statement]
    declared = {item.name.value for item in items}
    found = {
        item.name.value: Input(item.keyword, item.shape and len(item.shape) or None, item.default is not None)
        for item in items
        if item.keyword in ("data", "param")
    }
    found |= {
        size: Input(None, 0, True) for item in items for size in size_names(item) if size not in declared
    }
    return found | dict.fromkeys(undeclared_names(source), Input(None, None, False))


def declared_sizes(text: str) -> dict[str, tuple[str, int]]:
    """For each size that has a name, the first data that it is declared for, and the axis."""
    items = [item for statement in parse(normalized(text), "<model>").declarations for item in statement]
    return {
        size.value: (item.name.value, axis)
        for item in reversed(items)
        for axis, size in enumerate(item.shape or ())
        if item.keyword == "data" and size.kind == "name"
    }


def constant(formula: str) -> Any:
    """The value of a formula of plain numbers, lists or quoted text, such as `1/3` or `[1, inf]`."""
    text = normalized(f"minimize {formula}")
    source = parse(text, "<value>")
    if source.declarations or source.requirements:
        raise ModelError("a value is one formula")
    node = Scope(source, text, "<value>", {}, Files(None)).formula(source.objective.formula)
    return node.value if isinstance(node, Literal) else Values().stored(node)
