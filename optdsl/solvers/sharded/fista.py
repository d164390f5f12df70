"""Accelerated proximal gradient over the shards: one round for each gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from optdsl.analysis import Composite
from optdsl.analysis.shards import Spot
from optdsl.arrays import Array
from optdsl.solvers.base import Refusal, Request, Step
from optdsl.solvers.budget_prox import Prox
from optdsl.solvers.sharded.base import ShardedSolver

_CHECK_EVERY = 10


def accelerated(gradient: Callable[[Array], Array], prox: Prox, metric: Array, x: Array) -> Iterator[Any]:
    """Each iterate, with its squared distance from the point that it stepped from, over the step.

    It asks for one gradient an iteration and no value. The curvature between the last two gradients bounds
    the step, as in Malitsky and Mishchenko, "Adaptive gradient descent without descent", 2020.
    """
    ahead, pull, step, momentum = x, gradient(x), 1.0, 1.0
    while True:
        new = prox(ahead - step * pull / metric, step / metric)
        yield new, float(metric @ (new - ahead) ** 2) / step
        if (metric * (new - ahead)) @ (new - x) < 0:
            momentum = 1.0
        following = (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        further = new + (momentum - 1) / following * (new - x)
        next_pull = gradient(further)
        move, change = float(metric @ (further - ahead) ** 2), float((next_pull - pull) ** 2 @ (1 / metric))
        longest = math.sqrt(move / change) if change else math.inf if change == change else 0.0
        if not longest >= 0.5 * step:  # it overshot, so try again from the last iterate
            step, momentum = max(0.9 * longest, 0.1 * step), 1.0
            ahead, pull = x, pull if ahead is x else gradient(x)
        else:
            step = min(step * (1.1 if longest < 100 * step else 4), longest, 1e12)
            x, ahead, pull, momentum = new, further, next_pull, following


class ShardedFista(ShardedSolver):
    name = "fista"
    summary = "accelerated proximal gradient, with each gradient summed over the shards"
    max_iter = 100_000
    patience = 100

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        if self.sums.is_kinked:
            raise Refusal("a loss is not smooth")
        self.estimate(rounds=400, passes=800)

    def steps(self, x: Array) -> Iterator[Step]:
        metric = self.metric()
        spot = Spot(self.sums, self.feasible(x, metric), self.width)
        yield Step(0, spot.x, self.check(spot))

        def gradient(x: Array) -> Array:
            return (spot if x is spot.x else Spot(self.sums, x, self.width)).gradient + self.penalty.linear

        for iteration, (x, length) in enumerate(accelerated(gradient, self.prox, metric, spot.x), 1):
            if iteration % _CHECK_EVERY and length and iteration != self.request.max_iter:
                yield Step(iteration)
            else:
                yield Step(iteration, x, self.check(Spot(self.sums, x, self.width), final=not length))
