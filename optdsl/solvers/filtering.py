"""Least squares whose Hessian is diagonal in the Fourier or cosine basis, or is preconditioned there."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optdsl.analysis import Composite, Point
from optdsl.analysis.conjugate_gradients import solve_definite
from optdsl.arrays import Array
from optdsl.certificates import GapCertifier
from optdsl.operators.gram_bases import ENTRIES, gram_spectrum
from optdsl.solvers.base import OVERHEAD, Refusal, Request, Solver, Step

_STEPS = 40  # of conjugate gradients between checks


class Filtering(Solver):
    name = "lstsq"
    summary = "least squares by a pair of transforms"
    patience = 6

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        self.require_composite()
        smooth, penalty = composite.smooth, composite.penalty
        if smooth.design.explicit or composite.form.conditions or np.any(penalty.linear):
            raise Refusal("the objective is not a sum of squares of transforms")
        for term in composite.form.objective.terms:
            if not term.atom.quadratic or not term.atom.degree:
                raise Refusal("is not a sum of squares", term.origin)
        self.curvatures = smooth.curvatures(np.zeros(smooth.height))
        spectrum = gram_spectrum(smooth.design, self.curvatures.diagonal, penalty.ridge)
        if spectrum is None or not penalty.is_smooth or any(np.any(loss.tilt) for loss in smooth.losses):
            raise Refusal("no transform is known to make the Hessian diagonal")
        self.spectrum = spectrum
        way = "solves at once" if spectrum.exact else "preconditions conjugate gradients"
        self.explain("basis", spectrum.basis, f"the Hessian's diagonal there {way}")
        steps = 1 if spectrum.exact else _STEPS if spectrum.basis == ENTRIES else 3
        self.seconds = steps * 3 * self.product_seconds() + OVERHEAD

    def steps(self, x: Array) -> Iterator[Step]:
        smooth, penalty, spectrum = self.composite.smooth, self.composite.penalty, self.spectrum
        certifier, point = GapCertifier(self.composite, self.request.tol), Point(smooth, x)
        yield Step(0, x, certifier.glance(point))

        def product(v: Array) -> Array:
            return smooth.design.adjoint(self.curvatures.apply(smooth.design.apply(v))) + penalty.ridge * v

        for iteration in range(1, self.max_iter):
            pull = -point.gradient - penalty.entry_slopes(point.x)[0]
            step = (
                spectrum.solve(pull)
                if spectrum.exact
                else solve_definite(product, pull, 1e-8, _STEPS, spectrum.solve)
            )
            point = Point(smooth, point.x + np.nan_to_num(step))
            yield Step(iteration, point.x, certifier.check(point, final=True))
