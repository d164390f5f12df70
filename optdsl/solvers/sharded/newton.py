"""Damped Newton steps over the shards. Kinked losses are smoothed, over a width that shrinks as the gap needs."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from itertools import count, islice
from typing import Any

import numpy as np

from optdsl.analysis import Composite, Point
from optdsl.analysis.hessian import Factorization
from optdsl.analysis.shards import Spot
from optdsl.arrays import Array
from optdsl.solvers.base import Refusal, Request, Step
from optdsl.solvers.sharded.base import ShardedSolver
from optdsl.solvers.sharded.fista import accelerated
from optdsl.solvers.sharded.local import MOST_FACTORED, curved_rows, local_hessian

_LENGTHS = 0.5 ** np.arange(1, 17)  # all tried in one round, when the whole step fails
_MODEL_STEPS = 5000
_LEAST_DAMPING = 1e-12


class ShardedNewton(ShardedSolver):
    name = "newton-cg"
    summary = "Newton steps, with the Hessian summed over the shards"
    choices = {"hessian": ("matrix", "products")}
    max_iter = 1000
    patience = 20

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        sums, size = self.sums, self.size
        self.is_smooth = self.penalty.is_smooth and not self.wholes and not composite.budgets
        steps = 40 if sums.is_kinked else 2 if sums.is_quadratic else 8
        is_small = (
            size <= MOST_FACTORED
            and size**2 * len(sums.facts) <= 2**22 + sum(f.cost for f in sums.facts) / 20
        )
        if request.solver == self.name and not self.is_smooth and size <= MOST_FACTORED:
            default, why = "matrix", "a penalty that is not smooth needs it"
        elif self.session.is_remote:
            default, why = "products", "a round on a cluster moves only vectors"
        else:
            default, why = (
                ("matrix", "one round a step") if is_small else ("products", "the matrix would be large")
            )
        self.has_matrix = self.choose("hessian", default, why) == "matrix"
        if self.has_matrix:
            self.estimate(3 * steps, 6 * steps, size / 3, 1 if sums.is_quadratic else min(steps, 8))
            self.seconds += steps * (0 if self.is_smooth else 100) * (3e-5 + size**2 / 5e9)
            self.bytes = 8.0 * size**2 * (len(sums.facts) + 3)
        elif not self.is_smooth:
            raise Refusal("with a penalty that is not smooth, it needs the option hessian=matrix")
        else:
            rounds = 60 if sums.is_quadratic else (25 if sums.is_kinked else 10) * steps
            self.estimate(rounds, 2 * rounds, 3)

    def _spot(self, x: Array) -> Spot:
        wanted = self.has_matrix and not (self.sums.is_quadratic and self.matrix is not None)
        return Spot(self.sums, x, self.width, also=local_hessian if wanted else None)

    def steps(self, x: Array) -> Iterator[Step]:
        self.matrix: Array = None
        self.scales, self.damping, self.forcing = self.metric(), _LEAST_DAMPING, 0.1
        spot = self._spot(self.feasible(x, self.scales))
        yield Step(0, spot.x, self.check(spot))
        for iteration in count(1):
            self.matrix = spot.extra if np.ndim(spot.extra) else self.matrix
            goal = yield from self._goal(spot, iteration - 1)
            step, value = goal - spot.x, self.value(spot)
            promised = -float(spot.gradient @ step) - self.centre_value(goal) + self.centre_value(spot.x)
            new, noise, length = self._spot(goal), 1e-14 * (abs(value) + abs(spot.smoothed)), 1.0
            if not self.value(new) <= value - 1e-4 * promised + noise:
                values = sum(self.sums.map(_along, spot.x, self.width, step))
                values = np.nan_to_num(values, nan=np.inf) + [
                    self.centre_value(spot.x + t * step) for t in _LENGTHS
                ]
                length = _LENGTHS[np.argmin(values)] if values.min() < value else 0.0
                new = self._spot(self.penalty.clip(spot.x + length * step)) if length else spot
            if length < 0.1:
                self.damping = max(self.damping * (10 if length else 1000), 1e-6)
            elif length == 1:
                self.damping = max(self.damping / 10, _LEAST_DAMPING)
            spot, allowed = new, self.allowed_blur(new)
            self.forcing = float(np.clip((max(promised, 0) / (abs(value) or 1)) ** 0.25, 1e-3, 0.1))
            is_last = iteration == self.request.max_iter
            if spot.blur > allowed and self.width > 1e-12 and not is_last:
                yield Step(
                    iteration, spot.x, self.certifier.glance(spot) if not self.wholes else self.check(spot)
                )
                if promised < spot.blur:
                    self.width /= 4
                    spot = self._spot(spot.x)
            else:
                yield Step(iteration, spot.x, self.check(spot, final=promised <= noise))

    def _goal(self, spot: Spot, iteration: int) -> Generator[Step, None, Array]:
        """The minimiser of the penalty plus the losses' quadratic model."""
        x, penalty, damping = spot.x, self.penalty, self.damping * self.scales
        if self.is_smooth:
            pull, own = -spot.gradient - penalty.entry_slopes(x)[0], penalty.ridge + damping
            if self.has_matrix:
                return x + Factorization(self.matrix + np.diag(own)).solve(pull)
            return x + (yield from self._by_products(x, pull, own, iteration))
        matrix, slope = self.matrix + np.diag(damping), spot.gradient + penalty.linear
        metric = self.prox.evened(np.maximum(matrix.diagonal(), 1e-6 * self.scales))
        iterates, first = accelerated(lambda z: slope + matrix @ (z - x), self.prox, metric, x), 0.0
        wanted = 1e-16 if self.sums.is_quadratic else 1e-8
        for k, (goal, length) in enumerate(islice(iterates, _MODEL_STEPS)):  # noqa: B007
            if length <= wanted * (first := first or length):
                break
            if k % 100 == 99:
                yield Step(iteration)
        return goal

    def _by_products(self, x: Array, pull: Array, own: Array, iteration: int) -> Generator[Step, None, Array]:
        """Preconditioned conjugate gradients, a round for each product."""
        diagonal = sum(self.sums.map(_diagonal, x, self.width)) + own + 1e-6 * self.scales
        step, direction, size = 0 * x, pull / diagonal, pull @ (pull / diagonal)
        wanted = size * (1e-8 if self.sums.is_quadratic else self.forcing**2)
        for _ in range(min(2 * self.size + 10, 500)):
            if not size > wanted:
                break
            bent = sum(self.sums.map(_product, x, self.width, direction)) + own * direction
            length = size / (direction @ bent)
            step, pull, last = step + length * direction, pull - length * bent, size
            size = pull @ (pull / diagonal)
            direction = pull / diagonal + size / last * direction
            yield Step(iteration)
        return step


def _along(shard: Any, x: Array, width: float, step: Array) -> Array:
    point: Point = shard.state.smoothed(x, width)
    move = point.smooth.design.apply(step)
    return np.array([point.smooth.value(point.u + length * move) for length in _LENGTHS])


def _curved(shard: Any, x: Array, width: float) -> Any:
    point, kept = shard.state.smoothed(x, width), shard.state.kept
    if kept.get("curved at") is not point:
        kept["curved at"], kept["curved"] = point, curved_rows(point)
    return kept["curved"]


def _diagonal(shard: Any, x: Array, width: float) -> Array:
    design, curvatures = _curved(shard, x, width)
    return design.column_squares(curvatures.rough_diagonal()) if design.shape[0] else 0 * x


def _product(shard: Any, x: Array, width: float, direction: Array) -> Array:
    design, curvatures = _curved(shard, x, width)
    return design.adjoint(curvatures.apply(design.apply(direction))) if design.shape[0] else 0 * x
