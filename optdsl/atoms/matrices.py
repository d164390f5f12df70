"""Functions of a matrix's singular values or eigenvalues, and the semidefinite cone."""

from __future__ import annotations

import math

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.inverses import SmoothLogBarrier
from optdsl.atoms.spectra import OfEigenvalues, OfSingularValues, OfSymmetric, log_determinant, water_level
from optdsl.expressions import Call, Curvature, Expression
from optdsl.expressions.indexing import Transpose
from optdsl.expressions.spelling import operand_of, spelling
from optdsl.operators.singular import largest_singular_value


class Nuclear(OfSingularValues):
    """The sum of a matrix's singular values."""

    name = "nuclear"
    is_trace_norm = True

    def of_spectrum(self, values: Array) -> float:
        return float(np.sum(values))

    def spectrum_prox(self, values: Array, step: float) -> Array:
        return np.maximum(values - step, 0)

    def floor(self, step: float) -> float:
        return step

    def dual_size(self, s: Array) -> float:
        return largest_singular_value(s)


class SpectralNorm(OfSingularValues):
    """A matrix's largest singular value."""

    name = "spectral"

    def of_spectrum(self, values: Array) -> float:
        return float(np.max(values, initial=0))

    def spectrum_prox(self, values: Array, step: float) -> Array:
        return np.minimum(values, max(water_level(values, step), 0))

    def value(self, t: Array) -> Array:
        return np.float64(largest_singular_value(t))

    def dual_size(self, s: Array) -> float:
        return float(Nuclear().value(s))


class LambdaMax(OfEigenvalues):
    """A symmetric matrix's largest eigenvalue."""

    name = "lambda_max"

    def of_spectrum(self, values: Array) -> float:
        return float(np.max(values))

    def spectrum_prox(self, values: Array, step: float) -> Array:
        return np.minimum(values, water_level(values, step))


class LambdaMin(OfSymmetric):
    """A symmetric matrix's smallest eigenvalue."""

    name = "lambda_min"
    curvature = Curvature.CONCAVE

    def value(self, t: Array) -> Array:
        return -LambdaMax().value(-t)

    def opposite(self) -> OppositeLambdaMin:
        return OppositeLambdaMin()


class OppositeLambdaMin(OfEigenvalues):
    def of_spectrum(self, values: Array) -> float:
        return -float(np.min(values))

    def spectrum_prox(self, values: Array, step: float) -> Array:
        return -LambdaMax().spectrum_prox(-values, step)


class LogDet(OfSymmetric):
    """The logarithm of a symmetric matrix's determinant; −∞ unless it is positive definite."""

    name = "logdet"
    curvature = Curvature.CONCAVE

    def value(self, t: Array) -> Array:
        return log_determinant(t)

    def opposite(self) -> LogBarrier:
        return LogBarrier()


class LogBarrier(OfEigenvalues):
    """−logdet"""

    is_log_barrier = True

    def of_spectrum(self, values: Array) -> float:
        return -float(np.sum(np.log(values))) if np.all(values > 0) else math.inf

    def spectrum_prox(self, values: Array, step: float) -> Array:
        larger = (np.abs(values) + np.sqrt(values**2 + 4 * step)) / 2
        return np.where(values > 0, larger, step / larger)

    def value(self, t: Array) -> Array:
        return -log_determinant(t)

    def smoothed(self) -> SmoothLogBarrier:
        return SmoothLogBarrier()


class NegativeSemidefinite(OfEigenvalues):
    """The indicator of the cone that a condition `<< 0` names. Its prox is the projection."""

    def of_spectrum(self, values: Array) -> float:
        return 0.0 if np.max(values) <= 1e-14 * len(values) * np.max(np.abs(values)) else math.inf

    def spectrum_prox(self, values: Array, step: float) -> Array:
        return np.minimum(values, 0)


@spelling(Nuclear, SpectralNorm)
def _without_a_transpose(call: Call) -> Expression | None:
    matrix = operand_of(call.operands[0], Transpose)
    return None if matrix is None else call.function.call(matrix)
