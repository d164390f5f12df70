"""Consensus ADMM: each shard fits its own rows near the centre's point, and the centre's prox joins them.

Boyd, Parikh, Chu, Peleato and Eckstein, "Distributed optimization and statistical learning via the
alternating direction method of multipliers", 2011; in its Douglas-Rachford form, with Anderson's method.
The centre holds each shard's state, so a shard that is lost needs only its rows again.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from itertools import count

import numpy as np

from optdsl.analysis import Composite
from optdsl.analysis.shards import Spot
from optdsl.arrays import Array, norm
from optdsl.solvers.base import Request, Step
from optdsl.solvers.sharded.base import ShardedSolver
from optdsl.solvers.sharded.local import local_step, pick_method

_CHECK_EVERY = 5
_ADAPT_EVERY = 5
_RELAXATION = 1.6
_MEMORY, _MEMORY_ENTRIES = 20, 2**24
_LOCAL_METHODS = {
    "columns": "Newton steps, with a kept Cholesky factor of the columns' Gram matrix",
    "rows": "Newton steps, with a kept Cholesky factor of the rows' Gram matrix",
    "cg": "Newton steps by conjugate gradients",
}


class Consensus(ShardedSolver):
    name = "consensus"
    summary = "consensus ADMM over shards of the rows"
    choices = {"shards": int, "rho": float, "adapt": (True, False), "anderson": (True, False)}
    max_iter = 20_000
    patience = 60

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        self.rho = self.choose("rho", 0.3, "the first penalty, relative to the losses' curvature")
        self.adapts = self.choose("adapt", True, "the penalty follows the curvature that the iterates meet")
        self.mixes = self.choose("anderson", True, "the last rounds are combined")
        largest = max(self.sums.facts, key=lambda facts: facts.cost)
        method = pick_method(largest.rows, self.size, largest.cost)
        self.explain("local solver", method, _LOCAL_METHODS[method])
        rounds = 250 if self.sums.is_kinked else 60
        is_solved_once = method == "columns" and self.sums.is_quadratic
        passes = 1 if is_solved_once else 40 if method == "cg" else 12 if self.sums.is_kinked else 5
        self.estimate(rounds, rounds * passes, 4, 0 if method == "cg" else 1 if is_solved_once else 8)
        self.bytes = 8.0 * 12 * self.size * len(self.sums.facts)
        self.states: Array = None

    def steps(self, x: Array) -> Iterator[Step]:
        sums, metric = self.sums, self.metric()
        shares = np.array([np.mean(facts.curvature / metric) for facts in sums.facts])
        shares = np.maximum(np.nan_to_num(shares), 1e-3 * np.nanmean(shares) or 1.0)
        shares /= shares.sum()
        x = self.feasible(x, metric)
        yield Step(0, x, self.check(spot := Spot(sums, x, self.width)))
        if self.states is None:
            # At a warm start, each shard is held where it is by the opposite of its own gradient.
            gradients = np.array(spot.ask(_gradient)) if x.any() else 0.0
            self.states = x - gradients / (self.rho * shares[:, None] * metric)
        states, own = self.states, np.tile(x, (len(shares), 1))
        mixer = _Anderson(np.sqrt(shares[:, None] * metric), self.mixes)
        before, waiting, next_change = None, float(_ADAPT_EVERY), 0

        def centre(states: Array) -> Array:
            steps = 1 / (self.rho * metric)
            return self.prox(shares @ states - steps * self.penalty.linear, steps)

        for iteration in count(1):
            z = centre(states)
            targets = 2 * z - states
            each = list(zip(self.rho * shares, targets, own, strict=True))
            own = np.array(sums.map(local_step, metric, self.width, each=each))
            self.states = plain = states + (own - z)
            is_still = norm(mixer.weights * (own - z)) <= 1e-15 * norm(mixer.weights * z)
            pulls = self.rho * (targets - own)  # each shard's gradient, in units of its metric
            states = mixer.next(states, _RELAXATION * (own - z))

            is_due = iteration % _CHECK_EVERY == 0 or is_still or iteration == self.request.max_iter
            if not is_due:
                yield Step(iteration)
            else:
                spot = Spot(sums, centre(plain), self.width, own if sums.is_kinked else None)
                yield Step(iteration, spot.x, self.check(spot, final=is_still))
                disagreement = self.rho * norm(mixer.weights * (own - z)) ** 2
                if spot.blur > max(self.allowed_blur(spot), 30 * disagreement) and self.width > 1e-12:
                    self.width, states, before = self.width / 4, plain, None
                    mixer.forget()

            if self.adapts and iteration % _ADAPT_EVERY == 1:
                if before is not None and iteration >= next_change:
                    moved, turned = (
                        norm(mixer.weights * (a - b)) for a, b in zip((own, pulls), before, strict=True)
                    )
                    ratio = turned / (moved * self.rho) if moved and turned else 1.0
                    if not 0.25 < ratio < 4:
                        factor, z = min(max(math.sqrt(ratio), 0.1), 10), centre(plain)
                        self.states = states = z + (plain - z) / factor
                        self.rho = self.rho * factor
                        next_change, waiting = iteration + int(waiting), 1.2 * waiting  # so that it settles
                        mixer.forget()
                before = own, pulls

    def memory(self) -> dict[str, Array]:
        states = {} if self.states is None else {"rho": np.array(self.rho), "states": self.states}
        return super().memory() | states

    def recall(self, memory: dict[str, Array]) -> None:
        super().recall(memory)
        if np.shape(memory.get("states", ())) == (len(self.sums.facts), self.size):
            self.rho, self.states = float(memory["rho"]), memory["states"]


def _gradient(point: Array) -> Array:
    return point.gradient


class _Anderson:
    """Type II mixing, in a weighted norm. A mixed point whose step is longer than the last is given up."""

    def __init__(self, weights: Array, is_on: bool) -> None:
        depth = min(_MEMORY, _MEMORY_ENTRIES // weights.size) * is_on
        self.weights, self._images, self._steps = (
            weights,
            deque[Array](maxlen=depth + 1),
            deque[Array](maxlen=depth + 1),
        )

    def forget(self) -> None:
        self._images.clear()
        self._steps.clear()

    def next(self, states: Array, step: Array) -> Array:
        weighted = (self.weights * step).ravel()
        if len(self._steps) > 1 and not norm(weighted) <= 2 * norm(self._steps[-1]):
            last = self._images[-1]
            self.forget()
            return last
        self._images.append(states + step)
        self._steps.append(weighted)
        if len(self._steps) == 1:
            return self._images[-1]
        changes = np.diff(np.array(self._steps), axis=0)
        gram = changes @ changes.T
        gram += np.diag(1e-8 * gram.diagonal() + 1e-10 * (weighted @ weighted) + 1e-300)
        mixture = np.linalg.solve(gram, changes @ weighted)
        return self._images[-1] - np.tensordot(mixture, np.diff(np.array(self._images), axis=0), 1)
