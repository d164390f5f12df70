"""Accelerated proximal gradient for squares of transforms and a penalty on single entries, real or complex.

The transforms give the step, so nothing is searched for, and all but the transforms is one compiled pass.
Momentum is 1 between restarts, as in Liang, Luo and Schönlieb, "Improving FISTA: faster, smarter and
greedier", 2022.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from optdsl.analysis import Composite, Point, Separable
from optdsl.analysis.fusion import Fused, edges_of, into_ball, pixel_step
from optdsl.analysis.picture import Edges
from optdsl.arrays import Array, compact, is_scalar, norm
from optdsl.certificates import GapCertifier
from optdsl.codegen import Program, vector_kernel
from optdsl.operators.gram_bases import ENTRIES, gram_spectrum
from optdsl.solvers.base import OVERHEAD, Refusal, Request, Solver, Step

_LONGEST = 1.3  # step, in units of 1 / the largest curvature
_FEWEST = 2**10  # unknowns for which a compilation pays


@vector_kernel
def shrink_entries(x: Array, ahead: Array, bent: Array, pull: Array, fields: Any, firmness: float) -> Any:
    """Step from `ahead`, with gradient bent - pull. Returns step @ step and step @ (the move of x)."""
    length = work = 0.0
    for k in range(len(x)):
        new = pixel_step(fields, k, ahead[k], pull[k] - bent[k], firmness)
        step, move = new - ahead[k], new - x[k]
        length, work = length + step * step, work + step * move
        x[k], ahead[k] = new, new + move
    return length, work


@vector_kernel
def shrink_pairs(x: Array, ahead: Array, bent: Array, pull: Array, fields: Any, firmness: float) -> Any:
    """The same, where each pair of entries has a norm. The fields of edges hold its weight and the ridge."""
    length = work = 0.0
    for pair in range(len(x) // 2):
        k, (weight, ridge, _) = 2 * pair, edges_of(fields, pair)
        a = pixel_step(fields, k, ahead[k], pull[k] - bent[k], firmness)
        b = pixel_step(fields, k + 1, ahead[k + 1], pull[k + 1] - bent[k + 1], firmness)
        factor = 1 - into_ball(a * a + b * b, weight / (firmness + ridge))
        a, b = factor * a, factor * b
        length += (a - ahead[k]) ** 2 + (b - ahead[k + 1]) ** 2
        work += (a - ahead[k]) * (a - x[k]) + (b - ahead[k + 1]) * (b - x[k + 1])
        ahead[k], ahead[k + 1] = 2 * a - x[k], 2 * b - x[k + 1]
        x[k], x[k + 1] = a, b
    return length, work


class Thresholding(Solver):
    name = "fista"
    summary = "accelerated proximal gradient between transforms"
    max_iter = 200_000
    patience = 30

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        self.require_composite()
        smooth, penalty = composite.smooth, composite.penalty
        is_plain = smooth.is_quadratic and not any(loss.is_coupled for loss in smooth.losses)
        if smooth.design.explicit or not is_plain or penalty.size < _FEWEST or composite.budgets:
            raise Refusal("the loss is not a large sum of squares of transforms")
        self.moduli = _weights_of_moduli(penalty)
        if len(penalty.entry_costs) > 1 or penalty.is_smooth or (penalty.group_costs and self.moduli is None):
            raise Refusal("the penalty is not one cost of single entries")
        self.weights = compact(smooth.curvatures(np.zeros(smooth.height)).diagonal)
        self.spectrum = gram_spectrum(smooth.design, self.weights)
        if self.spectrum is None:
            raise Refusal("the loss is not a sum of squares of transforms")
        self.explain("step", "fixed", "the transforms bound the curvature")
        self.seconds = 50 * (2 * self.product_seconds() + OVERHEAD)
        self.bytes = 8 * (20 * penalty.size + 4 * smooth.height)

    @cached_property
    def fused(self) -> Fused:
        penalty = self.composite.penalty
        return Fused(
            penalty, Edges(0.0, 0.0) if self.moduli is None else Edges(self.moduli, compact(penalty.ridge))
        )

    @property
    def kernel(self) -> Any:
        return shrink_entries if self.moduli is None else shrink_pairs

    def programs(self) -> list[Program]:
        return [Program.of([self.kernel], self.fused.bindings)]

    def _hessian(self) -> tuple[Callable[[Array], Array], float]:
        """Its product, and its largest eigenvalue."""
        design, spectrum = self.composite.smooth.design, self.spectrum
        if spectrum and spectrum.exact and spectrum.basis != ENTRIES:
            return spectrum.apply, float(np.max(spectrum.values))

        def product(x: Array) -> Array:
            return design.adjoint(self.weights * design.apply(x))

        probe, largest = np.random.default_rng(0).random(design.shape[1]) - 0.4, 0.0
        while True:
            probe = product(probe / norm(probe))
            largest, before = norm(probe), largest
            if not largest > 1.005 * before:
                return product, largest

    def steps(self, x: Array) -> Iterator[Step]:
        smooth, tol = self.composite.smooth, self.request.tol
        certifier, x = GapCertifier(self.composite, tol), np.array(self.composite.penalty.clip(x))
        yield Step(0, x.copy(), certifier.glance(Point(smooth, x)))
        (hessian, curvature), pull = self._hessian(), -Point(smooth, np.zeros(len(x))).gradient
        shrink, fields = self.programs()[0][self.kernel], self.fused.fields(np.float64)
        firmness, ahead, first, wanted, due = (curvature or 1.0) / _LONGEST, x.copy(), 0.0, 0.0, 100
        for iteration in count(1):
            length, work = shrink(x, ahead, hessian(ahead), pull, fields, firmness)
            if work < 0:
                ahead[:] = x
            if iteration == 1:
                first, wanted = length, tol * length / 100
            elif length > 1.2 * first:  # only too long a step can grow like this
                firmness, first = 1.3 * firmness, length
            if length > wanted and iteration not in (due, self.request.max_iter):
                yield Step(iteration)
                continue
            point = Point(smooth, x.copy())
            verdict = certifier.check(point, final=length <= 1e-28 * norm(x) ** 2)
            yield Step(iteration, point.x, verdict)
            # The gap falls about as the step does.
            shortfall = tol / verdict.gap if 0 < verdict.gap < math.inf else 0.1
            wanted, due = length * min(max(shortfall, 1e-3), 0.7) ** 2, iteration + max(50, iteration // 4)


def _weights_of_moduli(penalty: Separable) -> Array:
    """If all that the penalty has, beside an even ridge, is a weight on the modulus of each pair."""
    if len(penalty.group_costs) != 1 or penalty.entry_costs or penalty.is_bounded:
        return None
    (cost,) = penalty.group_costs
    if not (cost.norm.isotropic and cost.groups.are_pairs and is_scalar(compact(penalty.ridge))):
        return None
    first, second = cost.groups.members[::2], cost.groups.members[1::2]
    if penalty.size % 2 or np.any((first & 1) | (second - first - 1)) or np.any(np.diff(cost.scale)[::2]):
        return None
    return np.bincount(first // 2, cost.weights * cost.scale[::2], penalty.size // 2)
