"""Comparisons of data inside a formula, which give masks: X[T.site == "Oslo"]."""

from __future__ import annotations

import operator
from typing import Any, ClassVar

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.errors import DataError
from optdsl.expressions.function import Function
from optdsl.expressions.graph import Expression, broadcast
from optdsl.expressions.values import numeric

TESTS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}


class Comparison(Function):
    arity = 2
    raw = data_only = True
    test: ClassVar[Any]

    @classmethod
    def shape(cls, a: Expression, b: Expression) -> Shape:
        return broadcast(a, b)

    def value(self, a: Any, b: Any) -> Array:
        a, b = (np.asarray(side) if isinstance(side, str | np.ndarray) else numeric(side) for side in (a, b))
        if {a.dtype.kind, b.dtype.kind} == {"U", "b"}:
            hint = "such a column is a mask already: write X[T.train], or X[T.train == False] for the rest"
            raise DataError("text is compared with a column of true and false", hint)
        if (a.dtype.kind == "U") != (b.dtype.kind == "U"):
            raise DataError(
                "text is compared with numbers", "put quotes around text, and none around numbers"
            )
        return self.test(a, b)


# Held here, since Python refers to subclasses only weakly.
COMPARISONS = [
    type("Comparison", (Comparison,), {"name": name, "test": test}) for name, test in TESTS.items()
]
