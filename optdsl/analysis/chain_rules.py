"""The first and second derivatives of one call, by the kind of its function.

A `Link` is one call at one point. Arrays have the shapes of the graph's nodes, and a tangent of None is zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from optdsl.analysis.affine import added_constant
from optdsl.arrays import Array, Shape, equals, flat, spread, times
from optdsl.atoms import Coupled, Elementwise, Norm, Reduction
from optdsl.atoms.base import reduced_axes
from optdsl.atoms.linear import Sum
from optdsl.expressions import Call, Values
from optdsl.expressions.arithmetic import Add, Divide, MatMul, Multiply, Negate
from optdsl.expressions.function import Linear


def folded(array: Array, shape: Shape) -> Array:
    """The adjoint of broadcasting from `shape`."""
    if array.shape == shape:
        return array
    extra = array.ndim - len(shape)
    axes = (*range(extra), *(extra + k for k, size in enumerate(shape) if size == 1))
    return array.sum(axis=axes).reshape(shape)


def filled(array: Array, shape: Shape) -> Array:
    return array if np.shape(array) == shape and hasattr(array, "shape") else np.broadcast_to(array, shape)


class Link:
    value: Array

    def __init__(self, call: Call, function: Any, inputs: Sequence[Array]) -> None:
        self.call, self.function, self.inputs = call, function, inputs
        self.value = self.evaluate()

    def evaluate(self) -> Array:
        return self.function.value(*self.inputs)

    def push(self, slot: int, tangent: Array) -> Array:
        """The result's change when one operand changes."""
        raise NotImplementedError

    def pull(self, slot: int, cotangent: Array) -> Array:
        """The adjoint of `push`."""
        raise NotImplementedError

    def bend(self, slot: int, cotangent: Array, tangents: Sequence[Array]) -> Array:
        """The change of `pull` when all operands change, or None if there is none."""
        return None


class Entrywise(Link):
    """A subclass gives `partials`, and `second_partials` by the sum of the two slots."""

    @cached_property
    def partials(self) -> Sequence[Array]:
        if len(self.inputs) == 1:
            return (self.function.slope(*self.inputs),)
        return self.function.partials(*self.inputs)

    @cached_property
    def second_partials(self) -> Sequence[Array]:
        if len(self.inputs) == 1:
            return (self.function.bend(*self.inputs),)
        return self.function.second_partials(*self.inputs)

    def push(self, slot: int, tangent: Array) -> Array:
        return filled(times(self.partials[slot], tangent), self.call.shape)

    def pull(self, slot: int, cotangent: Array) -> Array:
        return folded(times(self.partials[slot], cotangent), self.call.operands[slot].shape)

    def bend(self, slot: int, cotangent: Array, tangents: Sequence[Array]) -> Array:
        parts = [
            times(second, tangent)
            for other, tangent in enumerate(tangents)
            if tangent is not None and not equals(second := self.second_partials[slot + other], 0)
        ]
        if not parts:
            return None
        return folded(times(sum(parts[1:], parts[0]), cotangent), self.call.operands[slot].shape)


class Adding(Entrywise):
    partials, second_partials = (1.0, 1.0), (0.0, 0.0, 0.0)

    def evaluate(self) -> Array:
        return self.inputs[0] + self.inputs[1]


class Negating(Entrywise):
    partials, second_partials = (-1.0,), (0.0,)

    def evaluate(self) -> Array:
        return -self.inputs[0]


class Multiplying(Entrywise):
    second_partials = (0.0, 1.0, 0.0)

    def evaluate(self) -> Array:
        self.partials = self.inputs[::-1]
        return times(*self.inputs)


class Dividing(Entrywise):
    def evaluate(self) -> Array:
        return self.inputs[0] / self.inputs[1]

    @cached_property
    def partials(self) -> Sequence[Array]:
        inverse = 1 / self.inputs[1]
        return inverse, 0.0 if self.call.operands[1].is_constant else -self.value * inverse

    @cached_property
    def second_partials(self) -> Sequence[Array]:
        inverse, falling = self.partials
        return 0.0, -inverse * inverse, -2 * falling * inverse


class MatrixProduct(Link):
    """Of two operands that both hold variables."""

    def evaluate(self) -> Array:
        return self.inputs[0] @ self.inputs[1]

    def push(self, slot: int, tangent: Array) -> Array:
        return self.inputs[0] @ tangent if slot else tangent @ self.inputs[1]

    def _against(self, slot: int, cotangent: Array, other: Array) -> Array:
        shape = self.inputs[slot].shape
        if slot:
            left = other.reshape(-1, shape[0])
            return (left.T @ np.reshape(cotangent, (len(left), -1))).reshape(shape)
        right = other.reshape(shape[-1], -1)
        return (np.reshape(cotangent, (-1, right.shape[1])) @ right.T).reshape(shape)

    def pull(self, slot: int, cotangent: Array) -> Array:
        return self._against(slot, cotangent, self.inputs[1 - slot])

    def bend(self, slot: int, cotangent: Array, tangents: Sequence[Array]) -> Array:
        return None if tangents[1 - slot] is None else self._against(slot, cotangent, tangents[1 - slot])


class Mapping(Link):
    """Any other linear function. Here `function` holds its operators by slot, and its constant."""

    def evaluate(self) -> Array:
        operators, constant = self.function
        parts = [self.push(slot, self.inputs[slot]) for slot in operators]
        total = sum(parts[1:], parts[0])
        return total if equals(constant, 0) else total + np.reshape(constant, self.call.shape)

    def push(self, slot: int, tangent: Array) -> Array:
        return self.function[0][slot].apply(np.ravel(tangent)).reshape(self.call.shape)

    def pull(self, slot: int, cotangent: Array) -> Array:
        return self.function[0][slot].adjoint(np.ravel(cotangent)).reshape(self.call.operands[slot].shape)


class Summing(Link):
    """A sum along axes; and, with a `weighting` of the entries, the derivative of any reduction."""

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return reduced_axes(self.inputs[0].ndim, getattr(self.function, "axis", None))

    @cached_property
    def weighting(self) -> Array:
        return 1.0 if isinstance(self.function, Sum) else self.function.derivative(self.inputs[0])

    def push(self, slot: int, tangent: Array) -> Array:
        return np.sum(times(self.weighting, tangent), axis=self.axes)

    def pull(self, slot: int, cotangent: Array) -> Array:
        return filled(times(self.weighting, np.expand_dims(cotangent, self.axes)), self.inputs[0].shape)


class Coupling(Summing):
    _bent: tuple[Array, float, Any] = (None, 0.0, None)

    @cached_property
    def weighting(self) -> Array:
        (t,) = self.inputs
        return self.function.summed(t.shape, 1.0)[0].gradient(np.ravel(t)).reshape(t.shape)

    def bend(self, slot: int, cotangent: Array, tangents: Sequence[Array]) -> Array:
        (t,) = self.inputs
        if self._bent[0] is not cotangent:
            atom, weight = self.function.summed(t.shape, flat(cotangent, self.call.shape))
            factor, operator = atom.hessian(np.ravel(t))
            self._bent = cotangent, weight * factor, operator
        return self._bent[1] * self._bent[2].apply(np.ravel(tangents[0])).reshape(t.shape)


class Measuring(Link):
    """Norms of groups. Here `function` is the atom, its groups and their weights."""

    def evaluate(self) -> Array:
        norm, groups, _ = self.function
        self.members = np.ravel(self.inputs[0])[groups.members]
        return self._collected(norm.sizes(self.members, groups))

    @cached_property
    def directions(self) -> Array:
        norm, groups, _ = self.function
        return norm.subgradient(self.members, np.zeros(len(self.members)), groups)

    def _collected(self, by_group: Array) -> Array:
        weighted = times(self.function[2], by_group)
        return weighted.reshape(self.call.shape) if self.call.shape else weighted.sum()

    def _scattered(self, cotangent: Array, by_member: Array) -> Array:
        _, groups, weights = self.function
        factors = spread(weights * flat(cotangent, self.call.shape), len(groups))[groups.owner]
        operand = self.call.operands[0]
        return np.bincount(groups.members, factors * by_member, operand.size).reshape(operand.shape)

    def push(self, slot: int, tangent: Array) -> Array:
        groups = self.function[1]
        return self._collected(groups.sums(self.directions * np.ravel(tangent)[groups.members]))

    def pull(self, slot: int, cotangent: Array) -> Array:
        return self._scattered(cotangent, self.directions)

    def bend(self, slot: int, cotangent: Array, tangents: Sequence[Array]) -> Array:
        norm, groups, _ = self.function
        if norm.bend is Norm.bend:
            return None
        moves = np.ravel(tangents[0])[groups.members, None]
        return self._scattered(cotangent, norm.bend(self.members, moves, groups)[:, 0])


_ARITHMETIC: dict[type, type[Link]] = {Add: Adding, Negate: Negating, Multiply: Multiplying, Divide: Dividing}


def kind_of_link(call: Call) -> type[Link] | None:
    """None for a function with no derivative."""
    function = call.function
    if call.is_complex or any(operand.is_complex for operand in call.operands):
        return None
    if function in _ARITHMETIC:
        return _ARITHMETIC[function]
    if issubclass(function, Linear):
        if issubclass(function, Sum):
            return Summing
        if function.is_linear_in(call.operands):
            return Mapping
        return MatrixProduct if function is MatMul else None
    if issubclass(function, Elementwise):
        has_slope = function.slope is not Elementwise.slope and function.bend is not Elementwise.bend
        return Entrywise if (has_slope if function.arity == 1 else hasattr(function, "partials")) else None
    if issubclass(function, Norm):
        return Measuring if function.subgradient is not Norm.subgradient else None
    if issubclass(function, Coupled):
        return Coupling if function.arity == 1 else None
    return Summing if issubclass(function, Reduction) and hasattr(function, "derivative") else None


def linker(call: Call, values: Values) -> Callable[[Sequence[Array]], Link]:
    """Makes the call's `Link` from its operands' values. What does not depend on them is prepared once."""
    kind, function = kind_of_link(call), values.function(call)
    assert kind is not None
    if kind is Mapping:
        slots = [slot for slot, operand in enumerate(call.operands) if not operand.is_constant]
        function = (
            {slot: function.operator(slot, call, values) for slot in slots},
            added_constant(call, values),
        )
    elif kind is Measuring:
        function = function, *function.grouping(call.operands[0].shape)
    return lambda inputs: kind(call, function, inputs)
