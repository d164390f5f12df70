"""An infeasible primal-dual interior point method.

Mehrotra, "On the implementation of a primal-dual interior point method", 1992; regularised as in Friedlander
and Orban, 2012.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from optdsl.analysis import Composite
from optdsl.analysis.lifting import has_rule
from optdsl.analysis.normal_form import Term
from optdsl.analysis.split import Split
from optdsl.arrays import Array
from optdsl.atoms import Atom, Coupled, Norm, Proximal
from optdsl.solvers.base import BLAS_RATE, SPARSE_RATE, STREAM_RATE, Refusal, Request
from optdsl.solvers.interior.newton import SOLVES, Newton
from optdsl.solvers.linear import ConjugateGradients, System, cheapest_system
from optdsl.solvers.splitting import Iterate, Splitting

_USUAL_ITERATIONS = 20
_MOST_COUPLED = 5000  # unknowns, where a Hessian is dense
_PATIENCE = 25  # iterations without halving the error


class InteriorPoint(Splitting):
    name = "interior-point"
    summary = "primal-dual interior point method"
    max_iter = 400
    report_every = 25

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        form = self.form
        for condition in form.conditions:
            if condition.relation == "<<":
                raise Refusal("is a semidefinite constraint", condition.origin)
        atoms = [(term.atom, term.origin) for term in form.objective.terms]
        for atom, origin in atoms + [(form.values.function(call), origin) for call, origin in self.calls()]:
            if isinstance(atom, Atom) and (
                atom.needs_matrix_cone or isinstance(atom, Proximal) and not has_rule(atom)
            ):
                raise Refusal("has no epigraph made of linear, second-order or smooth constraints", origin)
            if isinstance(atom, Coupled) and not atom.quadratic and form.layout.size > _MOST_COUPLED:
                raise Refusal("has a dense Hessian that is too large", origin)
        size = self.size
        if not size.is_formed:
            raise Refusal("it factors matrices, and a map here is known only by its products")
        order = min(size.unknowns, size.rows or size.unknowns)
        # Sparse maps with few entries a row are mostly local, and fill little.
        crowding = min(size.sparse / max(size.rows, 1) / 30, 1.0) ** 3
        factor = (size.dense * (order + 40) + bool(size.dense) * order**3 / 4) / BLAS_RATE
        factor += (10 * size.sparse + crowding * order**3 / 6) / SPARSE_RATE
        products = 10 * (size.dense / STREAM_RATE + size.sparse / SPARSE_RATE)
        self.seconds = 3e-3 + _USUAL_ITERATIONS * (
            4e-4 + factor + products + 1e-7 * (size.unknowns + size.rows)
        )
        if not composite.loose:  # a method that keeps the model whole also proves its answer by a duality gap
            self.seconds = 0.1 + 30 * self.seconds

    def keeps(self, term: Term) -> bool:
        return not isinstance(term.atom, Norm) and not has_rule(term.atom)

    def system_for(self, split: Split) -> System:
        return cheapest_system(split.stack, split.quadratic, SOLVES, direct=True)

    def iterates(
        self, split: Split, x: Array, system: System, seeks_conflict: bool = False
    ) -> Iterator[Iterate]:
        if isinstance(system, ConjugateGradients):
            return
        newton, tol = Newton(split, system, seeks_conflict), self.request.tol
        constant = 0.0 if seeks_conflict else self.form.objective.constant
        best, idle, tries, short = math.inf, 0, 0, 0
        for _ in range(self.max_iter):
            before = newton.gap
            length = newton.step()
            objective = newton.objective()
            error = newton.gap + newton.dual_error()
            size = min(abs(objective), abs(objective - constant))
            is_promising = error <= max(tol * size, 1e-12 * split.units.cost) or not newton.pairs
            best, idle = (error, 0) if error < 0.5 * best else (best, idle + 1)
            short = short + 1 if length < 0.05 else 0
            is_last = not length or idle > _PATIENCE or newton.gap < 1e-30 * split.units.cost < before
            tries += is_promising
            newton.polishes = (is_promising or is_last) and not seeks_conflict and split.has_exact_unknowns
            if newton.polishes and (tries > 3 or is_last):
                newton.polishes = "reluctantly"
            is_doubtful = is_last or short >= 5 or idle >= 15 or tries > 6
            may_run_away = idle > 0 or is_promising and split.has_asymptotes or not newton.pairs
            is_promising = is_promising or is_last or (seeks_conflict and error < 1e-2 * split.units.cost)
            yield Iterate(newton.evidence, is_promising, newton.dx if may_run_away else None, is_doubtful)
            if is_last:
                return
