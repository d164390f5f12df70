"""The compiled loops: steps on pairs within one block, and the reading of a matrix's rows."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array
from optdsl.codegen import Program, kernel, vector_kernel

_PLACES = 4095  # the low bits of a key hold the position, so a block has at most this many coordinates


@kernel
def keyed(value: float, position: int) -> Array:
    """An integer that sorts as `value` does, nearly. A maximum of these is vectorised; an argmax is not."""
    bits = np.float64(value).view(np.int64)
    return (bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)) & ~_PLACES | position


@kernel
def set_slopes(box: Array, z: Array, k: int, up: Array, down: Array) -> None:
    """What the kink and the bounds add to coordinate k's slope, on its right and on its left."""
    low, high, kink = box
    up[k] = np.inf if z[k] >= high[k] else kink[k] if z[k] >= 0 else -kink[k]
    down[k] = -np.inf if z[k] <= low[k] else kink[k] if z[k] > 0 else -kink[k]


@vector_kernel
def step_pairs(
    hessian: Array, gradient: Array, z: Array, box: Array, work: Array, reduction: float, most: int
) -> bool:
    """Raise one coordinate and lower another, until the worst violation has fallen by `reduction`.

    False if `most` steps were not enough.
    """
    (low, high, kink), size = box, len(z)
    up, down, diagonal = work[0], work[1], work[2]
    for k in range(size):
        set_slopes(box, z, k, up, down)
        diagonal[k] = np.float64(hessian[k, k]) * (1 + 1e-14)
    enough = 0.0
    for _ in range(most):
        lowest = highest = keyed(-np.inf, 0)
        for k in range(size):
            lowest = max(lowest, keyed(-gradient[k] - up[k], k))
            highest = max(highest, keyed(gradient[k] + down[k], k))
        i, j = lowest & _PLACES, highest & _PLACES
        floor, row, own = gradient[i] + up[i], hessian[i], diagonal[i]
        violation = gradient[j] + down[j] - floor
        if not violation > enough:
            return True
        enough, best = enough or reduction * violation, keyed(0.0, j)
        for k in range(size):
            fall = max(gradient[k] + down[k] - floor, 0.0)
            gain = fall * fall / (abs(own + diagonal[k] - 2 * row[k]) + 1e-150)
            best = max(best, keyed(gain if gain > 0 else -1.0, k))
        j = best & _PLACES
        ceiling = min(high[i], 0.0) if z[i] < 0 and kink[i] > 0 else high[i]
        bottom = max(low[j], 0.0) if z[j] > 0 and kink[j] > 0 else low[j]
        rise, drop = ceiling - z[i], z[j] - bottom
        step = (gradient[j] + down[j] - floor) / (abs(own + diagonal[j] - 2 * row[j]) + 1e-150)
        step = min(step, rise, drop)
        z[i] = ceiling if step == rise else min(z[i] + step, ceiling)
        z[j] = bottom if step == drop else max(z[j] - step, bottom)
        set_slopes(box, z, i, up, down)
        set_slopes(box, z, j, up, down)
        other = hessian[j]
        for k in range(size):
            gradient[k] += step * (np.float64(row[k]) - other[k])
    return False


@kernel
def copy_block(lines: Array, slots: Array, columns: Array, left: Array, right: Array, out: Array) -> None:
    for a in range(len(slots)):
        line, factor = lines[slots[a]], left[a]
        for b in range(len(columns)):
            out[a, b] = factor * right[b] * line[columns[b]]


@vector_kernel
def add_lines(lines: Array, slots: Array, amounts: Array, out: Array) -> None:
    """Four at a time, which keeps more of memory's requests in flight."""
    last = len(slots) - 1
    for a in range(0, len(slots), 4):
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        p, q, r, s = lines[slots[a]], lines[slots[b]], lines[slots[c]], lines[slots[d]]
        w, x, y, z = amounts[a], amounts[b] * (b > a), amounts[c] * (c > b), amounts[d] * (d > c)
        for k in range(len(out)):
            out[k] += w * p[k] + x * q[k] + y * r[k] + z * s[k]


PROGRAM = Program.of([step_pairs, copy_block, add_lines])
