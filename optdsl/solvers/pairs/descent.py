"""Rounds on working sets, for a problem whose one constraint is that the coordinates' sum stays as it is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np

from optdsl.arrays import Array
from optdsl.solvers.pairs import kernels
from optdsl.solvers.pairs.lines import CachedLines, Lines

_ENTERING = 1024  # coordinates that may always join a working set
_LARGEST_BLOCK = 3072
ROUND_WORK = 2**28  # entries of the block that one round may read


@dataclass(eq=False)
class Coordinates:
    """A bounded z adds scale * z to t[row], and costs linear * z + ridge/2 * z² + kink * |z|.

    The whole costs tᵀQt / 2 more. The last coordinate is the constraint's slack, and has no scale.
    """

    z: Array
    row: Array
    scale: Array
    linear: Array
    ridge: Array
    kink: Array
    low: Array
    high: Array

    def __getitem__(self, index: Array) -> Coordinates:
        return Coordinates(*(getattr(self, field.name)[index] for field in fields(self)))

    def meet(self, total: float) -> None:
        """Move as few coordinates as it takes for their sum to be `total`; the slack goes first."""
        miss = total - self.z.sum()
        if abs(miss) > 1e-15 * np.abs(self.z).sum():
            end = self.high if miss > 0 else self.low
            room = np.minimum(np.abs(end - self.z), abs(miss))[::-1]
            moves = np.clip(abs(miss) - (np.cumsum(room) - room), 0, room)[::-1]
            self.z = np.clip(self.z + np.sign(miss) * moves, self.low, self.high)


class Descent:
    """`product` is Q @ t. Both it and the coordinates' z are changed in place."""

    def __init__(self, coordinates: Coordinates, lines: Lines, product: Array) -> None:
        self.coordinates, self.lines, self.product = coordinates, lines, product
        self._recent = np.empty(0, np.intp)
        self._up, self._down = np.empty((2, len(coordinates.z)))
        self._buffer = np.empty(min(len(coordinates.z), _LARGEST_BLOCK + 1) ** 2)
        self.allows_single = True  # until a block's rounding shows
        self._survey(slice(None))

    def _survey(self, moved: Array | slice) -> None:
        """The slopes to the right and left of each coordinate, and the constraint's price between them."""
        c = self.coordinates
        z, kink = c.z[moved], c.kink[moved]
        self._up[moved] = np.where(z >= c.high[moved], np.inf, np.where(z >= 0, kink, -kink))
        self._down[moved] = np.where(z <= c.low[moved], -np.inf, np.where(z > 0, kink, -kink))
        self.gradient = c.scale * self.product[c.row] + c.linear + c.ridge * c.z
        self.right, self.left = self.gradient + self._up, self.gradient + self._down
        lowest, highest = self.right.min(), self.left.max()
        self.violation, inside = highest - lowest, self.right[self.right == self.left]
        ends = [end for end in (lowest, highest) if np.isfinite(end)]
        level = inside.mean() if len(inside) else np.mean(ends or [0.0])
        self.price = -float(min(max(level, self.left[-1]), self.right[-1]))

    @property
    def slack(self) -> Array:
        """How far each coordinate's slope is from moving it; negative if it wants to move."""
        return np.minimum(self.right + self.price, -self.price - self.left)

    def gap(self) -> float:
        """The duality gap, with a missing bound taken to be as far as the largest coordinate."""
        c, slack = self.coordinates, self.slack
        k = np.flatnonzero(slack < 0)
        room = np.where(self.right[k] < -self.price, c.high[k] - c.z[k], c.z[k] - c.low[k])
        room = np.minimum(room, -slack[k] / (2 * c.ridge[k]))
        return -float(slack[k] @ np.where(np.isinf(room), np.abs(c.z).max() or np.inf, room))

    def _working_set(self) -> tuple[Array, bool]:
        """The coordinates inside their range, the worst violators and the slack; and whether that is all.

        If too many are inside, the latest to enter stay: without such an overlap, rounds zigzag.
        """
        size, is_inside = len(self.right), self.right == self.left
        if size <= _ENTERING:
            return np.arange(size), True
        kept, pressed = np.flatnonzero(is_inside), np.count_nonzero(~is_inside & (self.slack < 0))
        count = min(int(1.5 * pressed) + 64, max(_ENTERING, len(kept)))
        is_whole = bool(pressed < count / 2)
        if len(kept) > _LARGEST_BLOCK - _ENTERING:
            kept, is_whole = self._recent[is_inside[self._recent]][: _LARGEST_BLOCK // 2], False
            count = min(_LARGEST_BLOCK // 2, size)
        count = min(count, _LARGEST_BLOCK - len(kept), size) // 2
        right, left = self.right.copy(), -self.left
        right[kept] = left[kept] = np.inf
        new = np.stack([np.argpartition(side, count)[:count] for side in (right, left)], axis=1)
        self._recent = np.concatenate([new.ravel(), kept])
        return np.unique(np.append(self._recent, size - 1)), is_whole

    def _hessian(self, c: Coordinates) -> Array:
        size = len(c.z)
        dtype = np.float32 if self.allows_single and size > _ENTERING else np.float64
        hessian: Array = self._buffer.view(dtype)[: size * size].reshape(size, size)
        self.lines.write_block(c.row, c.scale, hessian)
        hessian.flat[:: size + 1] += c.ridge
        if dtype is np.float32 and not 1e-20 < hessian.diagonal().max() < 1e30:
            self.allows_single = False
            return self._hessian(c)
        return hessian

    def round(self, wanted: float) -> Iterator[None]:
        """`wanted` is the factor by which the gap has yet to fall. Sets `fall`, the objective's."""
        index, is_whole = self._working_set()
        c, before = self.coordinates[index], self.gradient[index] + self.price
        z, modelled, box = c.z.copy(), before.copy(), (c.low, c.high, c.kink)
        reduction = min(max(wanted / 2, 0.03 if is_whole else 0.2), 0.3)
        self.is_crawling = not kernels.PROGRAM[kernels.step_pairs](
            self._hessian(c),
            modelled,
            z,
            box,
            np.empty((3, len(z))),
            reduction,
            ROUND_WORK // (len(z) + 200),
        )
        step, price = z - c.z, self.price
        rows, place = np.unique(c.row, return_inverse=True)
        amounts = np.bincount(place, c.scale * step)
        yield from self.lines.add(rows[amounts != 0], amounts[amounts != 0], self.product)
        self.coordinates.z[index] = z
        self._survey(index)
        after = self.gradient[index] + price
        self.allows_single &= bool(np.abs(after - modelled).max() < 0.05 * self.violation)
        self.fall = -float(step @ (before + after) / 2 + c.kink @ (np.abs(z) - np.abs(c.z)))

    def shrunk(self) -> tuple[Array, Descent] | None:
        """The coordinates that may still move and a descent on them alone, if that would save much."""
        if not (isinstance(self.lines, CachedLines) and self.lines.can_shrink):
            return None
        is_near = self.slack <= self.violation / 2
        is_near[-1] = True
        if np.count_nonzero(is_near) > 0.6 * len(is_near):
            return None
        c = self.coordinates[index := np.flatnonzero(is_near)]
        rows, c.row = np.unique(c.row, return_inverse=True)
        return index, Descent(c, self.lines.among(rows), self.product[rows])
