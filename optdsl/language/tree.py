"""The syntax tree, and the callbacks that make it as the parser reduces each rule."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from optdsl.errors import ParseError

MAX_NESTING = 200

Token = Any  # Lark's: a string that knows its type and place


class Node(NamedTuple):
    """An expression. `kind` is the grammar's name for it; `chain` holds operators of one precedence."""

    kind: str
    start: int
    stop: int
    value: Any = None
    children: tuple[Node, ...] = ()
    depth: int = 1
    size: int = 1

    def walk(self) -> Iterator[Node]:
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children))


class Declaration(NamedTuple):
    """One name of a data, param, var or let statement."""

    keyword: str
    name: Node
    shape: tuple[Node, ...] | None
    traits: tuple[Node, ...]
    default: Node | None


class Objective(NamedTuple):
    sense: Node
    formula: Node


class Requirement(NamedTuple):
    """A constraint as written: a comparison, a chain of them, or a family of either."""

    label: Node | None
    formula: Node


class Source(NamedTuple):
    declarations: tuple[tuple[Declaration, ...], ...]  # one tuple a statement
    objective: Objective
    requirements: tuple[Requirement, ...]


def leaf(kind: str, token: Token, value: Any) -> Node:
    return Node(kind, token.start_pos, token.end_pos, value)


def _word(token: Token) -> Node:
    return leaf("name", token, str(token))


def _branch(kind: str, start: int, stop: int, value: Any, children: Sequence[Node]) -> Node:
    depth = 1 + max((child.depth for child in children), default=0)
    if depth > MAX_NESTING:
        raise ParseError(
            f"the expression nests past the limit of {MAX_NESTING} levels", "name parts with let"
        )
    return Node(kind, start, stop, value, tuple(children), depth, 1 + sum(child.size for child in children))


def _infix(kind: str, parts: list[Any]) -> Node:
    symbols = tuple(leaf("symbol", token, "^" if token == "**" else str(token)) for token in parts[1::2])
    return _branch(kind, parts[0].start, parts[-1].stop, symbols, parts[::2])


class TreeBuilder:
    """One method a rule of the grammar."""

    def start(self, parts: Any) -> Any:
        return parts

    values = arguments = keys = constraints = start

    def declaration(self, parts: Any) -> Any:
        return tuple(Declaration(str(parts[0]), *item) for item in parts[1:])

    def item(self, parts: Any) -> Any:
        return _word(parts[0]), *parts[1:]

    def shape(self, parts: Any) -> Any:
        return tuple(parts[0])

    def traits(self, parts: Any) -> Any:
        return tuple(map(_word, parts))

    def objective(self, parts: Any) -> Objective:
        return Objective(_word(parts[0]), parts[1])

    def subject_to(self, parts: Any) -> Any:
        return [_word(parts[0]), *(parts[1] if parts[1:] else ())]

    def constraint(self, parts: Any) -> Requirement:
        return Requirement(parts[0] and _word(parts[0]), parts[1])

    def family(self, parts: Any) -> Node:
        return _branch("family", parts[0].start, parts[-1].stop, None, parts)

    def loop(self, parts: Any) -> Node:
        children = [part for part in parts[2:] if part]
        return _branch("loop", parts[0].start_pos, children[-1].stop, str(parts[1]), children)

    def value(self, parts: Any) -> Node:
        return _infix("comparison", parts)

    def sum(self, parts: Any) -> Node:
        return _infix("chain", parts)

    product = power = sum

    def signed(self, parts: Any) -> Node:
        return _branch("signed", parts[0].start_pos, parts[1].stop, str(parts[0]), parts[1:])

    def number(self, parts: Any) -> Node:
        text = str(parts[0])
        is_whole = text.replace("_", "").isdigit() and len(text) < 19
        return leaf("literal", parts[0], (complex if text[-1] == "j" else int if is_whole else float)(text))

    def string(self, parts: Any) -> Node:
        # Any other backslash stands for itself, as in a Windows path.
        return leaf("literal", parts[0], re.sub(r"""\\([\\"'])""", r"\1", parts[0][1:-1]))

    def ellipsis(self, parts: Any) -> Node:
        return leaf("literal", parts[0], ...)

    def name(self, parts: Any) -> Node:
        return _word(parts[0])

    def call(self, parts: Any) -> Node:
        return _branch("call", parts[0].start_pos, parts[-1].end_pos, _word(parts[0]), parts[2] or ())

    def keyword(self, parts: Any) -> Node:
        return _branch("keyword", parts[0].start_pos, parts[1].stop, str(parts[0]), parts[1:])

    def index(self, parts: Any) -> Node:
        return _branch("index", parts[0].start, parts[-1].end_pos, None, [parts[0], *parts[2]])

    def slice(self, parts: Any) -> Node:
        colon = parts[1]
        bounds = [bound or leaf("literal", colon, None) for bound in (parts[0], parts[2], parts[-1])]
        return _branch("slice", bounds[0].start, max(bound.stop for bound in bounds), None, bounds)

    def attribute(self, parts: Any) -> Node:
        return _branch("attribute", parts[0].start, parts[1].end_pos, str(parts[1]), parts[:1])

    def group(self, parts: Any) -> Node:
        opening, items, closing = parts
        if len(items) > 1 or items[0].kind == "family":
            return self.list(parts)
        return items[0]._replace(start=opening.start_pos, stop=closing.end_pos)

    def list(self, parts: Any) -> Node:
        return _branch("list", parts[0].start_pos, parts[-1].end_pos, None, parts[1] or ())
