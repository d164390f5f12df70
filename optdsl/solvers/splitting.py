"""What admm and the interior point method share: lifting, checks, and the search for a conflict."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optdsl.analysis import Composite, NormalForm
from optdsl.analysis.lifting import Lifted
from optdsl.analysis.normal_form import Formula, Origin, Term, Total
from optdsl.analysis.split import Split, build_split
from optdsl.arrays import Array
from optdsl.certificates import infeasible
from optdsl.certificates.cones import proved_by_gap
from optdsl.certificates.kkt import Evidence, ResidualCertifier, crossed_bounds
from optdsl.certificates.recession import find_ray
from optdsl.certificates.verdict import unbounded
from optdsl.expressions import Call, Constraint, Curvature, Expression, walk
from optdsl.operators import Operator, Selection
from optdsl.solvers.base import Refusal, Request, Solver, Step
from optdsl.solvers.linear import System

_MOST_TRIALS = 24  # of dropping a constraint from a conflict


class Iterate(NamedTuple):
    """One iteration. Its evidence is gathered only on request, and before the next iteration."""

    evidence: Callable[[], Iterator[Evidence]]  # the most exact first
    is_promising: bool = False
    direction: Array = None  # along which the iterates seem to run away
    is_doubtful: bool = False  # whether the constraints seem to conflict


class Size(NamedTuple):
    """About how large the lifted model is, before it is built."""

    unknowns: int
    rows: int
    dense: float  # entries in dense maps
    sparse: float
    is_formed: bool
    per_row: float  # sparse entries, without the quadratic forms'


class Splitting(Solver):
    patience = 10**9  # these methods are not monotone, and end by themselves when they stall
    report_every: int

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        self.form = form = composite.form
        if not form.is_convex:
            raise Refusal("is not proved convex", _nonconvex_part(form))
        self.iterations = 0

    @abstractmethod
    def keeps(self, term: Term) -> bool:
        """Whether the method takes an objective's term as it is, rather than through its epigraph."""

    @abstractmethod
    def iterates(
        self, split: Split, x: Array, system: System, seeks_conflict: bool = False
    ) -> Iterator[Iterate]:
        """To seek a conflict, the split has no objective, and its multipliers should grow into a proof."""

    @abstractmethod
    def system_for(self, split: Split) -> System: ...

    @cached_property
    def split(self) -> Split:
        return build_split(Lifted(self.form, self.keeps))

    @cached_property
    def system(self) -> System:
        return self.system_for(self.split)

    def describe(self) -> None:
        if "system" in vars(self):
            return
        with np.errstate(all="ignore"):
            split = self.split
            self.explain(
                "linear step",
                self.system.description,
                f"{split.width:,} unknowns and {split.stack.shape[0]:,} rows",
            )
        if added := split.width - self.form.layout.size:
            self.explain(
                "epigraph variables", added, "they stand for functions inside others, or in constraints"
            )
        for origin, way in split.ways:
            self.explain("split", origin.words(), way)

    def steps(self, x: Array) -> Iterator[Step]:
        split, own = self.split, self.form.layout.size
        certifier = ResidualCertifier(split, self.request.tol)
        if (conflict := crossed_bounds(split)) is not None:
            yield Step(0, x, infeasible(conflict))
        x = np.clip(
            np.r_[x, np.zeros(split.width - own)], split.lower[: split.width], split.upper[: split.width]
        )
        yield Step(0, x[:own], certifier.glance(x))
        self.iterations, self._feasible, self._has_searched = 0, None, not self.form.conditions
        for iterate in self.iterates(split, x, self.system):
            self.iterations += 1
            ray = None if iterate.direction is None else find_ray(split, iterate.direction)
            if ray is None and iterate.is_promising and split.has_asymptotes:
                ray = find_ray(split, next(iterate.evidence()).x)
            if (ray is not None or iterate.is_doubtful) and not self._has_searched:
                yield from self._search(x)
            if ray is not None and (self._feasible is not None or not self.form.conditions):
                point = next(iterate.evidence()).point if self._feasible is None else self._feasible
                names = self.form.layout.names(ray[:own] != 0)
                yield Step(self.iterations, point[:own], unbounded(certifier.glance(point).objective, names))
            if iterate.is_promising or self._is_spent or self.iterations % self.report_every == 0:
                for evidence in iterate.evidence():
                    if (verdict := certifier.check(evidence)).status:
                        evidence, verdict = certifier.tidied(evidence, verdict)
                        break
                verdict = proved_by_gap(self.composite, evidence.point[:own], verdict, self.request.tol)
                yield Step(self.iterations, evidence.point[:own], verdict)
            else:
                yield Step(self.iterations)

    @property
    def _is_spent(self) -> bool:
        return self.iterations >= (self.max_iter if self.request.max_iter is None else self.request.max_iter)

    def _search(self, x: Array) -> Iterator[Step]:
        """Look for a feasible point. If there is none, drop each constraint that the conflict can spare."""
        self._has_searched = True
        conditions, own = self.form.conditions, self.form.layout.size
        self._feasible, conflict = yield from self._examine([condition.origin for condition in conditions], x)
        if conflict is None:
            return
        needed, share, trials = set(), 0.5, 0
        while trials < _MOST_TRIALS and (spare := [origin for origin in conflict if origin not in needed]):
            dropped = set(spare[-max(int(share * len(spare)), 1) :])
            smaller = (yield from self._examine([origin for origin in conflict if origin not in dropped], x))[
                1
            ]
            trials += 1
            if smaller is not None:
                conflict = smaller
            elif len(dropped) == 1:
                needed |= dropped
            else:
                share /= 2
        in_order = [condition.origin for condition in conditions if condition.origin in conflict]
        yield Step(self.iterations, x[:own], infeasible(in_order))

    def _examine(self, constraints: list[Constraint], x: Array) -> Generator[Step, None, tuple[Array, Array]]:
        """A point that meets these constraints, or those of them that are proved to conflict, or neither."""
        form, chosen = copy(self.form), set(constraints)
        form.conditions = [condition for condition in form.conditions if condition.origin in chosen]
        split = build_split(Lifted(form, self.keeps, objective=False))
        if (conflict := crossed_bounds(split)) is not None:
            return None, conflict
        certifier = ResidualCertifier(split, self.request.tol)
        start = np.r_[x[: form.layout.size], np.zeros(split.width - form.layout.size)]
        for iterate in self.iterates(split, start, self.system_for(split), seeks_conflict=True):
            yield Step(self.iterations)
            for evidence in iterate.evidence() if iterate.is_promising else ():
                if (conflict := certifier.conflict(evidence)) is not None:
                    return None, conflict
                if certifier.is_feasible(evidence):
                    return evidence.point, None
        return None, None

    @cached_property
    def roots(self) -> list[tuple[Expression, Origin]]:
        """The expressions that are not yet terms."""
        formulas = [(formula.expression, formula.origin) for formula in self.form.objective.formulas]
        return formulas + [(condition.expression, condition.origin) for condition in self.form.conditions]

    def calls(self) -> Iterator[tuple[Call, Origin]]:
        """The nonlinear calls that will be lifted."""
        for root, origin in self.roots:
            for node in () if root.is_affine else walk([root], lambda node: not node.is_affine):
                if isinstance(node, Call) and not node.is_affine:
                    yield node, origin

    @cached_property
    def size(self) -> Size:
        form = self.form
        arguments = [term.argument for term in form.objective.terms]
        nodes = [root for root, _ in self.roots] + [x for call, _ in self.calls() for x in call.operands]
        arguments += [form.affine(node) for node in nodes if node.is_affine and not node.is_constant]
        rows, maps = 0, {}
        for argument in {argument.key: argument for argument in arguments}.values():
            if [type(block) for block in argument.blocks.values()] != [Selection]:
                rows += argument.size
                maps.update({id(block): block for block in argument.blocks.values()})
        stored = sum(block.cost for block in maps.values() if not block.is_dense)
        per_row = stored / max(rows, form.layout.size, 1)
        maps.update(enumerate(_hessians(form.objective)))
        dense = sum(block.cost for block in maps.values() if block.explicit and block.is_dense)
        is_formed = all(
            block.explicit or block.shape[0] * block.shape[1] <= 250_000 for block in maps.values()
        )
        return Size(
            form.layout.size,
            rows,
            dense,
            sum(block.cost for block in maps.values()) - dense,
            is_formed,
            per_row,
        )


def _hessians(total: Total) -> list[Operator]:
    forms = [term for term in total.terms if term.atom.quadratic and hasattr(term.atom, "hessian")]
    return [term.atom.hessian(np.zeros(term.argument.size))[1] for term in forms]  # type: ignore[attr-defined]


def _nonconvex_part(form: NormalForm) -> Origin:
    parts: list[Term | Formula] = [*form.objective.terms, *form.objective.formulas]
    for part in parts:
        if not part.is_convex:
            return part.origin
    return next(
        condition.origin
        for condition in form.conditions
        if not condition.expression.is_affine
        and (
            condition.relation != "<="
            or Curvature.CONVEX not in form.convexity(condition.expression).curvature
        )
    )
