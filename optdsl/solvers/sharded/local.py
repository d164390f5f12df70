"""A shard's own linear algebra, and its step of consensus: its losses plus a pull towards a target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from optdsl.analysis import Curvatures, Point
from optdsl.analysis.conjugate_gradients import solve_definite
from optdsl.analysis.hessian import Factorization, hessian
from optdsl.arrays import Array, spread, take
from optdsl.operators import Operator
from optdsl.solvers.base import BLAS_RATE, OVERHEAD, SPARSE_RATE

Solve = Callable[[Array], Array]

MOST_FACTORED = 2000
_NEWTON_STEPS = 30
_INEXACT_STEPS = 10  # by conjugate gradients; the next round goes on from them


def pick_method(rows: int, columns: int, cost: float) -> str:
    """A factor of the smaller Gram matrix, where one costs no more than some dozens of products."""
    order = min(rows, columns)
    seconds = order**3 / BLAS_RATE + 10 * order**2 / SPARSE_RATE
    if order > MOST_FACTORED or seconds > 40 * (2 * cost / SPARSE_RATE + OVERHEAD):
        return "cg"
    return "columns" if columns <= rows else "rows"


def _method(design: Operator) -> str:
    return pick_method(design.shape[0], design.shape[1], design.cost) if design.explicit else "cg"


def curved_rows(point: Point) -> tuple[Operator, Curvatures]:
    """The design and its curvatures, without the flat rows if those are most."""
    design, curvatures = point.smooth.design, point.smooth.curvatures(point.u)
    live = np.flatnonzero(spread(curvatures.diagonal, design.shape[0]))
    if curvatures.coupled or 2 * len(live) > design.shape[0]:
        return design, curvatures
    return design.rows(live), Curvatures(take(curvatures.diagonal, live), [])


def local_hessian(shard: Any, point: Point) -> Array:
    """A quadratic's is kept."""
    if "gram" in shard.notes:
        return shard.notes["gram"]
    design, curvatures = curved_rows(point)
    matrix = hessian(design, None, curvatures) if design.shape[0] else np.zeros((len(point.x),) * 2)
    if point.smooth.is_quadratic and shard.may_keep("gram", matrix.nbytes):
        shard.notes["gram"] = matrix
    return matrix


def _linear_solver(shard: Any, point: Point, rho: Array) -> Solve:
    """Solves with the Hessian plus diag(rho)."""
    design, curvatures = curved_rows(point)
    method = _method(design)
    if not design.shape[0]:
        return lambda right: right / rho
    if method == "columns" or curvatures.coupled and design.explicit and len(rho) <= MOST_FACTORED // 2:
        return Factorization(local_hessian(shard, point) + np.diag(rho)).solve
    if method == "rows" and not curvatures.coupled:
        rows = design.matrix().scaled(np.sqrt(curvatures.diagonal))
        factor = Factorization(rows.T.gram(1 / rho) + np.eye(design.shape[0]))
        return lambda right: (right - rows.adjoint(factor.solve(rows.apply(right / rho)))) / rho
    diagonal = rho + (design.shape[0] > len(rho)) * design.column_squares(curvatures.rough_diagonal())

    def product(vector: Array) -> Array:
        return design.adjoint(curvatures.apply(design.apply(vector))) + rho * vector

    def solve(right: Array) -> Array:
        units = diagonal**-0.5
        scaled = solve_definite(lambda v: units * product(units * v), units * right, 1e-2, 500)
        return units * np.nan_to_num(scaled)

    return solve


def local_step(shard: Any, metric: Array, width: float, penalty: float, target: Array, start: Array) -> Array:
    """The x that minimises the shard's smoothed losses + ½ Σ penalty * metric * (x - target)²."""
    rho, notes = penalty * metric, shard.notes
    if "pull at zero" in notes:  # the rows are not needed again, nor read
        if not np.array_equal(notes["rho"], rho):
            notes["rho"], notes["solve"] = rho, Factorization(notes["gram"] + np.diag(rho)).solve
        return notes["solve"](rho * target + notes["pull at zero"])
    block = shard.state
    point, kept, design = block.smoothed(start, width), block.kept, block.smooth.design
    has_gram = block.smooth.is_quadratic and _method(design) == "columns"
    if has_gram and all(shard.may_keep(name, 8 * len(rho) ** 2) for name in ("gram", "factor")):
        local_hessian(shard, point)
        notes["pull at zero"], notes["rho"] = -block.smoothed(0 * start, width).gradient, None
        return local_step(shard, metric, width, penalty, target, start)

    # Newton's method. The factor is kept, from round to round too, while steps with it shrink quickly.
    is_stale, first, last = not np.array_equal(kept.get("rho"), rho), 0.0, np.inf
    for _ in range(_INEXACT_STEPS if _method(design) == "cg" else _NEWTON_STEPS):
        if is_stale or block.is_kinked:
            kept["rho"], kept["solve"] = rho, _linear_solver(shard, point, rho)
        pull = rho * (target - point.x) - point.gradient
        step = kept["solve"](pull)
        decrement = float(step @ pull)
        first = first or decrement
        if not decrement > 1e-29 * (rho @ point.x**2):
            break
        if not block.is_kinked and decrement <= 1e-3 * first:
            return point.x + step
        move = design.apply(step)
        length = _step_length(point, move, decrement, (rho * step) @ (point.x - target), (rho * step) @ step)
        point = block.smoothed(point.x + length * step, width, point.u + length * move)
        if decrement <= 1e-8 * first or block.smooth.is_quadratic:
            break
        is_stale, last = decrement > 0.03 * last, decrement
    return point.x


def _step_length(point: Point, move: Array, decrement: float, slope: float, bend: float) -> float:
    """Near the root of the slope along a step, by false position. `slope` and `bend` are the pull's own."""
    (low, at_low), (high, at_high), length = (0.0, -decrement), (1.0, np.inf), 1.0
    for _ in range(40):
        dual = point.smooth.gradient(point.smooth.slopes(point.u + length * move))
        found = float(dual @ move) + slope + length * bend
        if -0.3 * decrement <= found <= 0.05 * decrement or found < 0 and length == 1:
            return length
        if found < 0:
            low, at_low = length, found
        else:
            high, at_high = length, found if found == found else np.inf
        length = low + (high - low) * min(max(at_low / (at_low - at_high), 0.1), 0.9)
    return low
