"""The outer loop: working sets, the accuracy of each model's solve, and the line search."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator

import numpy as np

from optdsl.analysis import Composite, Curvatures, Point
from optdsl.arrays import Array, spread
from optdsl.certificates import GapCertifier
from optdsl.codegen import Program
from optdsl.solvers.base import OVERHEAD, Refusal, Request, Solver, Step
from optdsl.solvers.cd import kernels
from optdsl.solvers.cd.columns import Columns
from optdsl.solvers.cd.model import Model
from optdsl.solvers.cd.subproblem import Subproblem, Tactics
from optdsl.solvers.prox import bindings

_LARGEST_GROUP = 1000
_MOST_ELIMINATED = 12
_SWEEPS_A_ROUND = 500


class CoordinateDescent(Solver):
    name = "cd"
    summary = "coordinate descent on working sets"
    choices = {
        "order": ("cyclic", "shuffled", "random", "lipschitz", "greedy"),
        "working_set": (True, False),
        "extrapolation": (True, False),
        "exact_solve": (True, False),
    }

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        self.require_composite()
        self.smooth, self.penalty = smooth, penalty = composite.smooth, composite.penalty
        if composite.budgets:
            raise Refusal("ties entries together", composite.budgets.shares[0].condition.origin)
        for loss in smooth.losses:
            if not smooth.is_explicit(loss):
                raise Refusal("holds a matrix-free operator, which has no columns to read", loss.origin)
        if any(cost.groups.sizes.max() > _LARGEST_GROUP for cost in penalty.group_costs):
            raise Refusal(f"a group has more than {_LARGEST_GROUP:,} entries")
        dense = smooth.design.is_dense
        why = (
            "it lets extrapolation work best"
            if dense
            else "on sparse data it takes far fewer sweeps than a cycle"
        )
        order = self.choose("order", "cyclic" if dense else "shuffled", why)
        self.screens = self.choose("working_set", True, "entries that rest at zero or a bound are left out")
        extrapolates = self.choose("extrapolation", True, "Newton's step in the span of the last sweeps")
        exact = self.choose("exact_solve", True, "on the settled support, once sweeps have cost as much")
        self.tactics = Tactics(order, extrapolates, exact, np.random.default_rng(request.seed))
        rounds = 6 if smooth.is_quadratic else 10
        self.seconds = rounds * ((12 if penalty.is_smooth else 3) * self.product_seconds() + 8 * OVERHEAD)

    def programs(self) -> list[Program]:
        coupled = any(loss.is_coupled for loss in self.smooth.losses)
        sparse = not self.smooth.design.is_dense
        return [kernels.program(bindings(self.penalty), bool(self.penalty.group_costs), sparse, coupled)]

    def steps(self, x: Array) -> Iterator[Step]:
        smooth, penalty = self.smooth, self.penalty
        certifier = GapCertifier(self.composite, self.request.tol)
        self.columns, self.sweeps, self.allows_single = Columns(smooth.design), 0, True
        free = np.flatnonzero(penalty.is_free)
        self.eliminated = free if len(free) <= _MOST_ELIMINATED else free[:0]
        point, caution, curvatures, moved = Point(smooth, penalty.clip(x)), 1.0, None, True
        while True:
            verdict = certifier.check(point, final=not moved)
            yield Step(self.sweeps, point.x, verdict)
            if not math.isfinite(verdict.objective):
                return
            if curvatures is None or not smooth.is_quadratic:
                curvatures = smooth.curvatures(point.u, caution)
            index, novelty = self._working_set(point)
            reduction = self._reduction(verdict.gap, novelty)
            target = yield from self._minimise_model(point, curvatures, index, reduction)
            new, length = self._line_search(point, index, target)
            caution = max(caution / 10, 1e-12) if length == 1 else min(caution * 30, 1.0)
            point, moved = new, new is not point
            self.allows_single &= moved

    def _working_set(self, point: Point) -> tuple[Array, float]:
        """The entries to work on, block by block with the eliminated ones last, and the share that is new."""
        penalty, blocks = self.penalty, self.penalty.blocks
        violations = penalty.violations(point.x, -point.gradient)
        resting = penalty.is_resting(point.x) if self.screens else np.zeros(penalty.size, dtype=bool)
        resting[self.eliminated], violations[self.eliminated] = True, 0
        if penalty.group_costs:
            violations = blocks.sums(violations[blocks.members] ** 2)
            resting = blocks.reduce(np.minimum, resting[blocks.members]) > 0
        kept, entering = np.flatnonzero(~resting), np.flatnonzero(resting & (violations != 0))
        novelty = len(entering) / max(len(kept), 1)
        # Enough at once that the sweeps cost about as much as the gradient does.
        height = self.smooth.height or penalty.size
        room = max(len(kept), int(min(penalty.size / 10, height / 2) * len(blocks) / penalty.size), 50)
        if len(entering) > room:
            entering = entering[np.argpartition(-np.abs(violations[entering]), room)[:room]]
        chosen = np.sort(np.concatenate([kept, entering]))
        index = blocks.chosen(chosen).members if penalty.group_costs else chosen
        return np.concatenate([index, self.eliminated]), novelty

    def _reduction(self, gap: float, novelty: float) -> float:
        """How far to solve a model: little while the working set or the Hessian is still changing."""
        useful = min(0.1, max(novelty, 1e-4))
        if not self.smooth.is_quadratic:
            useful = max(useful, min(0.1, math.sqrt(gap)))
        return max(useful, min(0.3 * self.request.tol / gap, 0.3)) if gap else useful

    def _minimise_model(
        self, point: Point, curvatures: Curvatures, index: Array, reduction: float
    ) -> Generator[Step, None, Array]:
        """The new values of the entries at `index`."""
        if not len(index):
            self.sweeps += 1
            return point.x[index]
        self.columns.select(index)
        size, gradient = len(index) - len(self.eliminated), point.gradient[index]
        gradient[size:] += spread(self.penalty.linear, self.penalty.size)[self.eliminated]
        model = Model(self.columns, curvatures, gradient, size, self.allows_single)
        x, before = point.x[index], self.sweeps
        if not size:
            self.sweeps += 1
            return x + model.completed(x[:0])
        subproblem = Subproblem(model, self.penalty.restricted(index[:size]), x[:size], self.tactics)
        if not subproblem.is_accurate:
            self.allows_single = False
            return (yield from self._minimise_model(point, curvatures, index, reduction))
        for _ in subproblem.sweeps(reduction):
            self.sweeps += 1
            if self.sweeps == self.request.max_iter or self.sweeps - before == _SWEEPS_A_ROUND:
                break
            yield Step(self.sweeps)
        return np.concatenate([subproblem.x, x[size:] + model.completed(subproblem.x - x[:size])[size:]])

    def _line_search(self, point: Point, index: Array, target: Array) -> tuple[Point, float]:
        """Armijo's rule on the true objective. Returns `point` itself if no step helps."""
        old, penalty = point.x[index], self.penalty.restricted(index)
        step = target - old
        if not step.any() or not np.isfinite(step).all():
            return point, 0.0
        change = self.columns.apply(step)
        promised = float(point.gradient[index] @ step) + penalty.change(old, target)
        slack, length = 1e-14 * (abs(point.loss) + abs(penalty.value(old))), 1.0
        for _ in range(150):
            x = point.x.copy()
            x[index] = entries = target if length == 1 else penalty.clip(old + length * step)
            new = Point(self.smooth, x, point.u + length * change)
            if (
                new.loss - point.loss + penalty.change(old, entries)
                <= 1e-3 * length * min(promised, 0) + slack
            ):
                return self._exactly(new, index), length
            length *= 0.5 if length > 0.01 else 0.1
        return point, 0.0

    def _exactly(self, point: Point, index: Array) -> Point:
        """`point` with u taken afresh from x, so that the certificate sees no built-up error."""
        inside = np.count_nonzero(point.x[index]) == np.count_nonzero(point.x)
        return Point(self.smooth, point.x, self.columns.apply(point.x[index]) if inside else None)
