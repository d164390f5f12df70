"""The quadratic form xᵀQx."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.atoms.base import Coupled
from optdsl.atoms.euclidean import L2
from optdsl.atoms.layouts import reshape
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.powers import Sqrt, SumSq
from optdsl.errors import ShapeError
from optdsl.expressions import Call, Curvature, Expression, Function, Sign, Values, as_expression
from optdsl.expressions.arithmetic import MatMul
from optdsl.expressions.spelling import operands_of, scaled, spelling, unscaled
from optdsl.expressions.values import as_operator, numeric
from optdsl.operators import Operator
from optdsl.operators.symmetric import is_semidefinite, square_root, symmetric_part


class QuadForm(Coupled):
    """xᵀQx. It is convex if Q's symmetric part is semidefinite up to rounding, or Q is declared `psd`."""

    name = "quad_form"
    raw = quadratic = True
    Q: Any

    @classmethod
    def shape(cls, x: Expression, Q: Expression) -> Shape:
        if Q.shape != (x.size, x.size) or x.size not in (*x.shape, 1):
            cause = f"{x.words()} has shape {x.shape}, and {Q.words()} has shape {Q.shape}"
            raise ShapeError(
                f"shapes do not match in quad_form: {cause}", "give a vector and a square matrix"
            )
        return ()

    @classmethod
    def bound(cls, call: Call, values: Values) -> Function:
        form = cls(values.stored(call.settings["Q"]))
        if getattr(call.settings["Q"], "psd", False):
            form.curvature = Curvature.CONVEX
        return form

    @property
    def matrix(self) -> Operator:
        return as_operator(self.Q)

    @cached_property
    def symmetric(self) -> Operator:
        return symmetric_part(self.matrix)

    @cached_property
    def curvature(self) -> Curvature:
        if is_semidefinite(self.symmetric):
            return Curvature.CONVEX
        return Curvature.CONCAVE if is_semidefinite(self.symmetric, -1) else Curvature.UNKNOWN

    @property
    def is_matrix_free(self) -> bool:
        return not as_operator(self.Q).explicit

    def opposite(self) -> QuadForm:
        return QuadForm(as_operator(self.Q).scaled(-1.0))

    def sign(self, *signs: Sign) -> Sign:
        return Sign(self.curvature.value)

    def value(self, x: Any) -> Array:
        x = numeric(x).reshape(-1)
        return np.dot(x, as_operator(self.Q).apply(x))

    def gradient(self, t: Array) -> Array:
        return 2 * self.symmetric.apply(t)

    def far_slope(self, direction: Array) -> tuple[float, bool]:
        sizes = np.sqrt(self.symmetric.column_squares(direction**2))
        return 0.0 if np.all(np.abs(self.symmetric.apply(direction)) <= 1e-12 * sizes) else np.inf, False

    def hessian(self, t: Array) -> tuple[float, Operator]:
        return 2.0, self.symmetric

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        sign = 1.0 if Curvature.CONVEX in self.curvature else -1.0
        return SumSq.call(as_expression(square_root(self.symmetric, sign)) @ reshape(operands[0], -1)) * sign


class Root(Function):
    """A matrix R with RᵀR = Q, for a semidefinite Q."""

    name = "root(Q)"
    raw = data_only = True

    @classmethod
    def shape(cls, Q: Expression) -> Shape:
        return Q.shape

    def value(self, Q: Any) -> Array:
        return square_root(symmetric_part(as_operator(Q)))


@spelling(Sqrt)
def _as_a_norm(call: Call) -> Expression | None:
    factor, form = unscaled(call.operands[0])
    if not isinstance(form, Call) or form.function is not QuadForm:
        return None
    values = Values()
    if (
        Curvature.CONVEX not in values.function(form).curvature
        or factor
        and np.any(values.numeric(factor) < 0)
    ):
        return None
    size = L2.call(Root.call(form.settings["Q"]) @ reshape(form.operands[0], -1))
    return scaled(factor and Sqrt.call(factor), size)


@spelling(MatMul)
def _written_as_products(call: Call) -> Expression | None:
    """(x@Q)@x or x@(Q@x), with scalar factors anywhere. x may itself be scaled entry by entry."""
    if call.ndim:
        return None
    for product, vector in (call.operands, call.operands[::-1]):
        (first, product), (second, vector) = (unscaled(side, only_scalars=True) for side in (product, vector))
        if not (pair := operands_of(product, MatMul)) or not any(side.is_constant for side in pair):
            continue
        Q, inner = pair if pair[0].is_constant else pair[::-1]
        third, inner = unscaled(inner, only_scalars=True)
        if inner is vector and Q.ndim == 2:
            return scaled(first, scaled(second, scaled(third, QuadForm.call(vector, Q))))
    return None
