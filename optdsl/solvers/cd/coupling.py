"""Losses such as softmax and Cox's, whose Hessian on a large working set would cost too much to form.

Sweeps on the Hessian's diagonal find the face. Newton's step on that face then restores the coupling.
"""

from __future__ import annotations

from itertools import islice

import numpy as np

from optdsl.analysis import Curvatures, Face, Point, Separable
from optdsl.analysis.conjugate_gradients import conjugate_gradients
from optdsl.analysis.objective import positive
from optdsl.arrays import Array
from optdsl.operators.deflated import Deflated
from optdsl.solvers.cd.columns import Columns

_FORMED_UP_TO = 100_000  # rows times entries of the working set
_PRODUCTS = 12
_PASSES = 3
_DAMPING = 3e-3  # a softmax is flat along some directions in which a penalty still slopes


def should_decouple(curvatures: Curvatures, count: int) -> bool:
    hessians = (operator for _, operator, _ in curvatures.coupled if isinstance(operator, Deflated))
    return any(operator.shape[0] * count > _FORMED_UP_TO for operator in hessians)


def newton_on_face(point: Point, columns: Columns, penalty: Separable) -> Array:
    """New values for the selected columns' entries, whose `penalty` this is."""
    x, curvatures = point.x[columns.index], point.smooth.curvatures(point.u)
    face = Face(penalty, x)
    units = positive(
        columns.source.column_squares(curvatures.rough_diagonal())[columns.slots] + penalty.ridge
    )

    free, step = face.movable.copy(), np.zeros(len(x))

    def product(move: Array) -> Array:
        bent = columns.adjoint(curvatures.apply(columns.apply(move))) + face.bend(move[:, None])[:, 0]
        return free * (bent + _DAMPING * units * move)

    # Entries that would leave the face stop at its edge, and the others make up for that.
    for turn in range(_PASSES):
        pull = free * (-point.gradient[columns.index] - face.slopes) - (product(step) if turn else 0)
        more = 0.0
        for iterate in islice(conjugate_gradients(product, lambda left: left / units, pull), _PRODUCTS):
            more = iterate.step
            if iterate.remaining < 1e-2:
                break
        target = face.clip(wanted := x + step + more)
        step, stopped = target - x, free & (target != wanted)
        if not stopped.any():
            break
        free &= ~stopped
    return target
