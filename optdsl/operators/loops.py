"""Compiled passes over dense and compressed storage. A line is a CSR row or a CSC column."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array
from optdsl.codegen import kernel, prefetch, vector_kernel

_TILE = 32  # rows transposed together, so that whole cache lines are written


@kernel
def sparse_dot(lines: Array, i: int, x: Array) -> float:
    """One line times x, in the precision of x.

    Two plain sums: vector gathers are slower than single loads, and one sum waits on itself.
    """
    data, indices, starts = lines
    even = odd = x.dtype.type(0)
    p, last, one = np.uint64(starts[i]), np.uint64(starts[i + 1]), np.uint64(1)
    while p + one < last:
        even += data[p] * x[indices[p]]
        odd += data[p + one] * x[indices[p + one]]
        p += one + one
    return even + odd + (data[p] * x[indices[p]] if p < last else 0)


@kernel
def line_dots(data: Array, indices: Array, starts: Array, x: Array, out: Array) -> None:
    for i in range(len(out)):
        total = 0.0
        for p in range(starts[i], starts[i + 1]):
            total += data[p] * x[indices[p]]
        out[i] = total


@kernel
def add_lines(data: Array, indices: Array, starts: Array, x: Array, out: Array) -> None:
    for i in range(len(x)):
        amount = x[i]
        if amount != 0:
            for p in range(starts[i], starts[i + 1]):
                out[indices[p]] += amount * data[p]


@vector_kernel
def row_dots(matrix: Array, x: Array, out: Array) -> None:
    for i in range(len(out)):
        total = x.dtype.type(0)
        for j in range(len(x)):
            total += x.dtype.type(matrix[i, j]) * x[j]
        out[i] = total


@vector_kernel
def add_rows(matrix: Array, x: Array, out: Array) -> None:
    for i in range(len(x)):
        amount = x[i]
        if amount != 0:
            for j in range(len(out)):
                out[j] += amount * x.dtype.type(matrix[i, j])


@vector_kernel
def row_squares(matrix: Array, weights: Array, out: Array) -> None:
    for i in range(len(out)):
        total = 0.0
        for j in range(len(weights)):
            total += weights[j] * np.float64(matrix[i, j]) ** 2
        out[i] = total


@vector_kernel
def add_squared_rows(matrix: Array, weights: Array, out: Array) -> None:
    for i in range(len(weights)):
        weight = weights[i]
        for j in range(len(out)):
            out[j] += weight * np.float64(matrix[i, j]) ** 2


@kernel
def add_outer_products(data: Array, indices: Array, starts: Array, weights: Array, out: Array) -> None:
    """The lower triangle of Σ weights[i] * line_i line_iᵀ, for lines with ascending indices."""
    for i in range(len(weights)):
        first = np.uint64(starts[i])
        for p in range(first, np.uint64(starts[i + 1]) if weights[i] else first):
            amount, row = weights[i] * data[p], indices[p]
            for q in range(first, p + np.uint64(1)):
                out[row, indices[q]] += amount * data[q]


@kernel
def copy_rows(matrix: Array, index: Array, scale: Array, out: Array) -> None:
    for k in range(len(index)):
        source = index[k]
        for i in range(len(scale)):
            out[k, i] = scale[i] * matrix[source, i]


@kernel
def copy_columns(matrix: Array, index: Array, scale: Array, out: Array, start: int, stop: int) -> None:
    stride = matrix.strides[0] // matrix.itemsize
    for first in range(start, stop, _TILE):
        last = min(first + _TILE, stop)
        for k in range(len(index)):
            source, soon = index[k], min(k + 8, len(index) - 1)
            # Each cache line is asked for once: here if it starts a line, or if the next is far away.
            if k % 8 == 0 or index[soon] > source + np.uint64(16):
                for i in range(first, last):
                    prefetch(matrix, i * stride + np.int64(index[soon]))
            for i in range(np.uint64(first), np.uint64(last)):
                out[k, i] = scale[i] * matrix[i, source]


@kernel
def copy_lines(
    data: Array,
    indices: Array,
    starts: Array,
    index: Array,
    scale: Array,
    new: Array,
    rows: Array,
    places: Array,
) -> None:
    for k in range(len(index)):
        first = starts[index[k]]
        for p in range(places[k + 1] - places[k]):
            row = indices[first + p]
            new[places[k] + p], rows[places[k] + p] = scale[row] * data[first + p], row


@kernel
def find_columns(indices: Array, wanted: Array, first: int, last: int, found: Array) -> int:
    """List the CSR entries in a wanted column. There is no branch, since it would be mispredicted."""
    total = np.uint64(0)
    for p in range(np.uint64(first), np.uint64(last)):
        found[total] = p
        total += np.uint64(wanted[indices[p]])
    return int(total)


@kernel
def count_found(indices: Array, place: Array, found: Array, counts: Array) -> None:
    for p in found:
        counts[place[indices[p]]] += 1


@kernel
def transpose_found(source: Array, place: Array, found: Array, row: int, scale: Array, target: Array) -> None:
    """`row` is that of the first entry. The target's last array holds where each column goes on."""
    data, indices, starts = source
    new, rows, cursors = target
    for p in found:
        while p >= starts[row + 1]:
            row += 1
        k = place[indices[p]]
        q = cursors[k]
        new[q], rows[q] = scale[row] * data[p], row
        cursors[k] += 1
