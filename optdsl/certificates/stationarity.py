"""Residuals for differentiable objectives that have no duality gap: formulas, and all that is not convex.

The residual is the pull on x that the penalty and the bounds leave unbalanced. It is measured twice, in ways
that no choice of units changes. In the norm of the inverse Hessian (Newton's decrement) it estimates how far
the objective can still fall. Against the size of the gradient's own terms it finds entries on which those do
not cancel, as near a saddle or the edge of a domain, where the decrement is no guide. The objective is then
searched along those entries. A convex model that passes is `optimal`, and any other `stationary`.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import islice

import numpy as np

from optdsl.analysis import Face
from optdsl.analysis.conjugate_gradients import conjugate_gradients
from optdsl.analysis.objective import Local, Objective, positive
from optdsl.analysis.tape import Noise
from optdsl.arrays import EPSILON, Array
from optdsl.atoms import Atom
from optdsl.certificates.multipliers import multipliers
from optdsl.certificates.rounding import Rounding
from optdsl.certificates.verdict import NONE, RESIDUALS, Verdict, relative, unbounded
from optdsl.status import Status

_DENSE_UP_TO = 60  # entries
_MARGIN = 32 * EPSILON
_FAR = 1e100
_BISECTIONS = 10


def noise_from(random: np.random.Generator) -> Noise:
    """Errors as large as the finite values that they are for."""
    return lambda values: np.nan_to_num(values, posinf=0, neginf=0) * random.standard_normal(np.shape(values))


class StationarityCertifier:
    """Checks iterates that respect the bounds. A check costs up to `products` Hessian products."""

    def __init__(self, objective: Objective, tol: float, products: int | None = None) -> None:
        self.objective, self.composite, self.tol = objective, objective.composite, tol
        self.products = products or (1000 if objective.is_convex else 50)
        self.random = np.random.default_rng(0)
        self._optimism = 1.0  # by how much the last check exceeded its forecast
        self.escape: Array = None  # a lower point that the last check came upon

    def check(
        self, local: Local, forecast: float = 0.0, final: bool = False, size: float | None = None
    ) -> Verdict:
        """`forecast` is the solver's guess of the fall that is left; while it is large, nothing is spent.

        `final` says that the solver can do no better, so that rounding error must be allowed for. `size` is
        what the tolerance is relative to, if not the objective.
        """
        objective, self.escape = local.value + self.composite.constant, None
        if local.value == -math.inf:  # descent has carried it past the least number that there is
            return unbounded(objective, self.composite.layout.names(local.gradient != 0))
        if not math.isfinite(local.value + local.gradient.sum()):
            return Verdict(objective if objective == objective else math.inf)
        size = min(abs(local.value), abs(objective)) if size is None else size
        target, pull = self.tol * size, self.objective.penalty.violations(local.x, -local.gradient)
        duals = partial(multipliers, self.composite, self.objective.penalty, local.x, -local.gradient, None)
        if not final and forecast * self._optimism > target:
            return Verdict(objective, relative(forecast * self._optimism, size), duals=duals)
        errors, noise = self._rounding(local)
        if final:
            pull, target = pull - np.clip(pull, -errors, errors), max(target, noise)
        fall, step = self._decrement(local, pull)
        unbalanced = np.abs(pull) > min(math.sqrt(self.tol), 0.01) * errors / _MARGIN
        if unbalanced.any() and (fall <= target or final):
            downhill = np.where(step * pull > 0, step, pull / local.units)
            gain, is_endless = self._search(local, np.where(unbalanced, downhill, 0.0), noise)
            if is_endless:
                return unbounded(objective, self.composite.layout.names(unbalanced))
            fall = max(fall, gain)
        if 0 < forecast < math.inf:
            self._optimism = float(np.clip(fall / forecast, self._optimism, 10 * self._optimism))
        if not fall <= target:
            return Verdict(objective, relative(fall, size), certificate=NONE, duals=duals)
        status = Status.OPTIMAL if self.objective.is_convex else Status.STATIONARY
        return Verdict(objective, relative(fall, size), 0.0, status, RESIDUALS, duals=duals)

    def runaway(self, local: Local, direction: Array) -> Verdict | None:
        """`unbounded`, if the objective falls for ever along the direction, or along its main entries."""
        strength = np.abs(direction) * np.sqrt(local.units)
        for guess in (direction, np.where(strength > 0.01 * strength.max(), direction, 0.0)):
            if guess.any() and self._search(local, guess, _MARGIN * local.size)[1]:
                return unbounded(
                    local.value + self.composite.constant, self.composite.layout.names(guess != 0)
                )
        return None

    def _rounding(self, local: Local) -> tuple[Array, float]:
        """How far rounding alone can move each entry of the gradient, and the objective."""
        rounding = Rounding(local.point, self.objective.penalty, self.random)
        errors, noise = rounding.gradient, rounding.objective + _MARGIN * local.size
        if self.objective.outers:
            noisy = noise_from(self.random)
            squares = sum(local.formulas_bend(noisy(local.x), noise=noisy) ** 2 for _ in range(3))
            errors = errors + _MARGIN * np.sqrt(squares / 3)
            noise += _MARGIN * local.trace.sensitivity(local.cotangents)
        return np.nan_to_num(errors, posinf=0), noise if math.isfinite(noise) else 0.0

    def _decrement(self, local: Local, pull: Array) -> tuple[float, Array]:
        """pull @ step and Newton's step, on the entries that can move, with curvatures made positive."""
        step = np.zeros(len(pull))
        if not pull.any():
            return 0.0, step
        face = Face(self.objective.penalty, local.x)
        free = face.movable | (pull != 0)
        if len(index := np.flatnonzero(free)) <= _DENSE_UP_TO:
            matrix = local.hessian(index) + face.hessian(index)
            if not np.isfinite(matrix).all():
                return math.inf, step
            scale = positive(np.abs(matrix.diagonal())) ** -0.5
            strengths, axes = np.linalg.eigh(matrix * scale * scale[:, None])
            strengths = np.maximum(np.abs(strengths), max(EPSILON * np.abs(strengths).max(), 1e-200))
            step[index] = scale * (axes @ ((scale * pull[index]) @ axes / strengths))
        else:

            def product(direction: Array) -> Array:
                return free * (local.bend(direction) + face.bend(direction[:, None])[:, 0])

            for iterate in islice(
                conjugate_gradients(product, lambda r: r / local.units, pull), self.products
            ):
                step = iterate.step
                if iterate.remaining < 1e-8 or pull @ step > 100 * self.tol * local.size:
                    break
        return float(pull @ step), step

    def _search(self, local: Local, direction: Array, noise: float) -> tuple[float, bool]:
        """The greatest fall at ever longer steps along a direction, and whether it goes on for ever."""
        penalty, x, least = self.objective.penalty, local.x, local.value
        direction = np.where(np.isfinite(direction), direction, 0.0)
        if not (moving := direction != 0).any():
            return 0.0, False
        before = least

        def rises(length: float) -> bool:
            nonlocal least, before
            trial = self.objective.at(penalty.clip(x + length * direction))
            if trial.value < least - noise:
                least, self.escape = trial.value, trial.x
            if not trial.value <= before + noise + _MARGIN * abs(before):
                return True
            before = trial.value
            return False

        # On a plateau Newton's step is far too long, so begin with one that at most halves an entry.
        halving = np.min(np.abs(x / np.where(moving, direction, 1))[moving & (x != 0)], initial=2) / 2
        short, length = 0.0, max(halving, 1e-300)
        farthest, growth = _FAR * max(np.abs(x).max(), 1) / np.abs(direction).max(), 2.0
        while length < farthest and least > -math.inf:
            if rises(length):
                for _ in range(_BISECTIONS if short else 0):  # a valley may lie between a plateau and a wall
                    middle = math.sqrt(short) * math.sqrt(length)
                    short, length = (short, middle) if rises(middle) else (middle, length)
                return local.value - least, False
            short, length, growth = length, length * growth, min(1.5 * growth, 1e4)
        if not np.any(moving & np.isinf(np.where(direction > 0, penalty.upper, penalty.lower))):
            return local.value - least, False
        # A convex function that never rises falls towards a limit, unless it turns flat. Others must sink.
        falls_to_a_limit = self.objective.is_convex and self._is_strictly_curved
        return local.value - least, falls_to_a_limit or least < local.value - 1e30 * local.size

    @property
    def _is_strictly_curved(self) -> bool:
        """Whether no atom has a straight piece."""
        values, tape = self.composite.form.values, self.objective.tape
        inner = [values.function(tape.nodes[call[0]]) for call in tape.calls] if tape else []  # type: ignore[arg-type]
        outer = [part.atom for part in self.objective.outers] + [
            loss.atom for loss in self.objective.smooth.losses
        ]
        atoms = [atom for atom in (*inner, *outer) if isinstance(atom, Atom) and not atom.strictly_convex]
        return not any(np.isfinite(end).any() for atom in atoms for end in atom.slope_range)
