"""Runs a solver on the model that is left once its defined variables are substituted away."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from optdsl.analysis import Composite
from optdsl.analysis.affine import Layout
from optdsl.analysis.definitions import Definition, completed, duals_of, find_definitions, without
from optdsl.arrays import Array
from optdsl.certificates import Verdict
from optdsl.codegen import Program
from optdsl.expressions import Constraint
from optdsl.solvers.base import Refusal, Request, Solver, Step

_reduced: WeakKeyDictionary[Composite, tuple[list[Definition], Composite | None]] = WeakKeyDictionary()


class Substitution(Solver):
    around: ClassVar[type[Solver]]

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        if composite not in _reduced:
            found = find_definitions(composite.form)
            with np.errstate(all="ignore"):
                _reduced[composite] = found, Composite(without(composite.form, found)) if found else None
        self.definitions, reduced = _reduced[composite]
        if reduced is None:
            raise Refusal("no equality defines a variable")
        self.inner = self.around(reduced, request)
        self.settings, self.seconds, self.bytes = self.inner.settings, self.inner.seconds, self.inner.bytes
        for condition, variable, _ in self.definitions:
            self.explain("substituted", variable.name, f"it is defined by {condition.origin.words()}")

    def programs(self) -> list[Program]:
        return self.inner.programs()

    def steps(self, x: Array) -> Iterator[Step]:
        form, reduced = self.composite.form, self.inner.composite.layout

        def carried(x: Array, source: Layout, target: Layout) -> Array:
            """The variables that are left, by their values: the two layouts may hold them in other bases."""
            values = source.unpack(x)
            return target.pack({variable: values[variable.name] for variable in reduced.slices})

        with closing(self.inner.steps(carried(x, form.layout, reduced))) as steps:  # type: ignore[type-var]
            for step in steps:
                if step.verdict is not None:
                    x = carried(step.x, reduced, form.layout)
                    duals = partial(self._duals, completed(form, self.definitions, x), step.verdict)
                    step = Step(step.iterations, x, replace(step.verdict, duals=duals))
                yield step

    def _duals(self, x: Array, verdict: Verdict) -> dict[Constraint, Array]:
        return verdict.duals() | duals_of(self.composite.form, self.definitions, x)


def after_substitution(kind: type[Solver]) -> type[Solver]:
    """The solver under its own name, for models with such equalities."""
    traits = {name: getattr(kind, name) for name in ("name", "summary", "choices", "max_iter", "patience")}
    return type(f"{kind.__name__}AfterSubstitution", (Substitution,), {"around": kind, **traits})
