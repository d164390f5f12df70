"""Damped Newton steps over the shards. Kinks are smoothed, over a width that shrinks as the gap needs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import count
from typing import Any

import numpy as np

from optdsl.analysis import Composite, Face, Point
from optdsl.analysis.hessian import Factorization
from optdsl.analysis.shards import Spot
from optdsl.arrays import Array, spread, take
from optdsl.certificates import Verdict
from optdsl.solvers.base import Refusal, Request, Step
from optdsl.solvers.sharded.base import ShardedSolver
from optdsl.solvers.sharded.fista import accelerated
from optdsl.solvers.sharded.local import MOST_FACTORED, curved_rows, local_hessian

_NARROWING = 4
_MODEL_STEPS = 5000
_LEAST_DAMPING = 1e-12


class ShardedNewton(ShardedSolver):
    name = "newton-cg"
    summary = "Newton steps, with the Hessian summed over the shards"
    choices = {"hessian": ("matrix", "products")}
    max_iter = 1000
    patience = 40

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
            rounds = 60 if sums.is_quadratic else (15 if sums.is_kinked else 8) * steps
            self.estimate(rounds, 2 * rounds, 3)

    def _spot(self, x: Array) -> Spot:
        wanted = self.has_matrix and not (self.sums.is_quadratic and self.matrix is not None)
        return Spot(self.sums, x, self.width, also=local_hessian if wanted else None)

    def steps(self, x: Array) -> Iterator[Step]:
        self.matrix: Array = None
        self.products = deque[tuple[Array, Array]](maxlen=min(3 * self.size, 100, 2**23 // self.size))
        self.scales, self.damping, self.forcing = self.metric(), _LEAST_DAMPING, 0.1
        spot = self._spot(self.feasible(x, self.scales))
        yield Step(0, spot.x, self.check(spot))
        solved: Array = None  # at the width before this one
        for iteration in count(1):
            self.matrix = spot.extra if np.ndim(spot.extra) else self.matrix
            goal = yield from self._goal(spot, iteration - 1)
            step, value = goal - spot.x, self.value(spot)
            promised = -float(spot.gradient @ step) - self.centre_value(goal) + self.centre_value(spot.x)
            new, noise, length = self._spot(goal), 1e-14 * (abs(value) + abs(spot.smoothed)), 1.0
            if not self.value(new) <= value - 0.1 * promised + noise:
                length = self._search(spot, step)
                new = self._spot(self.penalty.clip(spot.x + length * step)) if length else spot
            if length < 0.003:
                self.damping = max(self.damping * (10 if length else 1000), 1e-6)
            elif length > 0.1:
                self.damping = max(self.damping / 10, _LEAST_DAMPING)
            self.forcing = float(np.clip((max(promised, 0) / (abs(value) or 1)) ** 0.25, 1e-3, 0.1))
            spot = new
            is_blurred = spot.blur > self.allowed_blur(spot) and self.width > 1e-12
            if is_blurred and iteration != self.request.max_iter:
                yield Step(
                    iteration, spot.x, Verdict(spot.loss + self.centre_value(spot.x) + self.split.constant)
                )
                if promised < 0.1 * spot.blur and self.damping < 1e-3:
                    spot, solved = self._narrowed(spot, solved), spot.x
            else:
                yield Step(iteration, spot.x, self.check(spot, final=promised <= noise))

    def _narrowed(self, spot: Spot, before: Array) -> Spot:
        """While the same rows stay at their kinks, the solution is affine in the width."""
        self.width /= _NARROWING
        self.products.extend([(move, _NARROWING * bent) for move, bent in self.products])
        is_free = before is not None and not self.wholes and not self.split.budgets
        return self._spot(self.penalty.clip(spot.x + (spot.x - before) / _NARROWING) if is_free else spot.x)

    def _search(self, spot: Spot, step: Array) -> float:
        """The best of many lengths, all tried in one round. Among kinks, a second round refines it."""
        lengths, best, least = 0.5 ** np.arange(1, 17), 0.0, self.value(spot)
        for _ in range(1 + self.sums.is_kinked):
            values = np.nan_to_num(sum(self.sums.map(_along, spot.x, self.width, step, lengths)), nan=np.inf)
            values += [self.centre_value(spot.x + length * step) for length in lengths]
            if values.min() < least:
                best, least = float(lengths[values.argmin()]), values.min()
            lengths = np.linspace(0.5, 2, 18)[1:-1] * best
        return best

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

        def gradient(z: Array) -> Array:
            return slope + matrix @ (z - x)

        goal, first, wanted = x, 0.0, 1e-16 if self.sums.is_quadratic else 1e-10
        has_faces = not (self.wholes or self.split.budgets or penalty.group_costs)
        iterates = accelerated(gradient, self.prox, metric, x)
        for k in range(1, _MODEL_STEPS):
            goal, length = next(iterates)
            if length <= max(wanted * (first := first or length), 1e-29 * (metric @ goal**2)):
                break
            if k % 30 == 0:
                if has_faces:
                    iterates = accelerated(gradient, self.prox, metric, self._on_face(goal, gradient, matrix))
                yield Step(iteration)
        return goal

    def _on_face(self, z: Array, gradient: Callable[[Array], Array], matrix: Array) -> Array:
        """Newton steps of the model on the entries that are off their kinks. Each stops at the first kink."""
        penalty = self.prox.penalty
        for _ in range(10 if all(cost.atom.degree == 1 for cost in penalty.entry_costs) else 0):
            face = Face(penalty, z)
            if not len(index := np.flatnonzero(face.movable)):
                break
            own = matrix[np.ix_(index, index)] + np.diag(spread(penalty.ridge, len(z))[index])
            step = -Factorization(own).solve((gradient(z) + penalty.entry_slopes(z)[0])[index])
            ends = np.where(step > 0, take(face.upper, index), take(face.lower, index))
            reach = np.where(step != 0, (ends - z[index]) / step, np.inf)
            z, length = z.copy(), min(reach.min(), 1.0)
            z[index] = np.where(reach <= length, ends, z[index] + length * step)
            if length == 1:
                break
        return z

    def _by_products(self, x: Array, pull: Array, own: Array, iteration: int) -> Generator[Step, None, Array]:
        """Conjugate gradients, a round for each product. The products of earlier steps precondition them."""
        diagonal = sum(self.sums.map(_diagonal, x, self.width)) + own + 1e-6 * self.scales
        earlier = [(move, bent + own * move) for move, bent in self.products]
        step, direction = 0 * x, _by_pairs(earlier, diagonal, pull)
        size = pull @ direction
        wanted = size * (1e-8 if self.sums.is_quadratic else self.forcing**2)
        for _ in range(min(2 * self.size + 10, 500)):
            if not size > wanted:
                break
            self.products.append((direction, sum(self.sums.map(_product, x, self.width, direction))))
            bent = self.products[-1][1] + own * direction
            length = size / (direction @ bent)
            step, pull, last = step + length * direction, pull - length * bent, size
            size = pull @ (near := _by_pairs(earlier, diagonal, pull))
            direction = near + size / last * direction
            yield Step(iteration)
        return step


def _by_pairs(pairs: list[tuple[Array, Array]], diagonal: Array, pull: Array) -> Array:
    """L-BFGS's inverse from moves and their products (Morales and Nocedal, 2000)."""
    shares = []
    for move, bent in reversed(pairs):
        shares.append(move @ pull / (move @ bent))
        pull = pull - shares[-1] * bent
    step = pull / diagonal
    for (move, bent), share in zip(pairs, reversed(shares), strict=True):
        step += (share - bent @ step / (move @ bent)) * move
    return step


def _along(shard: Any, x: Array, width: float, step: Array, lengths: Array) -> Array:
    point: Point = shard.state.smoothed(x, width)
    move = point.smooth.design.apply(step)
    return np.array([point.smooth.value(point.u + length * move) for length in lengths])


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
