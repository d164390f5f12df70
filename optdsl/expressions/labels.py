"""The names along each axis of a variable: columns' names, raw identifiers and class labels.

They start at the data, follow it through the functions that prepare it, and pass to whatever axis of a
variable it meets in a product, a sum or an index.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from optdsl.data import Table
from optdsl.data.frames import is_instance
from optdsl.expressions.graph import Call, Data, Expression, Parameter
from optdsl.expressions.indexing import Index
from optdsl.expressions.model import Model
from optdsl.expressions.values import Values

Labels = tuple[str, ...]
Axis = tuple[Expression, int]

_ENTRY_BY_ENTRY = {"+", "-()", "*", "/", "standardize"}


def axis_labels(model: Model, values: Values | None = None) -> dict[str, tuple[Labels | None, ...]]:
    """For each variable's name, the labels along each axis, or None for an axis that has none."""
    tracker = _Tracker(values or Values())
    groups = [group for rule in model.constraints for group in aligned_axes(rule.left, rule.right)]
    for _ in range(2):  # the second round passes labels from one variable to another
        for node in model.nodes:
            tracker.forward(node)
        for group in groups:
            tracker.share(group, [axis for axis in group if not axis[0].is_constant])
        for node in reversed(model.nodes):
            if isinstance(node, Call) and not node.is_constant:
                tracker.backward(node)
    return {
        variable.name: tuple(tracker.get(variable, axis) for axis in range(variable.ndim))
        for variable in model.variables
    }


def class_labels(model: Model, values: Values | None = None, encoding: str = "signs") -> dict[str, Labels]:
    """For each call of `signs`, in its user's words, the labels that became -1 and +1."""
    values = values or Values()
    return {
        node.words(): _as_labels(values.function(node).learned)
        for node in model.nodes
        if isinstance(node, Call) and node.function.name == encoding
    }


def entry_names(
    name: str, shape: tuple[int, ...], labels: tuple[Labels | None, ...], positions: Any
) -> list[str]:
    """For the entries of a variable at the flat `positions`: their labels, or else name[index]."""
    places = (
        ", ".join(
            along[k] if along else str(k)
            for along, k in zip(labels, np.unravel_index(position, shape), strict=True)
        )
        for position in positions
    )
    return [place if any(labels) else f"{name}[{place}]" if shape else name for place in places]


def _as_labels(items: Any) -> Labels:
    return tuple(
        str(int(item) if isinstance(item, float) and item.is_integer() else item)
        for item in np.asarray(items).tolist()
    )


def aligned_axes(*nodes: Expression) -> Iterator[list[Axis]]:
    """The axes that broadcasting matches."""
    for back in range(1, max(node.ndim for node in nodes) + 1):
        present = [node for node in nodes if node.ndim >= back]
        size = max(node.shape[-back] for node in present)
        yield [(node, node.ndim - back) for node in present if node.shape[-back] == size]


def linked_axes(call: Call) -> Iterator[list[Axis]]:
    """Groups of axes, of a call and its arguments, that run over the same things."""
    name, first = call.function.name, call.args[0]
    if name == "@":
        second = call.operands[1]
        yield [(first, first.ndim - 1), (second, 0)]
        if first.ndim == 2:
            yield [(first, 0), (call, 0)]
        if second.ndim == 2:
            yield [(second, 1), (call, call.ndim - 1)]
    elif name == ".T":
        yield from ([(first, axis), (call, call.ndim - 1 - axis)] for axis in range(call.ndim))
    elif name == "quad_form":
        yield [(first, 0), (call.args[1], 1)]
    elif name == "vstack(a, b)":
        yield [(node, node.ndim - 1) for node in (call, *call.operands) if node.ndim]
    elif name in _ENTRY_BY_ENTRY or hasattr(call.function, "slope"):
        yield from aligned_axes(call, *(call.operands if name == "standardize" else call.args))
    elif call.ndim and call.ndim == first.ndim - 1 and "axis" in call.settings and name != "cumsum":
        reduced = np.ravel(getattr(call.settings["axis"], "value", None) or 0)[0] % first.ndim
        yield from ([(first, axis + (axis >= reduced)), (call, axis)] for axis in range(call.ndim))


class _Tracker:
    def __init__(self, values: Values) -> None:
        self._values = values
        self._known: dict[tuple[int, int], Labels] = {}

    def get(self, node: Expression, axis: int) -> Labels | None:
        return self._known.get((id(node), axis))

    def _offer(self, node: Expression, axis: int, labels: Labels | None) -> None:
        if labels is not None and axis < node.ndim and len(labels) == node.shape[axis]:
            self._known.setdefault((id(node), axis), labels)

    def share(self, group: list[Axis], takers: list[Axis]) -> None:
        labels = next(filter(None, (self.get(*axis) for axis in group)), None)
        for axis in takers:
            self._offer(*axis, labels)

    def forward(self, node: Expression) -> None:
        if isinstance(node, Data):
            self._from_source(node)
        elif isinstance(node, Parameter):
            for axis in range(node.ndim):
                self._offer(node, axis, self.get(node.args[0], axis))
        elif isinstance(node, Call) and node.shape:
            self._from_arguments(node)

    def _from_source(self, data: Data) -> None:
        source = data.source
        if data.shape == data.stored_shape:
            self._offer(data, 1, data.columns)
        elif data.stored_shape[:1] == (1,):
            self._offer(data, 0, data.columns)
        is_pandas = is_instance(source, "pandas", "Series") or is_instance(source, "pandas", "DataFrame")
        if is_pandas and source.index.inferred_type == "string":
            self._offer(data, 0, tuple(source.index))

    def _from_arguments(self, call: Call) -> None:
        name = call.function.name
        if name == "drop":
            table: Table = self._values.stored(call)
            self._offer(call, 1, table.names)
        elif name == "onehot":
            self._offer(call, 1, _as_labels(self._values.function(call).learned))
        elif name == "hstack(a, b)" and call.ndim <= 2:
            self._side_by_side(call)
        elif call.function is Index:
            for source, item, target in self._picks(call):
                if target is not None and (labels := self.get(call.operands[0], source)):
                    self._offer(call, target, _as_labels(np.array(labels)[item]))
        else:
            for group in linked_axes(call):
                self.share(group, [axis for axis in group if axis[0] is call])

    def _side_by_side(self, call: Call) -> None:
        axis = call.ndim - 1
        known = [self.get(part, axis) for part in call.operands]
        if any(known) or call.is_constant and all(part.shape[1:] == (1,) for part in call.operands):
            labels: list[str] = []
            for part, names in zip(call.operands, known, strict=True):
                width = part.shape[axis] if part.ndim else 1
                is_lifted = isinstance(part, Call) and part.span is None and part.function is Index
                words = (part.args[0] if is_lifted and width == 1 else part).words()
                labels += names or ([words] if width == 1 else [f"{words}[{k}]" for k in range(width)])
            self._offer(call, axis, tuple(labels))

    def backward(self, call: Call) -> None:
        if call.function is not Index:
            for group in linked_axes(call):
                self.share(group, [axis for axis in group if not axis[0].is_constant])
            return
        operand, key = call.args
        for source, item, target in self._picks(call):
            if target is not None and (labels := self.get(call, target)) and isinstance(item, slice):
                whole = np.arange(operand.shape[source]).astype(str).astype(object)
                whole[item] = labels
                self._offer(operand, source, tuple(whole))
        items = [item for item in key.args if not is_literal(item, None)]
        for axis, item in enumerate(items):
            if is_literal(item, ...):
                break
            self._offer(operand, axis, self._identifiers(item))

    def _identifiers(self, node: Expression) -> Labels | None:
        """The raw identifiers, if the node's entries come from `ids`."""
        while isinstance(node, Parameter) or isinstance(node, Call) and node.function is Index:
            node = node.args[0]
        if isinstance(node, Call) and node.function.name == "ids":
            return _as_labels(self._values.function(node).learned)
        return None

    def _picks(self, call: Call) -> Iterator[tuple[int, Any, int | None]]:
        """(the operand's axis, its index, the result's axis), where each index acts on one axis alone."""
        operand = call.operands[0]
        if not any(self.get(node, axis) for node in (call, operand) for axis in range(node.ndim)):
            return
        items = list(self._values.stored(call.args[1]))
        arrays = [item for item in items if isinstance(item, np.ndarray | np.generic)]
        if any(isinstance(item, str) or np.ndim(item) > 1 for item in items):
            return
        if any(item.ndim for item in arrays) and arrays[1:]:
            return
        rest = [slice(None)] * (operand.ndim - sum(item is not None and item is not ... for item in items))
        at = next((k for k, item in enumerate(items) if item is ...), len(items))
        source = target = 0
        for item in [*items[:at], *rest, *items[at + 1 :]]:
            keeps_axis = item is None or isinstance(item, slice) or item.ndim == 1
            if item is not None:
                yield source, item, target if keeps_axis else None
            source, target = source + (item is not None), target + keeps_axis


def is_literal(node: Expression, value: Any) -> bool:
    return not node.args and getattr(node, "value", 0) is value
