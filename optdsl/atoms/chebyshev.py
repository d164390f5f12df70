"""The largest modulus in each group."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.entries import GROUP_SCALE, GROUP_WEIGHT, LOWER, RIDGE, UPPER, unbounded_prox
from optdsl.atoms.groups import Groups, Listed, Norm
from optdsl.atoms.layouts import reshape
from optdsl.atoms.lifting import Lifting
from optdsl.atoms.roots import ROOT_STEPS, discount, false_position
from optdsl.codegen import kernel
from optdsl.expressions import Expression


@kernel
def chebyshev_size(table: Array, first: int, last: int, x: Array) -> float:
    largest = 0.0
    for j in range(first, last):
        largest = max(largest, table[j, GROUP_SCALE] * abs(x[j]))
    return largest


@kernel
def surplus_pull(table: Array, first: int, last: int, free: Array, steps: Array, ceiling: float) -> float:
    """How hard the entries that a ceiling holds back push on it, less the group's weight."""
    total = -table[first, GROUP_WEIGHT]
    for j in range(first, last):
        scale = table[j, GROUP_SCALE]
        if scale * abs(min(max(free[j], table[j, LOWER]), table[j, UPPER])) > ceiling:
            total += (abs(free[j]) - ceiling / scale) * (1 / steps[j] + table[j, RIDGE]) / scale
    return total


@kernel
def chebyshev_prox(table: Array, first: int, last: int, point: Array, steps: Array, out: Array) -> None:
    """Clips the entries' own prox at the ceiling where their push equals the weight."""
    low = high = 0.0
    for j in range(first, last):
        out[j] = unbounded_prox(table, j, point[j], steps[j])
        low = max(low, table[j, GROUP_SCALE] * max(table[j, LOWER], -table[j, UPPER]))
        high = max(high, table[j, GROUP_SCALE] * abs(min(max(out[j], table[j, LOWER]), table[j, UPPER])))
    weight = table[first, GROUP_WEIGHT]
    ceiling, at_low, at_high = (
        low if weight else high,
        surplus_pull(table, first, last, out, steps, low),
        -weight,
    )
    for _ in range(ROOT_STEPS if at_low > 0 and weight else 0):
        trial = false_position(low, at_low, high, at_high)
        miss = surplus_pull(table, first, last, out, steps, trial)
        # The push jumps where the ceiling passes a bound. There the upper end leaves that entry on its bound.
        ceiling = trial if abs(miss) <= 1e-14 * weight else high
        if abs(miss) <= 1e-14 * weight or not low < trial < high:
            break
        if miss > 0:
            low, at_low, at_high = trial, miss, at_high * discount(miss, at_low)
        else:
            high, at_high, at_low = trial, miss, at_low * discount(miss, at_high)
    for j in range(first, last):
        scale, lower, upper = table[j, GROUP_SCALE], table[j, LOWER], table[j, UPPER]
        if scale * lower >= ceiling or -scale * upper >= ceiling:  # met exactly, not through a division
            out[j] = (lower if scale * lower >= ceiling else upper) if ceiling else 0.0
        else:
            out[j] = min(max(out[j], lower), upper)
            out[j] = out[j] if scale * abs(out[j]) <= ceiling else np.sign(out[j]) * ceiling / scale + 0.0


def _onto_simplices(values: Array, groups: Groups) -> Array:
    """The nearest point whose entries are not negative and sum to 1 in each group (Michelot, 1986)."""
    values = values - groups.reduce(np.maximum, values)[groups.owner]
    kept = values > -1
    while True:
        level = ((groups.sums(np.where(kept, values, 0)) - 1) / groups.sums(1.0 * kept))[groups.owner]
        if not np.any(kept & (values <= level)):
            return np.where(kept, values - level, 0)
        kept &= values > level


class Chebyshev(Norm):
    group_size, group_prox = chebyshev_size, chebyshev_prox

    @staticmethod
    def sizes(t: Array, groups: Groups) -> Array:
        return groups.reduce(np.maximum, np.abs(t))

    @staticmethod
    def dual_sizes(s: Array, groups: Groups) -> Array:
        return groups.sums(np.abs(s))

    @staticmethod
    def group_epigraph(lift: Lifting, x: Expression, groups: Groups) -> Expression:
        sizes = lift.variable((len(groups),))
        lift.require(abs(reshape(x, -1)[groups.members]) <= sizes[groups.owner])
        lift.require(sizes[groups.sizes == 0] >= 0)
        return sizes

    @staticmethod
    def subgradient(t: Array, near: Array, groups: Groups) -> Array:
        largest = Chebyshev.sizes(t, groups)[groups.owner]
        signs = np.sign(np.where(largest > 0, t, near))
        shares = _onto_simplices(np.where(np.abs(t) >= (1 - 1e-12) * largest, signs * near, -np.inf), groups)
        inside = (largest == 0) & (Chebyshev.dual_sizes(near, groups) <= 1)[groups.owner]
        return np.where(inside, near, signs * shares)

    @staticmethod
    def filled(t: Array, near: Array, low: Array, high: Array, groups: Groups) -> Array:
        signs = np.sign(t) * (np.abs(t) >= (1 - 1e-12) * Chebyshev.sizes(t, groups)[groups.owner])
        shares = np.maximum(signs * near, 0)
        room = np.clip(np.where(signs > 0, high, -low) - shares, 0, 1) * (signs != 0)
        lacking = np.clip((1 - groups.sums(shares)) / np.maximum(groups.sums(room), 1e-300), 0, 1)
        return np.where(room > 0, signs * (shares + room * lacking[groups.owner]), near)


class GroupLinf(Chebyshev, Listed):
    """Σ weights[g] * ‖x_g‖∞, with `groups` as for `group_l1`."""

    name = "group_linf"
