"""The chain rule over one family's ops. Subclasses carry it out on arrays, or write it down as code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from optdsl.analysis.rows import Family, Kind, Op, Output

Value = Any  # has + * / and unary minus; one of width 1 broadcasts


class Chain(ABC):
    """With `remembers`, the slope at each affine argument gives way to its change since the last visit."""

    def __init__(self, family: Family, remembers: bool = False) -> None:
        self.family, self.remembers = family, remembers
        self.values: dict[Op, Value] = {}

    @abstractmethod
    def source(self, op: Op) -> Value:
        """The value of a DATA, READ, SPARSE, LAYER or FOLD op."""

    @abstractmethod
    def behind_layer(self, op: Op, adjoint: Value) -> Value: ...

    @abstractmethod
    def call(self, op: Op, method: str, *operands: Value) -> Value:
        """A method of the op's atom, with this row's settings."""

    @abstractmethod
    def total(self, value: Value, width: int) -> Value: ...

    @abstractmethod
    def weighted(self, weights: Op, value: Value) -> Value:
        """A weight of 0 gives 0, whatever the value."""

    @abstractmethod
    def unless_sensing(self, value: Value, weights: Op, factor: float) -> Value:
        """Sensing puts factor * √|weights| for a loss's slope, so squared gradients give the curvature."""

    @abstractmethod
    def recalled(self, key: Op | Output, width: int) -> Value: ...

    @abstractmethod
    def change(self, key: Op | Output, width: int, new: Value) -> Value:
        """new less what was remembered, which it replaces."""

    @abstractmethod
    def dual_step(self, output: Output) -> Value: ...

    def kept(self, value: Value) -> Value:
        """A value that may be used several times."""
        return value

    def forward(self) -> None:
        for op in self.family.ops:
            inputs = [self.values[part] for part in op.inputs]
            match op.kind:
                case Kind.ADD:
                    value = inputs[0] + inputs[1]
                case Kind.MULTIPLY:
                    value = inputs[0] * inputs[1]
                case Kind.DIVIDE:
                    value = inputs[0] / inputs[1]
                case Kind.NEGATE:
                    value = -inputs[0]
                case Kind.SUM:
                    value = self.total(inputs[0], op.inputs[0].width)
                case Kind.APPLY:
                    value = self.call(op, "value", *inputs[: op.atom.arity]) if self._is_read(op) else None
                case _:
                    value = self.source(op)
            self.values[op] = None if value is None else self.kept(value)

    def _is_read(self, op: Op) -> bool:
        """A loss's own value plays no part in a step."""
        return any(op in other.inputs for other in self.family.ops)

    def losses(self) -> list[Value]:
        found = []
        for op, weights, _ in self.family.outputs:
            value = self.values[op]
            if value is None:
                value = self.call(op, "value", *(self.values[part] for part in op.inputs[: op.atom.arity]))
            found.append(self.total(self.weighted(weights, value), op.width))
        return found

    def backward(self) -> dict[Op, Value]:
        """The adjoint of each op that touches unknowns."""
        fresh: dict[Op, Value] = {}
        changes: dict[Op, Value] = {}

        def add(into: dict[Op, Value], op: Op, value: Value, width: int) -> None:
            value = self.total(value, width) if op.width < width else value
            into[op] = into[op] + value if op in into else value

        for number, output in enumerate(self.family.outputs):
            op, weights = output.op, output.weights
            factor = 0.0 if op.is_affine else 1 / (1 + number)  # unequal, lest mirrored losses cancel
            if self.remembers and output.is_kinked:
                add(changes, op.inputs[0], self._proximal_change(output), op.width)
            elif op.kind in (Kind.APPLY, Kind.FOLD):
                for part, slope in self._slopes(op):
                    pull = self.unless_sensing(self.weighted(weights, slope), weights, factor)
                    add(fresh, part, pull, op.width)
            else:
                add(fresh, op, self.unless_sensing(self.values[weights], weights, factor), op.width)
        sites = {}
        for op in reversed(self.family.ops):
            is_change = self.remembers and op.is_affine
            if is_change and op in fresh:
                add(changes, op, self.change(op, op.width, fresh[op]), op.width)
            adjoints = changes if is_change else fresh
            if op in adjoints:
                adjoint = self.kept(adjoints[op])
                if op.variable is not None:
                    sites[op] = adjoint
                for part, pull in self._pulls(op, adjoint):
                    add(adjoints, part, pull, part.width if op.kind is Kind.LAYER else op.width)
        return sites

    def _proximal_change(self, output: Output) -> Value:
        """A subgradient jumps about a kink for ever. The conjugate's prox, from the last slope, settles."""
        op, step = output.op, self.dual_step(output)
        point = self.kept(self.values[op.inputs[0]] + self.recalled(output, op.width) / step)
        nearest = self.call(op, "prox", point, self.values[output.weights] / step)
        return self.change(output, op.width, step * (point + -nearest))

    def _slopes(self, op: Op) -> list[tuple[Op, Value]]:
        operands = [self.values[part] for part in op.inputs[: op.atom.arity]]
        if op.kind is Kind.FOLD:
            return [(op.inputs[0], self.call(op, "share", *operands, self.values[op]))]
        if len(operands) == 1:
            return [(op.inputs[0], self.call(op, "slope", *operands))]
        partials = self.call(op, "partials", *operands)
        return [(part, partials[k]) for k, part in enumerate(op.inputs[:2]) if not part.is_constant]

    def _pulls(self, op: Op, adjoint: Value) -> list[tuple[Op, Value]]:
        if op.kind in (Kind.APPLY, Kind.FOLD):
            return [(part, adjoint * slope) for part, slope in self._slopes(op)]
        return [
            (part, self._pull(op, slot, adjoint))
            for slot, part in enumerate(op.inputs)
            if not part.is_constant
        ]

    def _pull(self, op: Op, slot: int, adjoint: Value) -> Value:
        match op.kind:
            case Kind.MULTIPLY:
                return adjoint * self.values[op.inputs[1 - slot]]
            case Kind.DIVIDE:
                share = adjoint / self.values[op.inputs[1]]
                return -share * self.values[op] if slot else share
            case Kind.NEGATE:
                return -adjoint
            case Kind.LAYER:
                return self.behind_layer(op, adjoint)
        return adjoint
