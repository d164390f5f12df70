"""Formulas as the shards get them: with their own rows, the values of their constants, and no more."""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.data import Table, as_data
from optdsl.data.sharded import Sharded, bytes_of
from optdsl.errors import UnsupportedError
from optdsl.expressions.dimensions import rebuilt
from optdsl.expressions.graph import Call, Data, Expression, Literal, shape_of, walk
from optdsl.expressions.indexing import Index
from optdsl.expressions.prediction import stand_in
from optdsl.expressions.values import Values, conformed
from optdsl.operators import Matrix, Operator
from optdsl.sessions import Job, Piece


class Unsplittable(UnsupportedError):
    """The model cannot be worked out shard by shard."""

    def __init__(self, cause: str, hint: str | None = None, span: Any = None) -> None:
        usual = (
            "over shards, the rows may meet the variables only in sums or means over rows in the objective"
        )
        super().__init__(cause, hint or usual, span)


class Rows(Expression):
    """A leaf of a formula for the shards. Its source is Sharded, or an array that is cut to match."""

    def __init__(self, like: Expression, source: Any) -> None:
        self.shape, self.is_complex, self.span = like.shape, like.is_complex, like.span
        self.name, self.source = like.words(), source


class Fixed(Data):
    def __init__(self, like: Expression, value: Any) -> None:
        vars(self).update(vars(stand_in(like)), value=value, psd=getattr(like, "psd", False))


class Local(NamedTuple):
    """A program's formulas on one shard."""

    roots: list[Expression]
    values: Values


class Program:
    """Formulas with what each shard needs to evaluate them, and nothing else of the model."""

    def __init__(self, spreads: Sequence[Any], shards: int = 1) -> None:
        """Of some Spreads. `shards` is how many to make where no data is split already."""
        axes, pending = {}, list(spreads)
        while pending:
            if id((spread := pending.pop()).node) not in axes:
                axes[id(spread.node)] = spread.axis
                pending += spread.operands
        nodes = list(walk(spread.node for spread in spreads))
        self._leaves = [(node, axes[id(node)] or 0) for node in nodes if isinstance(node, Rows)]
        made: dict[int, Expression] = {id(node): _Slot(node) for node, _ in self._leaves}
        for node in nodes:
            if isinstance(node, Call):
                made[id(node)] = rebuilt(node, made)
        steps = [(made.get(id(node), node), axes.get(id(node))) for node in nodes]
        self.localize = partial(_localized, steps, [made[id(spread.node)] for spread in spreads])
        heights = {node.shape[axis]: node for node, axis in self._leaves}
        if len(heights) > 1:
            names = " and ".join(node.name for node in heights.values())
            raise Unsplittable(f"{names} have different numbers of rows", "shard one data set only")
        split = [node.source for node, _ in self._leaves if isinstance(node.source, Sharded)]
        even = np.unique(np.linspace(0, max(heights), shards + 1).astype(int)).tolist()
        self.edges = max(split, key=lambda s: (bool(s.files), np.prod(s.shape))).edges if split else even

    def job(self, build: Callable[[list[Any]], Any] | None = None) -> Job:
        """With `build`, which wraps `localize`, the shards keep what it makes while it stays the same."""
        pieces = list(zip(*(_cut(node, axis, self.edges) for node, axis in self._leaves), strict=True))
        if build is None:
            return Job(None, self.localize, pieces)
        return Job(
            _digest((build, [[(piece.key, piece.pick) for piece in own] for own in pieces])), build, pieces
        )


class _Slot(Data):
    def __init__(self, rows: Rows) -> None:
        vars(self).update(vars(stand_in(Literal(0))), name=rows.name, span=rows.span)
        self.shape, self.is_complex = rows.shape, rows.is_complex
        self.is_raw = isinstance(rows.source, Sharded)


def _cut(rows: Rows, axis: int, edges: Sequence[int]) -> list[Piece]:
    value = rows.source
    if isinstance(value, Sharded):
        return value.cut(edges)
    if isinstance(value, Operator) and not isinstance(value, Matrix):
        raise Unsplittable(f"{rows.name} is an operator, with no stored rows to split", span=rows.span)
    pieces = []
    for part in map(slice, edges, edges[1:]):
        if isinstance(value, Table | Matrix):
            own = value.T.rows(part).T if axis else value.rows(part)  # type: ignore[union-attr]
        else:
            own = value[(slice(None),) * axis + (part,)]
        pieces.append(Piece((_Identity(value), axis, part.start, part.stop), "", bytes_of(own), own))
    return pieces


def picked_rows(rows: Rows, axis: int, edges: Sequence[int], index: Array) -> Any:
    if not isinstance(rows.source, Sharded):
        return Index((*[slice(None)] * axis, index)).value(rows.source)
    cuts = np.searchsorted(index, edges)
    pieces = [
        piece._replace(pick=partial(_rows_of, piece.pick, index[a:b] - start))
        for piece, start, a, b in zip(rows.source.cut(edges), edges, cuts, cuts[1:], strict=False)
        if a < b
    ]
    shape = (len(index), *rows.source.shape[1:])
    return Sharded(shape, rows.source.dtype, tuple(np.unique(cuts).tolist()), pieces, rows.source.names)


def _rows_of(pick: Any, index: Array, contents: Any) -> Any:
    value = as_data(pick(contents) if pick else contents)
    return value.rows(index) if isinstance(value, Table) else value[index]


class _Identity(int):
    """An array's id, which holds the array lest another take that id."""

    def __new__(cls, value: Any) -> _Identity:
        identity = super().__new__(cls, id(value))
        vars(identity)["value"] = value
        return identity

    def __reduce__(self) -> Any:
        return int, (int(self),)


def _digest(thing: Any) -> bytes:
    pickler = _Hashing(stream := io.BytesIO())
    pickler.dump(thing)
    return hashlib.sha256(stream.getbuffer()).digest()


class _Hashing(pickle.Pickler):
    def persistent_id(self, thing: Any) -> int | None:
        """A user's own atom may be a class that no import finds."""
        return id(thing) if isinstance(thing, type) else None


def _localized(steps: list[tuple[Expression, int | None]], roots: list[Expression], rows: list[Any]) -> Local:
    made: dict[int, Expression] = {}
    given: list[tuple[Expression, Any]] = []
    pending, height = iter(rows), 0
    for node, axis in steps:
        if isinstance(node, _Slot):
            made[id(node)] = own = copy(node)
            value = as_data(next(pending)) if node.is_raw else next(pending)
            height = shape_of(value)[axis or 0]
            own.stored_shape, own.shape = shape_of(value), with_rows(node.shape, axis, height)
            given.append((own, conformed(own, value) if node.is_raw else value))
        elif isinstance(node, Fixed):
            given.append((node, vars(node)["value"]))
        elif isinstance(node, Call):
            made[id(node)] = rebuilt(node, made, with_rows(node.shape, axis, height))
    return Local([made[id(root)] for root in roots], Values(given))


def with_rows(shape: Shape, axis: int | None, height: int) -> Shape:
    return shape if axis is None else (*shape[:axis], height, *shape[axis + 1 :])
