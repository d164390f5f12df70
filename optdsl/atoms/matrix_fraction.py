"""The matrix fractional function xᵀP⁻¹x."""

from __future__ import annotations

import math

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.atoms.inverses import SmoothFraction
from optdsl.atoms.layouts import Trace, hstack, vstack
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.linear import Sum
from optdsl.atoms.powers import Square
from optdsl.atoms.spectra import OfSymmetric, cholesky_factor, require_symmetric
from optdsl.errors import DataError, ShapeError
from optdsl.expressions import Call, Expression, Function, Values, as_expression
from optdsl.expressions.graph import both_shapes
from optdsl.expressions.spelling import spelling


class MatrixFraction(OfSymmetric):
    """aᵀb⁻¹a for a symmetric positive definite b, summed over the columns of a if it is a matrix."""

    name = "matrix_frac"
    arity = 2
    nonnegative = True

    @classmethod
    def shape(cls, *operands: Expression, **settings: Expression) -> Shape:
        x, P = operands
        super().shape(P)
        if x.ndim not in (1, 2) or x.shape[0] != P.shape[0]:
            hint = "give a vector, then a square matrix of its size"
            raise ShapeError(f"shapes do not match in matrix_frac: {both_shapes(x, P)}", hint)
        return ()

    def value(self, x: Array, P: Array) -> Array:
        factor = cholesky_factor(P)
        return np.float64(math.inf) if factor is None else np.sum(np.linalg.solve(factor, x) ** 2)

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        """By Schur's complement, T ⪰ xᵀP⁻¹x just where [[P, x], [xᵀ, T]] is semidefinite."""
        x, P = operands
        x = x if x.ndim == 2 else x[:, None]
        half = lift.variable((x.shape[1],) * 2)
        T = half + half.T
        lift.require(vstack(hstack((P + P.T) / 2, x), hstack(x.T, T)) >> 0)
        return Trace.call(T)


class FixedFraction(OfSymmetric):
    """matrix_frac as a function of its matrix alone."""

    name, spelled = "matrix_frac(x, P)", "matrix_frac"
    nonnegative = True
    x: Array

    def value(self, P: Array) -> Array:
        return MatrixFraction().value(self.x, P)

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        return MatrixFraction().epigraph(lift, as_expression(self.x), *operands)

    def smoothed(self) -> SmoothFraction:
        return SmoothFraction(self.x.reshape(len(self.x), -1))


class Whitening(Function):
    """The inverse of a matrix's Cholesky factor."""

    name = "whitening(P)"
    data_only = True

    @classmethod
    def shape(cls, P: Expression) -> Shape:
        return P.shape

    @classmethod
    def bound(cls, call: Call, values: Values) -> Function:
        require_symmetric(call.operands[0], call.shape, values, MatrixFraction.name)
        return cls()

    def value(self, P: Array) -> Array:
        if (factor := cholesky_factor(P)) is None:
            cause = "the matrix of matrix_frac is not positive definite"
            raise DataError(cause, "add a small multiple of eye(n) to it")
        return np.linalg.inv(factor)


@spelling(MatrixFraction)
def _with_a_constant_side(call: Call) -> Expression | None:
    x, P = call.operands
    if not P.is_constant:
        return FixedFraction.call(P, x) if x.is_constant else None
    whitening = Whitening.call(P)
    whitening.span = P.span
    return Sum.call(Square.call(whitening @ x))
