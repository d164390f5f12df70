"""Coordinate descent on a quadratic model plus a separable penalty, written once against column accessors.

The Hessian is H + left @ right.T. `columns` = (data, rows, starts) stores either a factor S with H = SᵀS,
or H itself. `state` is that matrix times the step so far, and `extra` is right.T times it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.entries import entry_prox
from optdsl.codegen import Program, kernel, slot, vector_kernel
from optdsl.solvers.prox import block_prox

_BLOCK_STEPS = 30  # at most, on a group's own small problem


@slot
def column_dot(columns: Array, j: int, state: Array) -> float:
    """Entry j of H times the step."""
    raise NotImplementedError


@slot
def column_add(columns: Array, j: int, amount: float, state: Array) -> None:
    raise NotImplementedError


@slot
def hessian_entry(columns: Array, i: int, j: int, blank: Array) -> float:
    """H[i, j]. `blank` is a zero state, and is left so."""
    raise NotImplementedError


@vector_kernel
def dense_dot(columns: Array, j: int, state: Array) -> float:
    data, first = columns[0], columns[2][j]
    total = data.dtype.type(0)
    for i in range(np.uint64(len(state))):
        total += data[first + i] * state[i]
    return total


@vector_kernel
def dense_add(columns: Array, j: int, amount: float, state: Array) -> None:
    data, first = columns[0], columns[2][j]
    factor = data.dtype.type(amount)
    for i in range(np.uint64(len(state))):
        state[i] += factor * data[first + i]


@vector_kernel
def dense_cross(columns: Array, i: int, j: int, blank: Array) -> float:
    data, _, starts = columns
    return dense_dot(columns, i, data[starts[j] : starts[j + 1]])


@vector_kernel
def sparse_dot(columns: Array, j: int, state: Array) -> float:
    data, rows, starts = columns
    total = data.dtype.type(0)
    for p in range(starts[j], starts[j + 1]):
        total += data[p] * state[rows[p]]
    return total


@vector_kernel
def sparse_add(columns: Array, j: int, amount: float, state: Array) -> None:
    data, rows, starts = columns
    factor = data.dtype.type(amount)
    for p in range(starts[j], starts[j + 1]):
        state[rows[p]] += factor * data[p]


@vector_kernel
def sparse_cross(columns: Array, i: int, j: int, blank: Array) -> float:
    data, _, starts = columns
    if i != j:
        return scattered_cross(columns, i, j, blank)
    total = data.dtype.type(0)
    for p in range(starts[j], starts[j + 1]):
        total += data[p] * data[p]
    return total


@kernel
def scattered_cross(columns: Array, i: int, j: int, blank: Array) -> float:
    _, rows, starts = columns
    column_add(columns, j, 1.0, blank)
    total = column_dot(columns, i, blank)
    for p in range(starts[j], starts[j + 1]):
        blank[rows[p]] = 0
    return total


@kernel
def looked_up(columns: Array, j: int, state: Array) -> float:
    return state[j]


@kernel
def dense_entry(columns: Array, i: int, j: int, blank: Array) -> float:
    return columns[0][columns[2][j] + np.uint64(i)]


# By (sparse, stores the Hessian itself).
ACCESSORS: dict[tuple[bool, bool], tuple[Any, Any, Any]] = {
    (False, False): (dense_dot, dense_add, dense_cross),
    (True, False): (sparse_dot, sparse_add, sparse_cross),
    (False, True): (looked_up, dense_add, dense_entry),
    (True, True): (looked_up, sparse_add, scattered_cross),
}


@kernel
def slope_at(model: Array, j: int) -> float:
    columns, state, left, _, extra, gradient = model
    slope = gradient[j] + column_dot(columns, j, state)
    for r in range(len(extra)):
        slope += left[j, r] * extra[r]
    return slope


@kernel
def move(model: Array, j: int, amount: float) -> None:
    columns, state, _, right, extra, _ = model
    column_add(columns, j, amount, state)
    for r in range(len(extra)):
        extra[r] += amount * right[j, r]


@kernel
def solve_group(
    table: Array, first: int, last: int, block: Array, x: Array, steps: Array, work: Array
) -> None:
    """Proximal gradient on one group's own Hessian, from the slopes in work[0] into work[2]."""
    slopes, point, new, old = work
    size, opening = last - first, 0.0
    for j in range(first, last):
        old[j] = x[j]
    for _ in range(_BLOCK_STEPS):
        for j in range(first, last):
            point[j] = old[j] - steps[j] * slopes[j]
        block_prox(table, first, last, point, steps, new)
        progress = 0.0
        for j in range(first, last):
            change, old[j] = new[j] - old[j], new[j]
            progress += change * change / steps[j]
            for i in range(size if change else 0):
                slopes[first + i] += change * block[(j - first) * size + i]
        opening = max(opening, progress)
        if progress <= 0.01 * opening:
            break


@slot
def update_group(model: Array, shape: Array, block: int, x: Array, work: Array) -> float:
    raise NotImplementedError


@kernel
def group_update(model: Array, shape: Array, block: int, x: Array, work: Array) -> float:
    table, starts, steps, hessians, places = shape
    first, last = starts[block], starts[block + 1]
    for j in range(first, last):
        work[0][j] = slope_at(model, j)
    solve_group(table, first, last, hessians[places[block] : places[block + 1]], x, steps, work)
    progress = 0.0
    for j in range(first, last):
        change, x[j] = work[2][j] - x[j], work[2][j]
        if change != 0:
            move(model, j, change)
            progress += change * change / steps[j]
    return progress


@kernel
def no_groups(model: Array, shape: Array, block: int, x: Array, work: Array) -> float:
    return 0.0


@kernel
def sweep(
    model: Array, shape: Array, grouped: int, order: Array, x: Array, work: Array, gains: Array
) -> float:
    """Minimise over each block in `order`; the first `grouped` blocks are groups.

    Returns the sum of curvature * change², which measures progress. `gains` gets each block's share.
    """
    table, starts, steps, _, _ = shape
    progress = 0.0
    for block in order:
        if block < grouped:
            gain = update_group(model, shape, block, x, work)
        else:
            j = starts[block]
            new = entry_prox(table, j, x[j] - steps[j] * slope_at(model, j), steps[j])
            change, x[j] = new - x[j], new
            gain = change * change / steps[j]
            if change != 0:
                move(model, j, change)
        gains[block] = gain
        progress += gain
    return progress


@kernel
def fill_hessians(
    model: Array, starts: Array, places: Array, blank: Array, hessians: Array, plain: Array
) -> None:
    """Each block's own square of the Hessian, and the diagonal of H alone."""
    columns, _, left, right, extra, _ = model
    for block in range(len(starts) - 1):
        first, size = starts[block], starts[block + 1] - starts[block]
        for j in range(size):
            for i in range(j + 1):
                entry = np.float64(hessian_entry(columns, first + i, first + j, blank))
                plain[first + j] = entry
                for r in range(len(extra)):
                    entry += left[first + i, r] * right[first + j, r]
                hessians[places[block] + j * size + i] = hessians[places[block] + i * size + j] = entry


@kernel
def add_images(columns: Array, directions: Array, images: Array) -> None:
    """images[d] += the stored matrix times directions[d]"""
    for j in range(directions.shape[1]):
        for d in range(len(directions)):
            if directions[d, j] != 0:
                column_add(columns, j, directions[d, j], images[d])


@kernel
def all_slopes(model: Array, slopes: Array) -> None:
    for j in range(len(slopes)):
        slopes[j] = slope_at(model, j)


def program(prox_bindings: dict[Any, Any], has_groups: bool, sparse: bool, is_hessian: bool) -> Program:
    accessors = dict(zip((column_dot, column_add, hessian_entry), ACCESSORS[sparse, is_hessian], strict=True))
    groups = {update_group: group_update if has_groups else no_groups}
    return Program.of([sweep, fill_hessians, add_images, all_slopes], prox_bindings | accessors | groups)
