"""Arrays that a model makes for itself."""

from __future__ import annotations

import math
from itertools import count
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, Shape
from optdsl.errors import ModelError, ShapeError
from optdsl.expressions import Call, Expression, Function, Literal, Values, builder
from optdsl.expressions.graph import MAX_GENERATED
from optdsl.expressions.values import dimensions

_streams = count(2**32)  # a model text numbers its own from 0


class Generated(Function):
    arity = 0
    raw = True
    structural = ("size", "stream")
    count_entries: ClassVar[Any] = math.prod
    size: Shape

    @classmethod
    def shape(cls, size: Literal, **others: Expression) -> Shape:
        shape = dimensions(size.value)
        if cls.count_entries(shape) > MAX_GENERATED:
            cause = f"an array of shape {shape} is past the limit of {MAX_GENERATED:,} generated entries"
            raise ShapeError(cause, "a single number broadcasts to any shape")
        return shape


def _sizes(sizes: tuple[Any, ...], size: Any) -> Literal:
    """ones(m, n), ones((m, n)) and ones(size=(m, n)) all mean the same."""
    if bool(sizes) == (size is not None):
        raise ModelError("give the array's sizes, once", "write, for example, ones(n) or ones(m, n)")
    return Literal(dimensions(sizes or size))


class Ones(Generated):
    name, spelled = "ones(size)", "ones"

    def value(self) -> Array:
        return np.ones(self.size)


class Zeros(Generated):
    name, spelled = "zeros(size)", "zeros"

    def value(self) -> Array:
        return np.zeros(self.size)


class Eye(Generated):
    name, spelled = "eye(size)", "eye"
    count_entries = max

    def value(self) -> Array:
        return sp.eye_array(*self.size, format="csr")


class Normal(Generated):
    name, spelled = "randn(size)", "randn"
    stream: int

    @classmethod
    def bound(cls, call: Call, values: Values) -> Function:
        function: Any = super().bound(call, values)
        function.stream = (values.seed % 2**64, function.stream % 2**64)
        return function

    def value(self) -> Array:
        return np.random.default_rng(self.stream).standard_normal(self.size)


@builder("ones")
def ones(*sizes: Any, size: Any = None) -> Expression:
    """An array of ones."""
    return Ones.call(_sizes(sizes, size))


@builder("zeros")
def zeros(*sizes: Any, size: Any = None) -> Expression:
    """An array of zeros."""
    return Zeros.call(_sizes(sizes, size))


@builder("eye")
def eye(*sizes: Any, size: Any = None) -> Expression:
    """The identity matrix, stored sparse."""
    shape = _sizes(sizes, size).value
    if len(shape) not in (1, 2):
        raise ShapeError("eye takes one size, or two", "write eye(n)")
    return Eye.call(Literal((shape[0], shape[-1])))


@builder("randn")
def randn(*sizes: Any, size: Any = None, stream: Any = None) -> Expression:
    """Standard normal numbers that follow the solve's seed. Calls differ, unless they share a `stream`."""
    return Normal.call(_sizes(sizes, size), next(_streams) if stream is None else stream)
