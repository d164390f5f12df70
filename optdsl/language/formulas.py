"""Turns the syntax of a formula into the graph."""

from __future__ import annotations

import cmath
import inspect
import operator
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np

from optdsl.errors import ModelError, ParseError, Span, did_you_mean, located
from optdsl.expressions import (
    FUNCTIONS,
    Constraint,
    Expression,
    Literal,
    Parameter,
    Values,
    as_expression,
    walk,
)
from optdsl.expressions.values import whole_numbers, with_numbers
from optdsl.language.tree import Node

MAX_MEMBERS = 100_000  # of one family, times those of the families around it
MAX_UNROLLED = 2_000_000  # names, numbers and operations, over all families

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": lambda base, exponent: base**exponent if abs(exponent) < 64 else float(base) ** exponent,
}
_KNOWN_ELSEWHERE = {
    "sum_squares": "sumsq",
    "norm1": "l1",
    "norm2": "l2",
    "norm_inf": "linf",
    "arctan": "atan",
    "ln": "log",
    "maximum": "max",
    "minimum": "min",
    "log_sum_exp": "logsumexp",
    "log_det": "logdet",
    "softplus": "logistic",
    "expit": "sigmoid",
    "dot": "a@b",
    "multiply": "a*b",
    "transpose": "A.T",
    "concatenate": "hstack",
    **dict.fromkeys(("len", "size", "shape"), "a size that a declaration names, as in data A[m, n]"),
}


class Formulas:
    """A subclass says what names mean, and what `load` gives."""

    def __init__(self, text: str, file: str) -> None:
        self.text, self.file = text, file
        self.loop_values: dict[str, Expression] = {}
        self.borrowed: set[int] = set()  # the caller's own expressions, which take no span
        self._repeats, self._unrolled = 1, 0
        self._streams = count()

    def named(self, node: Node) -> Expression:
        raise NotImplementedError

    def is_name(self, name: str) -> bool:
        raise NotImplementedError

    def loaded(self, call: Node, member: str | None = None) -> Expression:
        raise NotImplementedError

    def meet(self, operands: Any) -> None:
        """Sees the operands of every operation before it is built."""

    def span(self, node: Node) -> Span:
        return Span(self.text, self.file, node.start, node.stop)

    def calls(self, node: Node, function: str) -> bool:
        return node.kind == "call" and node.value.value == function and not self.is_name(function)

    def formula(self, node: Node) -> Expression:
        return _BY_KIND[node.kind](self, node)

    def apply(self, span: Span, build: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Build one operation, and give its place to the result or to the error."""
        self.meet(arguments)
        try:
            result = build(*arguments, **keywords)
        except ModelError as error:
            error.span = error.span or span
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, MemoryError) as error:
            # NumPy's own refusal of constant arguments, such as text where numbers belong.
            cause = f"cannot compute this: {error or 'it does not fit in memory'}"
            raise ModelError(cause, "check the kind and size of each argument", span) from error
        if isinstance(result, Expression) and result.span is None and id(result) not in self.borrowed:
            result.span = span
        return result

    def constraints(self, node: Node) -> Iterator[Constraint]:
        if node.kind == "family":
            for _ in self._members(node):
                yield from self.constraints(node.children[0])
            return
        sides = [self.formula(side) for side in node.children]
        for left, symbol, right in zip(sides, node.value, sides[1:], strict=False):
            if symbol.value in ("<", ">", "!="):
                hint = "that set is not closed" if symbol.value == "!=" else f"write {symbol.value}="
                raise ParseError(f"a constraint cannot use {symbol.value}", hint, self.span(symbol))
            yield self.apply(self.span(node), Constraint.between, left, symbol.value, right)

    def _literal(self, node: Node) -> Expression:
        literal = Literal(node.value)
        literal.span = self.span(node)
        return literal

    def _name(self, node: Node) -> Expression:
        return self.loop_values[node.value] if node.value in self.loop_values else self.named(node)

    def _signed(self, node: Node) -> Expression:
        operand = self.formula(node.children[0])
        return operand if node.value == "+" else self.apply(self.span(node), _negated, operand)

    def _chain(self, node: Node) -> Expression:
        first = node.children[0]
        result = self.formula(first)
        for symbol, operand in zip(node.value, node.children[1:], strict=True):
            span = Span(self.text, self.file, first.start, operand.stop)
            result = self.apply(span, _combined, result, symbol.value, self.formula(operand))
        return result

    def _comparison(self, node: Node) -> Expression:
        """A comparison inside a formula is a mask of the data."""
        sides = [self.formula(side) for side in node.children]
        symbols = [symbol.value for symbol in node.value]
        if not all(side.is_constant for side in sides) or symbols[1:] or symbols[0] in (">>", "<<"):
            hint = "put constraints after subject to; inside a formula, one comparison of data gives a mask"
            raise ParseError("a constraint cannot stand here", hint, self.span(node))
        return self.apply(self.span(node), FUNCTIONS[symbols[0]], *sides)

    def _attribute(self, node: Node) -> Expression:
        if self.calls(node.children[0], "load") and node.value != "T":
            return self.loaded(node.children[0], node.value)
        target = self.formula(node.children[0])
        if node.value == "T":
            return self.apply(self.span(node), FUNCTIONS[".T"], target)
        try:
            return self.apply(self.span(node), FUNCTIONS["[]"], target, node.value)
        except ModelError as error:
            error.hint = _hint_for_function(node.value) if node.value in _KNOWN_ELSEWHERE else error.hint
            raise

    def _index(self, node: Node) -> Expression:
        target, *keys = node.children
        if self.calls(target, "load") and [(k.kind, type(k.value)) for k in keys] == [("literal", str)]:
            return self.loaded(target, keys[0].value)
        items = tuple(
            slice(*map(self.formula, key.children)) if key.kind == "slice" else self.formula(key)
            for key in keys
        )
        return self.apply(self.span(node), FUNCTIONS["[]"], self.formula(target), items)

    def _list(self, node: Node) -> Expression:
        return self.apply(self.span(node), as_expression, self._argument(node))

    def _argument(self, node: Node) -> Any:
        """A list stays a Python list, as a caller in Python would pass it, since its items may be uneven."""
        if node.kind == "family":
            return [self._item(node.children[0]) for _ in self._members(node)]
        if self.calls(node, "range"):
            return list(self._range(node))
        if node.kind != "list":
            return self.formula(node)
        if len(node.children) == 1 and node.children[0].kind == "family":
            return self._argument(node.children[0])
        return [self._item(child) for child in node.children]

    def _item(self, node: Node) -> Any:
        item = self._argument(node)
        return item.value if isinstance(item, Literal) else item

    def arguments(self, call: Node) -> tuple[list[Any], dict[str, Any]]:
        positional: list[Any] = []
        keywords: dict[str, Any] = {}
        for child in call.children:
            if child.kind == "keyword" and child.value not in keywords:
                keywords[child.value] = self._argument(child.children[0])
            elif keywords:
                hint = "give each argument once, with the named ones last"
                raise ParseError("this argument is out of place", hint, self.span(child))
            else:
                positional.append(self._argument(child))
        return positional, keywords

    def _call(self, node: Node) -> Expression:
        name, span = node.value.value, self.span(node)
        if name in self.loop_values or self.is_name(name):
            hint = f"write {name}*(...) to multiply or {name}[...] to index"
            hint += f"; to call the function, give your {name} another name" * (name in FUNCTIONS)
            raise ModelError(f"{name} is a value in this model, not a function", hint, self.span(node.value))
        if name == "load":
            return self.loaded(node)
        if name == "range":
            return self._list(node)
        if name not in FUNCTIONS:
            raise ModelError(f"there is no function {name}", _hint_for_function(name), self.span(node.value))
        positional, keywords = self.arguments(node)
        if name in _OVER_MEMBERS and not keywords and [child.kind for child in node.children] == ["family"]:
            return self.apply(span, _OVER_MEMBERS[name], positional[0])
        if name == "randn":  # numbered within the text, so that every build draws the same numbers
            keywords.setdefault("stream", next(self._streams))
        function = FUNCTIONS[name]
        if inspect.isfunction(function):
            with located(span):
                _check_call(name, function, positional, keywords)
        return self.apply(span, function, *positional, **keywords)

    def _range(self, node: Node) -> range:
        with located(self.span(node)):
            bounds = [whole_numbers(self.formula(child), "a bound of range") for child in node.children]
            if not 1 <= len(bounds) <= 3 or any(type(b) is not int for b in bounds) or bounds[2:] == [0]:
                raise ModelError("range takes one to three whole numbers", "write range(start, stop, step)")
            numbers = range(*bounds)
            self._spend(len(numbers[: MAX_UNROLLED + 1]), node)
            return numbers

    def _members(self, family: Node) -> Iterator[None]:
        """Sets the loop names for each member in turn."""
        outer, repeats = self.loop_values, self._repeats
        try:
            members = [outer]
            for loop in family.children[1:]:
                members = self._looped(loop, members)
            self._repeats *= max(len(members), 1)
            self._spend(len(members) * family.children[0].size, family)
            for self.loop_values in members:  # noqa: B020
                yield
        finally:
            self.loop_values, self._repeats = outer, repeats

    def _looped(self, loop: Node, members: list[dict[str, Expression]]) -> list[dict[str, Expression]]:
        over, *conditions = loop.children
        found = []
        for member in members:
            self.loop_values = member
            if self.calls(over, "range"):
                items = self._range(over)
            else:
                items = self.apply(self.span(over), _items, self.formula(over))
            if len(items) * len(members) * self._repeats > MAX_MEMBERS:
                raise self._too_large(f"{MAX_MEMBERS:,} members", loop)
            self._spend(len(items) * loop.size, loop)
            for item in items:
                self.loop_values = {**member, loop.value: as_expression(item)}
                if all(self.apply(self.span(c), _holds, self.formula(c)) for c in conditions):
                    found.append(self.loop_values)
        return found

    def _spend(self, work: int, node: Node) -> None:
        self._unrolled += work
        if self._unrolled > MAX_UNROLLED:
            raise self._too_large(f"{MAX_UNROLLED:,} operations", node)

    def _too_large(self, limit: str, node: Node) -> ModelError:
        hint = "use whole arrays: x[1:] - x[:-1] in place of x[t + 1] - x[t] for each t"
        return ModelError(f"written out, this is past the limit of {limit}", hint, self.span(node))

    def _misplaced(self, node: Node) -> Expression:
        hint = "write a family as sum(... for k in range(K)), and name arguments only in other calls"
        raise ParseError(f"a {node.kind} cannot stand here", hint, self.span(node))


_BY_KIND: dict[str, Callable[[Formulas, Node], Expression]] = {
    "literal": Formulas._literal,
    "name": Formulas._name,
    "signed": Formulas._signed,
    "chain": Formulas._chain,
    "comparison": Formulas._comparison,
    "attribute": Formulas._attribute,
    "index": Formulas._index,
    "list": Formulas._list,
    "call": Formulas._call,
    "family": Formulas._misplaced,
    "keyword": Formulas._misplaced,
}


def _is_number(node: Expression) -> bool:
    return isinstance(node, Literal) and isinstance(node.value, int | float | complex)


def _negated(operand: Any) -> Expression:
    return Literal(-operand.value) if _is_number(operand) else -operand


def _combined(left: Any, symbol: str, right: Any) -> Expression:
    """Arithmetic on plain numbers is done at once, as Python does it before the API sees them."""
    if symbol in ("//", "%"):
        a, b = (whole_numbers(side, f"each side of {symbol}") for side in (left, right))
        if type(a) is not int or type(b) is not int or b == 0:
            raise ModelError(f"{symbol} takes two whole numbers, the second not 0", "a comment starts with #")
        return Literal(a // b if symbol == "//" else a % b)
    if symbol != "@" and _is_number(left) and _is_number(right):
        try:
            number = _ARITHMETIC[symbol](left.value, right.value)
        except (ArithmeticError, TypeError):
            number = cmath.nan
        if isinstance(number, int) and abs(number) < 2**1000:
            return Literal(number if abs(number) < 2**62 else float(number))
        if isinstance(number, float) and number == number:
            return Literal(number)
    return FUNCTIONS[symbol](left, right)


def _total(members: list[Any]) -> Expression:
    """Added in pairs, so that the graph is shallow."""
    terms = [as_expression(member) for member in members] or [Literal(0)]
    while terms[1:]:
        terms = [
            terms[k] + terms[k + 1] if terms[k + 1 : k + 2] else terms[k] for k in range(0, len(terms), 2)
        ]
    return terms[0]


def _over_members(name: str) -> Callable[[list[Any]], Expression]:
    def reduce(members: list[Any]) -> Expression:
        if not members:
            raise ModelError(f"the family is empty, so it has no {name}", "check its range")
        return _total(members) / len(members) if name == "mean" else FUNCTIONS[name](members, axis=0)

    return reduce


# These combine a family's members entry by entry. Any other function takes the members as a list.
_OVER_MEMBERS = {"sum": _total, **{name: _over_members(name) for name in ("mean", "max", "min")}}


def _items(over: Expression) -> Any:
    if not over.is_constant or not over.shape or over.shape[0] > MAX_MEMBERS:
        hint = f"write range(n), or give a list or array of data with up to {MAX_MEMBERS:,} items"
        raise ModelError(f"a family cannot run over {over.words()}", hint)
    if over.ndim > 1 or not isinstance(items := Values().stored(over), np.ndarray):
        return list(over)
    return list(over) if any(isinstance(part, Parameter) for part in walk([over])) else items.tolist()


def _holds(condition: Expression) -> bool:
    if condition.shape:
        raise ModelError("a family's condition must be one truth value", "write, for example, if i != j")
    return bool(with_numbers(Values().stored(condition)))


def _check_call(name: str, function: Any, positional: list[Any], keywords: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        usage = ", ".join(str(p.replace(annotation=p.empty)) for p in signature.parameters.values())
        raise ModelError(f"wrong arguments for {name}: {error}", f"write {name}({usage})") from None


def _hint_for_function(name: str) -> str:
    if name in _KNOWN_ELSEWHERE:
        return f"use {_KNOWN_ELSEWHERE[name]}"
    names = [known for known in (*FUNCTIONS, "load", "range") if known.isidentifier()]
    return did_you_mean(name, names) or f"the functions are {', '.join(sorted(names))}"
