"""Proximal Newton steps for an entrywise penalty less the logdet of the variable.

Hsieh, Sustik, Dhillon and Ravikumar, "QUIC: quadratic approximation for sparse inverse covariance
estimation", 2014.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from itertools import count

import numpy as np

from optdsl.analysis import Composite
from optdsl.analysis.determinant import Block, BlockPoint, diagonal_blocks
from optdsl.analysis.normal_form import Condition
from optdsl.analysis.spectral import cone_sign, variable_under
from optdsl.arrays import Array
from optdsl.certificates import Verdict
from optdsl.certificates.determinant import DeterminantCertifier, block_gap, is_ray, runs_away
from optdsl.codegen import Program
from optdsl.solvers.base import BLAS_RATE, OVERHEAD, Refusal, Request, Solver, Step
from optdsl.solvers.spectral.common import pausing, refuse_loose, spectral_term
from optdsl.solvers.spectral.newton_model import NewtonModel, program_for
from optdsl.solvers.spectral.regressions import regressed


class DeterminantNewton(Solver):
    name = "logdet-newton"
    summary = "proximal Newton steps on each component of the thresholded graph"
    max_iter = 500

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        term = spectral_term(composite, "is_log_barrier", "logdet")
        variable = variable_under(term.argument, composite.layout, term.shape)
        if variable is None or len(composite.layout.slices) > 1 or term.argument.scale != 1:
            raise Refusal("is not of the model's only variable itself", term.origin)
        self.implied = [
            part
            for part in composite.loose
            if isinstance(part, Condition) and cone_sign(composite.form, part) == (variable, 1)
        ]
        refuse_loose(composite, [term, *self.implied])
        for loss in composite.smooth.losses:
            raise Refusal("is not a penalty on single entries", loss.origin)
        if composite.penalty.group_costs:
            raise Refusal("it takes no penalty on groups")
        self.order, self.weight = term.shape[0], float(np.sum(term.weights))
        self.seconds = 10 * (4 * OVERHEAD + 5 * self.order**3 / BLAS_RATE)
        self.bytes = 8 * 16 * self.order**2

    def programs(self) -> list[Program]:
        return [program_for(self.composite.penalty)]

    def steps(self, x: Array) -> Iterator[Step]:
        blocks = diagonal_blocks(self.composite.penalty, self.order, self.weight)
        implied = [condition.origin for condition in self.implied]
        certifier = DeterminantCertifier(self.composite, blocks, implied, self.request.tol)
        points = [_start(block, x[block.index]) for block in blocks]
        is_warm, x = x.any() or self.request.max_iter == 0, certifier.joined(points)
        if not all(math.isfinite(point.logdet) for point in points):
            yield Step(0, x, Verdict(math.inf, residual=math.inf))
            return
        if any(is_ray(point.block, _steepest_diagonal(point)) for point in points):
            yield Step(0, x, certifier.unbounded())
        # A cold start is seldom optimal, and its gap costs as much as a round of regressions.
        gaps = [block_gap(point) if is_warm else math.inf for point in points]
        for iteration in count():
            verdict = certifier.check(points, gaps)
            doubtful = (point for point, gap in zip(points, gaps, strict=True) if gap == math.inf)
            if iteration >= 16 and iteration % 4 == 0 and any(map(runs_away, doubtful)):
                verdict = certifier.unbounded(verdict.objective)
            yield Step(iteration, certifier.joined(points), verdict)
            enough = 0.5 * sum(gaps) * self.request.tol / verdict.gap if 0 < verdict.gap < math.inf else 0.0
            has_moved = False
            for k, point in enumerate(points):
                if gaps[k] > enough * point.block.order / self.order:
                    new = yield from pausing(_advance(point, not iteration), iteration)
                    if new is not None:
                        points[k], gaps[k], has_moved = new, block_gap(new), True
            if not has_moved:
                return


def _start(block: Block, given: Array) -> BlockPoint:
    """The better of the given matrix and a diagonal one, which is made dominant if bounds fill it in."""
    penalty, is_diagonal = block.penalty, block.counts == 1
    diagonal = penalty.restricted(np.flatnonzero(is_diagonal))
    slope = diagonal.entry_slopes(np.full(block.order, 1e-150), bounded=False)[1]
    root = slope + np.sqrt(slope**2 + 4 * diagonal.ridge * block.weight)
    x = np.zeros(penalty.size)
    x[is_diagonal] = np.where(root > 0, 2 * block.weight / root, 1.0)
    point = BlockPoint(block, penalty.clip(x))
    if not math.isfinite(point.logdet):
        x[is_diagonal] += np.abs(block.matrix(point.x)).sum(axis=1)
        point = BlockPoint(block, penalty.clip(x))
    if given.any():
        return min(point, BlockPoint(block, penalty.clip(given)), key=lambda start: start.objective)
    return point


def _steepest_diagonal(point: BlockPoint) -> Array:
    """The diagonal entries whose penalty never rises."""
    on_diagonal = np.flatnonzero(point.block.counts == 1)
    slopes = point.block.penalty.restricted(on_diagonal).entry_slopes(np.full(len(on_diagonal), 1e150))[1]
    direction = np.zeros(len(point.x))
    direction[on_diagonal] = slopes <= 0
    return direction


def _newton_step(point: BlockPoint) -> Generator[None, None, BlockPoint | None]:
    block, model = point.block, NewtonModel(point)
    yield from model.minimise(min(max(model.error / math.sqrt(block.weight * block.order), 0.01), 0.3))
    move = model.z - model.x
    promised = float(model.pull @ move - model.penalty.change(model.x, model.z))
    for length in 0.5 ** np.arange(40 if move.any() else 0):
        x = point.x.copy()
        x[model.free] = z = model.z if length == 1 else model.penalty.clip(model.x + length * move)
        new = BlockPoint(block, x)
        gain = block.weight * (new.logdet - point.logdet) - model.penalty.change(model.x, z)
        # Self-concordance vouches for a short step, whose gain may be lost in rounding.
        if gain >= 0.1 * length * promised or (abs(promised) < 1e-3 * block.weight and math.isfinite(gain)):
            return new
        yield
    return None


def _guess(point: BlockPoint) -> Generator[None, None, BlockPoint | None]:
    """A better point than a diagonal one, if regressions give it."""
    block, is_diagonal = point.block, point.block.counts == 1
    if point.x[~is_diagonal].any():
        return None
    x = yield from regressed(block, point.x[is_diagonal])
    new = BlockPoint(block, block.penalty.clip(x))
    return new if new.objective < point.objective else None


def _advance(point: BlockPoint, is_first: bool) -> Generator[None, None, BlockPoint | None]:
    if is_first:
        return (yield from _guess(point)) or (yield from _newton_step(point)) or point
    return (yield from _newton_step(point))
