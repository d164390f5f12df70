"""Several primal-dual iterations in one pass over an image.

Iteration t + 1 follows one row behind iteration t, so a row is read from memory once for all of them. Each
thread takes a band that narrows by a row at each end with each iteration, and the wedges between bands are
filled last.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from optdsl import threads
from optdsl.analysis.fusion import Fused, edge_step, edges_of, into_ball, pixel_step
from optdsl.analysis.picture import Picture
from optdsl.arrays import Array
from optdsl.codegen import Program, slot, vector_kernel

DEPTH = 16  # iterations in a pass
_THREAD_SHARE = 30_000  # pixels for which a thread pays


@slot
def dual_row(
    duals: Array, ahead: Array, fields: Any, sizes: Array, grid: Any, places: Any, step: float, extra: float
) -> None:
    """`places` are where the row starts in x, and where it and the row below start in `ahead`."""
    raise NotImplementedError


@vector_kernel
def separate_duals(
    duals: Array, ahead: Array, fields: Any, sizes: Array, grid: Any, places: Any, step: float, extra: float
) -> None:
    height, channels, width = grid
    down, across = channels * width, (height + 1) * channels * width
    for channel in range(channels):
        start = places[0] + channel * width
        here, below = places[1] + channel * (width + 1), places[2] + channel * (width + 1)
        for j in range(width):
            k, centre = start + j, ahead[np.uintp(here + j)]
            p, q = duals[np.uintp(down + k)], duals[np.uintp(across + k)]
            raised_p = p + step * (ahead[np.uintp(below + j)] - centre)
            raised_q = q + step * (ahead[np.uintp(here + j + 1)] - centre)
            new_p, new_q = edge_step(fields, np.uintp(k), raised_p, raised_q, step)
            duals[np.uintp(down + k)] = new_p + extra * (new_p - p)
            duals[np.uintp(across + k)] = new_q + extra * (new_q - q)


@vector_kernel
def coupled_duals(
    duals: Array, ahead: Array, fields: Any, sizes: Array, grid: Any, places: Any, step: float, extra: float
) -> None:
    """One round over the channels finds each pixel's factor, and a second applies it."""
    height, channels, width = grid
    down, across = channels * width, (height + 1) * channels * width
    for j in range(width):
        sizes[j] = 0
    for applies in range(2):
        for channel in range(channels):
            start = places[0] + channel * width
            here, below = places[1] + channel * (width + 1), places[2] + channel * (width + 1)
            for j in range(width):
                k, centre = start + j, ahead[np.uintp(here + j)]
                p, q = duals[np.uintp(down + k)], duals[np.uintp(across + k)]
                raised_p = p + step * (ahead[np.uintp(below + j)] - centre)
                raised_q = q + step * (ahead[np.uintp(here + j + 1)] - centre)
                if applies:
                    new_p, new_q = sizes[j] * raised_p, sizes[j] * raised_q
                    duals[np.uintp(down + k)] = new_p + extra * (new_p - p)
                    duals[np.uintp(across + k)] = new_q + extra * (new_q - q)
                else:
                    sizes[j] += raised_p * raised_p + raised_q * raised_q
        for j in range(0 if applies else width):
            sizes[j] = into_ball(sizes[j], edges_of(fields, np.uintp(places[0] + j))[0])


@vector_kernel
def sweep(
    x: Array,
    duals: Array,
    ahead: Array,
    homes: Array,
    fields: Any,
    grid: Any,
    schedule: Array,
    first: int,
    last: int,
) -> None:
    """Iterate on the band of rows from first to last, or if those are equal, on the wedge at that seam.

    `duals` is a row of zeros, the duals down, and those across. Row i's extrapolated pixels wait at
    homes[i] in `ahead`. A row of `schedule` holds 1/τ, σ, the momentum and the over-relaxation less 1.
    """
    height, channels, width = grid
    line, is_wedge = channels * width, first == last
    across, sizes = (height + 1) * line, np.empty(width, x.dtype)
    for front in range(first - 1, last + 2 * len(schedule)):
        for t in range(len(schedule)):
            firmness, step, momentum, extra = schedule[t, 0], schedule[t, 1], schedule[t, 2], schedule[t, 3]
            inset, i = -t if is_wedge else t, front - t
            top, bottom = first + inset * (first > 0), last - inset * (last < height)
            for channel in range(channels if top <= i < bottom else 0):
                start, home = i * line + channel * width, homes[i] + channel * (width + 1)
                for j in range(width):
                    k = start + j
                    pull = duals[np.uintp(line + k)] - duals[np.uintp(k)]
                    pull += duals[np.uintp(across + k)] - duals[np.uintp(across + k - 1)]
                    old = x[np.uintp(k)]
                    new = pixel_step(fields, np.uintp(k), old, pull, firmness)
                    x[np.uintp(k)] = new + extra * (new - old)
                    ahead[np.uintp(home + j)] = new + momentum * (new - old)
                ahead[home + width] = ahead[home + width - 1]  # so that the last difference across is zero
            if top - is_wedge < i < bottom + (is_wedge or bottom == height):
                places = ((i - 1) * line, homes[i - 1], homes[min(i, height - 1)])
                dual_row(duals, ahead, fields, sizes, grid, places, step, extra)


def program(picture: Picture, fused: Fused) -> Program:
    rows = coupled_duals if picture.edges.coupled else separate_duals
    return Program.of([sweep], fused.bindings | {dual_row: rows})


class Iterate:
    """An image and its edges' duals, by lines, in the precision of x."""

    def __init__(self, picture: Picture, x: Array) -> None:
        self.picture, self.x = picture, x
        self.grid = height, channels, width = picture.height, picture.channels, picture.width
        self.duals = np.zeros((2 * height + 1) * channels * width, x.dtype)
        self.bands = threads.shares(height, min(len(x) / _THREAD_SHARE, height / (4 * DEPTH)))
        # Rows take turns in a few homes of their band's, but those that a wedge reads keep their own.
        ring, homes = DEPTH + 2, np.arange(height) % (DEPTH + 2)
        for number, (first, last) in enumerate(self.bands[1:], 1):
            homes[first:last] += 3 * number * ring
            homes[first - ring : first + ring] = (3 * number - 2) * ring + np.arange(2 * ring)
        self._homes = homes * channels * (width + 1)
        self._ahead = np.zeros((homes.max() + 1) * channels * (width + 1), x.dtype)

    def use_doubles(self) -> None:
        self.x, self._ahead = self.x.astype(float), self._ahead.astype(float)
        self.duals = self.duals.astype(float)

    def advance(self, compiled: Program, fields: tuple[Array, ...], schedule: Array) -> None:
        """At most DEPTH iterations."""
        shared = (
            self.x,
            self.duals,
            self._ahead,
            self._homes,
            fields,
            self.grid,
            schedule.astype(self.x.dtype),
        )
        threads.in_parallel(compiled[sweep], [(*shared, *band) for band in self.bands])
        for seam, _ in self.bands[1:]:
            compiled[sweep](*shared, seam, seam)
