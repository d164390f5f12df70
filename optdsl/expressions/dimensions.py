"""Which axes of which nodes run over the same things, such as the rows of a data set."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from optdsl.expressions.function import Learning
from optdsl.expressions.graph import Call, Constraint, Expression, Literal, Parameter, walk
from optdsl.expressions.indexing import Index
from optdsl.expressions.labels import Axis, aligned_axes, is_literal, linked_axes

# How the result of a function that takes all rows together grows with their number, as a power.
GROWTH = {
    **dict.fromkeys(("sum", "sumsq", "l1", "@", "cox", "quad_over_lin"), 1.0),
    **dict.fromkeys(("l2", "nuclear", "spectral"), 0.5),
    **dict.fromkeys(("mean", "max(x)", "min(x)", "linf", "logsumexp"), 0.0),
}
_ALIGNED = {"==", "!=", "<=", ">=", "<", ">", "cox", "real", "imag", "conj"}

Key = tuple[int, int]


class Dimensions:
    """Sets of axes that meet in products, sums and indexing. A param's own formula is left out."""

    def __init__(self, roots: Iterable[Expression], constraints: Iterable[Constraint] = ()) -> None:
        pairs = [(rule.left, rule.right) for rule in constraints]
        roots = [*roots, *(side for pair in pairs for side in pair)]
        self.nodes = list(walk(roots, lambda node: not isinstance(node, Parameter)))
        self._parent: dict[Key, Key] = {}
        groups = [group for node in self.nodes if isinstance(node, Call) for group in axis_groups(node)]
        for (first, axis), *others in [*groups, *(group for pair in pairs for group in aligned_axes(*pair))]:
            for other, its_axis in others:
                if other.shape[its_axis] == first.shape[axis]:
                    self._parent[self.of(other, its_axis)] = self.of(first, axis)

    def of(self, node: Expression, axis: int) -> Key:
        """Equal for the axes of one dimension."""
        key, parent = (id(node), axis), self._parent
        while (above := parent.get(key, key)) != key:
            parent[key], key = parent.get(above, above), above
        return key

    def members(self) -> dict[Key, list[Axis]]:
        found: dict[Key, list[Axis]] = {}
        for node in self.nodes:
            for axis in range(node.ndim):
                found.setdefault(self.of(node, axis), []).append((node, axis))
        return found


def axis_groups(call: Call) -> Iterator[list[Axis]]:
    if not call.operands or not any(arg.ndim for arg in call.args):
        return
    name, first = call.function.name, call.operands[0]
    if call.function is Index:
        yield from _through_index(call)
    elif name in _ALIGNED:
        yield from aligned_axes(call, *call.args)
    elif name == "rbf":
        yield [(first, 0), (call, 0), *[(call, 1)] * (call.shape[0] == call.shape[1])]
    elif name == "drop" or name == "hstack(a, b)" and call.ndim == 2:
        yield [(node, 0) for node in (call, *call.operands) if node.ndim]
    elif issubclass(call.function, Learning) and name != "standardize":
        yield [(call, 0), (first, 0)]
    else:
        yield from linked_axes(call)


def _through_index(call: Call) -> Iterator[list[Axis]]:
    operand, items = call.operands[0], list(call.args[1].args)
    if any(isinstance(getattr(item, "value", None), str) for item in items if isinstance(item, Literal)):
        yield [(operand, 0), (call, 0)]
        return
    whole = [Literal(slice(None))] * (operand.ndim - sum(not _is_filler(item) for item in items))
    at = next((k for k, item in enumerate(items) if is_literal(item, ...)), len(items))
    source, target, picked = 0, 0, None
    for item in [*items[:at], *whole, *items[at + 1 :]]:
        if item.ndim > 1 or target > call.ndim:
            return
        is_slice = isinstance(item, Literal) and isinstance(item.value, slice)
        if item.ndim:  # index arrays run together, along one axis of the result
            picked, target = (target, target + 1) if picked is None else (picked, target)
            yield [(call, picked), (item, 0)]
        elif is_slice and item.value == slice(None) and target < call.ndim:  # type: ignore[attr-defined]
            yield [(operand, source), (call, target)]
        source, target = source + (not is_literal(item, None)), target + (is_slice or is_literal(item, None))


def _is_filler(item: Expression) -> bool:
    return is_literal(item, None) or is_literal(item, ...)


def dependents(nodes: Iterable[Expression], sources: Iterable[Expression]) -> set[int]:
    """The ids of `sources` and of the nodes, listed arguments first, that depend on one."""
    found = set(map(id, sources))
    for node in nodes:
        if not found.isdisjoint(map(id, node.args)):
            found.add(id(node))
    return found


def rebuilt(call: Call, made: dict[int, Expression], shape: tuple[int, ...] | None = None) -> Call:
    """The call on the arguments that `made` holds in place of its own."""
    operands = tuple(made.get(id(operand), operand) for operand in call.operands)
    settings = {name: made.get(id(setting), setting) for name, setting in call.settings.items()}
    new = Call(call.function, operands, settings, call.shape if shape is None else shape)
    new.span = call.span
    return new
