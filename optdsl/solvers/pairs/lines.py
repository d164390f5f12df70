"""The rows of a symmetric matrix: read in place if it is stored, or else kept in a bounded cache."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optdsl import threads
from optdsl.arrays import Array
from optdsl.operators.radial import RadialKernel
from optdsl.solvers.pairs import kernels

_THREAD_SHARE = 2e5  # entries


def _add(lines: Array, slots: Array, amounts: Array, out: Array) -> None:
    parts = threads.shares(len(slots), len(slots) * len(out), _THREAD_SHARE)
    outs = [out, *(np.zeros(len(out)) for _ in parts[1:])]
    tasks = [(lines, slots[a:b], amounts[a:b], own) for (a, b), own in zip(parts, outs, strict=True)]
    threads.in_parallel(kernels.PROGRAM[kernels.add_lines], tasks)
    for own in outs[1:]:
        out += own


class StoredLines:
    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix.T if matrix.flags.fnc else matrix

    def write_block(self, rows: Array, scale: Array, out: Array) -> None:
        """The entries among `rows`, scaled on both sides."""
        index, parts = rows.astype(np.uintp), threads.shares(len(rows), 4 * out.size, _THREAD_SHARE)
        tasks = [(self.matrix, index[a:b], index, scale[a:b], scale, out[a:b]) for a, b in parts]
        threads.in_parallel(kernels.PROGRAM[kernels.copy_block], tasks)

    def add(self, rows: Array, amounts: Array, out: Array) -> Iterator[None]:
        """out += amounts @ matrix[rows], for distinct rows. It yields whenever it may have taken a while."""
        _add(self.matrix, rows, amounts, out)
        yield None


class CachedLines:
    """The rows that were used longest ago make way. The buffer costs nothing until it is written."""

    def __init__(self, kernel: RadialKernel, buffer: Array) -> None:
        self.kernel, self.buffer, size = kernel, buffer, kernel.shape[0]
        room = min(len(buffer) // size, size)
        self.can_shrink = room < size
        self._lines = buffer[: room * size].reshape(room, size)
        self._slot, self._row = np.full(size + 1, -1), np.full(room, size)
        self._used, self._clock = np.zeros(room, np.int64), 0

    def write_block(self, rows: Array, scale: Array, out: Array) -> None:
        block = self.kernel.among(rows).scaled(scale, scale)
        for some in block.panels(len(rows)):
            out[some] = block.lines(some)

    def add(self, rows: Array, amounts: Array, out: Array) -> Iterator[None]:
        self._clock += 1
        held = self._slot[rows] >= 0
        self._used[self._slot[rows[held]]] = self._clock
        _add(self._lines, self._slot[rows[held]], amounts[held], out)
        rows, amounts = rows[~held], amounts[~held]
        if not len(rows):
            return
        spare = np.argsort(self._used, kind="stable")[: len(rows)]
        for some in self.kernel.panels(len(rows)):
            lines, slots = self.kernel.lines(rows[some]), spare[some]
            out += amounts[some] @ lines
            kept = rows[some][: len(slots)]
            self._slot[self._row[slots]] = -1
            self._lines[slots], self._row[slots], self._used[slots] = lines[: len(slots)], kept, self._clock
            self._slot[kept] = slots
            yield None

    def among(self, rows: Array) -> CachedLines:
        """For fewer rows, in the same buffer."""
        return CachedLines(self.kernel.among(rows), self.buffer)


Lines = StoredLines | CachedLines
