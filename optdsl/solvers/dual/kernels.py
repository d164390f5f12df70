"""The loops over rows. `rows` = (data, columns, starts) stores them one after another, dense or sparse.

`table` has the columns of `analysis.row_dual`, then the row's multiplier, its squared norm in the ridge's
inverse, and the multiplier as the sweep before left it: one cache line a row.
"""

from __future__ import annotations

import numpy as np

from optdsl.analysis.row_dual import BEND, CENTRE, HIGH, KINK, LOW
from optdsl.arrays import Array
from optdsl.codegen import Program, kernel, prefetch, slot, vector_kernel
from optdsl.operators.loops import sparse_dot

ALPHA, NORM, PREVIOUS, WIDTH = range(5, 9)
_AHEAD = 4  # rows between a prefetch and its use
_FETCHED = 192  # entries of a row; the processor follows a longer one by itself


@slot
def row_dot(rows: Array, i: int, x: Array) -> float:
    raise NotImplementedError


@slot
def row_add(rows: Array, i: int, amount: float, inverse: Array, x: Array) -> None:
    """x += amount * inverse * row. An `inverse` of one entry stands for equal ones."""
    raise NotImplementedError


@slot
def row_norm(rows: Array, i: int, inverse: Array) -> float:
    raise NotImplementedError


@vector_kernel
def dense_dot(rows: Array, i: int, x: Array) -> float:
    data, first, total = rows[0], rows[2][i], 0.0
    for j in range(np.uint64(len(x))):
        total += data[first + j] * x[j]
    return total


@vector_kernel
def dense_add(rows: Array, i: int, amount: float, inverse: Array, x: Array) -> None:
    data, first = rows[0], rows[2][i]
    if len(inverse) == 1:
        amount *= inverse[0]
        for j in range(np.uint64(len(x))):
            x[j] += amount * data[first + j]
    else:
        for j in range(np.uint64(len(x))):
            x[j] += amount * inverse[j] * data[first + j]


@vector_kernel
def dense_norm(rows: Array, i: int, inverse: Array) -> float:
    data, first, total = rows[0], rows[2][i], 0.0
    for j in range(np.uint64(len(inverse))):
        total += inverse[j] * data[first + j] * data[first + j]
    return total


@kernel
def sparse_add(rows: Array, i: int, amount: float, inverse: Array, x: Array) -> None:
    data, columns, starts = rows
    if len(inverse) == 1:
        amount *= inverse[0]
        for p in range(starts[i], starts[i + 1]):
            x[columns[p]] += amount * data[p]
    else:
        for p in range(starts[i], starts[i + 1]):
            x[columns[p]] += amount * inverse[columns[p]] * data[p]


@kernel
def sparse_norm(rows: Array, i: int, inverse: Array) -> float:
    data, columns, starts = rows
    total = 0.0
    for p in range(starts[i], starts[i + 1]):
        total += inverse[columns[p]] * data[p] * data[p]
    return total


@vector_kernel
def plain_norm(rows: Array, i: int) -> float:
    data, _, starts = rows
    total = 0.0
    for p in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
        total += np.float64(data[p]) * data[p]
    return total


@kernel
def add_norms(rows: Array, inverse: Array, table: Array, first: int, last: int) -> None:
    for i in range(first, last):
        table[i, NORM] += (
            inverse[0] * plain_norm(rows, i) if len(inverse) == 1 else row_norm(rows, i, inverse)
        )


@kernel
def response(table: Array, i: int, u: float, stiffness: float) -> float:
    """The best multiplier for row i at u, less stiffness/2 times its squared move."""
    pull = u - table[i, CENTRE] + stiffness * table[i, ALPHA]
    pull -= min(max(pull, -table[i, KINK]), table[i, KINK])
    return min(max(pull / max(stiffness + table[i, BEND], 1e-300), table[i, LOW]), table[i, HIGH])


@kernel
def slack(table: Array, i: int, u: float) -> float:
    """How far u may move before the multiplier wants to; negative if it wants to now."""
    alpha, kink = table[i, ALPHA], table[i, KINK]
    slope = u - table[i, CENTRE] - table[i, BEND] * alpha
    up = (kink if alpha >= 0 else -kink) - slope if alpha < table[i, HIGH] else np.inf
    down = slope - (kink if alpha > 0 else -kink) if alpha > table[i, LOW] else np.inf
    return min(up, down)


@kernel
def row_gap(table: Array, i: int, u: float, new: float) -> float:
    """The row's share of the duality gap. A violated bound counts by its new multiplier."""
    alpha, best = table[i, ALPHA], response(table, i, u, 0.0)
    best = best if abs(best) < 1e150 else 2 * new
    gain = (best - alpha) * (u - table[i, CENTRE] - 0.5 * table[i, BEND] * (best + alpha))
    return gain - table[i, KINK] * (abs(best) - abs(alpha))


@kernel
def sweep(
    rows: Array, table: Array, order: Array, inverse: Array, x: Array, thin: Array, margin: float
) -> tuple[int, int, float, float]:
    """Visit the rows in `order`, and move to its front those with less slack than `margin`.

    `thin` = (reads, writes, state) is the low-rank part: row i adds reads[i] @ state to its product, and
    writes[i] to the state for each unit of its multiplier. Returns how many rows are kept, how many
    moved, the sum of their squared violations, and the sum of the gaps that were met.
    """
    data, columns, starts = rows
    reads, writes, state = thin
    kept, moved, squares, gap, last = 0, 0, 0.0, 0.0, len(order) - 1
    for k in range(len(order)):
        later, soon, i = order[min(k + 3 * _AHEAD, last)], order[min(k + _AHEAD, last)], order[k]
        prefetch(starts, later)
        prefetch(table, np.int64(soon) * WIDTH)
        prefetch(table, np.int64(soon) * WIDTH + NORM)
        first = np.int64(starts[soon])
        end = min(np.int64(starts[soon + 1]), first + _FETCHED)
        for p in range(first, end + 7, 8):
            prefetch(data, p)
        if len(columns):
            for p in range(first, end + 15, 16):
                prefetch(columns, p)
        u = row_dot(rows, i, x)
        if len(state):
            prefetch(reads, np.int64(soon) * len(state))
            prefetch(writes, np.int64(soon) * len(state))
            for r in range(len(state)):
                u += reads[i, r] * state[r]
        room = slack(table, i, u)
        order[k], order[kept] = order[kept], i
        kept += room <= margin
        if room < 0:
            new = response(table, i, u, table[i, NORM])
            moved, squares, gap = moved + 1, squares + room * room, gap + row_gap(table, i, u, new)
            change, table[i, ALPHA] = new - table[i, ALPHA], new
            row_add(rows, i, -change, inverse, x)
            for r in range(len(state)):
                state[r] += change * writes[i, r]
    return kept, moved, squares, gap


@kernel
def extrapolate(
    rows: Array, table: Array, order: Array, inverse: Array, x: Array, thin: Array, momentum: float
) -> float:
    """Carry the multipliers on, as x and the state have been; correct those where a row meets a kink or end.

    Returns by how much the conjugates rose over the last sweep.
    """
    _, writes, state = thin
    rise = 0.0
    for k, i in enumerate(order):
        prefetch(table, np.int64(order[min(k + 4 * _AHEAD, len(order) - 1)]) * WIDTH + KINK)
        alpha, old, kink = table[i, ALPHA], table[i, PREVIOUS], table[i, KINK]
        if alpha == old:
            continue
        rise += (alpha - old) * (table[i, CENTRE] + 0.5 * table[i, BEND] * (alpha + old))
        rise += kink * (abs(alpha) - abs(old))
        wanted = alpha + momentum * (alpha - old)
        new = 0.0 if kink > 0 and wanted * alpha <= 0 else min(max(wanted, table[i, LOW]), table[i, HIGH])
        table[i, ALPHA], table[i, PREVIOUS] = new, alpha
        if new != wanted:
            row_add(rows, i, wanted - new, inverse, x)
            for r in range(len(state)):
                state[r] += (new - wanted) * writes[i, r]
    return rise


@kernel
def shuffle(order: Array, uniform: Array) -> None:
    """Several times as quick as NumPy's."""
    for k in range(1, len(order)):
        other = min(int(uniform[k] * (k + 1)), k)
        order[k], order[other] = order[other], order[k]


@kernel
def slacks(table: Array, u: Array, out: Array) -> None:
    for i in range(len(u)):
        out[i] = slack(table, i, u[i])


@kernel
def responses(table: Array, u: Array, softness: float, out: Array) -> None:
    for i in range(len(u)):
        out[i] = response(table, i, u[i], softness * table[i, NORM])


def program(is_sparse: bool) -> Program:
    accessors = (sparse_dot, sparse_add, sparse_norm) if is_sparse else (dense_dot, dense_add, dense_norm)
    return Program.of(
        [sweep, extrapolate, shuffle, add_norms],
        dict(zip((row_dot, row_add, row_norm), accessors, strict=True)),
    )
