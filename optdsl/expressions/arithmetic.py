"""The arithmetic operators. Sparse data stays sparse wherever the result is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, Shape, flat, times
from optdsl.errors import DataError, ShapeError
from optdsl.expressions.function import Linear, Rearranging, builder
from optdsl.expressions.graph import (
    MAX_GENERATED,
    Call,
    Expression,
    as_expression,
    both_shapes,
    broadcast,
    shape_of,
)
from optdsl.expressions.traits import Sign
from optdsl.expressions.values import Values, as_operator, numeric, with_numbers
from optdsl.operators import Matrix, Operator, Selection, along
from optdsl.operators.radial import RadialKernel


def broadcasting(source: Shape, target: Shape, scale: Array = 1.0) -> Selection:
    """The map that repeats an array of shape `source` to fill `target`."""
    width = math.prod(source)
    if width == math.prod(target):
        return Selection(width, None, scale)
    return Selection(width, np.broadcast_to(np.arange(width).reshape(source), target).reshape(-1), scale)


def sparse_or_numeric(value: Any) -> Array:
    return (
        value.astype(np.result_type(value.dtype, float), copy=False) if sp.issparse(value) else numeric(value)
    )


class Broadcasting(Linear):
    arity = 2
    raw = True

    @classmethod
    def shape(cls, a: Expression, b: Expression) -> Shape:
        shape = broadcast(a, b)
        if a.is_constant and b.is_constant and math.prod(shape) > max(a.size, b.size, MAX_GENERATED):
            cause = (
                f"data broadcast to shape {shape} is past the limit of {MAX_GENERATED:,} generated entries"
            )
            raise ShapeError(cause, both_shapes(a, b))
        return shape


class Add(Broadcasting, Rearranging):
    name = "+"

    def value(self, a: Any, b: Any) -> Array:
        if sp.issparse(a) and sp.issparse(b) and a.shape == b.shape:
            return sparse_or_numeric(a) + b
        return numeric(a) + numeric(b)

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        return broadcasting(call.operands[slot].shape, call.shape)


class Negate(Linear):
    name = "-()"
    raw = True

    @classmethod
    def shape(cls, a: Expression) -> Shape:
        return a.shape

    def value(self, a: Any) -> Array:
        return Multiply().value(np.float64(-1), a)

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        return Selection(call.size, None, -1.0)

    def sign(self, *signs: Sign) -> Sign:
        return -signs[0]

    def direction(self, slot: int, *signs: Sign) -> Sign:
        return Sign.NONPOSITIVE


@builder("-")
def subtract(a: Any, b: Any) -> Expression:
    a, b = as_expression(a), as_expression(b)
    broadcast(a, b)  # so that a clash is reported in the user's words
    return Add.call(a, Negate.call(b))


class Bilinear(Linear):
    """A product, which is linear while one side is constant."""

    @classmethod
    def is_linear_in(cls, operands: Sequence[Expression]) -> bool:
        return any(operand.is_constant for operand in operands)

    def sign(self, *signs: Sign) -> Sign:
        return signs[0] * signs[1]

    def direction(self, slot: int, *signs: Sign) -> Sign:
        return signs[1 - slot]


class Multiply(Broadcasting, Bilinear):
    name = "*"

    def value(self, a: Any, b: Any) -> Array:
        if all(isinstance(side, np.ndarray) and side.dtype == bool for side in (a, b)):
            return a & b  # still a mask, as in NumPy, and not the indices 0 and 1
        for matrix, other in ((a, b), (b, a)):
            if isinstance(matrix, Operator) and not shape_of(other):
                return matrix.scaled(numeric(other))  # type: ignore[attr-defined]
            if isinstance(matrix, RadialKernel) and (kernel := matrix.times_entries(other)):
                return kernel
            if sp.issparse(matrix):
                return sp.csr_array(sparse_or_numeric(matrix).multiply(sparse_or_numeric(other)))
        return times(numeric(a), numeric(b))

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        factor = flat(values.numeric(call.operands[1 - slot]), call.shape)
        return broadcasting(call.operands[slot].shape, call.shape, factor)


class Divide(Broadcasting, Bilinear):
    name = "/"

    @classmethod
    def is_linear_in(cls, operands: Sequence[Expression]) -> bool:
        return operands[1].is_constant

    def value(self, a: Any, b: Any) -> Array:
        if sp.issparse(a) or isinstance(a, Operator):
            return Multiply().value(a, 1 / numeric(b))
        return numeric(a) / numeric(b)

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        divisor = values.numeric(call.operands[1])
        if not np.all(divisor):
            raise DataError(f"{call.words()} divides by zero", f"check {call.operands[1].words()}", call.span)
        return broadcasting(call.operands[0].shape, call.shape, flat(1 / divisor, call.shape))


class MatMul(Bilinear):
    name = "@"
    arity = 2
    raw = True

    @classmethod
    def shape(cls, a: Expression, b: Expression) -> Shape:
        if not (1 <= a.ndim <= 2 and 1 <= b.ndim <= 2):
            hint = (
                "multiply by a scalar with *"
                if 0 in (a.ndim, b.ndim)
                else "index or reshape down to two axes"
            )
            raise ShapeError(f"@ takes vectors and matrices: {both_shapes(a, b)}", hint)
        if a.shape[-1] != b.shape[0]:
            flipped = (
                a if a.ndim == 2 and a.shape[0] == b.shape[0] else b if b.shape[-1] == a.shape[-1] else None
            )
            hint = "the left side's last size must equal the right side's first"
            if flipped is not None:
                words = flipped.words()
                hint = (
                    f"try {words[:-2]}" if words.endswith(".T") else f"try the transpose of {words}, with .T"
                )
            raise ShapeError(f"shapes do not match in @: {both_shapes(a, b)}", hint)
        return a.shape[:-1] + b.shape[1:]

    def value(self, a: Any, b: Any) -> Array:
        a, b = with_numbers(a), with_numbers(b)
        if isinstance(b, np.ndarray) and len(a.shape) == 2:
            return as_operator(a).apply(numeric(b))
        if isinstance(a, np.ndarray) and len(b.shape) == 2:
            return as_operator(b).T.apply(numeric(a).T).T
        if isinstance(a, RadialKernel) or isinstance(b, RadialKernel):
            return a.times(b) if isinstance(a, RadialKernel) else b.T.times(a.T).T
        if isinstance(a, Matrix) or isinstance(b, Matrix):
            return as_operator(a).matrix().times(as_operator(b).matrix())
        if isinstance(a, Operator) or isinstance(b, Operator):
            raise DataError("a LinearOperator cannot be multiplied out", "bracket from the right: A@(B@x)")
        return sparse_or_numeric(a) @ sparse_or_numeric(b)

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        unknown, constant = call.operands[slot], call.operands[1 - slot]
        matrix = values.operator(constant)
        if slot == 1:
            return along(matrix, 1, math.prod(unknown.shape[1:]))
        return along(matrix.T if constant.ndim == 2 else matrix, math.prod(unknown.shape[:-1]), 1)
