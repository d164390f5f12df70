"""An active-set method for a quadratic plus a cost that is linear on each side of one kink, within bounds.

`costs` has a row for each of KINK to UPPER, and a column an entry. `pieces` holds the slope and the ends of
the linear piece that each active entry is on.
"""

from __future__ import annotations

import math

import numpy as np

from optdsl.arrays import Array
from optdsl.codegen import kernel, vector_kernel
from optdsl.solvers.path.factor import append, close_holes, remove, solve_lower, solve_upper

KINK, LEFT, RIGHT, LOWER, UPPER = range(5)
SLOPE, LOW, HIGH = range(3)
BATCH = 32  # entries that join the factor together
_ROUNDS = 40
_NOISE = 1e-11  # a relative violation below this is rounding


@vector_kernel
def move_to(hessian: Array, new: Array, x: Array, gradient: Array) -> None:
    for j in range(len(x)):
        change, x[j] = new[j] - x[j], new[j]
        if change != 0:
            for i in range(len(x)):
                gradient[i] += change * hessian[j, i]


@kernel
def choose_piece(costs: Array, j: int, x: float, gradient: float, pieces: Array) -> float:
    """The piece along which entry j descends. Returns how steeply: infinite off a kink, and 0 at rest."""
    kink = costs[KINK, j]
    up = math.inf if x >= costs[UPPER, j] else costs[RIGHT if x >= kink else LEFT, j]
    down = -math.inf if x <= costs[LOWER, j] else costs[LEFT if x <= kink else RIGHT, j]
    rises = -gradient > up
    pieces[SLOPE, j] = up if rises else down
    pieces[LOW, j], pieces[HIGH, j] = costs[LOWER, j], costs[UPPER, j]
    if costs[LEFT, j] != costs[RIGHT, j]:
        if x > kink or (x == kink and rises):
            pieces[LOW, j] = max(pieces[LOW, j], kink)
        else:
            pieces[HIGH, j] = min(pieces[HIGH, j], kink)
    if up == down:
        return math.inf
    excess = max(-gradient - up, gradient + down)
    return excess if excess > _NOISE * abs(gradient) else 0.0


@kernel
def choose_active(hessian: Array, factor: Array, costs: Array, x: Array, gradient: Array, work: Array) -> int:
    """Makes the active set the entries off their kinks and the most pressed others. Counts the latter."""
    pieces, sides, urges, _, listed = work
    place, counts = factor[2], factor[3]
    pressed = waiting = 0
    for j in range(len(x)):
        urges[j] = choose_piece(costs, j, x[j], gradient[j], pieces)
        pressed += 0 < urges[j] < math.inf
        if place[j] >= 0:
            if urges[j] == 0:
                remove(factor, j)
            urges[j] = 0
        elif urges[j] > 0:
            urges[j] /= math.sqrt(hessian[j, j]) + 1e-300
            waiting += 1
    if 12 * counts[1] > counts[0] or counts[0] + waiting > len(factor[0]):
        close_holes(factor, listed)
    room, needed = BATCH + counts[0] // 8, 1
    while waiting and room > 0:
        many = min(waiting, BATCH)
        for s in range(many):
            best = 0
            for j in range(len(x)):
                best = j if urges[j] > urges[best] else best
            needed = s + 1 if urges[best] == math.inf else needed
            room -= urges[best] < math.inf
            listed[s], urges[best] = best, 0
        append(factor, hessian, listed, many, needed, sides)
        waiting, needed = waiting - many, 0
    return pressed


@kernel
def descend(hessian: Array, factor: Array, new: Array, work: Array) -> None:
    """Newton's steps against the pulls in sides[1], dropping entries that reach an end, until none does."""
    pieces, sides, excesses, _, listed = work
    r, order, place, counts = factor
    step, pulls, count = sides[0], sides[1], counts[0]
    while True:
        for p in range(count):
            step[p] = pulls[p] if order[p] >= 0 else 0.0
        solve_lower(r, count, sides, 1)
        solve_upper(r, count, step)
        gain, loss, reach, crossing = 0.0, 0.0, 1.0, 0
        for p in range(count):
            j = order[p]
            if j >= 0:
                gain += step[p] * pulls[p]
                target = new[j] + step[p]
                end = min(max(target, pieces[LOW, j]), pieces[HIGH, j])
                if target < end or target > end:
                    listed[crossing], excesses[crossing] = j, end - target
                    reach, crossing = min(reach, (end - new[j]) / step[p]), crossing + 1
        for a in range(crossing):
            for b in range(crossing):
                loss += excesses[a] * hessian[listed[a], listed[b]] * excesses[b]
        # The whole step, clipped, drops many entries at once. Where it does not descend, stop at the first.
        clips = loss <= 0.9 * gain or not crossing
        for a in range(crossing):
            j = listed[a]
            end = pieces[LOW if excesses[a] > 0 else HIGH, j]
            if clips or (end - new[j]) / step[place[j]] <= reach:
                new[j] = end
                remove(factor, j)
        length = 1.0 if clips else reach
        for p in range(count):
            j = order[p]
            if j >= 0:
                new[j] = min(max(new[j] + length * step[p], pieces[LOW, j]), pieces[HIGH, j])
                pulls[p] *= 1 - length
                for a in range(crossing if clips else 0):
                    pulls[p] -= excesses[a] * hessian[listed[a], j]
        if not crossing:
            return


@kernel
def minimise(
    hessian: Array, factor: Array, costs: Array, guess: Array, x: Array, gradient: Array, work: Array
) -> int:
    """Moves x, and the quadratic's gradient with it, to the minimum by way of `guess`. Counts the rounds."""
    pieces, sides, _, new, _ = work
    order, counts = factor[1], factor[3]
    for j in range(len(x)):
        new[j] = guess[j]
    for rounds in range(_ROUNDS):
        move_to(hessian, new, x, gradient)
        if not choose_active(hessian, factor, costs, x, gradient, work) and rounds:
            return rounds
        for p in range(counts[0]):
            sides[1, p] = -gradient[order[p]] - pieces[SLOPE, order[p]] if order[p] >= 0 else 0.0
        descend(hessian, factor, new, work)
    move_to(hessian, new, x, gradient)
    return _ROUNDS


def workspace(size: int) -> tuple[Array, ...]:
    return (
        np.empty((3, size)),
        np.empty((BATCH, size)),
        np.empty(size),
        np.empty(size),
        np.empty(size + 1, np.intp),
    )
