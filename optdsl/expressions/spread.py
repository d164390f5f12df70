"""Values that stay on the shards, and the functions of all the rows that are computed from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np

from optdsl import sessions
from optdsl.arrays import Array, Shape
from optdsl.data.sharded import joined
from optdsl.expressions.dimensions import axis_groups, rebuilt
from optdsl.expressions.function import Learning
from optdsl.expressions.graph import Call, Data, Expression, Literal, Parameter, Variable, shape_of, walk
from optdsl.expressions.indexing import Index, Key
from optdsl.expressions.prediction import Learned
from optdsl.expressions.shipping import Fixed, Program, Rows, Unsplittable, picked_rows, with_rows
from optdsl.expressions.values import Deferred, Values
from optdsl.operators import Matrix, join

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


class Spread(Deferred):
    """A node restated for the shards. Its rows run along `axis`; with None, each has a part of a total."""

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

    def __array__(self, *unused: Any, **also_unused: Any) -> Array:
        """For a column that is asked for whole, as labels are to make folds."""
        if len(self.shape) > 1 and self.shape[1:] != (1,):
            raise Unsplittable(f"{self.node.words()} would have to leave its shards", span=self.node.span)
        return np.asarray(self.gathered())

    def picked(self, index: Array) -> Spread:
        """The rows at the ascending `index`, which stay on their shards."""
        edges, made = Program([self]).edges, dict[int, Spread]()

        def pick(spread: Spread) -> Spread:
            if id(node := spread.node) not in made:
                shape, operands = (
                    with_rows(node.shape, spread.axis, len(index)),
                    [*map(pick, spread.operands)],
                )
                if isinstance(node, Rows):
                    new: Any = copy(node)
                    new.shape, new.source = shape, picked_rows(node, spread.axis or 0, edges, index)
                else:
                    new = rebuilt(node, {key: own.node for key, own in made.items()}, shape)  # type: ignore[arg-type]
                made[id(node)] = Spread(new, spread.axis, operands)
            return made[id(node)]

        return pick(self)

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
        if call.function is Index and self.axis == 0 and len(given) == 1 and len(call.args[1].args) == 1:
            (index,) = values.stored(call.args[1])
            is_list = id(call.args[0]) in given and np.ndim(index) == 1 and index.dtype.kind in "iu"
            if is_list and len(index) and index[0] >= 0 and np.all(index[:-1] <= index[1:]):
                return self.picked(index)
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

    def __new__(cls, items: Any, spread: Spread) -> _SpreadKey:
        key = super().__new__(cls, items)
        key.after = spread.after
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
        applied = Call(Learned, (operand.node,), {"instance": Literal(learned)}, call.shape)
        applied.span = call.span
        return Spread(applied, 0, [operand])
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
        made[id(node)] = rebuilt(node, made) if is_kept(node) else Fixed(node, values.stored(node))  # type: ignore[arg-type]
    return made[id(root)]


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
