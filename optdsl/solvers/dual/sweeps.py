"""Sweeps over the multipliers, with x = origin − inverse * designᵀ alpha kept up to date."""

from __future__ import annotations

from typing import Any

import numpy as np

from optdsl import operators, threads
from optdsl.analysis.row_dual import RowDual
from optdsl.arrays import Array, spread
from optdsl.operators import Matrix, Operator, storage
from optdsl.operators.combinations import SideBySide
from optdsl.solvers.dual import kernels
from optdsl.solvers.dual.kernels import ALPHA, NORM, PREVIOUS, WIDTH

_THIN = 4  # columns beside the main matrix that are carried along rather than joined to a copy of it
_FREE_SHARE = 0.3  # of a typical row's squared norm, that the free entries get


def _by_rows(design: Operator) -> tuple[Operator, slice, Matrix]:
    """The design with its main block stored by rows, that block's columns, and the block."""
    parts = list(design.parts) if isinstance(design, SideBySide) else [design]
    main = max(range(len(parts)), key=lambda k: (parts[k].shape[1], parts[k].cost))
    if design.shape[1] - parts[main].shape[1] > _THIN:
        parts, main = [design], 0
    block = parts[main].matrix()
    entries = block.entries.tocsr() if block.is_sparse else np.ascontiguousarray(block.entries)
    if entries.dtype.char not in "fd":
        entries = entries.astype(float)
    parts[main] = block = Matrix(entries, block.left, block.right)
    first = sum(part.shape[1] for part in parts[:main])
    return operators.side_by_side(parts), slice(first, first + block.shape[1]), block


class Sweeper:
    """A free entry has no ridge, so it borrows one about its last value: the method of multipliers."""

    def __init__(self, dual: RowDual, start: Array, random: np.random.Generator, accelerates: bool) -> None:
        self.dual, self.random, penalty, free = dual, random, dual.penalty, dual.free
        whole = operators.stacked([dual.design, dual.own_rows]) if dual.own_rows.shape[0] else dual.design
        self.design, self.place, block = _by_rows(whole)
        self.table, (height, width) = dual.table(WIDTH), block.shape
        self.program = kernels.program(block.is_sparse)
        if block.is_sparse:
            self.rows = storage.compressed(block.entries)
        else:
            starts = width * np.arange(height + 1, dtype=np.uint64)
            self.rows = block.entries.reshape(-1), np.empty(0, np.uint32), starts
        # design = block.entries + left @ right.T
        beside = np.r_[: self.place.start, self.place.stop : penalty.size]
        left = np.hstack([block.left, self.design.columns(beside).to_dense()]) if len(beside) else block.left
        self.right = np.zeros((penalty.size, left.shape[1]))
        self.right[self.place, : block.rank] = block.right
        self.right[beside, block.rank + np.arange(len(beside))] = 1

        ridge = spread(penalty.ridge, penalty.size)
        self.inverse = np.divide(1, ridge, out=np.zeros(penalty.size), where=ridge > 0)
        self._measure(block, left)
        if len(free):
            typical = self.table[: dual.height, NORM].mean() or 1.0
            squares = np.mean(dual.free_columns**2, axis=0)
            self.inverse[free] = _FREE_SHARE * typical / np.where(squares > 0, squares, 1) / len(free)
            self._measure(block, left)
        self.anchors = start[free]
        self._x = spread(penalty.centre, penalty.size) - self.inverse * penalty.linear
        self._x[free] += self.anchors - spread(penalty.centre, penalty.size)[free]
        self._state = np.concatenate([np.zeros(left.shape[1]), self._x @ self.right])
        self._ridge, self._last = 1 / self.inverse, (self._x.copy(), self._state.copy())
        self.accelerates = accelerates
        self._visited, self._streak = np.empty(0, np.intp), 2
        self._gaps: list[float] = []

    def _measure(self, block: Matrix, left: Array) -> None:
        """The rows' norms, and what each reads from and writes to the state (leftᵀ alpha, rightᵀ x)."""
        inverse, self._spread = self.inverse[self.place], self.inverse[:, None] * self.right
        self._steps = inverse[:1] if np.all(inverse == inverse[0]) else inverse
        crossed = np.zeros_like(left)
        for k in range(block.rank):
            crossed[:, k] = storage.product(block.entries, self._spread[self.place, k])
        through = crossed + left @ (self.right.T @ self._spread)
        self._reads, self._writes = np.hstack([-crossed, left]), np.hstack([left, -through])
        self.table[:, NORM] = np.einsum("ik,ik->i", left, crossed + through) if left.size else 0.0
        parts = threads.shares(len(left), block.cost, 1e6)
        threads.in_parallel(
            self.program[kernels.add_norms], [(self.rows, self._steps, self.table, a, b) for a, b in parts]
        )
        if block.rank:
            np.maximum(self.table[:, NORM], 0, out=self.table[:, NORM])

    @property
    def x(self) -> Array:
        rank = self.right.shape[1]
        return self._x - self._spread.dot(self._state[:rank]) if rank else self._x.copy()

    def sweep(self, order: Array, margin: float) -> tuple[Array, int, float, float]:
        """Returns the rows still in play, how many moved, their typical violation, and the gap that was met.

        `order` must hold every row whose multiplier is inside its range.
        """
        if self.accelerates:
            self._extrapolate()
        self.program[kernels.shuffle](order, self.random.random(len(order)))
        kept, moved, squares, gap = self._run(kernels.sweep, order, margin)
        if len(self.dual.free):
            gap += self._move_anchors()
        gap = max(gap, 0.0)
        self._visited, self._gaps = order, [*self._gaps[-3:], gap]
        return order[:kept], moved, (squares / max(moved, 1)) ** 0.5, gap

    def _run(self, loop: Any, order: Array, setting: float) -> Any:
        thin = self._reads, self._writes, self._state
        return self.program[loop](
            self.rows, self.table, order, self._steps, self._x[self.place], thin, setting
        )

    def _extrapolate(self) -> None:
        """Momentum from one sweep's end to the next. It follows their rate, and restarts on a loss."""
        gaps, rank = self._gaps, self.right.shape[1]
        if len(gaps) < 4:  # there is no rate to follow yet
            if len(gaps) == 3:
                self.table[:, PREVIOUS], self._last = (
                    self.table[:, ALPHA],
                    (self._x.copy(), self._state.copy()),
                )
            return
        rate = (gaps[-1] / gaps[0]) ** (2 / 3) if gaps[0] > 0 else 0.0
        momentum = min(rate, self._streak / (self._streak + 2), 0.98)
        change, turn = self._x - self._last[0], self._state - self._last[1]
        move = change - self._spread.dot(turn[:rank]) if rank else change
        loss = float((self.x - move / 2) @ (move * self._ridge))
        self._last = self._x.copy(), self._state.copy()
        self._x += momentum * change
        self._state += momentum * turn
        loss += self._run(kernels.extrapolate, self._visited, momentum)
        self._streak = 0 if loss > 0 else self._streak + 1

    def _move_anchors(self) -> float:
        """Returns the size of the move, in the objective's units."""
        free, rank = self.dual.free, self.right.shape[1]
        values = self._x[free] - self._spread[free] @ self._state[:rank]
        shift, self.anchors = values - self.anchors, values
        for x, state in ((self._x, self._state), self._last):
            x[free] += shift
            state[rank:] += shift @ self.right[free]
        return float(shift**2 @ self._ridge[free])
