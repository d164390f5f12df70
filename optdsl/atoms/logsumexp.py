"""The log of a sum of exponentials, and the spellings that would overflow without it."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, Shape, is_scalar, spread, times
from optdsl.atoms.base import Coupled, Reduction, reduced_axes
from optdsl.atoms.exponential import Exp, Log, x_log_x
from optdsl.atoms.layouts import with_axes_kept
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.linear import Sum
from optdsl.atoms.logistic import Logistic
from optdsl.errors import ShapeError
from optdsl.expressions import Call, Expression, Literal, Sign, Values
from optdsl.expressions.arithmetic import Add, Divide
from optdsl.expressions.indexing import Index
from optdsl.expressions.spelling import operand_of, operands_of, spelling, unscaled
from optdsl.operators import Matrix, Operator
from optdsl.operators.deflated import Deflated

_SAFE = 50.0  # below this size, exponents need no shift


class LogSumExp(Coupled, Reduction):
    """log Σ eˣ"""

    name = "logsumexp"
    monotone = Sign.NONNEGATIVE
    axis: int | None = None

    @classmethod
    def shape(cls, x: Expression, axis: Literal | None = None, **others: Expression) -> Shape:
        if not x.size:
            raise ShapeError(f"{x.words()} has no entries, so its logsumexp is not finite")
        return super().shape(x, axis)

    def value(self, x: Array) -> Array:
        axes = reduced_axes(np.ndim(x), self.axis)
        kept = [size for k, size in enumerate(np.shape(x)) if k not in axes]
        return Lines(np.shape(x), axes, 1.0).each(x).reshape(kept)

    def combine(self, total: Array, t: Array) -> Array:
        return np.logaddexp(total, t)

    def share(self, t: Array, total: Array) -> Array:
        return np.exp(t - total)

    def summed(self, shape: Shape, weights: Array) -> tuple[Coupled, Array]:
        axes = reduced_axes(len(shape), self.axis)
        return (
            (Lines(shape, axes, 1.0), weights) if is_scalar(weights) else (Lines(shape, axes, weights), 1.0)
        )

    def epigraph(self, lift: Lifting, *operands: Expression) -> Expression:
        (x,) = operands
        level = lift.variable(np.shape(self.value(np.zeros(x.shape))))
        lift.require(Sum.call(Exp.call(x - with_axes_kept(level, x.shape, self.axis)), axis=self.axis) <= 1)
        return level


class Lines(Coupled):
    """Σ weights[i] * logsumexp(line i) of a flat array, whose lines run along `axes` of `extent`."""

    monotone = Sign.NONNEGATIVE
    strictly_convex = True  # but for adding a constant to a line, which `far_slope` allows for
    slope_range = (0.0, math.inf)
    extent: Shape
    axes: tuple[int, ...]
    weights: Array

    def __post_init__(self) -> None:
        self.length = math.prod(self.extent[k] for k in self.axes)
        self._last = tuple(range(len(self.extent) - len(self.axes), len(self.extent)))
        self.in_rows = self.axes == self._last

    def lines(self, t: Array) -> Array:
        """A row for each line."""
        return np.moveaxis(np.reshape(t, self.extent), self.axes, self._last).reshape(-1, self.length)

    def flat(self, lines: Array) -> Array:
        if not self.in_rows:
            moved = np.moveaxis(np.empty(self.extent, np.dtype([])), self.axes, self._last).shape
            lines = np.moveaxis(lines.reshape(moved), self._last, self.axes)
        return lines.reshape(-1)

    def _exponentials(self, t: Array) -> tuple[Array, Array, Array]:
        """Each line's exponentials, their sum, and the shift that keeps them in range."""
        lines, shift = self.lines(t), 0.0
        if not -_SAFE < lines.min() <= lines.max() < _SAFE:
            shift = np.nan_to_num(lines.max(axis=1), posinf=0, neginf=0)
            lines = lines - shift[:, None]
        powers = np.exp(lines)
        return powers, powers @ np.ones(self.length), shift

    def each(self, t: Array) -> Array:
        _, sums, shift = self._exponentials(t)
        return np.log(sums) + shift

    def value(self, t: Array) -> Array:
        return np.sum(times(self.weights, self.each(t)))

    def gradient(self, t: Array) -> Array:
        powers, sums, _ = self._exponentials(t)
        powers *= (self.weights / sums)[:, None]
        return self.flat(powers)

    def hessian(self, t: Array) -> tuple[float, Operator]:
        powers, sums, _ = self._exponentials(t)
        return 1.0, Covariances(self, powers / sums[:, None])

    def conjugate(self, s: Array) -> Array:
        lines = self.lines(s)
        sums = lines @ np.ones(self.length)
        if np.any(np.abs(sums - self.weights) > 1e-12 * self.weights):
            return math.inf
        return np.sum(x_log_x(lines)) - np.sum(x_log_x(sums))

    def far_point(self, direction: Array, blur: float) -> Array:
        lines = self.lines(direction)
        return self.flat(-1e4 * (lines < lines.max(axis=1, keepdims=True) - blur))

    def far_slope(self, direction: Array) -> tuple[float, bool]:
        lines = self.lines(direction)
        highest = lines.max(axis=1)
        widths = self.weights * (highest - lines.min(axis=1))
        return float(np.sum(self.weights * highest)), bool(
            np.any(widths > 1e-6 * np.abs(lines).max() * self.weights)
        )


class Covariances(Deflated):
    """For each line with probabilities p, its weight times diag(p) - ppᵀ."""

    def __init__(self, atom: Lines, chances: Array) -> None:
        self.atom, self.chances, self.block_size = atom, chances, atom.length if atom.in_rows else None
        weights = spread(atom.weights, len(chances))
        super().__init__(atom.flat(weights[:, None] * chances), weights)

    @cached_property
    def diagonal(self) -> Array:
        return self.bound * (1 - self.atom.flat(self.chances))

    def mean_block(self) -> Array:
        weighted = self.atom.lines(self.bound)
        return (np.diag(weighted.sum(axis=0)) - weighted.T @ self.chances) / len(weighted)

    def means(self, x: Array) -> Array:
        return np.einsum("ik,ik->i", self.chances, self.atom.lines(x))

    def shared_out(self, y: Array) -> Array:
        return self.atom.flat(y[:, None] * self.chances)

    def means_of_columns(self, block: Matrix) -> Matrix:
        count, size = len(self.chances), self.shape[0]
        places, starts = self.atom.lines(np.arange(size)).ravel(), np.arange(0, size + 1, self.atom.length)
        return Matrix(sp.csr_array((self.chances.ravel(), places, starts), shape=(count, size))).times(block)

    def _congruent(self, block: Matrix) -> Array:
        """Dense features times a matrix of unknowns give columns that fill one class each, for BLAS."""
        (count, classes), width = self.chances.shape, block.shape[1]
        if not (self.atom.in_rows and block.is_plain_sparse and block.cost > 0.1 * count * width):
            return super()._congruent(block)
        entries = block.entries.tocsc()
        rows, kinds = np.divmod(entries.indices, classes)
        lengths = np.diff(entries.indptr)
        owners = kinds[np.minimum(entries.indptr[:-1], entries.nnz - 1)]
        if not np.array_equal(kinds, np.repeat(owners, lengths)):
            return super()._congruent(block)
        features = sp.csr_array((entries.data, rows, entries.indptr), shape=(width, count)).toarray()
        features *= np.sqrt(self.weights)
        means = features * np.ascontiguousarray(self.chances.T)[owners]
        total = -(means @ means.T)
        for owner in np.unique(owners):
            own = np.flatnonzero(owners == owner)
            total[np.ix_(own, own)] += means[own] @ features[own].T
        return total


def _exponent(node: Expression) -> Expression | None:
    """t, if the node is exp(t) times constants that are positive."""
    factor, core = unscaled(node)
    if (t := operand_of(core, Exp)) is None or t.is_complex or factor is None:
        return None if t is None or t.is_complex else t
    return t + Log.call(factor) if not factor.is_complex and np.all(Values().numeric(factor) > 0) else None


def _logarithm(node: Expression) -> Expression | None:
    """log(node) with no exponential left to overflow, if the node is made of exponentials."""
    if (t := _exponent(node)) is not None or not isinstance(node, Call):
        return t
    if node.function is Sum and (t := _exponent(node.operands[0])) is not None:
        return LogSumExp.call(t, **node.settings)
    if node.function is Index and (whole := _logarithm(node.operands[0])) is not None:
        return Index.call(whole, **node.settings)
    if len(pair := [_exponent(part) for part in operands_of(node, Add)]) and all(t is not None for t in pair):
        return pair[0] + Logistic.call(pair[1] - pair[0])  # type: ignore[operator]
    factor, core = unscaled(node)
    if factor is not None and not factor.is_complex and (rest := _logarithm(core)) is not None:
        return rest + Log.call(factor) if np.all(Values().numeric(factor) > 0) else None
    return None


@spelling(Log)
def _log_of_exponentials(call: Call) -> Expression | None:
    return _logarithm(call.operands[0])


@spelling(Divide)
def _over_exponentials(call: Call) -> Expression | None:
    """A softmax becomes exp(t - logsumexp(t)), and y/exp(t) becomes y*exp(-t)."""
    top, bottom = call.operands
    if bottom.is_constant:
        return None
    if (t := _exponent(top)) is not None and (below := _logarithm(bottom)) is not None:
        return Exp.call(t - below)
    return None if (below := _exponent(bottom)) is None else top * Exp.call(-below)
