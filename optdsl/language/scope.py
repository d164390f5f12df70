"""What the names of a model mean: its declarations, the sizes that they name, and the caller's bindings."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np

from optdsl.data import Labelled
from optdsl.errors import DataError, ModelError, ParseError, ShapeError, did_you_mean, located
from optdsl.expressions import FUNCTIONS, Data, Expression, Literal, Parameter, Variable, as_expression
from optdsl.expressions.values import dimensions
from optdsl.language import slips
from optdsl.language.files import Files, one_value
from optdsl.language.formulas import Formulas
from optdsl.language.tree import Declaration, Node, Source

CONSTANTS = {"inf": math.inf, "pi": math.pi, "None": None, "True": True, "False": False}

_TRAITS = {"data": ("psd",), "param": ("psd",), "var": ("symmetric", "complex"), "let": ()}


def binding_key(name: str, bindings: Mapping[str, Any]) -> str | None:
    """The key that binds `name`. Python respells some letters in keyword arguments, such as µ."""
    if name not in bindings and not name.isascii():
        name = unicodedata.normalize("NFKC", name)
    return name if name in bindings else None


def size_names(item: Declaration) -> list[str]:
    """The names that this declaration may give to the sizes of its data."""
    sizes = item.shape if item.shape and item.keyword in ("data", "param") else ()
    return [size.value for size in sizes if size.kind == "name"]


class Scope(Formulas):
    """Declarations take effect when first needed, so their order is free."""

    def __init__(self, source: Source, text: str, file: str, bindings: Mapping[str, Any], files: Files):
        super().__init__(text, file)
        self.bindings, self.files = bindings, files
        self.values: dict[str, Expression] = {}
        self.used: set[str] = set()  # keys of `bindings`
        self.declared: dict[str, Declaration] = {}
        self._sized_by: dict[str, list[Declaration]] = {}
        self._next: dict[str, Declaration] = {}  # in the same statement
        self._underway: set[str] = set()
        self._size_origins: dict[str, str] = {}
        for statement in source.declarations:
            for item, following in zip(statement, [*statement[1:], None], strict=True):
                name = item.name.value
                if name in self.declared:
                    cause = f"{name} is already declared on line {self.span(self.declared[name].name).line}"
                    raise ModelError(cause, "give each value its own name", self.span(item.name))
                self.declared[name] = item
                if following:
                    self._next[name] = following
                for size in size_names(item):
                    self._sized_by.setdefault(size, []).append(item)

    def is_name(self, name: str) -> bool:
        # A binding that no statement declares hides no function, since files bind arrays of any name.
        return name in self.declared or name in self._sized_by

    def named(self, node: Node) -> Expression:
        name = node.value
        if name not in self.values:
            outer, self.loop_values = self.loop_values, {}
            try:
                self._resolve(node)
            finally:
                self.loop_values = outer
        return self.values[name]

    def _resolve(self, node: Node) -> None:
        name = node.value
        if name in self.declared:
            return self._declare(self.declared[name], node)
        for item in self._sized_by.get(name, ()) if self._is_new_size(node) else ():
            if item.name.value not in self._underway and name not in self.values:
                self.named(item.name)
        if name in self.values:
            return None
        if self._is_bound(name):
            value = self._bound(node)
            is_number = id(value) not in self.borrowed and not value.shape
            self.values[name] = self._parameter(node, value) if is_number else value
        elif name in CONSTANTS:
            self.values[name] = Literal(CONSTANTS[name])
        else:
            raise ModelError(f"unknown name {name}", self._hint_for_name(name), self.span(node))
        return None

    def _hint_for_name(self, name: str) -> str:
        for owner, value in self.values.items():
            if isinstance(value, Data) and name in (value.columns or ()):
                return f'the column of {owner} is {owner}.{name}, and its name is "{name}" in quotes'
        if name in FUNCTIONS:
            return f"{name} is a function: write {name}(...)"
        known = [*self.declared, *self._sized_by, *self.bindings, *self.loop_values, *CONSTANTS]
        return did_you_mean(name, known) or "bind it to data, or declare it with param, var or let"

    def _is_bound(self, name: str) -> bool:
        return binding_key(name, self.bindings) is not None

    def _bound(self, name: Node) -> Expression:
        key = binding_key(name.value, self.bindings) or ""
        self.used.add(key)
        value = self.bindings[key]
        if isinstance(value, Expression):
            self.borrowed.add(id(value))
            return value
        is_data = name.value in self.declared and self.declared[name.value].keyword == "data"
        if isinstance(value, int | float | complex | str | np.number) and not is_data:
            if value != value:
                raise DataError(f"{name.value} is NaN", "give it a number", self.span(name))
            return self.apply(self.span(name), as_expression, value)
        return self._data(name, value)

    def _data(self, name: Node, source: Any) -> Expression:
        try:
            data = Data(source, name.value)
        except DataError as error:
            raise DataError(f"{name.value}: {error.cause}", error.hint, self.span(name)) from None
        data.span = self.span(name)
        return data

    def _parameter(self, name: Node, value: Expression) -> Parameter:
        return self.apply(self.span(name), Parameter, value, name.value)

    def loaded(self, call: Node, member: str | None = None) -> Expression:
        with located(self.span(call)):
            return self.apply(self.span(call), Data, one_value(self._contents(call), member))

    def _contents(self, call: Node) -> Any:
        positional, keywords = self.arguments(call)
        return self.apply(self.span(call), self.files.load, *positional, **keywords)

    def _declare(self, item: Declaration, use: Node) -> None:
        name = item.name.value
        if name in self._underway:
            raise ModelError(f"{name} is defined by way of itself", "use a new name", self.span(use))
        self._underway.add(name)
        try:
            traits = self._traits(item) if item.traits else set()
            if item.keyword == "var":
                value = self._variable(item, traits)
            elif item.keyword == "let":
                value = self._let(item)
            else:
                value = self._constant(item, "psd" in traits)
        except ModelError as error:
            error.span = error.span or self.span(item.name)
            raise
        self.values[name] = value

    def _traits(self, item: Declaration) -> set[str]:
        allowed = _TRAITS[item.keyword]
        for trait in item.traits:
            if trait.value in allowed:
                continue
            name, word, span = item.name.value, trait.value, self.span(trait)
            if word in slips.DISCRETE_WORDS or name in slips.DISCRETE_WORDS:
                raise ModelError(*slips.DISCRETE, span)
            hint = did_you_mean(word, allowed) or "separate names with commas"
            if item.keyword == "var" and word.lower().startswith(("nonneg", "pos", "psd")):
                hint = f"write it as a constraint: {name} {'>>' if word.lower() == 'psd' else '>='} 0"
            raise ParseError(f"{item.keyword} {name} cannot be marked {word}", hint, span)
        return {trait.value for trait in item.traits}

    def _variable(self, item: Declaration, traits: set[str]) -> Expression:
        return self.apply(
            self.span(item.name),
            Variable,
            [self._size(size) for size in item.shape or ()],
            item.name.value,
            symmetric="symmetric" in traits,
            complex="complex" in traits,
            start=item.default and self.formula(item.default),
        )

    def _size(self, node: Node) -> int:
        shape = self.apply(self.span(node), dimensions, self.formula(node))
        if len(shape) != 1:
            raise ShapeError("a size is one number", "list the sizes with commas", self.span(node))
        return shape[0]

    def _let(self, item: Declaration) -> Expression:
        if item.default is None or item.shape is not None:
            raise ParseError("let takes a name and a formula", f"write let {item.name.value} = ...")
        return self.formula(item.default)

    def _constant(self, item: Declaration, psd: bool) -> Expression:
        name = item.name.value
        is_bound = self._is_bound(name)
        value = self._bound(item.name) if is_bound else self._default(item)
        if not value.is_constant:
            raise ModelError(f"the {item.keyword} {name} depends on a variable", "use let for such a formula")
        if item.shape is not None:
            value = self._fitted(item, value, may_fill=not is_bound or item.keyword == "param")
        if psd and (value.ndim != 2 or value.shape[0] != value.shape[1]):
            raise ShapeError(f"{name} is marked psd, but its shape {value.shape} is not square")
        if id(value) in self.borrowed and isinstance(value, Parameter) and is_bound:
            return value
        if item.keyword == "param":
            value = self._parameter(item.name, value)
        if psd and id(value) not in self.borrowed:
            value.psd = True  # type: ignore[attr-defined]
        return value

    def _default(self, item: Declaration) -> Expression:
        name, default = item.name.value, item.default
        if default is None:
            return self._unstated(item)
        if self.calls(default, "load"):
            contents = self._contents(default)
            if isinstance(contents, Labelled) and any(after is item for after in self._next.values()):
                return self._data(item.name, contents.labels)
            with located(self.span(default)):
                return self._data(item.name, one_value(contents, declared=name))
        value = self.formula(default)
        if isinstance(value, Data):  # a node of its own, to carry this name and this declaration's shape
            value = copy(value)
            value.name, value.span = name, self.span(item.name)
        return value

    def _unstated(self, item: Declaration) -> Expression:
        """A name with no binding and no value of its own: the X of `data X, y = load(...)`, or a size."""
        name, following = item.name.value, self._next.get(item.name.value)
        if following and following.default and self.calls(following.default, "load"):
            contents = self._contents(following.default)
            if isinstance(contents, Labelled):
                return self._data(item.name, contents.features)
            if isinstance(contents, dict) and name in contents:
                return self._data(item.name, contents[name])
        spare = [key for key in self.bindings if key not in self.declared]
        flag = f"--set {name}=VALUE" if item.keyword == "param" else f"--data {name}=FILE"
        hint = f"bind it with {name}=... in Python or {flag}, or write {item.keyword} {name} = ..."
        if close := did_you_mean(name, spare):
            hint = f"a binding has a similar name; {close}"
        raise DataError(f"the {item.keyword} {name} has no value", hint)

    def _fitted(self, item: Declaration, value: Expression, may_fill: bool) -> Expression:
        """`value` in its declared shape. Sizes with new names take them; the others are checked."""
        name, sizes = item.name.value, item.shape or ()
        if may_fill and not value.shape and not any(map(self._is_new_size, sizes)):
            return value + Data(np.broadcast_to(0.0, dimensions([self._size(size) for size in sizes])))
        if len(sizes) == 1 and (not value.shape or value.ndim == 2 and 1 in value.shape):
            if isinstance(value, Data) and id(value) not in self.borrowed:
                value.shape = (value.size,)
            else:
                value = FUNCTIONS["reshape"](value, -1)
        if value.ndim != len(sizes):
            written = ", ".join(self.span(size).text for size in sizes)
            hint = "correct the declaration, or bind other data"
            raise ShapeError(f"{name} is declared [{written}], but has shape {value.shape}", hint)
        for axis, (size, actual) in enumerate(zip(sizes, value.shape, strict=True)):
            if self._is_new_size(size):
                self.values[size.value] = self.apply(self.span(size), Literal, actual)
                self._size_origins[size.value] = f", from {name} of shape {value.shape}"
            elif (expected := self._size(size)) != actual:
                text = self.span(size).text
                origin = "" if text.isdigit() else f" ({text}{self._size_origins.get(text, '')})"
                cause = (
                    f"{name} has shape {value.shape}, but its axis {axis} should have size {expected}{origin}"
                )
                hint = "check that the data belong together, and that no matrix is transposed"
                raise ShapeError(cause, hint, self.span(size))
        return value

    def _is_new_size(self, size: Node) -> bool:
        name = size.value
        if size.kind != "name" or name in self.values or name in self.declared:
            return False
        # A bound number is a size to check. An array of the same name, from a file, is no size at all.
        return not self._is_bound(name) or not is_scalar(
            self.bindings[binding_key(name, self.bindings) or ""]
        )


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | complex) or getattr(value, "shape", None) == ()
