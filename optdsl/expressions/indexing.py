"""Indexing, transposing and listing: the operators that only move entries."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, Shape
from optdsl.data import Table
from optdsl.errors import ModelError, ShapeError
from optdsl.expressions.function import Function, Rearranging, builder
from optdsl.expressions.graph import Call, Expression, Literal, as_expression
from optdsl.expressions.values import Values, numeric, whole_numbers, with_numbers
from optdsl.operators import Matrix, Operator, Scatter, Selection


class Moving(Rearranging):
    """A function of one array whose result's entries are the operand's. `value` defines the map."""

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        shape = call.operands[0].shape
        # One axis at a time, so that picking a few entries of a huge array makes nothing of its size.
        positions = np.zeros(call.shape, dtype=np.intp)
        for axis, coordinates in enumerate(np.indices(shape, sparse=True)):
            positions += self.value(np.broadcast_to(coordinates * math.prod(shape[axis + 1 :]), shape))
        width, index = math.prod(shape), positions.reshape(-1)
        unmoved = len(index) == width and np.array_equal(index, np.arange(width))
        return Selection(width, None if unmoved else index)


class Joining(Rearranging):
    """A function that lays its operands out in one array. `join` defines the layout."""

    arity = None

    @staticmethod
    def join(parts: list[Array]) -> Array:
        raise NotImplementedError

    @classmethod
    def shape(cls, *parts: Expression) -> Shape:
        try:
            # Entries of no bytes: the shape comes from NumPy's own rule, at no cost.
            return cls.join([np.empty(part.shape, dtype=np.dtype([])) for part in parts]).shape
        except ValueError:
            shapes = ", ".join(str(shape) for shape in dict.fromkeys(part.shape for part in parts))
            raise ShapeError(
                f"parts of shapes {shapes} cannot be joined", "their other sizes must agree"
            ) from None

    def value(self, *parts: Any) -> Array:
        return self.join([numeric(part) for part in parts])

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        if not hasattr(self, "_places"):
            owners = self.join([np.full(part.shape, k) for k, part in enumerate(call.operands)]).reshape(-1)
            ends = np.cumsum([part.size for part in call.operands])
            self._places = np.split(np.argsort(owners, kind="stable"), ends[:-1])
        return Scatter(call.size, self._places[slot])


class List(Joining):
    name = "[,]"
    join = staticmethod(np.stack)


class Transpose(Moving):
    name = ".T"
    raw = True

    @classmethod
    def call(cls, *arguments: Any, **keywords: Any) -> Expression:
        operand = as_expression(arguments[0])
        return operand if operand.ndim < 2 else super().call(operand)

    @classmethod
    def shape(cls, a: Expression) -> Shape:
        return a.shape[::-1]

    def value(self, a: Any) -> Array:
        return with_numbers(a).T


class Key(Function):
    """The comma-separated items between an index's brackets."""

    name = "(,)"
    arity = None
    raw = data_only = True

    @classmethod
    def shape(cls, *items: Expression) -> Shape:
        return ()

    def value(self, *items: Any) -> tuple[Any, ...]:
        return tuple(map(_index_item, items))


def _index_item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice | str):
        return item
    if getattr(item, "dtype", np.dtype(float)).kind in "biu":
        return item
    numbers = numeric(item)
    if np.iscomplexobj(numbers) or not np.all((numbers == np.round(numbers)) & (abs(numbers) < 2**62)):
        raise ModelError("an index must be a whole number", "map raw identifiers to 0, 1, ... with ids(...)")
    return numbers.astype(np.intp)


class Index(Moving):
    name = "[:]"
    raw = True
    key: tuple[Any, ...]

    @classmethod
    def shape(cls, target: Expression, key: Expression) -> Shape:
        items = Values().stored(key)
        if any(isinstance(item, str) for item in items):
            return super().shape(target, key=key)
        return cls(items).value(np.broadcast_to(np.empty((), dtype=np.dtype([])), target.shape)).shape

    def value(self, target: Any) -> Any:
        try:
            return self._pick(target, *self.key)
        except (IndexError, ValueError) as error:
            if isinstance(error, ModelError):
                raise
            raise ShapeError(str(error), "indices start at 0; map raw identifiers with ids(...)") from None

    def _pick(self, target: Any, first: Any, *rest: Any) -> Any:
        if isinstance(first, str) and not rest and isinstance(target, Table):
            return target.column(first)
        if any(isinstance(item, str) for item in self.key):
            raise ModelError("only a table has named columns", 'write T.name or T["name"], one at a time')
        if isinstance(target, list) and not rest and np.ndim(first) == 0:
            return target[first]
        whole_rows = (isinstance(first, slice) or np.ndim(first) == 1) and all(
            isinstance(item, slice) and item == slice(None) for item in rest
        )
        if whole_rows and isinstance(target, Table | Matrix):
            return target.rows(first)
        if sp.issparse(target) and not any(item is None for item in self.key):
            picked = target[self.key]
            return picked.toarray() if sp.issparse(picked) and picked.ndim == 1 else picked
        return (target if isinstance(target, np.ndarray) else numeric(target))[self.key]


@builder("[]")
def index(target: Any, key: Any) -> Expression:
    items = [
        _fixed(item) if isinstance(item, slice) else item
        for item in (key if isinstance(key, tuple) else [key])
    ]
    for item in map(as_expression, items):
        if not item.is_constant:
            raise ModelError(
                f"the index {item.words()} holds a variable", "indices are numbers, data or params"
            )
    return Index.call(target, Key.call(*items or [...]))


def _fixed(item: slice) -> Literal:
    bounds = [whole_numbers(bound, "a slice's bound") for bound in (item.start, item.stop, item.step)]
    if any(isinstance(bound, tuple) for bound in bounds):
        raise ModelError("a slice's bound must be a single number")
    return Literal(slice(*bounds))
