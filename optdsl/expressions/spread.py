"""Values that stay on the shards, and the functions of all the rows that are computed from them."""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from optdsl import sessions
from optdsl.arrays import Array, Shape
from optdsl.data import Table, as_data
from optdsl.data.sharded import Sharded, bytes_of, joined
from optdsl.errors import UnsupportedError
from optdsl.expressions.dimensions import axis_groups, rebuilt
from optdsl.expressions.function import Learning
from optdsl.expressions.graph import Call, Data, Expression, Literal, Parameter, Variable, shape_of, walk
from optdsl.expressions.indexing import Index, Key
from optdsl.expressions.prediction import Learned, stand_in
from optdsl.expressions.values import Deferred, Values, conformed
from optdsl.operators import Matrix, Operator, join
from optdsl.sessions import Job, Piece

ADDITIVE = ("sum", "sumsq", "l1", "@")
# How the shards' results make the whole one. The second argument is each shard's share of the rows.
_COMBINED: dict[str, Callable[[list[Any], Array], Any]] = {
    **dict.fromkeys(ADDITIVE, lambda parts, _: reduce(getattr(type(parts[0]), "plus", add), parts)),
    **dict.fromkeys(("max(x)", "linf"), lambda parts, _: reduce(np.maximum, parts)),
    "min(x)": lambda parts, _: reduce(np.minimum, parts),
    "mean": lambda parts, shares: sum(share * part for share, part in zip(shares, parts, strict=True)),
    "l2": lambda parts, _: reduce(np.hypot, parts),
    "logsumexp": lambda parts, _: reduce(np.logaddexp, parts),
}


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


class Spread(Deferred):
    """A node restated for the shards. Its rows run along `axis`; with None, each shard has a part of a whole."""

    def __init__(self, node: Expression, axis: int | None, operands: Sequence[Spread] = ()) -> None:
        self.node, self.axis, self.shape, self.operands = node, axis, node.shape, operands

    @staticmethod
    def of(like: Expression, source: Any, axis: int = 0) -> Spread:
        return Spread(Rows(like, source), axis)

    def __str__(self) -> str:
        return f"{' × '.join(f'{n:,}' for n in self.shape)}, in {len(Program([self]).edges) - 1:,} shards"

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        return self._of_first_shard()[1]

    def _of_first_shard(self) -> tuple[Shape, Any]:
        job = Program([self]).job()
        with sessions.current() as session:
            return session.map(job._replace(pieces=job.pieces[:1]), _outline)[0]

    def _on_shards(self, function: Callable[[Any], Any] | None = None) -> list[Any]:
        with sessions.current() as session:
            return session.map(Program([self]).job(), _evaluated, function)

    def gathered(self) -> Any:
        parts = self._on_shards()
        return join(parts, self.axis or 0) if isinstance(parts[0], Matrix) else joined(parts, self.axis or 0)

    def learned_by(self, function: Learning) -> Any:
        return function.merged(self._on_shards(type(function).summary))

    def shape_after(self, call: Call, values: Values) -> Shape:
        """Of a function of each row whose shape depends on the data, such as `drop`."""
        given = {id(arg): value for arg in sources(call) if isinstance(value := values.stored(arg), Spread)}
        if issubclass(call.function, Learning):
            if id(call.operands[0]) not in given:
                return shape_of(self.after(call, values))
            applied = follow(call, given, values)
        else:
            applied = Spread(_restated(call, given, values), None, list(given.values()))
        shape = applied._of_first_shard()[0]
        return (self.shape[0], *shape[1:]) if shape else ()

    def after(self, call: Call, values: Values) -> Any:
        if call.function is Key:
            items = [values.stored(item) for item in call.args]
            blanks = (np.broadcast_to(0, item.shape) if isinstance(item, Spread) else item for item in items)
            return _SpreadKey(Key().value(*blanks), self)
        given = {id(arg): value for arg in sources(call) if isinstance(value := values.stored(arg), Spread)}
        if issubclass(call.function, Learning) and id(call.operands[0]) not in given:
            return values.function(call).value(values.stored(call.operands[0]))
        try:
            result = follow(call, given, values)
            if result.axis is not None:
                return result
            if call.function.name not in _COMBINED:
                raise _ties_rows(call)
        except Unsplittable:
            if not can_gather(list(given.values())):
                raise
            joins = [(arg, given[id(arg)].gathered()) for arg in sources(call) if id(arg) in given]
            return values.varied(joins).applied(call)
        edges = Program([result]).edges
        return _COMBINED[call.function.name](result._on_shards(), np.diff(edges) / edges[-1])


class _SpreadKey(tuple, Deferred):
    """An index with sharded items. Blanks of their shapes stand for them."""

    spread: Spread

    def __new__(cls, items: Any, spread: Spread) -> _SpreadKey:
        key = super().__new__(cls, items)
        key.spread, key.after = spread, spread.after  # type: ignore[method-assign]
        return key


def can_gather(spreads: Sequence[Spread]) -> bool:
    """Whether the rows are this process's to read, and fit in its memory."""
    with sessions.current() as session:
        return not session.is_remote and not any(session.streams(Program([s]).job()) for s in spreads)


def sources(call: Call) -> list[Expression]:
    """The arguments, with the items of an index in place of their tuple."""
    return [call.args[0], *call.args[1].args] if call.function is Index else list(call.args)


def _ties_rows(call: Call) -> Unsplittable:
    return Unsplittable(f"{call.words()} ties the rows of different shards together", span=call.span)


def follow(call: Call, given: dict[int, Spread], values: Values) -> Spread:
    """`call` on the shards, given those of its `sources` that have rows."""
    if issubclass(call.function, Learning):
        learned, operand = copy(values.function(call)), given[id(call.operands[0])]
        if operand.axis:
            raise _ties_rows(call)
        learned.like = None
        node = Call(Learned, (operand.node,), {"instance": Literal(learned)}, call.shape)
        node.span = call.span
        return Spread(node, 0, [operand])
    given, axes = dict(given), set[int | None]()
    groups = list(axis_groups(call))
    for key, spread in list(given.items()):
        linked = [
            a for group in groups if any((id(n), k) == (key, spread.axis) for n, k in group) for a in group
        ]
        axes |= {axis for node, axis in linked if node is call} or {None}
        for node, axis in linked:
            if node is call or node.shape[axis] != spread.shape[spread.axis or 0]:
                continue
            if id(node) in given:
                if given[id(node)].axis != axis:
                    raise _ties_rows(call)
            elif node.is_constant or node in values:
                given[id(node)] = Spread.of(node, values.stored(node), axis)
            else:
                raise Unsplittable(f"{node.words()} has an unknown for each row", span=node.span or call.span)
    if len(axes) > 1:
        raise _ties_rows(call)
    return Spread(_restated(call, given, values), axes.pop(), list(given.values()))


def _restated(root: Call, given: dict[int, Spread], values: Values) -> Expression:
    """The call, free of the model's graph: constants are replaced by their values."""
    made = {key: spread.node for key, spread in given.items()}

    def is_kept(node: Expression) -> bool:
        is_key = isinstance(node, Call) and node.function is Key
        return id(node) not in made and (node is root or is_key or not (node.is_constant or node in values))

    for node in walk([root], is_kept):
        if id(node) in made or isinstance(node, Literal) or isinstance(node, Variable) and is_kept(node):
            continue
        made[id(node)] = rebuilt(node, made) if is_kept(node) else _Fixed(node, values.stored(node))  # type: ignore[arg-type]
    return made[id(root)]


class _Fixed(Data):
    def __init__(self, like: Expression, value: Any) -> None:
        vars(self).update(vars(stand_in(like)), value=value, psd=getattr(like, "psd", False))


class Local(NamedTuple):
    """A program's formulas on one shard."""

    roots: list[Expression]
    values: Values


class Program:
    """Formulas with what each shard needs to evaluate them, and nothing else of the model."""

    def __init__(self, spreads: Sequence[Spread], shards: int = 1) -> None:
        """`shards` is how many to make where no data is split already."""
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
        """With `build`, which wraps `localize`, the shards keep what it makes for as long as it stays the same."""
        pieces = list(zip(*(_cut(node, axis, self.edges) for node, axis in self._leaves), strict=True))
        if build is None:
            return Job(None, self.localize, pieces)
        return Job(_digest((build, [[piece.key for piece in own] for own in pieces])), build, pieces)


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
    given, pending, height = [], iter(rows), 0
    for node, axis in steps:
        if isinstance(node, _Slot):
            made[id(node)] = own = copy(node)
            value = as_data(next(pending)) if node.is_raw else next(pending)
            height = shape_of(value)[axis or 0]
            own.stored_shape, own.shape = shape_of(value), _with_rows(node.shape, axis, height)
            given.append((own, conformed(own, value) if node.is_raw else value))
        elif isinstance(node, _Fixed):
            given.append((node, vars(node)["value"]))
        elif isinstance(node, Call):
            made[id(node)] = rebuilt(node, made, _with_rows(node.shape, axis, height))
    return Local([made[id(root)] for root in roots], Values(given))


def _with_rows(shape: Shape, axis: int | None, height: int) -> Shape:
    return shape if axis is None else (*shape[:axis], height, *shape[axis + 1 :])


def _evaluated(shard: Any, function: Callable[[Any], Any] | None) -> Any:
    (root,), values = shard.state
    return function(values.stored(root)) if function else values.stored(root)


def _outline(shard: Any) -> tuple[Shape, tuple[str, ...] | None]:
    (root,), values = shard.state
    value = values.applied(root) if isinstance(root, Call) else values.stored(root)
    return shape_of(value), getattr(value, "names", None)


def gathered(nodes: Sequence[Expression], values: Values) -> Values:
    """The same reading with all the sharded data joined in this process."""
    changes = [(n, values.stored(n).gathered()) for n in nodes if isinstance(n, Data) and n.is_sharded]
    params = [(node, values.stored(node)) for node in nodes if isinstance(node, Parameter)]
    return values.varied([*changes, *(pair for pair in params if not isinstance(pair[1], Spread))])
