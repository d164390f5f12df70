"""Turns affine expressions into typed operators on the flat vector of all unknowns."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, cast

import numpy as np

from optdsl import operators
from optdsl.arrays import Array, equals, flat, is_scalar, spread, times
from optdsl.errors import ModelError, located
from optdsl.expressions import Call, Expression, Values, Variable, walk
from optdsl.expressions.arithmetic import Add
from optdsl.operators import Operator, Selection
from optdsl.operators.pairs import Embedding, on_pairs
from optdsl.operators.transforms import Orthogonal, as_complex, as_pairs


class Layout:
    """Where each variable's unknowns lie in x. A symmetric matrix keeps only its upper triangle.

    A complex entry is a (real, imaginary) pair, here and in every `Affine`. `bases` maps a variable to the
    orthogonal transform whose coefficients are its unknowns.
    """

    def __init__(self, variables: Iterable[Variable], bases: Mapping[Variable, Call] | None = None) -> None:
        self.slices: dict[Variable, slice] = {}
        self.readers: dict[Variable, Operator] = {}  # from a variable's unknowns to its flat entries
        self.size = 0
        for variable in variables:
            reader: Any = _mirror(variable) if variable.symmetric else Selection(variable.size)
            if variable.is_complex:
                reader = on_pairs(reader)
            if bases and variable in bases:
                reader = cast(Orthogonal, _operator_of(bases[variable], 0, Values())).T
            self.readers[variable] = reader
            self.slices[variable] = slice(self.size, self.size + reader.shape[1])
            self.size += reader.shape[1]

    def unpack(self, x: Array) -> dict[str, Array]:
        values = {}
        for variable, reader in self.readers.items():
            entries = reader.apply(np.asarray(x[self.slices[variable]]) + 0.0)
            entries = as_complex(entries) if variable.is_complex else entries
            values[variable.name] = entries.reshape(variable.shape)[()]
        return values

    def pack(self, values: Mapping[Variable, Array]) -> Array:
        """x for the given variables, and zero for the rest."""
        x = np.zeros(self.size)
        for variable, value in values.items():
            reader = self.readers[variable]
            entries = spread(flat(np.asarray(value), variable.shape), variable.size)
            if np.iscomplexobj(entries) and not variable.is_complex:
                hint = "declare it complex, or start from the real part"
                raise ModelError(f"{variable.name} is real, and its start is complex", hint, variable.span)
            entries = as_pairs(entries) if variable.is_complex else entries
            x[self.slices[variable]] = reader.adjoint(entries) / reader.column_squares()
        return x

    def names(self, entries: Array) -> list[str]:
        """The variables with an entry in the mask `entries`."""
        return [variable.name for variable, place in self.slices.items() if entries[place].any()]


def _mirror(variable: Variable) -> Selection:
    order = variable.shape[-1]
    rows, columns = np.triu_indices(order)
    index = np.empty((order, order), dtype=np.intp)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    copies = variable.size // max(index.size, 1)
    return Selection(
        copies * len(rows), (len(rows) * np.arange(copies)[:, None] + index.reshape(-1)).reshape(-1)
    )


@dataclass(frozen=True, eq=False)
class Affine:
    """scale * Σ blocks[v] @ v + offset, flat. The scale stays outside, so data is never copied for it."""

    blocks: Mapping[Variable, Operator]
    size: int
    scale: Array = 1.0
    offset: Array = 0.0

    @property
    def key(self) -> Hashable:
        """Equal for two maps that differ only in scale and offset."""
        return frozenset((id(variable), block.key) for variable, block in self.blocks.items())

    def after(self, outer: Operator) -> Affine:
        offset = self.offset if equals(self.offset, 0) else outer.apply(spread(self.offset, self.size))
        if isinstance(outer, Selection) and outer.index is None:
            return Affine(self.blocks, self.size, times(outer.scale, self.scale), offset)
        inner = self if is_scalar(self.scale) else self.rescaled(1.0)
        blocks = {variable: operators.compose(outer, block) for variable, block in inner.blocks.items()}
        return Affine(blocks, outer.shape[0], inner.scale, offset)

    def rescaled(self, scale: Array) -> Affine:
        """The same map with `scale` outside."""
        if scale is self.scale or (is_scalar(scale) and equals(self.scale, scale)):
            return self
        ratio = Selection(self.size, None, self.scale / scale)
        blocks = {variable: operators.compose(ratio, block) for variable, block in self.blocks.items()}
        return Affine(blocks, self.size, scale, self.offset)

    def plus(self, other: Affine) -> Affine:
        shared = self.scale is other.scale or (is_scalar(self.scale) and abs(self.scale) == 1)
        scale = self.scale if shared else 1.0
        blocks = dict(self.rescaled(scale).blocks)
        for variable, block in other.rescaled(scale).blocks.items():
            blocks[variable] = operators.add(blocks[variable], block) if variable in blocks else block
        return Affine(blocks, self.size, scale, self.offset + other.offset)

    def core(self, layout: Layout) -> Operator:
        """The map from x, without the scale."""
        parts: list[Operator] = []
        reached = 0
        for variable in sorted(self.blocks, key=lambda variable: layout.slices[variable].start):
            place = layout.slices[variable]
            if place.start > reached:
                parts.append(operators.zero(self.size, place.start - reached))
            parts.append(self.blocks[variable])
            reached = place.stop
        if layout.size > reached:
            parts.append(operators.zero(self.size, layout.size - reached))
        return operators.side_by_side(parts)

    def operator(self, layout: Layout) -> Operator:
        return operators.compose(Selection(self.size, None, self.scale), self.core(layout))

    def as_selection(self, layout: Layout) -> tuple[Array, Array] | None:
        """(index, scale), if each row is scale * x[index] + offset."""
        (variable, block), *others = self.blocks.items()
        if others or not isinstance(block, Selection):
            return None
        start = layout.slices[variable].start
        return block.positions + start if start else block.positions, times(self.scale, block.scale)

    def is_all_of_x(self, layout: Layout) -> bool:
        """Whether this is scale * x + offset."""
        return self.size == layout.size and [block.is_identity() for block in self.blocks.values()] == [True]


class AffineReader:
    """Reads each affine node once, so that equal parts of a model share their operators."""

    def __init__(self, layout: Layout, values: Values) -> None:
        self.layout, self.values = layout, values
        self._known: dict[int, tuple[Expression, Affine]] = {}

    def __call__(self, root: Expression) -> Affine:
        known = self._known
        for node in walk([root], lambda node: not node.is_constant and id(node) not in known):
            if not node.is_constant and id(node) not in known:
                with located(node.span):
                    known[id(node)] = (node, self._read(node))
        return known[id(root)][1]

    def _read(self, node: Expression) -> Affine:
        if isinstance(node, Variable):
            reader = self.layout.readers[node]
            return Affine({node: reader}, reader.shape[0])
        assert isinstance(node, Call)
        parts = []
        for slot, operand in enumerate(node.operands):
            if not operand.is_constant:
                part = self._known[id(operand)][1]
                if node.is_complex and not operand.is_complex:
                    part = part.after(Embedding(operand.size))
                parts.append(part.after(_operator_of(node, slot, self.values)))
        total = reduce(Affine.plus, parts)
        constant = added_constant(node, self.values)
        if equals(constant, 0):
            return total
        constant = as_pairs(spread(constant, node.size)) if node.is_complex else constant
        return replace(total, offset=constant if equals(total.offset, 0) else total.offset + constant)


def _operator_of(node: Call, slot: int, values: Values) -> Operator:
    function = values.function(node)
    operator = function.operator(slot, node, values)
    return on_pairs(operator) if node.is_complex and not function.on_pairs else operator


def added_constant(node: Call, values: Values) -> Array:
    """What a linear call's constant operands add to its flat result; a factor adds nothing."""
    function = values.function(node)
    if not function.adds_operands or not any(operand.is_constant for operand in node.operands):
        return 0.0
    if isinstance(function, Add):  # the data itself, with no copy
        return flat(values.numeric(next(part for part in node.operands if part.is_constant)), node.shape)
    operands = [
        values.numeric(operand) if operand.is_constant else np.zeros(operand.shape)
        for operand in node.operands
    ]
    return flat(function.value(*operands), node.shape)
