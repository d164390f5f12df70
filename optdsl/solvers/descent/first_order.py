"""Directions made of gradients alone.

L-BFGS: Liu and Nocedal, 1989. Nonlinear CG: Polak and Ribière, 1969. The heavy ball: Polyak, 1964.
Nesterov, 1983, with the restarts of O'Donoghue and Candès, 2015.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import ClassVar

from optdsl.analysis import Composite
from optdsl.analysis.objective import Local, Objective
from optdsl.arrays import Array
from optdsl.errors import ModelError
from optdsl.solvers.base import Refusal, Request
from optdsl.solvers.descent.base import Descent
from optdsl.solvers.descent.search import Rule, Search, Site, Work


class Secants:
    """The last steps and their changes of gradient, as BFGS corrections of an inverse Hessian."""

    def __init__(self, memory: int) -> None:
        self.pairs: deque[tuple[Array, Array, float]] = deque(maxlen=memory)

    def add(self, old: Site, new: Site) -> None:
        step = new.x - old.x
        change = new.gradient - old.gradient
        if new.face is not None:  # entries that came to rest keep their part
            change = new.local.gradient - old.local.gradient + old.penalty_bend(step)
        if (curvature := step @ change) > 1e-10 * abs(step @ old.gradient):
            self.pairs.append((step, change, curvature))

    def on(self, site: Site) -> list[tuple[Array, Array, float]]:
        if site.face is None:
            return list(self.pairs)
        masked = ((site.masked(step), site.masked(change), whole) for step, change, whole in self.pairs)
        return [(s, y, (s @ y)) for s, y, whole in masked if s @ y > 0.1 * whole]

    def solve(self, site: Site, initial: Callable[[Array], Array], rescale: bool) -> Array:
        """The corrected inverse times the gradient. `rescale` fits `initial` to the last pair."""
        pairs, vector, shares = self.on(site), site.gradient, []
        for step, change, curvature in reversed(pairs):
            shares.append((step @ vector) / curvature)
            vector = vector - shares[-1] * change
        vector = initial(vector)
        if rescale and pairs:
            _, change, curvature = pairs[-1]
            vector = vector * (curvature / (change @ initial(change)))
        for (step, change, curvature), share in zip(pairs, reversed(shares), strict=True):
            vector = vector + (share - (change @ vector) / curvature) * step
        return vector

    def clear(self) -> bool:
        had_any = bool(self.pairs)
        self.pairs.clear()
        return had_any


class Steepest(Rule):
    """-step * gradient, in the units of the Hessian's diagonal if `scales`."""

    flatness: float | None = 0.1

    def __init__(self, scales: bool, step: float | None = None, momentum: float | None = None) -> None:
        self.scales, self.step, self.momentum, self.is_trusted = (
            scales,
            step or 1.0,
            momentum,
            step is not None,
        )
        self.last: Array = None  # what the rule remembers of its last step

    def units(self, search: Search) -> Array:
        return search.units if self.scales else 1.0

    def direction(self, site: Site, search: Search) -> Work:
        yield None
        return -self.step * site.gradient / self.units(search)

    def learn(self, old: Site, new: Site, length: float) -> None:
        self.step *= length

    def forget(self) -> bool:
        had_any, self.last = self.last is not None, None
        return had_any


class Limited(Steepest):
    flatness = 0.9

    def __init__(self, scales: bool, memory: int) -> None:
        super().__init__(scales)
        self.secants = Secants(memory)

    def direction(self, site: Site, search: Search) -> Work:
        yield None
        units = self.units(search)
        return -self.secants.solve(site, lambda vector: vector / units, rescale=True)

    def learn(self, old: Site, new: Site, length: float) -> None:
        self.secants.add(old, new)

    def forget(self) -> bool:
        return self.secants.clear()


class Conjugate(Steepest):
    flatness = 0.01

    def direction(self, site: Site, search: Search) -> Work:
        yield None
        gradient, scaled = site.gradient, site.gradient / self.units(search)
        direction = -scaled
        if self.last is not None:
            previous, old_gradient, size = self.last
            bent = direction + max((scaled @ (gradient - old_gradient)) / size, 0) * site.masked(previous)
            direction = bent if bent @ gradient < 0 else direction
        self._proposed = direction, gradient, (scaled @ gradient)
        return self.step * direction

    def learn(self, old: Site, new: Site, length: float) -> None:
        self.step, self.last = self.step * length, self._proposed


class Ball(Steepest):
    """Unless they are given, step and momentum are Polyak's for the extreme curvatures met so far."""

    flatness = None
    _least, _most = math.inf, 0.0

    def direction(self, site: Site, search: Search) -> Work:
        yield None
        self._units = self.units(search)
        momentum = self.momentum or 0.0
        if self._most and not self.is_trusted:
            ratio = math.sqrt(self._least / self._most)
            momentum = self.momentum or ((1 - ratio) / (1 + ratio)) ** 2
            self.step = (1 + momentum) / self._most  # half the limit of stability, since that is an estimate
        step = -self.step * site.gradient / self._units
        return step if self.last is None else step + momentum * site.masked(self.last)

    def learn(self, old: Site, new: Site, length: float) -> None:
        self.last, change = new.x - old.x, new.gradient - old.gradient
        if (curvature := self.last @ change) > 0:
            self._least = min(self._least, curvature / (self.last @ (self._units * self.last)))
            self._most = max(0.99 * self._most, (change @ (change / self._units)) / curvature, self._least)


class Accelerated(Steepest):
    sufficient, flatness = 0.5, None  # that is, a step of at most 1/L
    _count = 0

    def origin(self, search: Search) -> Local:
        local, site = search.local, search.site
        self._from = local.x
        if self.last is None:
            self._count = 0
            return local
        self._count += 1
        x = local.x + (self.momentum or self._count / (self._count + 3)) * site.masked(self.last)
        ahead = search.objective.at(x if site.face is None else site.face.clip(x))
        return ahead if math.isfinite(ahead.value + ahead.gradient.sum()) else local

    def learn(self, old: Site, new: Site, length: float) -> None:
        self.last = new.x - self._from
        self.step *= length if self.is_trusted or length < 1 else 1.1


class Lbfgs(Descent):
    name = "lbfgs"
    summary = "limited-memory BFGS"
    choices = {"memory": int, "scaling": (True, False)}

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        self.pairs_kept = self.choose("memory", 20, "more pairs seldom repay their cost")
        self.scales = self.choose("scaling", True, "steps follow each unknown's curvature")
        iterations = 150 if composite.penalty.is_smooth else 600
        self.seconds = iterations * (self.gradient_seconds() + 2e-9 * self.pairs_kept * composite.layout.size)

    def rule(self, objective: Objective) -> Rule:
        return Limited(self.scales, self.pairs_kept)


class Textbook(Descent):
    """A method that is never the quickest, so the planner leaves it out."""

    kind: ClassVar[type[Steepest]]
    choices = {"scaling": (True, False), "step": float, "momentum": float}
    patience = 200

    def __init__(self, composite: Composite, request: Request) -> None:
        if request.solver != self.name:
            raise Refusal("it runs only when asked for")
        super().__init__(composite, request)
        reasons = {"step": "found by a line search", "momentum": "adapted as the method runs"}
        self.given = {
            name: self.choose(name, None, why) for name, why in reasons.items() if name in self.choices
        }
        if (self.given.get("momentum") or 0) >= 1:
            raise ModelError(f"the option momentum is {self.given['momentum']}", "give a number below 1")
        self.scales = self.choose(
            "scaling", not self.given.get("step"), "steps follow each unknown's curvature"
        )
        self.seconds = 2000 * self.gradient_seconds()

    def rule(self, objective: Objective) -> Rule:
        return self.kind(self.scales, **self.given)


class SteepestDescent(Textbook):
    name, summary, kind = "steepest-descent", "steepest descent", Steepest
    choices = {"scaling": (True, False), "step": float}


class NonlinearCG(Textbook):
    name, summary, kind = "nonlinear-cg", "nonlinear conjugate gradients", Conjugate
    choices = {"scaling": (True, False)}


class HeavyBall(Textbook):
    name, summary, kind = "heavy-ball", "Polyak's heavy ball", Ball


class Nesterov(Textbook):
    name, summary, kind = "nesterov", "Nesterov's accelerated gradient", Accelerated
