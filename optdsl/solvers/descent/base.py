"""What the descent methods share: which models they take, and the loop that has each iterate judged."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from optdsl.analysis import Composite
from optdsl.analysis.normal_form import Condition, Formula
from optdsl.analysis.objective import Objective
from optdsl.analysis.tape import varying, with_kink, without_derivative
from optdsl.arrays import Array
from optdsl.certificates import GapCertifier, Verdict
from optdsl.certificates.stationarity import StationarityCertifier
from optdsl.expressions import Call
from optdsl.expressions.arithmetic import MatMul
from optdsl.solvers.base import BLAS_RATE, OVERHEAD, Refusal, Request, Solver, Step
from optdsl.solvers.descent.search import Rule, Search
from optdsl.solvers.start import off_the_saddle

_ENTRY_SECONDS = 3e-9  # for one entry of one node, forward and back


class Differentiating(Solver):
    """A solver for objectives that are differentiable but for a separable penalty."""

    def require_derivatives(self, conditions: Sequence[Condition] = ()) -> None:
        """Refuse unless the model is that, with no constraints but bounds and `conditions`."""
        composite = self.composite
        budgets = [share.condition for share in composite.budgets.shares] if composite.budgets else []
        for part in (*composite.loose, *budgets):
            if not isinstance(part, Formula) and not any(part is condition for condition in conditions):
                description = next(role for role in composite.roles if role.part is part).description
                raise Refusal(f"is {description}", part.origin)
        self.formulas: list[Formula | Condition] = [
            part for part in composite.loose if isinstance(part, Formula)
        ]
        self.formulas += conditions
        self.has_kink = False
        for part in self.formulas:
            if (call := without_derivative([part.expression])) is not None:
                raise Refusal(f"holds {call.words()}, which has no derivative", part.origin)
            if (call := with_kink(composite.form, [part.expression])) is not None:
                if composite.form.is_convex:  # the optimum is likely on the kink, and other methods find it
                    raise Refusal(f"holds {call.words()}, which has a kink", part.origin)
                self.has_kink = True

    def gradient_seconds(self) -> float:
        """The time of one value and gradient."""
        seconds = 2 * self.product_seconds() + 5e-9 * self.composite.smooth.height + OVERHEAD
        for node in varying(part.expression for part in self.formulas):
            seconds += _ENTRY_SECONDS * node.size + OVERHEAD / 10
            if isinstance(node, Call) and node.function is MatMul:
                seconds += 10 * node.size * node.operands[1].shape[0] / BLAS_RATE
        return seconds


class Descent(Differentiating):
    """A subclass gives the rule."""

    max_iter = 100_000
    patience = 30

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        self.require_derivatives()
        self.has_gap = not self.formulas and composite.form.objective.is_convex

    def rule(self, objective: Objective) -> Rule:
        raise NotImplementedError

    def prepared(self, objective: Objective, x: Array) -> Iterator[Step | Search]:
        """Ends with the search, at its start. A method may work out a better start first."""
        yield Search(objective, self.rule(objective), objective.at(x))

    def steps(self, x: Array) -> Iterator[Step]:
        objective, x = Objective(self.composite), self.composite.penalty.clip(x)
        if not objective.is_convex:
            x = off_the_saddle(objective, x, self.request.seed)
        judge = Judge(objective, self.request, self.has_gap)
        for search in self.prepared(objective, x):
            if isinstance(search, Step):
                yield search
        assert isinstance(search, Search)
        while True:
            verdict = judge(search)
            yield Step(search.iterations, search.local.x, verdict)
            if not math.isfinite(verdict.objective) or (not judge.escapes(search) and search.is_stuck):
                return
            for _ in search.advance():
                yield Step(search.iterations)


class Judge:
    """Has iterates certified, and spares the costly checks those that cannot pass."""

    def __init__(self, objective: Objective, request: Request, has_gap: bool) -> None:
        self.objective, self.request = objective, request
        self.gap = GapCertifier(objective.composite, request.tol) if has_gap else None
        self.residuals = StationarityCertifier(objective, request.tol)
        self._earlier: Array = None

    def __call__(self, search: Search) -> Verdict:
        local, count = search.local, search.iterations
        final = search.is_stuck or search.is_settled
        is_due = (count >= 8 and count.bit_count() == 1) or count == self.request.max_iter
        if self.gap is None:
            verdict = self.residuals.check(local, search.rule.forecast(search), final)
            if verdict.status is None and (is_due or final or abs(local.value) > 1e100):
                earlier, self._earlier = self._earlier, local.x
                if earlier is not None and np.isfinite(local.x).all():
                    return self.residuals.runaway(local, local.x - earlier) or verdict
            self._earlier = local.x if self._earlier is None else self._earlier
            return verdict
        if final or is_due or search.rule.forecast(search) <= 4 * self.request.tol * abs(local.value):
            return self.gap.check(local.point, final=search.is_stuck)
        return self.gap.glance(local.point)

    def escapes(self, search: Search) -> bool:
        """Move the search to a lower point that the last check came upon, if there is one."""
        if self.residuals.escape is None:
            return False
        search.move_to(self.objective.at(self.residuals.escape))
        return True
