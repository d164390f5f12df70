"""Smooth convex terms, and their epigraphs and perspectives.

Each works on its own copy t of its argument. The copy stays inside the domain, and Newton steps close the
distance to the entries as they do any other residual.
"""

from __future__ import annotations

import math

import numpy as np

from optdsl.analysis.pieces import domain_of
from optdsl.analysis.split import EpigraphRows, Split, TermRows
from optdsl.arrays import Array, spread
from optdsl.atoms import Coupled, Elementwise
from optdsl.operators import Matrix
from optdsl.solvers.interior.hinges import SLACK, Hinges
from optdsl.solvers.interior.parts import Part, Rows
from optdsl.solvers.linear.refined import NO_WEIGHT


class Curve(Part):
    """A term of the objective has one price, 1. An epigraph has a price and a slack for each bound."""

    def __init__(self, split: Split, part: TermRows | EpigraphRows) -> None:
        self.split, self.term, self.size = split, part.term, part.rows.stop - part.rows.start
        self.owner, self.count, self.has_divisors = np.zeros(self.size, dtype=np.intp), 1, False
        self.index, self.family = np.r_[part.rows], self.owner
        self.floor = np.full(self.size, domain_of(part.term)[0])
        if isinstance(part, EpigraphRows):
            self.owner, self.has_divisors = part.owner, part.divisors is not None
            self.pairs = self.count = part.bounds.stop - part.bounds.start
            others = [part.bounds, *[part.divisors] * self.has_divisors]
            self.index = np.r_[(part.rows, *others)]
            self.family = np.r_[(self.owner, *[np.arange(self.count)] * len(others))]
            self.floor = np.r_[
                self.floor, np.full(self.count, -math.inf), np.zeros(self.count * self.has_divisors)
            ]
        self.offset, self.units = split.offset[self.index], split.units.entries[self.index]
        self.prices = np.ones(self.count)
        if isinstance(self.term.atom, Coupled):
            self._block = Matrix(
                split.stack.as_sparse[part.rows.start - split.width : part.rows.stop - split.width]
            )

    def follow(self, hinges: Hinges) -> None:
        """Near the domain's edge, the copy is read from the slack of the bound that guards it."""
        self.hinges, self.guarded = hinges, np.flatnonzero(self.floor > -math.inf)
        place = np.zeros(len(self.split.lower), dtype=np.intp)
        place[hinges.entry] = np.arange(len(hinges.entry))
        self.guards = place[self.index[self.guarded]]

    def _sums(self, values: Array) -> Array:
        return np.bincount(self.owner, values, self.count)

    def _values(self, t: Array) -> Array:
        """The function less its bound."""
        atom, size, count = self.term.atom, self.size, self.count
        if isinstance(atom, Coupled):
            values = np.ravel(self.term.weights * atom.value(t[:size]))
        elif self.has_divisors:
            values = t[-count:] * self._sums(atom.value(t[:size] / t[-count:][self.owner]))
        else:
            values = self._sums(self.term.weights * atom.value(t[:size]))
        return values - t[size : size + count] if self.pairs else values

    def _guard(self) -> None:
        self.t[self.guarded] = self.floor[self.guarded] + self.hinges.state[SLACK, self.guards]

    def start(self, u: Array, distance: float, product: float) -> None:
        self.t = u[self.index] + self.offset
        self._guard()
        atom, size = self.term.atom, self.size
        if isinstance(atom, Elementwise) and not atom.quadratic and not self.has_divisors:
            # Newton's method crawls down a function that grows faster than any power.
            for _ in range(60):
                t = self.t[:size]
                is_steep = ~(np.abs(t * atom.slope(t)) < 10 * (np.abs(atom.value(t)) + 1)) & (np.abs(t) > 5)
                if not (is_steep := is_steep & (self.floor[:size] == -math.inf)).any():
                    break
                t[is_steep] /= 2
        if self.pairs:
            values, bounds = self._values(self.t), slice(size, size + self.count)
            self.slacks = np.maximum(np.abs(values), distance * self.units[bounds])
            self.t[bounds] += values + self.slacks
            self.prices = product / self.slacks
        self.d_prices = self.d_slacks = np.zeros(self.count)

    def linearise(self, u: Array, weights: Array, y: Array) -> float:
        self._guard()
        atom, size, t = self.term.atom, self.size, self.t[: self.size]
        self.residual, self.values = u[self.index] + self.offset - self.t, self._values(self.t)
        others = [np.full(self.pairs, -1.0)]
        if isinstance(atom, Coupled):
            slopes, self.bends = self.term.weights * atom.gradient(t), np.zeros(size)
        else:
            assert isinstance(atom, Elementwise)
            divisors = self.t[-self.count :][self.owner] if self.has_divisors else 1.0
            self.ratios = t = t / divisors
            slopes = self.term.weights * atom.slope(t)
            self.bends = spread(self.term.weights * atom.bend(t) / divisors, size) * self.prices[self.owner]
            if self.has_divisors:
                others.append(self._sums(atom.value(t) - t * slopes))
            else:
                weights[self.index[:size]] += self.bends
        self.slopes = np.concatenate([slopes, *others])
        y[self.index] += self.prices[self.family] * self.slopes
        return float(self.prices @ self.slacks) if self.pairs else 0.0

    def hessian(self) -> Array:
        atom = self.term.atom
        if not isinstance(atom, Coupled):
            return None
        factor, operator = atom.hessian(self.t[: self.size])
        if hasattr(operator, "congruent"):
            product = operator.congruent(self._block)
        else:
            product = self._block.adjoint(
                np.column_stack([operator.apply(c) for c in self._block.to_dense().T])
            )
        return factor * float(np.sum(self.term.weights) * self.prices[0]) * product

    def rows(self, first_unknown: int) -> Rows:
        if not self.pairs:
            return Rows()
        size, count, cost = self.size, self.count, self.split.units.cost
        stiffness = cost / np.bincount(self.family, (self.slopes * self.units) ** 2, count)
        rows = Rows(self.slopes, self.family, self.index, self.prices / self.slacks, stiffness)
        if not self.has_divisors:
            return rows
        own, divisors = count + np.arange(size), len(self.index) - count + self.owner
        stiffness = cost / (self.units[:size] ** 2 + (self.ratios * self.units[divisors]) ** 2)
        values, columns = np.r_[np.ones(size), -self.ratios], np.r_[self.index[:size], self.index[divisors]]
        more = Rows(values, np.r_[own, own], columns, self.bends + NO_WEIGHT * stiffness, stiffness)
        return Rows(*map(np.concatenate, zip(rows, more, strict=True)))

    def _along(self, move: Array) -> Array:
        """The first-order change of each value."""
        return np.bincount(self.family, self.slopes * move, self.count)

    def _across(self, move: Array) -> Array:
        """The part of a move that meets curvature."""
        return (
            move[: self.size] - self.ratios * move[-self.count :][self.owner]
            if self.has_divisors
            else move[: self.size]
        )

    def targets(self, target: float, second: float, pushes: Array) -> Array:
        if not self.has_divisors:
            pushes[self.index[: self.size]] += self.bends * self.residual[: self.size]
        if not self.pairs:
            return np.empty(0)
        self.aim = (target - second * self.d_prices * self.d_slacks) / self.prices
        targets = -(self.values + self._along(self.residual) + self.aim)
        return np.r_[targets, -self._across(self.residual)] if self.has_divisors else targets

    def complete_step(self, du: Array, values: Array, multipliers: Array) -> tuple[float, ...]:
        self.dt = du[self.index] + self.residual
        self.dt[self.guarded] = self.hinges.step[SLACK, self.guards]
        if not self.pairs:
            return 0.0, 0.0, 0.0, 0.0, 0.0
        self.d_prices = prices = multipliers[: self.count]
        self.d_slacks = slacks = self.aim - self.slacks * (1 + prices / self.prices)
        rates = (
            float(np.max(-slacks / self.slacks, initial=0)),
            float(np.max(-prices / self.prices, initial=0)),
        )
        return *rates, float(slacks @ self.prices), float(self.slacks @ prices), float(slacks @ prices)

    def surprise(self, length: float) -> tuple[float, float]:
        move = length * self.dt
        new = self._values(self.t + move)
        rounding = 1e-14 * (
            np.abs(new) + np.abs(self.values) + np.bincount(self.family, np.abs(self.slopes * self.t))
        )
        met = np.maximum(new - self.values - self._along(move) - rounding, 0)
        if self.pairs:
            prices = np.maximum(self.prices, self.prices + length * self.d_prices)
            return float(prices @ met), float(self.prices @ np.abs(self.values + self.slacks))
        if isinstance(self.term.atom, Coupled):
            factor, operator = self.term.atom.hessian(self.t)
            return float(met[0]), float(np.sum(self.term.weights) * factor * (move @ operator.apply(move)))
        return float(met[0]), float(self.bends @ move**2)

    def advance(self, primal: float, dual: float) -> None:
        self.t = self.t + primal * self.dt
        if self.pairs:
            self.slacks, self.prices = (
                self.slacks + primal * self.d_slacks,
                self.prices + dual * self.d_prices,
            )

    def minorant(self) -> float:
        return float(self.prices @ (self.values + self._along(self.residual)))
