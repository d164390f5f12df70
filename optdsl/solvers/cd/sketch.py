"""A dense design rounded to 16-bit integers, and stored by columns.

Sweeps and gradients on a large matrix wait for memory, so a quarter of the bytes is nearly a quarter of the
time, and no column has to be gathered. The sketch only proposes steps: every verdict rests on the design.
"""

from __future__ import annotations

import numpy as np

from optdsl import memory, threads
from optdsl.arrays import Array
from optdsl.codegen import prefetch, vector_kernel
from optdsl.operators import Matrix, Operator, storage
from optdsl.operators.combinations import SideBySide

_TOP = 32767
_PANEL = 2**18  # entries of a general operator that are written out at a time
_TILE = 8  # words of four rows each that are transposed together: one cache line
_HEADROOM = 3  # over a column's largest sampled entry


@vector_kernel
def rounded(value: float) -> Array:
    return np.int32(value + 32768.5) - 32768


@vector_kernel
def round_lines(lines: Array, out: Array, units: Array) -> None:
    for k in range(len(lines)):
        total = 0.0
        for i in range(lines.shape[1]):
            square = np.float64(lines[k, i]) ** 2
            total += (square * square) ** 2
        units[k] = total**0.125 / _TOP  # the 8-norm is near the maximum, and unlike it vectorises
        factor = 1 / units[k] if total else 0.0
        for i in range(lines.shape[1]):
            out[k, i] = rounded(factor * lines[k, i])


@vector_kernel
def round_across(matrix: Array, factors: Array, words: Array, first: int, tile: Array, over: Array) -> None:
    """Rounds along rows, packing four to a word so that a quarter as many items are transposed.

    It takes the columns from `first` on. `over` becomes nonzero for one that does not fit.
    """
    width, last, shift = len(words), len(matrix) // 4, np.uint64(first)
    for start in range(0, last, _TILE):
        count = min(_TILE, last - start)
        for t in range(count):
            top, packed = np.uint64(4 * (start + t)), tile[t]
            for j in range(np.uint64(width)):
                word, spill = np.int64(0), np.int64(0)
                for r in range(4):
                    value = factors[j] * matrix[top + np.uint64(r), shift + j]
                    spill |= abs(value) > _TOP
                    word |= (np.int64(rounded(value if abs(value) <= _TOP else 0.0)) & 0xFFFF) << (16 * r)
                packed[j] = word
                over[j] |= np.uint8(spill)
        for j in range(width):
            prefetch(words, min(j + 16, width - 1) * words.shape[1] + start + count - 1)
            for t in range(count):
                words[j, np.uint64(start + t)] = tile[t, j]


def _fill(design: Operator, lines: Array, units: Array) -> None:
    """lines[j] becomes column j, padded to whole words."""
    height, width = design.shape
    if isinstance(design, SideBySide):
        for part, a, b in zip(design.parts, design.edges, design.edges[1:], strict=False):
            _fill(part, lines[a:b], units[a:b])
        return
    left = np.arange(width)
    if (
        isinstance(design, Matrix)
        and not design.is_sparse
        and not design.rank
        and design.entries.dtype.char in "fd"
    ):
        if not storage.is_by_rows(entries := design.entries):
            tasks = [(entries.T[a:b], lines[a:b], units[a:b]) for a, b in threads.shares(width)]
            threads.in_parallel(round_lines, tasks)
            return
        rest = height % 4
        sample = np.concatenate([entries[:: max(height // 48, 1)], entries[height - rest :]], dtype=float)
        units[:] = _HEADROOM * np.maximum(sample.max(axis=0), -sample.min(axis=0)) / _TOP + 1e-300
        over, words = np.zeros(width, np.uint8), lines.view(np.int64)
        tasks = [
            (entries, 1 / units[a:b], words[a:b], a, np.empty((_TILE, b - a), np.int64), over[a:b])
            for a, b in threads.shares(width)
        ]
        threads.in_parallel(round_across, tasks)
        lines[:, height - rest : height] = np.rint(entries[height - rest :] / units).T
        left = np.flatnonzero(over)
    for start in range(0, len(left), step := max(_PANEL // height, 32)):
        index = left[start : start + step]
        panel, scales = np.zeros((len(index), lines.shape[1]), np.int16), np.empty(len(index))
        round_lines(np.ascontiguousarray(design.columns(index).to_dense().T), panel, scales)
        lines[index], units[index] = panel, scales


class Sketch(Operator):
    """Column j is units[j] * lines[j, :height]."""

    def __init__(self, lines: Array, units: Array, height: int) -> None:
        self.lines, self.units, self.shape = lines, units, (height, len(lines))

    @staticmethod
    def of(design: Operator) -> Sketch | None:
        """None if the design's entries are beyond single precision."""
        height, width = design.shape
        padded = -(-height // 4) * 4
        lines, units = (
            memory.scratch(2 * width * padded).view(np.int16).reshape(width, padded),
            np.empty(width),
        )
        _fill(design, lines, units)
        in_range = (units < 1e-299) | (units > 1e-20) & (units < 1e10)
        return Sketch(lines, units, height) if in_range.all() and units.max() > 1e-20 else None

    def apply(self, x: Array) -> Array:
        return _in_single_precision(self.lines.T, self.units * x)[: self.shape[0]]

    def adjoint(self, y: Array) -> Array:
        return self.units * _in_single_precision(self.lines, y)

    def columns(self, index: Array) -> Matrix:
        block = storage.gather_columns(self.lines[:, : self.shape[0]].T, index)
        block *= self.units[index]
        return Matrix(block)

    def rows(self, index: Array | slice) -> Operator:
        lines = self.lines[:, : self.shape[0]][:, index]
        return Sketch(lines, self.units, lines.shape[1])

    @property
    def cost(self) -> float:
        return self.lines.size

    def __str__(self) -> str:
        return "16-bit sketch"


def _in_single_precision(matrix: Array, vector: Array) -> Array:
    size = np.abs(vector).max() or 1.0
    return size * storage.dense_product(matrix, (vector / size).astype(np.float32)).astype(float)
