"""Expressions as `.opt` text."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from optdsl.expressions.graph import Call, Data, Expression, Literal, walk
from optdsl.expressions.masks import TESTS

_SUM, _PRODUCT, _UNARY, _POWER, _ATOM = range(5)
_INFIX = {"+": _SUM, "*": _PRODUCT, "/": _PRODUCT, "@": _PRODUCT}

Printed = tuple[str, int]  # the text, and how tightly it binds


def default_name(node: Expression) -> str | None:
    if isinstance(node, Data) and node.name is None:
        return f"<{'×'.join(map(str, node.shape))} array>"
    return None if isinstance(node, Call) else getattr(node, "name", None)


def to_text(
    root: Expression, name_of: Callable[[Expression], str | None] = default_name, width: int | None = None
) -> str:
    """`name_of` gives the name that stands for a node, or None to have it spelled out.

    Text past `width` is cut, since shared parts can make it exponentially longer than the graph.
    """
    nodes = list(walk([root], lambda node: name_of(node) is None))
    last_use = {id(arg): node for node in nodes for arg in node.args}
    printed: dict[int, Printed] = {}
    for node in nodes:
        if (name := name_of(node)) is not None:
            printed[id(node)] = (name, _ATOM)
        elif isinstance(node, Literal):
            text = literal_text(node.value)
            printed[id(node)] = (text, _UNARY if text.startswith("-") else _ATOM)
        elif isinstance(node, Call):
            text, binding = _call(node, [printed[id(arg)] for arg in node.args])
            printed[id(node)] = (text[:width] + "..." if width and len(text) > width else text, binding)
            for arg in node.args:  # a long sum would otherwise keep every partial text
                if last_use[id(arg)] is node:
                    printed.pop(id(arg), None)
    return printed[id(root)][0]


def literal_text(value: Any) -> str:
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)[: 2 if value.step is None else 3]
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if isinstance(value, str):
        return '"' + re.sub(r'([\\"])', r"\\\1", value) + '"'
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(literal_text, value))}]"
    return "..." if value is ... else str(value)


def _within(part: Printed, binding: int) -> str:
    return part[0] if part[1] >= binding else f"({part[0]})"


def _call(call: Call, parts: list[Printed]) -> Printed:
    name, texts = call.function.name, [text for text, _ in parts]
    if name == "+":
        right = _within(parts[1], _PRODUCT)
        negated = (
            getattr(getattr(call.operands[1], "function", None), "name", "") == "-()" and right[0] == "-"
        )
        return (f"{texts[0]} - {right[1:]}" if negated else f"{texts[0]} + {right}"), _SUM
    if name in TESTS:
        return f"({texts[0]} {name} {texts[1]})", _ATOM
    if name in _INFIX:
        return f"{_within(parts[0], _PRODUCT)}{name}{_within(parts[1], _UNARY)}", _PRODUCT
    if name == "-()":
        return f"-{_within(parts[0], _PRODUCT)}", min(max(parts[0][1], _PRODUCT), _UNARY)
    if name in ("power", "square"):
        return f"{_within(parts[0], _ATOM)}^{_within(parts[1], _UNARY) if parts[1:] else 2}", _POWER
    if name == ".T":
        return f"{_within(parts[0], _ATOM)}.T", _ATOM
    if name == "[:]":
        return f"{_within(parts[0], _ATOM)}[{texts[1]}]", _ATOM
    if name in ("(,)", "[,]"):
        return ("[{}]" if name == "[,]" else "{}").format(", ".join(texts)), _ATOM
    count = len(call.operands)
    keywords = [f"{key}={text}" for key, text in zip(call.settings, texts[count:], strict=True)]
    return f"{call.function.spelled or name}({', '.join(texts[:count] + keywords)})", _ATOM
