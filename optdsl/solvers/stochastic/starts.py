"""Seeded random starts. At zero, factors and hidden units are alike and have no gradient."""

from __future__ import annotations

import math

import numpy as np

from optdsl.analysis.rows import Kind, Op, Rows
from optdsl.arrays import Array, take
from optdsl.expressions import Variable
from optdsl.solvers.stochastic.engine import Engine

_RISE = 0.1  # the share by which random factors may worsen the loss


def _sites(rows: Rows, variable: Variable) -> list[Op]:
    return [op for family in rows.families for op in family.sites if op.variable is variable]


def natural_size(rows: Rows, variable: Variable) -> float:
    """The size of entries at which a layer's outputs are near 1."""
    for op in _sites(rows, variable):
        if op.kind is Kind.LAYER and op.inputs[0].kind is not Kind.DATA:
            return op.inputs[0].width ** -0.5
        if op.kind is not Kind.READ:
            data = (op if op.kind is Kind.SPARSE else op.inputs[0]).array
            sample = data[:: -(-data.shape[0] // 1000)].astype(float)
            return float((sample * sample).sum() / sample.shape[0] or 1.0) ** -0.5
    return 0.1


def _entangled(rows: Rows) -> set[Variable]:
    """The variables that do more than add to a loss's argument."""
    found = set()
    for family in rows.families:
        losses, inner = {output.op for output in family.outputs}, set()
        for op in reversed(family.ops):
            unknown = [part for part in op.inputs if not part.is_constant]
            is_product = (
                op.kind in (Kind.MULTIPLY, Kind.DIVIDE, Kind.LAYER)
                and len(unknown) + (op in family.sites) > 1
            )
            if op in inner or is_product or (op.atom and op not in losses):
                inner.update(unknown)
            if op.variable is not None and (op in inner or is_product):
                found.add(op.variable)
    return found


def random_start(engine: Engine, x: Array) -> Array:
    """x, with random entries for each entangled variable that is all zero."""
    rows, penalty = engine.rows, engine.penalty
    x, factors, entangled = x.copy(), np.zeros(len(x)), _entangled(rows)
    for variable, place in rows.form.layout.slices.items():
        if variable in entangled and not x[place].any():
            noise = math.sqrt(12) * (engine.random.random(place.stop - place.start, np.float32) - 0.5)
            if penalty.is_bounded:
                noise = np.where(take(penalty.lower, place) >= 0, np.abs(noise), noise)
                noise = np.where(take(penalty.upper, place) <= 0, -np.abs(noise), noise)
            if all(op.kind is Kind.READ and op.by_row for op in _sites(rows, variable)):
                factors[place] = noise
            else:
                x[place] = natural_size(rows, variable) * noise
    if not factors.any():
        return penalty.clip(x)

    trial = np.empty(len(x))

    def score(size: float) -> float:
        np.multiply(factors, size, out=trial)
        engine.load(penalty.clip(np.add(trial, x, out=trial)))
        value = engine.score()
        return value if value == value else math.inf

    # Factors have no natural size, so the largest is sought that does little harm.
    size, least, last, change = 0.25, score(0.0), score(0.25), 0.0
    while last > least + _RISE * abs(least) and size > 1e-30:
        size, change = size / 2, math.inf
        last = score(size)
    while change < math.inf and size < 1e30:
        least, following = min(least, last), score(2 * size)
        if not following <= least + _RISE * abs(least) or change > abs(following - last) > 1e-3 * abs(least):
            break
        size, last, change = 2 * size, following, abs(following - last)
    return penalty.clip(x + (size if size < 1e30 else 1.0) * factors)
