"""The duality gap of a model of one image, in one pass and always in double precision.

The edges' duals are made feasible here, whatever a solver offers. They and the smooth rest's gradient pull
on each pixel, and the gap is the sum of the edges' and the pixels' Fenchel-Young gaps. A pixel's conjugate
is bounded through its prox and an interval that is known to hold a solution. Where there is no such
interval, or it proves too little, what is left of the pull is weighed by how far x has lately moved, and
the certificate is residuals.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from optdsl import threads
from optdsl.analysis import Point
from optdsl.analysis.fusion import (
    Fused,
    bounds_of,
    edge_step,
    edge_values,
    edges_of,
    into_ball,
    pixel_step,
    pixel_value,
)
from optdsl.analysis.picture import Picture
from optdsl.arrays import EPSILON, Array
from optdsl.certificates.multipliers import multipliers
from optdsl.certificates.verdict import DUALITY_GAP, RESIDUALS, Verdict, relative
from optdsl.codegen import Program, slot, vector_kernel
from optdsl.status import Status

_THREAD_SHARE = 60_000  # pixels
_MARGIN = 8 * EPSILON
_HEADROOM = 2.0  # how many times its recent move x may still be from the solution
_FLATTEST = 1e-3  # the curvature, relative to the largest, at which a leftover pull is always charged


@slot
def edge_row(x: Array, duals: Array, fields: Any, grid: Any, i: int, step: float, out: Array) -> Any:
    """Row i's feasible duals into out[0] and out[1]. Returns its edges' cost and their gap."""
    raise NotImplementedError


@vector_kernel
def differences(x: Array, grid: Any, i: int, out: Array) -> None:
    """Row i's, down and across, into out[2] and out[3]."""
    height, channels, width = grid
    line = channels * width
    below = line if i + 1 < height else 0
    for j in range(line):
        out[2, j] = x[np.uintp(i * line + j + below)] - x[np.uintp(i * line + j)]
    for j in range(line - 1):
        out[3, j] = x[np.uintp(i * line + j + 1)] - x[np.uintp(i * line + j)]
    for channel in range(channels):
        out[3, (channel + 1) * width - 1] = 0


@vector_kernel
def separate_edges(x: Array, duals: Array, fields: Any, grid: Any, i: int, step: float, out: Array) -> Any:
    line, cost, gap = grid[1] * grid[2], 0.0, 0.0
    for j in range(line):
        k, a, b = np.uintp(i * line + j), out[2, j], out[3, j]
        p = duals[np.uintp((i + 1) * line + j)] + step * a
        q = duals[np.uintp((grid[0] + i + 1) * line + j)] + step * b
        new_p, new_q = edge_step(fields, k, p, q, step)
        value, conjugate = edge_values(fields, k, a, b, p, q, step)
        out[0, j], out[1, j] = new_p, new_q
        cost += value
        gap += value + conjugate - new_p * a - new_q * b
    return cost, gap


@vector_kernel
def coupled_edges(x: Array, duals: Array, fields: Any, grid: Any, i: int, step: float, out: Array) -> Any:
    height, channels, width = grid
    line, cost, paid = channels * width, 0.0, 0.0
    for j in range(width):
        lengths = squares = 0.0
        for at in range(j, line, width):
            p, q = float(duals[(i + 1) * line + at]), float(duals[(height + i + 1) * line + at])
            out[0, at], out[1, at] = p, q
            squares += out[0, at] ** 2 + out[1, at] ** 2
            lengths += out[2, at] ** 2 + out[3, at] ** 2
        weight = edges_of(fields, i * line + j)[0]
        cost += weight * math.sqrt(lengths)
        factor = into_ball(squares, weight)
        for at in range(j, line, width):
            out[0, at] *= factor
            out[1, at] *= factor
            paid += out[0, at] * out[2, at] + out[1, at] * out[3, at]
    return cost, cost - paid


@vector_kernel
def measure(
    x: Array, duals: Array, pulls: Array, fields: Any, grid: Any, numbers: Any, first: int, last: int
) -> Any:
    """The `Sums` over some rows. The edges' pull is added to `pulls`, unless that is empty."""
    step, firmness, least, most = numbers
    line = grid[1] * grid[2]
    out, above, pull = np.zeros((4, line)), np.zeros(line), np.zeros(line)
    cost = magnitude = edge_gap = pixel_gap = reach = leftover = 0.0
    for i in range(max(first - 1, 0), last):
        for j in range(line):
            above[j] = out[0, j]
        differences(x, grid, i, out)
        row_cost, row_gap = edge_row(x, duals, fields, grid, i, step, out)
        if i < first:
            continue
        cost, magnitude, edge_gap = cost + row_cost, magnitude + row_cost, edge_gap + row_gap
        pull[0] = out[0, 0] - above[0] + out[1, 0]
        for j in range(line - 1):
            pull[j + 1] = out[0, j + 1] - above[j + 1] + out[1, j + 1] - out[1, j]
        for j in range(line if len(pulls) else 0):
            pull[j] += pulls[np.uintp(i * line + j)]
            pulls[np.uintp(i * line + j)] = pull[j]
        for j in range(line):
            k = np.uintp(i * line + j)
            z = pixel_step(fields, k, x[k], pull[j], firmness)
            value, (lower, upper) = pixel_value(fields, k, x[k]), bounds_of(fields, k)
            cost += value
            magnitude += abs(value)
            pixel_gap += value - pixel_value(fields, k, z) + pull[j] * (z - x[k])
            # The pull less `unmet` is a subgradient at z, and `unmet` gains only within the interval.
            unmet = firmness * (z - x[k])
            end = min(upper, most) if unmet > 0 else max(lower, least)
            reach += unmet * (end - z) if unmet != 0 else 0.0
            leftover += unmet * unmet
    return cost, magnitude, edge_gap, pixel_gap, reach, leftover


class Sums(NamedTuple):
    cost: float
    magnitude: float  # of the cost's terms
    edge_gap: float
    pixel_gap: float
    reach: float  # the most that the pixels' unmet pulls can gain
    leftover: float  # the sum of those pulls' squares


class PictureCertifier:
    """After a check, `parts` holds the edges' and the pixels' shares of the gap."""

    def __init__(self, picture: Picture, fused: Fused, tol: float) -> None:
        self.picture, self.tol, self.fields = picture, tol, fused.fields(np.float64)
        self.program = gap_program(picture, fused)
        self.grid = picture.height, picture.channels, picture.width
        self.parts = 0.0, 0.0

    def check(
        self,
        x: Array,
        duals: Array,
        step: float,
        firmness: float,
        point: Point | None = None,
        moved: float = 0.0,
    ) -> Verdict:
        """x is within its bounds. `step` and `firmness` are any σ and 1/τ; they set only the tightness.

        With a smooth rest, `point` is x there, `firmness` is about its largest curvature, and `moved` is the
        distance from the iterate of two thirds as many steps.
        """
        picture, composite = self.picture, self.picture.composite
        pulls = (
            np.zeros(len(x) if composite.bounds else 0)
            if point is None
            else picture.to_lines(-point.gradient)
        )
        interval = (-math.inf, math.inf) if picture.modulus else picture.enclosure
        is_exact = point is None and picture.modulus > 0  # then the prox with no firmness is the maximiser
        only_projects = picture.edges.atom is None or picture.edges.atom.degree == 1
        numbers = (0.0 if only_projects else float(step), 0.0 if is_exact else float(firmness), *interval)
        shared = (picture.to_lines(x), duals, pulls, self.fields, self.grid, numbers)
        bands = threads.shares(picture.height, len(x), _THREAD_SHARE)
        parts = threads.in_parallel(self.program[measure], [(*shared, *band) for band in bands])
        sums = Sums(*map(sum, zip(*parts, strict=True)))
        loss = 0.0 if point is None else point.loss
        varying = sums.cost + loss + picture.pixels.constant
        objective, gap = varying + picture.constant, sums.edge_gap + sums.pixel_gap
        if not math.isfinite(objective + gap):
            return Verdict(objective if objective == objective else math.inf)
        size = min(abs(varying), abs(objective))
        reach, certificate = max(sums.reach, 0), DUALITY_GAP
        if picture.modulus:
            reach = min(reach, sums.leftover / (2 * picture.modulus))
        if point is not None and gap + reach > self.tol * size:
            likely = _HEADROOM * moved * math.sqrt(sums.leftover) + sums.leftover / (_FLATTEST * firmness)
            reach, certificate = (likely, RESIDUALS) if likely < reach else (reach, certificate)
        gap, self.parts = gap + reach, (max(sums.edge_gap, 0), max(sums.pixel_gap + reach, 0))
        level = float(np.mean(np.abs(x[:: 1 + len(x) // 1000])))
        rounding = _MARGIN * (sums.magnitude + abs(loss)) + self.noise(_MARGIN * level)
        status = Status.OPTIMAL if gap <= max(self.tol * size, rounding) else None
        duals_of = partial(self._multipliers, x, pulls) if composite.bounds else dict
        return Verdict(objective, relative(gap, size), 0.0, status, certificate, duals=duals_of)

    def noise(self, error: float) -> float:
        """What errors of that size in a flat image add to its edges' cost."""
        return self.picture.edges.cost_of(error) * self.picture.pixels.size

    def _multipliers(self, x: Array, pulls: Array) -> Any:
        picture = self.picture
        return multipliers(picture.composite, picture.pixels, x, picture.from_lines(pulls), None)


def gap_program(picture: Picture, fused: Fused) -> Program:
    rows = coupled_edges if picture.edges.coupled else separate_edges
    return Program.of([measure], fused.bindings | {edge_row: rows})
