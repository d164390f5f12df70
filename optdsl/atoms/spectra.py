"""Lifts a symmetric function of a vector to the eigenvalues or singular values of a matrix.

Its prox lifts with it: Lewis, "The convex analysis of unitarily invariant matrix functions", 1995.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.atoms.base import Atom, Coupled, Proximal
from optdsl.errors import ModelError, ShapeError
from optdsl.expressions import Call, Expression, Function, Values, Variable, walk
from optdsl.operators.singular import Factors, PartialSVD

_LEAST_PIVOT = 1e-12
_FAR = 2.0**100  # a multiple of the variables at which an affine map's offset is lost in rounding


class Spectral(Proximal):
    """A convex function of a matrix's spectrum. A subclass states it for the vector of those values.

    A solver asks for the value of a prox, and a constraint for the prox of one matrix at several steps,
    so the last decomposition is kept.
    """

    is_log_barrier = False  # its Hessian is X⁻¹ ⊗ X⁻¹
    is_trace_norm = False  # it is the least of (‖A‖² + ‖B‖²)/2 over the factorisations X = ABᵀ

    def __post_init__(self) -> None:
        self._given: tuple[Array, Any] = (None, None)  # the last matrix, and its decomposition
        self._made: tuple[Array, Array] = (None, None)  # its prox, and that one's spectrum

    def of_spectrum(self, values: Array) -> float:
        raise NotImplementedError

    def spectrum_prox(self, values: Array, step: float) -> Array:
        raise NotImplementedError

    def spectrum(self, t: Array) -> Array:
        raise NotImplementedError

    def lifted_prox(self, t: Array, step: float) -> tuple[Array, Array]:
        """The prox and its spectrum."""
        raise NotImplementedError

    def value(self, t: Array) -> Array:
        if np.array_equal(t, self._made[0]):
            return np.float64(self.of_spectrum(self._made[1]))
        return np.float64(self.of_spectrum(self.spectrum(t)) if np.isfinite(t).all() else math.inf)

    def prox(self, t: Array, step: float) -> Array:
        if not np.isfinite(t).all():
            return t
        self._made = self.lifted_prox(t, step)
        return self._made[0].copy()

    def prox_seconds(self, shape: Shape) -> float:
        return 3e-5 + math.prod(shape) * (6e-8 + 1e-10 * min(shape))


class OfSingularValues(Spectral):
    nonnegative = True

    @classmethod
    def shape(cls, x: Expression) -> Shape:
        if x.ndim != 2:
            cause = f"{cls.name} takes a matrix, and {x.words()} has shape {x.shape}"
            raise ShapeError(cause, "for a vector, use l1, l2 or linf; or reshape it")
        return ()

    def floor(self, step: float) -> float:
        """The prox sends singular values up to this one to zero, so they need not be computed."""
        return 0.0

    @cached_property
    def _svd(self) -> PartialSVD:
        return PartialSVD()

    def spectrum(self, t: Array) -> Array:
        return np.linalg.svd(t, compute_uv=False)

    def factored_prox(self, t: Array, step: float, error: float = 0.0) -> Factors:
        """The prox as factors, to within about `error` in the Frobenius norm."""
        factors = self._svd.above(t, self.floor(step), error)
        return factors.with_values(self.spectrum_prox(factors.s, step))

    def lifted_prox(self, t: Array, step: float) -> tuple[Array, Array]:
        floor, factors = self._given[1] if np.array_equal(t, self._given[0]) else (math.inf, None)
        if factors is None or (self.floor(step) < floor and len(factors.s) < min(t.shape)):
            factors = self._svd.above(t, self.floor(step))
            self._given = t.copy(), (self.floor(step), factors)
        factors = factors.with_values(self.spectrum_prox(factors.s, step))
        return factors.dense(), factors.s


class OfSymmetric(Atom):
    """A function whose last operand must be a symmetric matrix."""

    needs_matrix_cone = True

    @classmethod
    def shape(cls, *operands: Expression, **settings: Expression) -> Shape:
        x = operands[-1]
        if x.ndim != 2 or x.shape[0] != x.shape[1] or not x.size:
            raise ShapeError(f"{cls.name} takes a square matrix, and {x.words()} has shape {x.shape}")
        return ()

    @classmethod
    def bound(cls, call: Call, values: Values) -> Function:
        require_symmetric(call.operands[-1], call.operands[-1].shape, values, cls.spelled or cls.name)
        return super().bound(call, values)

    def smoothed(self) -> Coupled | None:
        """The same function of the flat matrix, with derivatives, if it has them."""
        return None


class OfEigenvalues(OfSymmetric, Spectral):
    def spectrum(self, t: Array) -> Array:
        return np.linalg.eigvalsh(symmetrised(t))

    def lifted_prox(self, t: Array, step: float) -> tuple[Array, Array]:
        if not np.array_equal(t := symmetrised(t), self._given[0]):
            self._given = t, np.linalg.eigh(t)
        values, vectors = self._given[1]
        new = self.spectrum_prox(values, step)
        # From whichever has the lower rank, the answer or its difference from t.
        is_near = np.count_nonzero(new != values) < np.count_nonzero(new) and (
            np.max(np.abs(values)) <= 100 * np.max(np.abs(new))
        )
        weights = new - values if is_near else new
        used = vectors[:, weights != 0]
        product = symmetrised((used * weights[weights != 0]) @ used.T)
        return t + product if is_near else product, new


def symmetrised(square: Array) -> Array:
    return (square + square.T) / 2


def cholesky_factor(symmetric: Array) -> Array:
    """None unless the matrix is positive definite by more than rounding, in any units of its rows."""
    try:
        factor = np.linalg.cholesky(symmetrised(symmetric))
    except np.linalg.LinAlgError:
        return None
    return factor if np.all(factor.diagonal() ** 2 > _LEAST_PIVOT * symmetric.diagonal()) else None


def log_determinant(symmetric: Array) -> Array:
    """−∞ unless the matrix is positive definite."""
    factor = cholesky_factor(symmetric)
    return np.float64(-math.inf) if factor is None else 2 * np.sum(np.log(factor.diagonal()))


def water_level(values: Array, volume: float) -> float:
    """The level with Σ max(values - level, 0) = volume."""
    means = (np.cumsum(np.sort(values)[::-1]) - volume) / np.arange(1, len(values) + 1)
    return float(np.max(means))


def require_symmetric(matrix: Expression, shape: Shape, values: Values, user: str) -> None:
    """Raise unless `matrix`, broadcast to `shape`, is symmetric up to rounding whatever its variables are."""
    if not matrix.ndim or (isinstance(matrix, Variable) and matrix.symmetric):
        return
    nodes = list(walk([matrix], lambda node: not node.is_constant))
    data = [(node, values.stored(node)) for node in nodes if node.is_constant]
    variables = [node for node in nodes if isinstance(node, Variable)]
    random = np.random.default_rng(0)
    for size in (0.0,) if not variables else (0.0, _FAR) if matrix.is_affine else (1.0,):
        draws = [size * random.uniform(0.5, 1.5, variable.shape) for variable in variables]
        given = [
            (v, a + a.swapaxes(-1, -2) if v.symmetric else a) for v, a in zip(variables, draws, strict=True)
        ]
        value = np.broadcast_to(Values([*data, *given], values.seed).numeric(matrix), shape)
        with np.errstate(all="ignore"):
            sizes = np.abs(value)
            roots = np.sqrt(sizes.diagonal())
            uneven = np.abs(value - value.T) > 1e-6 * (sizes + np.outer(roots, roots)) + 1e-12 * sizes.max()
        if uneven.any():
            i, j = np.unravel_index(uneven.argmax(), shape)
            cause = (
                f"{user} takes a symmetric matrix, and entries [{i}, {j}] and [{j}, {i}] of {matrix.words()}"
            )
            plain = [v.name for v in variables if size and not v.symmetric and v.shape[-2:] == shape]
            declare = f"declare {plain[0]} symmetric, or " if plain else ""
            hint = f"{declare}use the symmetric part, (A + A.T)/2"
            raise ModelError(f"{cause} {'can ' * bool(size)}differ", hint, matrix.span)
