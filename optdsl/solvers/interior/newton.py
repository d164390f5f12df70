"""The state of the interior point method, and its predictor-corrector step."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from optdsl.analysis.split import Split
from optdsl.arrays import Array, norm
from optdsl.certificates.kkt import Evidence
from optdsl.codegen import vector_kernel
from optdsl.operators.row_stack import Dense, RowStack
from optdsl.solvers.interior.cones import Cones
from optdsl.solvers.interior.curves import Curve
from optdsl.solvers.interior.hinges import Hinges
from optdsl.solvers.interior.parts import Part
from optdsl.solvers.linear import System, cheapest_system
from optdsl.solvers.linear.refined import NO_WEIGHT, RIGID, Refined
from optdsl.solvers.polishing import polished

SOLVES = 4  # for each factorisation
_UNBALANCED = 0.1  # of the gap
_ACCURACY = 1e-7  # of a Newton step


@vector_kernel
def add_ridges(
    u: Array, y: Array, ridge: Array, centre: Array, low: Array, knot: Array, units: Array, pulls: Array
) -> tuple[float, float, float]:
    """Each entry's whole pull. Returns the cost without the hinges', and the sizes of u and the pulls."""
    value = places = forces = 0.0
    for j in range(len(u)):
        stretch = u[j] - centre[j]
        pulls[j] = y[j] + ridge[j] * stretch
        value += 0.5 * ridge[j] * stretch**2 + low[j] * (u[j] - knot[j])
        places += (u[j] / units[j]) ** 2
        forces += (pulls[j] * units[j]) ** 2
    return value, math.sqrt(places), math.sqrt(forces)


class Newton:
    """If `elastic`, a constraint on a row may be broken at a price, so that the model has a solution."""

    def __init__(self, split: Split, system: System, elastic: bool) -> None:
        self.split, self.system, self.width = split, system, split.width
        self.stiffness = split.units.stiffness
        self.curves = [Curve(split, part) for part in split.functions]
        self.parts: list[Part] = [*self.curves, *(Cones(split, cones) for cones in split.cones)]
        lower, upper, caps = split.lower.copy(), split.upper, np.full(len(split.lower), np.inf)
        if elastic:
            soft = np.r_[split.form.layout.size : len(caps)]
            caps[soft] = split.units.cost / split.units.entries[soft]
        for curve in self.curves:
            lower[curve.index], caps[curve.index] = curve.floor - curve.offset, np.inf
        is_loose = (lower < upper) | (caps < np.inf)
        self.fixed = np.flatnonzero(~is_loose)
        self.hinges = Hinges([
            (np.flatnonzero(is_loose & (split.low < split.high)), 1.0, split.knot, split.high - split.low),
            (np.flatnonzero(is_loose & (lower > -np.inf)), -1.0, lower, caps),
            (np.flatnonzero(is_loose & (upper < np.inf)), 1.0, upper, caps),
        ])  # fmt: skip
        for curve in self.curves:
            curve.follow(self.hinges)
        self.pairs = self.hinges.pairs + sum(part.pairs for part in self.parts)
        self.least_weights = split.ridge + NO_WEIGHT * self.stiffness
        self.least_weights[self.fixed] = RIGID * self.stiffness[self.fixed]
        self.refined, self.base_y = Refined(system, self.stiffness), split.low.copy()
        self.kind: type[System] | None = None
        self.cuts, self.extra, self.count = np.zeros(1, dtype=int), 0, 0
        self._start(lower)

    def _start(self, lower: Array) -> None:
        """A least-squares fit to the constraints and the kinks, and products that match its errors."""
        split, width, hinges, units = self.split, self.width, self.hinges, self.split.units
        aims = np.clip(split.knot - split.offset, lower, split.upper)
        springs = np.where(split.ridge > 0, 0.0, 1e-3) * self.stiffness
        springs[hinges.entry] = self.stiffness[hinges.entry]
        for rows in split.owned_rows():
            springs[rows] = self.stiffness[rows]
        weights = self.least_weights + springs
        weights[self.fixed] = 1e6 * self.stiffness[self.fixed]
        targets = (split.ridge * split.centre + springs * aims) / weights
        targets[self.fixed] = lower[self.fixed]
        self.refined.factor(weights)
        self.x, _ = self.refined.solve(weights[:width] * targets[:width] - split.linear, targets[width:], 1.0)
        held = self.fixed[self.fixed < width]
        self.x[held] = lower[held]
        u = split.entries(self.x)
        beyond, capped = hinges.beyond(u), hinges.capped
        broken = beyond[capped:] / units.entries[hinges.entry[capped:]]
        distance = max([1.0, 1.5 * np.max(broken, initial=0), *(part.violation(u) for part in self.parts)])
        # A start that is too near the bounds crawls, and one that is too far costs only a few steps.
        force, room = distance, np.minimum(np.abs(broken), 1e6)
        distance = max(distance, 0.1 * float(room.mean()) if len(room) else 0.0)
        products = [float(np.mean(np.abs(beyond[:capped]) * hinges.cap[:capped])) / 2] if capped else []
        if self.pairs > 2 * capped or not any(products):
            products.append(distance * force * units.cost)
        product, self.dx = max(products), np.zeros(width)
        for _ in range(2):  # the first try may show that smooth terms pull far harder than the barrier
            hinges.start(u, distance * units.entries, product)
            for part in self.parts:
                part.start(u, distance, product)
            self.linearise()
            if not (self.curves and 0 < 10 * self.gap < self.dual_error() < math.inf):
                break
            product *= self.dual_error() / self.gap

    def linearise(self) -> None:
        split = self.split
        self.u = u = split.entries(self.x)
        self.weights, self.y = self.least_weights.copy(), self.base_y.copy()
        self.gap = self.hinges.linearise(u, self.weights, self.y)
        self.gap += sum(part.linearise(u, self.weights, self.y) for part in self.parts)
        slope, pulls = split.slope(self.x), np.empty_like(u)
        costs = split.ridge, split.centre, split.low, split.knot
        value, places, forces = add_ridges(u, self.y, *costs, split.units.entries, pulls)
        self.forces = -slope - split.pull(pulls)
        forces += norm(slope * split.units.entries[: self.width])
        self.balance = min(max(forces / split.units.cost / max(places, 1.0), 1e-6), 1e6)
        value += (split.linear + slope) @ self.x / 2 + self.hinges.cost()
        self.objective = float(
            split.constant + value + sum(c.values.sum() for c in self.curves if not c.pairs)
        )

    def _factor(self) -> bool:
        """Curved parts bring rows that change with each step, and so a system of their own."""
        if not self.parts:
            return self.refined.factor(self.weights, self.balance)
        split, size = self.split, len(self.weights)
        firsts = np.cumsum([size, *(part.unknowns for part in self.parts)])
        rows = [part.rows(int(first)) for part, first in zip(self.parts, firsts, strict=False)]
        self.cuts = np.cumsum([0, *(len(each.weights) for each in rows)])
        hessians = [hessian for part in self.parts if (hessian := part.hessian()) is not None]
        self.extra = extra = int(firsts[-1]) - size
        if not self.cuts[-1] and not hessians:
            return self.refined.factor(self.weights, self.balance)
        values, _, columns, weights, stiffness, own = map(np.concatenate, zip(*rows, strict=True))
        places = np.concatenate([each.rows + cut for each, cut in zip(rows, self.cuts, strict=False)])
        stack = split.stack.extended(values, places, columns, len(weights), extra)
        quadratic = _widened(split.quadratic, hessians, self.width + extra)
        system = (
            self.kind(stack, quadratic)
            if self.kind
            else cheapest_system(stack, quadratic, SOLVES, direct=True)
        )
        self.kind = type(system) if system.takes_any_pattern else None

        def laid_out(entries: Array, unknowns: Array, rows: Array) -> Array:
            return np.concatenate([entries[: self.width], unknowns, entries[self.width :], rows])

        self.refined.system, self.refined.stiffness = system, laid_out(self.stiffness, own, stiffness)
        return self.refined.factor(laid_out(self.weights, NO_WEIGHT * own, weights), self.balance)

    def _direction(self, target: float, second: float, accuracy: float) -> Array:
        """Returns the primal and dual rates of fall, and the coefficients of the gap along the step."""
        width, weights, size = self.width, self.weights, len(self.weights)
        pushes = np.zeros(size)
        self.hinges.add_pushes(target, second, pushes)
        more = [part.targets(target, second, pushes) for part in self.parts]
        targets = -pushes[width:] / weights[width:]
        rows = self.fixed[np.searchsorted(self.fixed, width) :]
        targets[rows - width] = self.split.lower[rows] - self.u[rows]
        forces = self.forces - pushes[:width]
        if self.parts:
            forces, targets = np.r_[forces, np.zeros(self.extra)], np.concatenate([targets, *more])
        dx, dy = self.refined.solve(forces, targets, accuracy)
        # Taken from the multipliers, a stiff row's error is a small one in x and not a large one in y.
        values = targets + dy / self.refined.weights[len(dx) :]
        self.dx, height = dx[:width], size - width
        du = np.concatenate([self.dx, values[:height]])
        self.curvature = float((self.split.ridge * du) @ du)
        if self.split.quadratic:
            self.curvature += float(self.dx @ self.split.quadratic.apply(self.dx))
        held = self.fixed[: len(self.fixed) - len(rows)]
        self.d_fixed = np.concatenate(
            [weights[held] * dx[held], dy[rows - width] - self.split.ridge[rows] * du[rows]]
        )
        found = [self.hinges.complete_step(du)]
        for part, first, last in zip(self.parts, height + self.cuts, height + self.cuts[1:], strict=False):
            found.append(part.complete_step(du, values[first:last], dy[first:last]))
        table = np.array(found)
        return np.r_[table[:, :2].max(axis=0), table[:, 2:].sum(axis=0)]

    def _lengths(self, rates: Array, share: float) -> tuple[float, float]:
        """Unequal lengths leave some curvature unbalanced, so they are taken only while that is slight."""
        primal, dual = (share / max(rate, share) for rate in rates[:2])
        if not self.parts and (primal - dual) ** 2 * self.curvature <= _UNBALANCED * self._gap_after(
            rates, primal, dual
        ):
            return primal, dual
        return min(primal, dual), min(primal, dual)

    def _gap_after(self, rates: Array, primal: float, dual: float) -> float:
        return max(self.gap + primal * rates[2] + dual * rates[3] + primal * dual * rates[4], 0.0)

    def step(self) -> float:
        """One step; returns its length, or 0 if none could be taken."""
        if not self._factor():
            return 0.0
        target, second, share, self.count = 0.0, 0.0, 1.0, self.count + 1
        is_accurate = (
            self.refined.error < _ACCURACY / 100 and self.count % 3
        )  # then it is checked only at times
        if self.pairs:
            rates = self._direction(0.0, 0.0, 1.0 if self.refined.error < 1e-4 else 1e-4)
            lengths = self._lengths(rates, 1.0)
            ratio = min(self._gap_after(rates, *lengths) / self.gap, 1.0)
            surprise = sum(part.surprise(lengths[0])[0] for part in self.parts)
            # The barrier must not fade faster than the smooth parts settle.
            centring = max(ratio**3, min(0.5 * surprise / self.gap, 0.8) if surprise < math.inf else 0.8)
            target, second = centring * self.gap / self.pairs, 1.0 if min(lengths) > 0.1 else min(lengths)
            share = 0.99 if self.parts else 1 - min(max(ratio, 1e-3), 1e-2)
        rates = self._direction(target, second, 1.0 if is_accurate else _ACCURACY)
        primal, dual = self._lengths(rates, share)
        for _ in range(60 if self.curves else 0):
            met, foreseen = np.sum([curve.surprise(primal) for curve in self.curves], axis=0)
            if met <= foreseen + self.gap:
                break
            primal = dual = 0.6 * primal
        if not np.isfinite(rates).all() or not np.isfinite(self.dx).all():
            return 0.0
        self.x = self.x + primal * self.dx
        self.base_y[self.fixed] += dual * self.d_fixed
        self.hinges.advance(primal, dual)
        for part in self.parts:
            part.advance(primal, dual)
        self.linearise()
        return min(primal, dual)

    def dual_error(self) -> float:
        """What the unbalanced forces are worth over a distance like x's own size."""
        return norm(self.forces * self.x)

    def evidence(self, exact: bool, plain: bool) -> Iterator[Evidence]:
        """If `exact`: polished, and then with only its zeros and bounds made exact. If `plain`: as it is."""
        split, hinges, x = self.split, self.hinges, self.x
        minorant = sum(part.minorant() for part in self.parts)
        z, held = np.clip(self.u, split.lower, split.upper), np.zeros(len(self.u), dtype=bool)
        if exact:
            holding = hinges.holding()
            z[hinges.entry[holding]] = hinges.knot[holding]
            held[hinges.entry[holding]] = held[self.fixed] = True
            for part in self.parts:
                part.mark_exact(held, z)
            if not self.parts:
                yield from polished(split, self.system, x, self.y, z, held, self.balance)
            yield Evidence(x, self.y, split.snapped(x, z, held), minorant)
        if plain:
            yield Evidence(x, self.y, split.snapped(x, z, np.zeros_like(held)), minorant)


def _widened(quadratic: RowStack | None, hessians: list[Array], order: int) -> RowStack | None:
    if not hessians and (not quadratic or quadratic.shape[0] == order):
        return quadratic
    sparse = quadratic.sparse.copy() if quadratic else sp.csr_array((order, order))
    dense = quadratic.dense if quadratic else None
    if hessians:
        total = np.sum(hessians, axis=0) + (quadratic.as_dense() if quadratic else 0.0)
        sparse, dense = sp.csr_array((order, order)), Dense(slice(len(total)), slice(len(total)), total)
    elif dense and quadratic:
        places = np.arange(quadratic.shape[0])
        dense = Dense(places[dense.rows], places[dense.columns], dense.entries)
    sparse.resize((order, order))
    return RowStack(sparse, dense)
