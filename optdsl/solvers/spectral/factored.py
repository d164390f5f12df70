"""Smooth losses of some entries of a matrix, plus its trace norm. The matrix is only ever held as factors.

Each round looks for directions in which the sparse gradient exceeds the norm's weight, takes proximal steps
within the span of those and the present singular vectors, which sets the rank, and then takes L-BFGS steps on
the factors A and B of X = ABᵀ, where the norm is (‖A‖² + ‖B‖²)/2. After Hastie, Mazumder, Lee and Zadeh,
"Matrix completion and low-rank SVD via fast alternating least squares", 2015, and Lee, Liang, Tang and Toh,
"Accelerating nuclear-norm regularized low-rank matrix optimization through Burer-Monteiro
decomposition", 2024.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from optdsl.analysis import Composite, Point
from optdsl.analysis.completion import Factored, SampledLayout, entries_read, find_completion, sampled
from optdsl.arrays import Array, norm, take
from optdsl.certificates import Verdict
from optdsl.certificates.completion import CompletionCertifier
from optdsl.codegen import Program
from optdsl.operators.low_rank import Pattern
from optdsl.operators.singular import Factors, orthonormal
from optdsl.solvers.base import CACHED_RATE, OVERHEAD, Refusal, Request, Solver, Step
from optdsl.solvers.descent.first_order import Secants
from optdsl.solvers.spectral.common import pausing

Work = Generator[None, None, Any]

_LEAST_PROBES = 8
_POWER_STEPS, _CORE_STEPS, _FACTOR_STEPS = 3, 3, 40
_FILTER_DEGREE = 6
_SECANT_BYTES = 2**28


class LowRankCompletion(Solver):
    name = "low-rank"
    summary = "proximal and quasi-Newton steps on the factors of a low-rank matrix"
    max_iter = 2000
    holds_factors = True

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        if (completion := find_completion(composite.form)) is None:
            raise Refusal(
                "it needs the nuclear norm of a variable, smooth losses of its entries, and no more"
            )
        self.completion = completion
        work = entries_read(composite.form, completion) + 10 * sum(completion.variable.shape)
        self.seconds = 100 * (OVERHEAD + 100 * work / CACHED_RATE)

    def programs(self) -> list[Program]:
        return [Pattern.program]

    def steps(self, x: Array) -> Iterator[Step]:
        form, tol, variable = self.composite.form, self.request.tol, self.completion.variable
        narrow = sampled(form, self.completion)
        composite = self.composite if narrow is form else Composite(narrow)
        if narrow is not form:
            x = narrow.layout.pack({v: value for v, value in self._values(x) if value.any()})
        state = _State(composite, x, x.factors[variable.name], self.request.seed)
        certifier, caution, previous = CompletionCertifier(composite, tol), 1.0, math.inf
        for iteration in count():
            if iteration:
                yield from pausing(state.advance(tol), iteration - 1)
            objective = state.objective + composite.constant
            size = min(abs(state.objective), abs(objective))
            forecast = caution * state.forecast / size if size else 0.0
            is_settled = abs(previous - state.objective) <= 1e-14 * abs(state.objective)
            verdict, previous = Verdict(objective, forecast), state.objective
            if forecast <= tol or is_settled or iteration % 16 == 15:
                verdict = certifier.check(state.point, state.factors, is_settled)
                caution *= min(max(verdict.gap / forecast, 1), 4) if 0 < forecast <= tol else 1
            yield Step(iteration, self._in_layout(state, narrow.layout), verdict)
            if not math.isfinite(objective):
                return

    def _values(self, x: Array) -> Iterator[tuple[Any, Array]]:
        values = self.composite.layout.unpack(x) if x.any() else {}
        return ((v, values[v.name]) for v in self.composite.layout.slices if values)

    def _in_layout(self, state: _State, narrow: Any) -> Array:
        layout, variable, x = self.composite.layout, self.completion.variable, state.point.x
        if layout is not narrow:
            x = np.empty(layout.size)
            for other, place in layout.slices.items():
                x[place] = (
                    state.factors.dense().ravel()
                    if other is variable
                    else state.point.x[narrow.slices[other]]
                )
        return Factored.of(x, variable.name, state.factors)


class _State:
    """x is the other variables, and then the entries of the matrix that `factors` make."""

    def __init__(self, composite: Composite, x: Array, factors: Factors, seed: int) -> None:
        layout = composite.layout
        assert isinstance(layout, SampledLayout)
        self.smooth, self.pattern, self.weight = composite.smooth, layout.pattern, layout.completion.weight
        self.atom: Any = layout.completion.term.atom
        self.first = layout.size - self.pattern.count
        self.penalty = composite.penalty.restricted(np.arange(self.first))
        self.constant = composite.penalty.constant
        self.linear = take(composite.penalty.linear, slice(self.first, None))
        self.random = np.random.default_rng(seed)
        self.factors, self.probes = factors, np.empty((self.pattern.shape[1], 0))
        self.point = self.point_at(factors.U * factors.s, factors.Vt.T, x[: self.first])
        self.step, self.forecast, self.excess = 0.0, math.inf, math.inf

    def point_at(self, A: Array, B: Array, others: Array) -> Point:
        x = np.empty(self.first + self.pattern.count)
        x[: self.first] = others
        self.pattern.entries(A, B, x[self.first :])
        return Point(self.smooth, x)

    def slopes(self, point: Point) -> Array:
        """The sparse gradient's entries."""
        slopes = point.gradient[self.first :]
        return slopes + self.linear if np.any(self.linear) else slopes

    def loss(self, point: Point) -> float:
        """All of the objective but the norm."""
        linear = float(np.sum(self.linear * point.x[self.first :])) if np.any(self.linear) else 0.0
        return point.loss + linear + self.penalty.value(point.x[: self.first]) + self.constant

    @property
    def objective(self) -> float:
        return self.loss(self.point) + self.weight * float(self.factors.s.sum())

    def bends(self) -> Array:
        """The diagonal of the losses' Hessian in x."""
        return self.smooth.design.column_squares(self.smooth.curvatures(self.point.u, 0.5).rough_diagonal())

    def advance(self, tol: float) -> Work:
        bends = self.bends()
        left = yield from self._factor_steps(
            bends, 0.3 if self.excess > 0.05 else 0.1 if self.excess > 0 else 0.03
        )
        if not self.step:
            self.step = 0.5 * math.prod(self.pattern.shape) / (bends[self.first :].sum() or 1.0)
        del bends
        U, V = yield from self._new_directions()
        error = yield from self._core_steps(np.hstack([self.factors.U, U]), np.hstack([self.factors.Vt.T, V]))
        self.forecast = left + error * self.weight * self.factors.s.sum()

    def _new_directions(self) -> Work:
        """The gradient's singular vectors outside the present ones, whose values exceed the weight."""
        (U, s, Vt), G, pattern = self.factors, self.slopes(self.point), self.pattern
        width = min(max(_LEAST_PROBES, self.probes.shape[1]), min(pattern.shape) - len(s))
        left = np.empty((len(U), 0))
        fresh = self.random.standard_normal((len(self.probes), max(width - self.probes.shape[1], 0)))
        right, values = np.hstack([self.probes[:, :width], fresh]), np.zeros(0)
        if width and self.excess < 0.3:
            right = yield from self._filtered(right, G)
        for _ in range(_POWER_STEPS if width else 0):
            left = orthonormal(pattern.products(G, B=right - Vt.T @ (Vt @ right))[0], U)
            image = pattern.products(G, A=left)[1]
            right = orthonormal(image, Vt.T)
            yield
        if left.size and right.size:
            turn_right, values, turn_left = np.linalg.svd(right.T @ image, full_matrices=False)
            left, right = left @ turn_left.T, right @ turn_right
        taken = int(np.count_nonzero(values > self.weight))
        self.excess = np.max(values, initial=0) / self.weight - 1
        wanted = max(_LEAST_PROBES, (len(s) + taken) // (2 if taken == width else 3))
        kept = right[:, taken : taken + wanted - 1]  # one probe at least is new, so that none is missed
        self.probes = np.hstack([kept, self.random.standard_normal((len(right), wanted - kept.shape[1]))])
        return left[:, :taken], right[:, :taken]

    def _filtered(self, probes: Array, G: Array) -> Work:
        """A Chebyshev polynomial damps values well below the weight, which powers are slow to do."""
        (U, _, Vt), pattern = self.factors, self.pattern

        def mapped(block: Array) -> Array:
            left = pattern.products(G, B=block)[0]
            image = pattern.products(G, A=left - U @ (U.T @ left))[1]
            return 2 / (0.93 * self.weight) ** 2 * (image - Vt.T @ (Vt @ image)) - block

        before = probes - Vt.T @ (Vt @ probes)
        block = mapped(before)
        for _ in range(_FILTER_DEGREE - 1):
            before, block = block, 2 * mapped(block) - before
            yield
        return filtered if (filtered := orthonormal(block)).shape == probes.shape else probes

    def _core_steps(self, U: Array, V: Array) -> Work:
        """Proximal gradient steps on C, for X = UCVᵀ. Returns the error left, in units of the weight."""
        core, others = np.zeros((U.shape[1],) * 2), self.point.x[: self.first]
        core[np.diag_indices(len(self.factors.s))] = self.factors.s
        error, inner = 0.0, None
        for _ in range(_CORE_STEPS if core.size else 0):
            point, slopes = self.point, self.slopes(self.point)
            gradient = U.T @ self.pattern.products(slopes, B=V)[0]
            for _ in range(60):
                trial = Factors(*np.linalg.svd(core - self.step * gradient))
                trial = trial.with_values(self.atom.spectrum_prox(trial.s, self.step * self.weight))
                move = trial.dense() - core
                new = self.point_at(U @ (trial.U * trial.s), V @ trial.Vt.T, others)
                yield
                is_rounding = norm(move) <= 1e-14 * norm(core)
                bend = (
                    0.0
                    if is_rounding
                    else float((new.dual - point.dual) @ (new.u - point.u)) / norm(move) ** 2
                )
                bend = bend if math.isfinite(new.loss + bend) else 10 / self.step
                if self.step * bend <= 1.6 and (self.smooth.is_quadratic or self._falls(new, trial, inner)):
                    break
                self.step = min(1 / bend, self.step / 2) if bend > 0 else self.step / 2
            else:
                break
            error = float(np.linalg.norm(move, 2)) / (self.step * self.weight)
            self.point, core, inner = new, core + move, trial
            self.step = min(1 / bend, 4 * self.step) if bend > 0 else self.step
        if inner is not None:
            self.factors = Factors(U @ inner.U, inner.s, inner.Vt @ V.T)
        return max(error, self.excess)

    def _falls(self, new: Point, trial: Factors, inner: Factors | None) -> bool:
        before = self.loss(self.point) + self.weight * (inner or self.factors).s.sum()
        return bool(self.loss(new) + self.weight * trial.s.sum() <= before + 1e-13 * abs(before))

    def _factor_steps(self, bends: Array, accuracy: float) -> Work:
        """Until the gradient has shrunk by the factor `accuracy`. Returns about the fall that is left."""
        U, s, Vt = self.factors
        A, B = U * np.sqrt(s), Vt.T * np.sqrt(s)
        site = _Site(self, np.concatenate([self.point.x[: self.first], A.ravel(), B.ravel()]), self.point)
        if not len(site.x):
            return 0.0
        own = bends[: self.first] + self.penalty.ridge
        sides = (
            side.ravel() + self.weight for side in self.pattern.products(bends[self.first :], A * A, B * B)
        )
        units = 1 / np.concatenate([np.where(own > 0, own, 1), *sides])
        secants: Any = Secants(min(max(_SECANT_BYTES // (2 * site.x.nbytes), 2), 6))
        first = left = float(site.gradient @ (units * site.gradient))
        for _ in range(_FACTOR_STEPS):
            if not left > accuracy**2 * first:
                break
            direction = -secants.solve(site, lambda vector: units * vector, True)
            new = yield from site.searched(direction if secants.pairs else direction / 2)
            if new is None:
                break
            secants.add(site, new)
            site, self.point, left = new, new.point, float(new.gradient @ (units * new.gradient))
        self.factors = Factors.of_product(site.A, site.B)
        return left


class _Site:
    """A point of the factored problem: the other variables, A and B, end to end."""

    face = None

    def __init__(self, state: _State, x: np.ndarray, point: Point | None = None) -> None:
        self.state, self.x, self.others = state, x, x[: state.first]
        (height, width), self._factors = state.pattern.shape, x[state.first :]
        both = self._factors.reshape(height + width, -1)
        self.A, self.B = both[:height], both[height:]
        self.point = point or state.point_at(self.A, self.B, self.others)
        self.value = state.loss(self.point) + state.weight * float(self._factors @ self._factors) / 2

    @cached_property
    def gradient(self) -> Array:
        state = self.state
        own = self.point.gradient[: state.first] + state.penalty.entry_slopes(self.others)[0]
        sides = state.pattern.products(state.slopes(self.point), self.A, self.B)
        gradient = np.concatenate([own, *(side.ravel() for side in sides)])
        gradient[state.first :] += state.weight * self._factors
        return gradient

    def searched(self, direction: Array) -> Work:
        """A lower site along the direction. Where values differ only by rounding, slopes decide."""
        slope, length = float(self.gradient @ direction), 1.0
        for _ in range(40 if slope < 0 else 0):
            new = _Site(self.state, self.x + length * direction)
            yield
            rise = new.value - self.value
            if abs(rise) <= 1e-12 * abs(self.value):
                rise = length * (slope + float(new.gradient @ direction)) / 2
            if rise <= 1e-4 * length * slope:
                return new
            best = -slope * length / (2 * (rise - length * slope))
            length *= min(max(best, 0.1), 0.5) if best == best else 0.1
        return None
