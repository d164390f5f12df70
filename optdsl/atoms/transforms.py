"""Convolution, and the Fourier and cosine transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.errors import ShapeError
from optdsl.expressions import Call, Expression, Linear, Values
from optdsl.expressions.arithmetic import Bilinear
from optdsl.expressions.graph import both_shapes
from optdsl.operators import Operator, Scatter, Selection, compose
from optdsl.operators.pairs import ComplexConvolution, on_pairs
from optdsl.operators.transforms import (
    Convolution,
    Cosine,
    Fourier,
    as_complex,
    as_pairs,
    transform,
    wrapped_positions,
)


class Conv(Bilinear):
    """conv(x, kernel): circular convolution of a vector or an image, with the kernel centred at size//2.

    The result has the shape of x. Each channel of a colour image is convolved on its own.
    """

    name = "conv"
    arity = 2

    @classmethod
    def usage(cls) -> str:
        return "conv(x, kernel)"

    @classmethod
    def shape(cls, x: Expression, kernel: Expression) -> Shape:
        if (x.ndim, kernel.ndim) not in ((1, 1), (2, 2), (3, 2)) or not kernel.size:
            hint = "give two vectors, or an image and a matrix; k[None, :] blurs along rows"
            raise ShapeError(f"shapes do not match in conv: {both_shapes(x, kernel)}", hint)
        if any(small > large for small, large in zip(kernel.shape, x.shape, strict=False)):
            cause = f"the kernel of conv is larger than what it convolves: {both_shapes(x, kernel)}"
            raise ShapeError(cause, "the kernel comes second; crop it, or pad the signal")
        return x.shape

    def value(self, x: Array, kernel: Array) -> Array:
        operator = _convolution(x.shape, kernel)
        if np.iscomplexobj(x) or np.iscomplexobj(kernel):
            return as_complex(on_pairs(operator).apply(as_pairs(x))).reshape(x.shape)
        result = operator.apply(x).reshape(x.shape)
        # Rounding in the transforms must not put a blurred intensity outside the domain of log or sqrt.
        return np.maximum(result, 0) if x.min() >= 0 and kernel.min() >= 0 else result

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        known, small = values.numeric(call.operands[1 - slot]), call.operands[1].shape
        if slot == 0:
            return _convolution(call.shape, known)
        # Convolution commutes: the signal, centred, is a kernel for the unknown one laid out on its grid.
        grid = call.shape[: len(small)]
        placed = Scatter(math.prod(grid), wrapped_positions(small, grid))
        centred = np.roll(known, [size // 2 for size in grid], tuple(range(len(grid))))
        if centred.ndim == len(grid):
            return compose(_convolution(grid, centred), placed)
        channels = call.shape[2]
        into_first_channel = Scatter(call.size, channels * placed.gather.positions)
        return compose(_convolution(call.shape, np.roll(centred, channels // 2, 2)), into_first_channel)


def _convolution(grid: Shape, kernel: Array) -> Operator:
    if np.iscomplexobj(kernel):
        return ComplexConvolution(Convolution(grid, kernel.real), Convolution(grid, kernel.imag))
    return Convolution(grid, kernel)


class Transform(Linear):
    """An orthonormal transform over all axes."""

    is_orthogonal = True
    inverse: ClassVar[bool] = False

    @classmethod
    def shape(cls, x: Expression) -> Shape:
        return x.shape

    def value(self, x: Array) -> Array:
        x = np.asarray(x, complex if self.on_pairs else None)
        return transform(f"{self.name}n", x, tuple(range(x.ndim)))


class Dct(Transform):
    """The orthonormal cosine transform of type II, over all axes."""

    name = "dct"

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        return Cosine(call.shape, call.ndim, self.inverse) if call.size > 1 else Selection(call.size)


class Idct(Dct):
    """The inverse of dct."""

    name, inverse = "idct", True


class Fft(Transform):
    """The orthonormal Fourier transform over all axes."""

    name, on_pairs = "fft", True

    @classmethod
    def gives_complex(cls, args: Sequence[Expression]) -> bool:
        return True

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        return Fourier((*call.shape, 2), call.ndim, self.inverse)


class Ifft(Fft):
    """The inverse of fft."""

    name, inverse = "ifft", True
