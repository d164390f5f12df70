"""Functions of the differences along a chain of entries, with their exact proxes.

The fused prox is Johnson's dynamic programme ("A dynamic programming algorithm for the fused lasso", 2013).
"""

from __future__ import annotations

import numpy as np

from optdsl.analysis.affine import Affine, Layout
from optdsl.arrays import Array, spread
from optdsl.atoms import Proximal
from optdsl.codegen import kernel


@kernel
def fuse(t: Array, steps: Array, falls: Array, rises: Array, out: Array, work: Array) -> None:
    """Minimise Σ (z - t)² / (2 steps), where link k costs falls[k] a unit of fall and rises[k] of rise.

    The least cost of the entries so far has a piecewise linear derivative in the last one. Its knots are kept
    in a queue with two ends, each with the change of slope and of intercept there.
    """
    size = len(t)
    knots, slopes, intercepts, floors, ceilings = work
    left, right = size, size - 1
    below = above = 0.0  # the derivative beyond the first and the last knot
    for k in range(size):
        low, high = (-falls[k], rises[k]) if k + 1 < size else (0.0, 0.0)
        slope, intercept = 1 / steps[k], below - t[k] / steps[k]
        while left <= right and slope * knots[left] + intercept < low:
            slope, intercept, left = slope + slopes[left], intercept + intercepts[left], left + 1
        floors[k] = (low - intercept) / slope
        left -= 1
        knots[left], slopes[left], intercepts[left] = floors[k], slope, intercept - low
        slope, intercept = 1 / steps[k], above - t[k] / steps[k]
        while right > left and slope * knots[right] + intercept > high:
            slope, intercept, right = slope - slopes[right], intercept - intercepts[right], right - 1
        ceilings[k] = (high - intercept) / slope
        right += 1
        knots[right], slopes[right], intercepts[right] = ceilings[k], -slope, high - intercept
        below, above = low, high
    out[size - 1] = floors[size - 1]
    for k in range(size - 2, -1, -1):
        out[k] = min(max(out[k + 1], floors[k]), ceilings[k])


class Chained(Proximal):
    precedes_entries = takes_metric = True


class Fused(Chained):
    """Σ weights * |t[k + 1] - t[k]|"""

    weights: Array

    def value(self, t: Array) -> Array:
        return np.sum(self.weights * np.abs(np.diff(t)))

    def prox(self, t: Array, step: Array) -> Array:
        out, weights, centre = np.empty(len(t)), spread(self.weights, len(t) - 1), t.mean()
        fuse(t - centre, spread(step, len(t)), weights, weights, out, tuple(np.empty((5, 2 * len(t)))))
        return out + centre


class Ascending(Chained):
    """The constraint t[k] <= t[k + 1]."""

    def value(self, t: Array) -> Array:
        return 0.0 if np.all(t[:-1] <= t[1:]) else np.inf

    def prox(self, t: Array, step: Array) -> Array:
        from scipy.optimize import isotonic_regression

        return isotonic_regression(t, weights=spread(1 / step, len(t))).x


def read_chain(affine: Affine, layout: Layout) -> tuple[Array, Array] | None:
    """(index, rates), if row k is rates[k] * (x[index[k + 1]] - x[index[k]]) and no entry comes twice."""
    operator = affine.operator(layout)
    if (
        np.any(affine.offset)
        or not operator.explicit
        or not 0 < operator.cost <= 8 * (affine.size + layout.size)
    ):
        return None
    rows = operator.matrix().to_sparse().tocsr()
    rows.eliminate_zeros()
    if np.any(np.diff(rows.indptr) != 2):
        return None
    rows.sort_indices()
    ends, rates = rows.indices.reshape(-1, 2), rows.data.reshape(-1, 2)
    if np.any(rates[:, 0] != -rates[:, 1]) or np.any(ends[1:, 0] != ends[:-1, 1]):
        return None
    return np.append(ends[:, 0], ends[-1, 1]).astype(np.intp), rates[:, 1]
