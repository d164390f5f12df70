"""Sums and means."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from optdsl.arrays import Array, Shape, is_scalar
from optdsl.atoms.base import reduced_axes, reduced_shape
from optdsl.errors import ShapeError
from optdsl.expressions import Call, Expression, Literal, Values
from optdsl.expressions.arithmetic import broadcasting, sparse_or_numeric
from optdsl.expressions.function import Rearranging
from optdsl.expressions.spelling import spelling
from optdsl.operators import Operator, Scatter


class Sum(Rearranging):
    """Σx"""

    name = "sum"
    structural = ("axis",)
    raw = True
    axis: int | None = None

    @classmethod
    def shape(cls, x: Expression, axis: Literal | None = None) -> Shape:
        return reduced_shape(x, axis)

    def value(self, x: Any) -> Array:
        return sparse_or_numeric(x).sum(axis=self.axis)

    def weights_on(self, slot: int, call: Call, values: Values, weights: Array) -> Array:
        if call.size == 1:
            return np.sum(weights)
        return weights if is_scalar(weights) else super().weights_on(slot, call, values, weights)

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        shape = call.operands[0].shape
        if call.size == 1:
            return Scatter(1, np.zeros(math.prod(shape), dtype=np.intp))
        axes = reduced_axes(len(shape), self.axis)
        kept = tuple(1 if k in axes else size for k, size in enumerate(shape))
        return Scatter(call.size, broadcasting(kept, shape).positions)


class Mean(Sum):
    """Σx divided by the number of entries summed."""

    name = "mean"

    @classmethod
    def shape(cls, x: Expression, axis: Literal | None = None) -> Shape:
        if not x.size:
            raise ShapeError(f"{x.words()} has no entries, so it has no mean")
        return reduced_shape(x, axis)

    def value(self, x: Any) -> Array:
        return sparse_or_numeric(x).mean(axis=self.axis)


@spelling(Mean)
def _as_a_sum(call: Call) -> Expression:
    return Sum.call(*call.operands, **call.settings) / (call.operands[0].size // call.size)
