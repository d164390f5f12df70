"""−logdet P and xᵀP⁻¹x by their derivatives, for a P made from other unknowns, as in experimental design."""

from __future__ import annotations

import math

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.base import Coupled
from optdsl.atoms.spectra import cholesky_factor, log_determinant, symmetrised
from optdsl.operators import Matrix, Operator


class SmoothLogBarrier(Coupled):
    is_matrix_free = True

    def value(self, t: Array) -> Array:
        return -log_determinant(_square(t))

    def gradient(self, t: Array) -> Array:
        return -_inverse(t).ravel()

    def conjugate(self, s: Array) -> Array:
        return self.value(-s) - math.isqrt(len(s))

    def hessian(self, t: Array) -> tuple[float, Operator]:
        return 1.0, _Sandwich(W := _inverse(t), W)


class SmoothFraction(Coupled):
    is_matrix_free = nonnegative = True
    x: Array  # a matrix

    def value(self, t: Array) -> Array:
        value = np.sum(self.x * (_inverse(t) @ self.x))
        return value if value == value else np.float64(math.inf)

    def gradient(self, t: Array) -> Array:
        solved = _inverse(t) @ self.x
        return -(solved @ solved.T).ravel()

    def conjugate(self, s: Array) -> Array:
        values = np.linalg.eigvalsh(S := -symmetrised(_square(s))) if np.isfinite(s).all() else [-1.0]
        if values[0] < -1e-14 * abs(values[-1]):
            return np.float64(math.inf)
        squares = np.linalg.eigvalsh(self.x.T @ S @ self.x)
        return -2 * np.sum(np.sqrt(squares[squares > 1e-15 * abs(squares[-1])]))

    def hessian(self, t: Array) -> tuple[float, Operator]:
        return 2.0, _Sandwich(_inverse(t), -_square(self.gradient(t)))


def _square(t: Array) -> Array:
    return t.reshape(-1, math.isqrt(t.size))


def _inverse(t: Array) -> Array:
    """NaN outside the domain."""
    if (factor := cholesky_factor(_square(t))) is None:
        return np.full_like(_square(t), math.nan)
    root = np.linalg.inv(factor)
    return root.T @ root


class _Sandwich(Operator):
    """D ↦ (W @ D @ V + V @ D @ W) / 2, for symmetric W and V."""

    explicit = False

    def __init__(self, W: Array, V: Array) -> None:
        self.W, self.V, self.shape = W, V, (W.size, W.size)

    def apply(self, x: Array) -> Array:
        W, V, squares = self.W, self.V, x.T.reshape(-1, *self.W.shape)
        return (W @ squares @ V + V @ squares @ W).reshape(x.T.shape).T / 2

    def adjoint(self, y: Array) -> Array:
        return self.apply(y)

    def columns(self, index: Array) -> Matrix:
        return Matrix(self.apply(1.0 * (np.arange(self.W.size)[:, None] == index)))

    @property
    def cost(self) -> float:
        return 4.0 * len(self.W) ** 3

    def __str__(self) -> str:
        return "a product on both sides"
