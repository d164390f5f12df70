"""Compiled passes over dense and compressed storage. A line is a CSR row or a CSC column."""

from __future__ import annotations

from optdsl.arrays import Array
from optdsl.codegen import kernel, vector_kernel

_TILE = 32  # rows transposed together, so that whole cache lines are written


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
        total = 0.0
        for j in range(len(x)):
            total += matrix[i, j] * x[j]
        out[i] = total


@vector_kernel
def add_rows(matrix: Array, x: Array, out: Array) -> None:
    for i in range(len(x)):
        amount = x[i]
        if amount != 0:
            for j in range(len(out)):
                out[j] += amount * matrix[i, j]


@kernel
def copy_rows(matrix: Array, index: Array, scale: Array, out: Array) -> None:
    for k in range(len(index)):
        source = index[k]
        for i in range(len(scale)):
            out[k, i] = scale[i] * matrix[source, i]


@kernel
def copy_columns(matrix: Array, index: Array, scale: Array, out: Array) -> None:
    for first in range(0, len(scale), _TILE):
        for k in range(len(index)):
            source = index[k]
            for i in range(first, min(first + _TILE, len(scale))):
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
def find_columns(
    indices: Array, starts: Array, place: Array, found: Array, row_ends: Array, counts: Array
) -> None:
    """List the CSR entries whose column has a place. There is no branch, since it would be mispredicted."""
    total, absent = 0, len(counts)
    for i in range(len(row_ends)):
        for p in range(starts[i], starts[i + 1]):
            found[total] = p
            total += place[indices[p]] != absent
        row_ends[i] = total
    for q in range(total):
        counts[place[indices[found[q]]]] += 1


@kernel
def transpose_found(
    data: Array,
    indices: Array,
    place: Array,
    found: Array,
    row_ends: Array,
    scale: Array,
    new: Array,
    rows: Array,
    cursors: Array,
) -> None:
    for i in range(len(row_ends)):
        for q in range(row_ends[i - 1] if i else row_ends[0] - row_ends[0], row_ends[i]):
            k = place[indices[found[q]]]
            new[cursors[k]], rows[cursors[k]] = scale[i] * data[found[q]], i
            cursors[k] += 1
