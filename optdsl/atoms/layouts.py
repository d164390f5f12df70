"""Linear maps that lay entries out anew: reshaping, stacking, diagonals and outer products."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, Shape
from optdsl.atoms.base import reduced_axes
from optdsl.atoms.linear import Sum
from optdsl.errors import ModelError, ShapeError
from optdsl.expressions import Call, Expression, Function, Literal, Values, as_expression, builder
from optdsl.expressions.arithmetic import Add, MatMul, Negate
from optdsl.expressions.function import Rearranging
from optdsl.expressions.indexing import Joining, hollow
from optdsl.expressions.spelling import operand_of, operands_of, scaled, spelling, unscaled
from optdsl.expressions.values import as_operator, numeric, whole_numbers, with_numbers
from optdsl.operators import Matrix, Operator, Scatter, Selection, join

_LARGE_OUTER = 2**20  # entries


class Reshape(Rearranging):
    name, spelled = "reshape(x, shape)", "reshape"
    raw = True
    structural = ("size",)
    size: Shape

    @classmethod
    def shape(cls, x: Expression, size: Literal) -> Shape:
        try:
            return hollow(x.shape).reshape(size.value).shape
        except (ValueError, TypeError):
            cause = f"{x.words()} has shape {x.shape}, which cannot become {size.value}"
            raise ShapeError(cause, f"the sizes must multiply to {x.size}; one may be -1") from None

    def value(self, x: Any) -> Array:
        if sp.issparse(x) and len(self.size) == 2:
            return sp.csr_array(x.reshape(self.size))
        return (x if isinstance(x, np.ndarray) else numeric(x)).reshape(self.size)

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        return Selection(call.size)


@builder("reshape")
def reshape(x: Any, *sizes: Any, shape: Any = None, size: Any = None, order: Any = "C") -> Expression:
    """The entries in a new shape, row by row, or column by column with order="F". One size may be -1."""
    given = [whole_numbers(part, "a size") for part in (*sizes, shape, size) if part is not None]
    target = tuple(number for part in given for number in (part if isinstance(part, tuple) else [part]))
    x, order = as_expression(x), getattr(as_expression(order), "value", None)
    if not given or not isinstance(order, str) or order not in ("C", "F"):
        raise ModelError("wrong arguments for reshape", 'write reshape(x, (m, n)), with order="C" or "F"')
    return Reshape.call(x, Literal(target)) if order == "C" else Reshape.call(x.T, Literal(target[::-1])).T


class Stack(Joining):
    raw = True
    matrix_axis: ClassVar[int]

    def value(self, *parts: Any) -> Any:
        if not any(sp.issparse(part) or isinstance(part, Matrix) for part in parts):
            return super().value(*parts)
        blocks = [as_operator(np.atleast_1d(p) if np.isscalar(p) else p) for p in map(with_numbers, parts)]
        if not all(isinstance(block, Matrix) for block in blocks):
            raise ModelError("a LinearOperator cannot be stacked", "stack its products: hstack([A@x, B@x])")
        if any(block.rank for block in blocks):
            return join(blocks, self.matrix_axis)
        stack = sp.hstack if self.matrix_axis else sp.vstack
        return stack([sp.csr_array(block.entries) for block in blocks], format="csr")


class VStack(Stack):
    name, spelled = "vstack(a, b)", "vstack"
    join = staticmethod(np.vstack)
    matrix_axis = 0


class HStack(Stack):
    name, spelled = "hstack(a, b)", "hstack"
    join = staticmethod(np.hstack)
    matrix_axis = 1


def _parts(arguments: tuple[Any, ...]) -> list[Expression]:
    is_listed = len(arguments) == 1 and isinstance(arguments[0], list | tuple)
    parts = [as_expression(part) for part in (arguments[0] if is_listed else arguments)]
    if not parts:
        raise ModelError("there is nothing to stack", "list the parts, as in hstack([a, b])")
    return parts


@builder("vstack")
def vstack(*parts: Any) -> Expression:
    """The parts one over another. A vector is a row."""
    return VStack.call(*_parts(parts))


@builder("hstack")
def hstack(*parts: Any) -> Expression:
    """Vectors end to end, or matrices side by side. Beside a matrix, a vector is a column."""
    given = _parts(parts)
    as_columns = any(part.ndim == 2 for part in given)
    return HStack.call(*(part[:, None] if as_columns and part.ndim == 1 else part for part in given))


class Diag(Rearranging):
    """The diagonal of a matrix, or the matrix with a vector as its diagonal; `k` places higher."""

    name = "diag"
    raw = True
    structural = ("k",)
    k: int = 0

    is_data = False

    @classmethod
    def shape(cls, x: Expression, k: Literal | None = None) -> Shape:
        offset = 0 if k is None else k.value
        if x.ndim not in (1, 2) or not isinstance(offset, int):
            raise ShapeError(f"diag takes a vector or a matrix, and one k; {x.words()} has shape {x.shape}")
        return (x.size + abs(offset),) * 2 if x.ndim == 1 else np.diagonal(hollow(x.shape), offset).shape

    @classmethod
    def bound(cls, call: Call, values: Values) -> Function:
        function: Any = super().bound(call, values)
        function.is_data = call.is_constant
        return function

    def value(self, x: Any) -> Array:
        if sp.issparse(x):
            return x.diagonal(self.k)
        x = numeric(x)
        if x.ndim == 1 and self.is_data:
            return sp.diags_array(x, offsets=self.k, format="csr")
        return np.diag(x, self.k)

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        operand = call.operands[0]
        vector, matrix = (operand, call) if operand.ndim == 1 else (call, operand)
        width = matrix.shape[1]
        places = np.arange(vector.size) * (width + 1) + (self.k if self.k >= 0 else -self.k * width)
        return Scatter(call.size, places) if operand.ndim == 1 else Selection(operand.size, places)


class Trace(Rearranging):
    """The sum of a square matrix's diagonal."""

    name = "trace"
    raw = True

    @classmethod
    def shape(cls, x: Expression) -> Shape:
        if x.ndim != 2 or x.shape[0] != x.shape[1]:
            raise ShapeError(f"trace takes a square matrix, and {x.words()} has shape {x.shape}")
        return ()

    def value(self, x: Any) -> Array:
        return numeric(Diag().value(x)).sum()


@spelling(Trace)
def _without_the_product(call: Call) -> Expression:
    factor, core = unscaled(call.operands[0])
    if (pair := operands_of(core, MatMul)) and (factor is None or not factor.ndim):
        # The transpose goes on the data, so that the variable keeps its layout.
        first, second = pair[::-1] if pair[1].is_constant else pair
        return scaled(factor, Sum.call(first.T * second))
    return Sum.call(Diag.call(call.operands[0]))


class LargeOuter(Function):
    """Of data, held as its two factors until something needs the entries."""

    name, spelled = "outer(a, b)", "outer"
    arity = 2
    raw = True

    @classmethod
    def shape(cls, a: Expression, b: Expression) -> Shape:
        return a.size, b.size

    def value(self, a: Any, b: Any) -> Matrix:
        left, right = (numeric(side).reshape(-1, 1) for side in (a, b))
        return Matrix(sp.csr_array((len(left), len(right))), left, right)


@spelling(Add)
def _off_the_diagonal(call: Call) -> Expression | None:
    """X - diag(diag(X)) as a mask, so that a penalty on it stays one on entries."""
    X, rest = call.operands
    for function in (Negate, Diag, Diag):
        if not isinstance(rest, Call) or rest.function is not function or rest.settings:
            return None
        (rest,) = rest.operands
    return (1 - np.eye(X.shape[0])) * X if rest is X and X.ndim == 2 else None


@spelling(MatMul)
def _as_a_scaling(call: Call) -> Expression | None:
    """A @ diag(v) scales A's columns, with no need of the square matrix."""
    for slot, side in enumerate(call.operands):
        other, v = call.operands[1 - slot], operand_of(side, Diag)
        if v is not None and v.shape == side.shape[1:] and other.is_constant and other.ndim == 2:
            return other * (v if slot else v[:, None])
    return None


@builder("outer")
def outer(a: Any, b: Any) -> Expression:
    """The matrix of all products aᵢbⱼ."""
    a, b = as_expression(a), as_expression(b)
    if a.size * b.size > _LARGE_OUTER and all(side.is_constant and not side.is_complex for side in (a, b)):
        return LargeOuter.call(a, b)
    return reshape(a, -1, 1) * reshape(b, 1, -1)


def with_axes_kept(reduced: Expression, shape: Shape, axis: int | None) -> Expression:
    """The result of a reduction, shaped to broadcast against the operand, whose shape is `shape`."""
    axes = reduced_axes(len(shape), axis)
    kept = [1 if k in axes else size for k, size in enumerate(shape)]
    return reshape(reduced, *kept) if reduced.ndim else reduced
