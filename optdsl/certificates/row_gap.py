"""The duality gap of losses that need not be smooth, given a multiplier for each of their rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from optdsl.analysis.row_dual import RowDual, slope_ends
from optdsl.analysis.smooth import Loss
from optdsl.arrays import EPSILON, Array, take
from optdsl.certificates.conjugates import PenaltyDual
from optdsl.certificates.multipliers import multipliers
from optdsl.certificates.verdict import DUALITY_GAP, Verdict, relative
from optdsl.status import Status

_MARGIN = 16 * EPSILON
_SETTLED = 8  # checks in a row that bring no better gap


def _noise(loss: Loss, t: Array, values: Array) -> float:
    """How far the rounding of its argument can raise a loss. At a kink this is so whatever the multiplier."""
    error = 2 * EPSILON * (np.abs(t) + np.abs(loss.offset))
    return loss.weighted(np.maximum(loss.atom.value(t + error), loss.atom.value(t - error)) - values)


class RowGaps:
    """Losses on slices of rows, whose multipliers must balance: columnsᵀ alpha + linear = 0."""

    def __init__(
        self, losses: list[Loss], columns: Array, linear: Array, constant: float, tol: float
    ) -> None:
        self.losses, self.columns, self.linear, self.constant, self.tol = (
            losses,
            columns,
            linear,
            constant,
            tol,
        )
        self.low, self.high = np.empty((2, len(columns)))
        self._best, self._idle = math.inf, 0
        for loss in losses:
            self.low[loss.rows], self.high[loss.rows] = slope_ends(loss.atom, loss.factor)

    def judge(self, u: Array, alpha: Array, penalty: float, penalty_gap: Callable[[Array], float]) -> Verdict:
        """`penalty` is the rest of the objective. Its gap is asked for only if it matters."""
        arguments = [loss.argument(u) for loss in self.losses]
        values = [loss.atom.value(t) for loss, t in zip(self.losses, arguments, strict=True)]
        own = penalty + sum(loss.weighted(f) for loss, f in zip(self.losses, values, strict=True))
        objective, alpha = own + self.constant, self.balanced(np.clip(alpha, self.low, self.high))
        if alpha is None or not math.isfinite(own):
            return Verdict(objective if objective == objective else math.inf)
        gap = rounding = 0.0
        for loss, t, f in zip(self.losses, arguments, values, strict=True):
            if np.all(loss.factor):
                slope = alpha[loss.rows] / loss.factor
            else:
                slope = np.divide(
                    alpha[loss.rows], loss.factor, out=loss.atom.slope(t), where=loss.factor != 0
                )
            gap += loss.weighted(f + loss.atom.conjugate(slope) - slope * t)
            rounding += _MARGIN * loss.weighted(np.abs(slope) * (np.abs(t) + np.abs(loss.offset)))
        size = min(abs(own), abs(objective))
        self._idle = 0 if relative(gap, size) < 0.7 * self._best else self._idle + 1
        self._best = min(self._best, relative(gap, size))
        if self._idle >= _SETTLED:
            rounding += sum(map(_noise, self.losses, arguments, values)) + self.penalty_noise(alpha)
        target = max(self.tol * size, rounding)
        if not gap <= target:
            return Verdict(objective, relative(gap, size))
        gap += penalty_gap(alpha)
        return Verdict(
            objective, relative(gap, size), 0.0, Status.OPTIMAL if gap <= target else None, DUALITY_GAP
        )

    def penalty_noise(self, alpha: Array) -> float:
        """The gap that rounding in the multipliers' pull on x leaves, even at an optimum of zero."""
        return 0.0

    def balanced(self, alpha: Array) -> Array | None:
        """Multipliers near alpha that balance up to rounding, if such are found.

        Those inside their range move first, since their rows sit at a kink, where that costs least.
        """
        low, high, columns = self.low, self.high, self.columns
        if not columns.size:
            return alpha
        allowance, sizes = 0.0, np.abs(columns)
        for attempt in range(12):
            miss = alpha @ columns + self.linear
            allowance = np.maximum(allowance, _MARGIN * (np.abs(alpha) @ sizes + np.abs(self.linear)))
            if np.all(np.abs(miss) <= allowance):
                return alpha
            if attempt < 3:
                room = np.minimum(np.minimum(alpha - low, high - alpha), np.abs(alpha))
            else:
                room = np.where(columns.dot(miss) > 0, alpha - low, high - alpha)
                room = np.where(np.isinf(room), np.abs(alpha).max() or 1.0, room)
            if not np.isfinite(gram := columns.T @ (room[:, None] * columns)).all():
                break
            units = 1 / np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
            prices = units * np.linalg.lstsq(gram * units * units[:, None], units * miss)[0]
            alpha = np.clip(alpha - room * columns.dot(prices), low, high)
        return None


class RowCertifier(RowGaps):
    """For a separable penalty in which every entry has a ridge or is free."""

    def __init__(self, dual: RowDual, tol: float) -> None:
        linear = take(dual.penalty.linear, dual.free)
        super().__init__(dual.losses, dual.free_columns, linear, dual.composite.constant, tol)
        self.dual, self.conjugate = dual, PenaltyDual(dual.penalty)

    def penalty_noise(self, alpha: Array) -> float:
        errors = _MARGIN * self.dual.design.column_norms
        ridge = np.broadcast_to(self.dual.penalty.ridge, errors.shape)
        return float(alpha @ alpha) * float(np.sum(errors[ridge > 0] ** 2 / ridge[ridge > 0]))

    def check(self, x: Array, u: Array, alpha: Array) -> Verdict:
        """x respects the bounds, and u is design @ x."""
        dual, v = self.dual, np.zeros(len(x))

        def penalty_gap(alpha: Array) -> float:
            v[:] = -dual.design.adjoint(alpha)
            v[dual.free] = self.linear
            fit = self.conjugate.fit(x, v)
            return fit.gap if fit.scale == 1 and not fit.excess.any() else math.inf

        verdict = self.judge(u, alpha, dual.penalty.value(x), penalty_gap)
        if verdict.certificate != DUALITY_GAP:
            return verdict
        return replace(verdict, duals=partial(multipliers, dual.composite, dual.penalty, x, v, None))
