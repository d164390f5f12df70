"""Complex linear maps as real ones. A complex vector is held as (real, imaginary) pairs, as in memory."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, is_scalar, spread
from optdsl.operators.base import Operator
from optdsl.operators.combinations import AlongAxis, Product, compose
from optdsl.operators.grid import Differences
from optdsl.operators.matrix import Matrix, MatrixFree
from optdsl.operators.selection import Scatter, Selection
from optdsl.operators.transforms import Convolution, Cosine, as_complex, as_pairs


class Embedding(Scatter):
    """Real numbers as pairs."""

    def __init__(self, size: int) -> None:
        super().__init__(2 * size, 2 * np.arange(size))

    def apply(self, x: Array) -> Array:
        return as_pairs(x)

    def adjoint(self, y: Array) -> Array:
        return np.ascontiguousarray(y[::2])

    def __str__(self) -> str:
        return "real numbers as complex"


def on_pairs(operator: Operator) -> Operator:
    """The same map of complex vectors, between their pairs. It keeps its kind where it can."""
    if isinstance(operator, Selection):
        index, scale = operator.index, operator.scale
        index = None if index is None else (2 * index[:, None] + np.arange(2)).reshape(-1)
        if np.iscomplexobj(scale):
            factor = Paired(Selection(operator.shape[0], None, scale))
            return compose(factor, Selection(2 * operator.shape[1], index))
        return Selection(2 * operator.shape[1], index, scale if is_scalar(scale) else np.repeat(scale, 2))
    if isinstance(operator, Product):
        return compose(on_pairs(operator.outer), on_pairs(operator.inner))
    if isinstance(operator, Cosine):
        return Cosine((*operator.grid, 2), len(operator.axes), operator.inverse)
    if isinstance(operator, Differences):
        return Differences((*operator.grid, 2), operator.axes, operator.padded)
    if isinstance(operator, Convolution):
        return Convolution((*operator.grid, 2), operator.kernel)
    return Paired(operator)


class ComplexConvolution(Operator):
    """With a complex kernel. Like a complex `Matrix`, it is only ever used inside `Paired`."""

    def __init__(self, real: Convolution, imaginary: Convolution) -> None:
        self.parts, self.shape, self.explicit = (real, imaginary), real.shape, real.explicit

    def apply(self, x: Array) -> Array:
        real, imaginary = (_by_parts(part.apply, x) for part in self.parts)
        return real + 1j * imaginary

    def adjoint(self, y: Array) -> Array:
        real, imaginary = (_by_parts(part.adjoint, y) for part in self.parts)
        return real + 1j * imaginary

    def columns(self, index: Array) -> Matrix:
        real, imaginary = (part.columns(index).entries for part in self.parts)
        return Matrix(real + 1j * imaginary)

    @property
    def cost(self) -> float:
        return self.parts[0].cost

    def __str__(self) -> str:
        return str(self.parts[0])


def _by_parts(product: Array, z: Array) -> Array:
    """A real map's product with a complex vector."""
    return product(np.ascontiguousarray(z.real)) + 1j * product(np.ascontiguousarray(z.imag))


def _core(operator: Operator) -> Operator:
    return operator.operator if isinstance(operator, AlongAxis) else operator


def _is_complex(operator: Operator) -> bool:
    core = _core(operator)
    held = (
        core.operator if isinstance(core, MatrixFree) else getattr(core, "entries", getattr(core, "scale", 0))
    )
    return isinstance(core, ComplexConvolution) or np.iscomplexobj(held)


def _split(operator: Operator) -> tuple[Operator, ...]:
    """The real and the imaginary part of a stored complex map, as views."""
    if isinstance(operator, AlongAxis):
        return tuple(AlongAxis(part, operator.before, operator.after) for part in _split(operator.operator))
    if isinstance(operator, Selection):
        return tuple(Selection(operator.shape[1], None, part(operator.scale)) for part in (np.real, np.imag))
    if isinstance(operator, ComplexConvolution):
        return operator.parts
    assert isinstance(operator, Matrix)
    return Matrix(operator.entries.real, operator.left, operator.right), Matrix(operator.entries.imag)


class Paired(Operator):
    """A real or complex map, whose own `adjoint` is the plain transpose unless it is a user's."""

    def __init__(self, operator: Operator) -> None:
        self.operator, self.explicit = operator, operator.explicit
        self.shape = (2 * operator.shape[0], 2 * operator.shape[1])
        self.is_complex = _is_complex(operator)
        self._is_users = isinstance(_core(operator), MatrixFree)

    @cached_property
    def _parts(self) -> tuple[Operator, ...]:
        return _split(self.operator) if self.is_complex else (self.operator,)

    def apply(self, x: Array) -> Array:
        product, z = self.operator.apply, as_complex(x)
        return as_pairs(product(z) if self.is_complex else _by_parts(product, z))

    def adjoint(self, y: Array) -> Array:
        product, z = self.operator.adjoint, as_complex(y)
        if not self.is_complex:
            return as_pairs(_by_parts(product, z))
        return as_pairs(product(z) if self._is_users else product(z.conj()).conj())

    def columns(self, index: Array) -> Matrix:
        """Of a complex column c, the real part's column holds c and the imaginary part's holds i·c."""
        turns, height = np.where(index % 2, 1j, 1), self.operator.shape[0]
        distinct, repeated = np.unique(index // 2, return_inverse=True)
        if self._is_users:
            units = (np.arange(self.shape[1] // 2) == position for position in distinct)
            found = np.array([self.operator.apply(1.0 * unit) for unit in units]).reshape(-1, height).T
        else:
            blocks = [part.columns(distinct) for part in self._parts]
            entries = [block.entries if block.is_plain_sparse else block.to_dense() for block in blocks]
            found = entries[0] + 1j * entries[1] if self.is_complex else entries[0]
        if not sp.issparse(found):
            return Matrix(as_pairs(found.T[repeated] * turns[:, None]).reshape(len(index), 2 * height).T)
        chosen = sp.csc_array(found)[:, repeated]
        values = as_pairs(chosen.data * np.repeat(turns, np.diff(chosen.indptr)))
        rows = (2 * chosen.indices[:, None].astype(np.int64) + np.arange(2)).reshape(-1)
        paired = sp.csc_array(
            (values, rows, 2 * chosen.indptr.astype(np.int64)), shape=(2 * height, len(index))
        )
        paired.eliminate_zeros()
        return Matrix(paired)

    def column_squares(self, weights: Array = 1.0) -> Array:
        if self._is_users:
            return super().column_squares(weights)
        if is_scalar(weights) or np.array_equal(weights[::2], weights[1::2]):
            shared = weights if is_scalar(weights) else weights[::2].copy()
            return np.repeat(sum(part.column_squares(shared) for part in self._parts), 2)
        sides = spread(weights, self.shape[0]).reshape(-1, 2).T.copy()
        squares = [
            sum(part.column_squares(side) for part, side in zip(self._parts, order, strict=False))
            for order in (sides, sides[::-1])
        ]
        return np.column_stack(squares).reshape(-1)

    @property
    def cost(self) -> float:
        return (4 if self.is_complex else 2) * self.operator.cost

    @property
    def key(self) -> Hashable:
        is_factor = isinstance(self.operator, Selection)  # whose own key takes its scale for a real number
        return id(self) if is_factor else (Paired, self.operator.key)

    def __str__(self) -> str:
        return f"{self.operator}, on complex numbers"
