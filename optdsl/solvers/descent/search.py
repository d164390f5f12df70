"""One iteration of any descent method: a proximal step that finds the face, then a line search on it.

The search ends on Wolfe's conditions. Where values differ by no more than rounding, slopes stand in for them,
as in Hager and Zhang, "A new conjugate gradient method with guaranteed descent", 2005.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from functools import cached_property

import numpy as np

from optdsl.analysis import Face
from optdsl.analysis.objective import Local, Objective
from optdsl.arrays import EPSILON, Array, spread
from optdsl.solvers.budget_prox import Prox

Work = Generator[None, None, Array]  # yields whenever a limit may act, and returns its result

_TRIALS = 60
_UNITS_LAST = 20  # iterations


class Site:
    """A point and the smooth piece around it. `gradient` counts the penalty, and is 0 on resting entries."""

    def __init__(self, local: Local) -> None:
        self.local, self.x, self.penalty = local, local.x, local.objective.penalty
        self.face = None if self.penalty.is_smooth else Face(self.penalty, local.x)
        self.free: Array = True if self.face is None else self.face.movable

    @cached_property
    def penalty_slopes(self) -> Array:
        return self.penalty.entry_slopes(self.x)[0] if self.face is None else self.face.slopes

    @cached_property
    def gradient(self) -> Array:
        return self.masked(self.local.gradient + self.penalty_slopes)

    @cached_property
    def index(self) -> Array:
        return np.arange(len(self.x)) if self.face is None else np.flatnonzero(self.free)

    def masked(self, vector: Array) -> Array:
        return vector if self.face is None else np.where(self.free, vector, 0.0)

    def penalty_bend(self, direction: Array) -> Array:
        if self.face is None:
            return self.penalty.ridge * direction
        return self.face.bend(direction[:, None])[:, 0]

    def penalty_diagonal(self) -> Array:
        """Roughly the diagonal of the penalty's Hessian."""
        diagonal = spread(self.penalty.ridge, len(self.x)).astype(float)
        for cost in self.penalty.group_costs:
            sizes = cost.sizes(self.x)
            bends = np.divide(cost.weights, sizes, out=np.zeros(len(sizes)), where=sizes > 0)
            diagonal[cost.groups.members] += bends[cost.groups.owner] * cost.scale**2
        return diagonal

    def add_penalty_hessian(self, matrix: Array) -> Array:
        if self.face is not None:
            return matrix + self.face.hessian(self.index)
        matrix.flat[:: len(matrix) + 1] += self.penalty.ridge
        return matrix


class Rule:
    """Proposes steps. The line search tries each at its full length first."""

    sufficient = 1e-4  # the share of the promised fall that a step must achieve
    flatness: float | None = 0.9  # the share of the slope that may be left, or None to stop at any fall
    is_trusted = False  # its steps are taken as they come
    is_costly = False  # beside it, a proximal step costs little

    def origin(self, search: Search) -> Local:
        """The point to step from."""
        return search.local

    def direction(self, site: Site, search: Search) -> Work:
        raise NotImplementedError

    def learn(self, old: Site, new: Site, length: float) -> None:
        """Take note of a step."""

    def forget(self) -> bool:
        """After a failed step. Whether the next direction will differ."""
        return False

    def forecast(self, search: Search) -> float:
        """The fall that is left, guessed at little cost."""
        return search.promised


class Search:
    """`advance` moves `local` downhill."""

    def __init__(self, objective: Objective, rule: Rule, local: Local) -> None:
        self.objective, self.penalty, self.rule, self.site = objective, objective.penalty, rule, Site(local)
        self.promised = math.inf  # the last step's fall, to first order
        self.is_settled = self.is_stuck = False  # it gained only rounding error; it cannot move at all
        self.iterations, self._length, self._prox_step = 0, 0.0, 1.0
        self._units: tuple[float, Array] = (-math.inf, None)

    @property
    def local(self) -> Local:
        return self.site.local

    @property
    def units(self) -> Array:
        """The Hessian's rough diagonal at a recent point."""
        if self.iterations >= self._units[0] + (_UNITS_LAST if self.objective.outers else 5 * _UNITS_LAST):
            self._units = self.iterations, self.local.units
        return self._units[1]

    def move_to(self, local: Local) -> None:
        self.site, self._units, self.promised = Site(local), (-math.inf, None), math.inf
        self.rule.forget()

    def advance(self) -> Work:
        before, self.promised = self.local, 0.0
        if self._needs_prox_step():
            self._take_prox_step()
        while True:
            origin = self.rule.origin(self)
            site = self.site if origin is self.local else Site(origin)
            if not site.gradient.any():
                break
            new, self._length = self._along(site, (yield from self.rule.direction(site, self)))
            if new is not site and (
                origin is self.local or self.rule.is_trusted or new.local.value <= self.local.value
            ):
                self.rule.learn(site, new, self._length)
                self.site = new
                break
            if not self.rule.forget():
                break
            yield None
        self.iterations += 1
        self.is_stuck = self.local is before
        self.is_settled = abs(before.value - self.local.value) <= 8 * EPSILON * before.size

    def _needs_prox_step(self) -> bool:
        site = self.site
        if site.face is None:
            return False
        if self.rule.is_costly or self._length < 1 or self.penalty.group_costs:
            return True
        held = np.where(site.free, 0.0, self.penalty.violations(site.x, -site.local.gradient))
        return bool(held @ (held / self.units) >= 0.1 * site.gradient @ (site.gradient / self.units))

    @cached_property
    def _prox(self) -> Prox:
        return Prox(self.objective.composite)

    def _take_prox_step(self) -> None:
        """It frees and pins entries, and by itself makes the method converge."""
        local, penalty, units = self.local, self.penalty, self.units
        for _ in range(_TRIALS):
            steps = self._prox_step / units
            x = local.x - steps * (local.gradient + penalty.linear)
            if penalty.entry_costs or penalty.group_costs:
                x = self._prox(x, steps)
            else:
                x = penalty.clip((x + steps * penalty.ridge * penalty.centre) / (1 + steps * penalty.ridge))
            move = x - local.x
            if not (room := move @ (move / steps)) > 0:
                return
            new = self.objective.at(x)
            excess = new.loss - local.loss - (local.gradient @ move)
            if abs(excess) < 1e-11 * local.size:
                excess = 0.5 * ((new.gradient - local.gradient) @ move)
            longest = 0.5 * room / excess if excess > 0 else math.inf if excess == excess else 0.0
            if longest >= 1 and np.isfinite(new.gradient.sum()):
                self._prox_step = min(self._prox_step * min(max(0.8 * longest, 1), 10), 1e30)
                self.site, self.promised = Site(new), room
                return
            self._prox_step *= min(max(0.8 * longest, 0.01), 0.5)

    def _along(self, site: Site, step: Array) -> tuple[Site, float]:
        """The new point and the step's multiple; or `site` itself, if no multiple helps."""
        rule, local, face = self.rule, site.local, site.face
        if rule.is_trusted:
            self.promised += abs(site.gradient @ step)
            return Site(self.objective.at(site.x + step if face is None else face.clip(site.x + step))), 1.0
        if not -math.inf < (slope := site.gradient @ step) < 0:
            return site, 0.0
        reach = math.inf if face is None else face.reach(step)
        best, length, bracket = (site, 0.0), 1.0, _Bracket(slope)
        move: Array = (
            None  # of u, which is linear along the step, so later trials need no product with the data
        )
        for _ in range(_TRIALS):
            x, is_bent = site.x + length * step, length >= reach
            if np.array_equal(x := x if face is None else face.clip(x), site.x):
                break
            if move is not None and not is_bent and length < 16:
                new = Site(self.objective.at(x, local.point.u + length * move))
            else:
                new = Site(self.objective.with_gradient_at(x))
            if move is None and not is_bent and np.isfinite(new.local.point.u.sum()):
                move = (new.local.point.u - local.point.u) / length
            promise = site.gradient @ (x - site.x) if is_bent else length * slope
            change, new_slope = new.local.value - local.value, math.nan
            is_lost = abs(change) <= 1e-12 * local.size
            if not is_bent and (change < 0 or is_lost):
                new_slope = _slope(new, step, None if is_lost else move)
                change = length * (slope + new_slope) / 2 if is_lost else change
            falls = change <= rule.sufficient * promise < 0 or (is_bent and is_lost and length < 2 * reach)
            if falls and (is_lost or change <= bracket.low_change) and _has_slopes(new):
                best = new, length
                if is_bent or rule.flatness is None or abs(new_slope) <= -rule.flatness * slope:
                    break
                bracket.narrow(length, change, new_slope)
            else:
                bracket.narrow(length, change, math.nan)
            if best[0] is not site and (length > 1e12 or bracket.is_narrow(rule.flatness or 1.0)):
                break
            length = bracket.trial()
            if length < reach < bracket.high / (1 + 1e-6) and best[0] is site:  # arrive at the edge exactly
                length = reach * (1 + 1e-9)
        self.promised -= slope * max(best[1], 1)
        return best


class _Bracket:
    """Two lengths with a minimum between them, and the objective's change and slope at each."""

    def __init__(self, slope: float) -> None:
        self.first_slope = slope
        self.low, self.low_change, self.low_slope = 0.0, 0.0, slope
        self.high, self.high_change, self.high_slope = math.inf, math.nan, math.nan

    def narrow(self, length: float, change: float, slope: float) -> None:
        """A trial that failed has NaN for its slope."""
        if slope < 0:
            self.low, self.low_change, self.low_slope = length, change, slope
        else:
            self.high, self.high_change, self.high_slope = length, change, slope

    def is_narrow(self, flatness: float) -> bool:
        """A rule that asks little of the search is content with any bracket."""
        return self.high < (math.inf if flatness > 0.5 else 1.1 * self.low)

    def trial(self) -> float:
        """By the secant of the slopes where they are known, or else by a parabola."""
        width, first = self.high - self.low, self.first_slope
        if width == math.inf:
            return self.low * (
                min(max(first / (first - self.low_slope), 1.1), 10) if self.low_slope > first else 10
            )
        if self.high_slope > 0:
            return self.low + width * min(
                max(self.low_slope / (self.low_slope - self.high_slope), 0.01), 0.99
            )
        rise = self.high_change - self.low_change - self.low_slope * width
        return self.low + width * (
            min(max(-self.low_slope * width / (2 * rise), 0.1), 0.5) if rise > 0 else 0.5
        )


def _slope(site: Site, step: Array, move: Array) -> float:
    """The derivative along a step that moves u by `move`."""
    local = site.local
    if move is None or local.objective.outers or "gradient" in vars(local.point):
        return site.gradient @ step
    return local.point.dual @ move + np.sum(site.penalty_slopes * step)


def _has_slopes(site: Site) -> bool:
    local = site.local
    return bool(np.isfinite(np.sum(local.gradient if local.objective.outers else local.point.dual)))
