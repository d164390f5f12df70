"""Passes over a stored matrix, in whatever layout and type it came, without copying it whole.

Small matrices, and products that BLAS does well, stay in NumPy and SciPy and need no compiler.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, equals, is_scalar, spread, take
from optdsl.operators import loops

_COMPILED_FROM = 200_000  # entries
_CHUNK = 2**20  # entries that are copied at a time


def row_chunks(height: int, width: int) -> Iterator[slice]:
    step = max(_CHUNK // max(width, 1), 256)
    return (slice(start, start + step) for start in range(0, height, step))


def compressed(entries: Array) -> tuple[Array, Array, Array]:
    """A sparse matrix's buffers. Unsigned indices spare compiled loops the test for a negative one."""
    return entries.data, *(part.view(f"u{part.itemsize}") for part in (entries.indices, entries.indptr))


def _is_compiled(entries: Array) -> bool:
    return entries.size >= _COMPILED_FROM and entries.dtype.char in "fdbBhHiIlLqQ?"


def product(entries: Array, x: Array, transposed: bool = False) -> Array:
    if sp.issparse(entries):
        if x.ndim > 1 or x.dtype != float or not _is_compiled(entries):
            return (entries.T if transposed else entries) @ x
        out = np.zeros(entries.shape[transposed])
        loop = loops.line_dots if (entries.format == "csr") != transposed else loops.add_lines
        loop(*compressed(entries), np.ascontiguousarray(x), out)
        return out
    matrix = entries.T if transposed else entries
    if entries.dtype.char in "dD" or entries.size < _COMPILED_FROM:
        return matrix @ x
    # NumPy would cast the whole matrix first.
    if x.ndim == 1 and x.dtype == float and _is_compiled(entries):
        out, by_rows = np.zeros(len(matrix)), _is_by_rows(matrix)
        (loops.row_dots if by_rows else loops.add_rows)(
            matrix if by_rows else matrix.T, np.ascontiguousarray(x), out
        )
        return out
    return np.concatenate([matrix[rows] @ x for rows in row_chunks(*matrix.shape)])


def _is_by_rows(dense: Array) -> bool:
    return abs(dense.strides[0]) >= abs(dense.strides[1])


def gather_columns(
    entries: Array, index: Array, scale: Array = 1.0, dtype: Any = float, out: Array = None
) -> Array:
    """diag(scale) @ entries[:, index], stored by columns. A dense result goes into `out` if that is given."""
    height, count = entries.shape[0], len(index)
    if sp.issparse(entries):
        if _is_compiled(entries):
            return _gather_sparse(entries, index, spread(scale, height), dtype)
        return scale_rows(entries[:, index].tocsc(), scale).astype(dtype, copy=False)
    out = np.empty((height, count), dtype, order="F") if out is None else out
    if not _is_compiled(entries):
        return np.multiply(
            entries[:, index], scale if is_scalar(scale) else scale[:, None], out=out, dtype=float
        )
    by_rows = _is_by_rows(entries)
    loop = loops.copy_columns if by_rows else loops.copy_rows
    loop(entries if by_rows else entries.T, index.astype(np.uintp), spread(scale, height), out.T)
    return out


def _gather_sparse(entries: Array, index: Array, scale: Array, dtype: Any) -> Array:
    buffers, width = compressed(entries), entries.shape[1]
    if entries.format == "csc":
        counts = entries.indptr[index + 1] - entries.indptr[index]
    else:
        place = np.full(width, len(index), dtype=np.uint32)
        place[index] = np.arange(len(index))
        found, row_ends = np.empty(entries.nnz + 1, buffers[2].dtype), np.empty(len(scale), buffers[2].dtype)
        counts = np.zeros(len(index), dtype=np.intp)
        loops.find_columns(*buffers[1:], place, found, row_ends, counts)
    total = int(counts.sum())
    integer = np.int32 if max(total, len(scale)) < 2**31 else np.int64
    result = sp.csc_array(
        (len(scale), len(index)), dtype=dtype
    )  # filled in place: the constructor would scan
    result.data, result.indices = np.empty(total, dtype), np.empty(total, integer)
    result.indptr = np.concatenate([[0], np.cumsum(counts)]).astype(integer)
    if entries.format == "csc":
        loops.copy_lines(*buffers, index.astype(np.uintp), scale, *compressed(result))
    else:
        data, rows, starts = compressed(result)
        loops.transpose_found(*buffers[:2], place, found, row_ends, scale, data, rows, starts.copy())
    return result


def column_squares(entries: Array, weights: Array) -> Array:
    weights = spread(weights, entries.shape[0])
    if sp.issparse(entries):
        squares = (np.square(entries.data, dtype=float), entries.indices, entries.indptr)
        return product(type(entries)(squares, shape=entries.shape), weights, transposed=True)
    total = np.zeros(entries.shape[1])
    for rows in row_chunks(*entries.shape):
        total += weights[rows] @ np.square(entries[rows], dtype=float)
    return total


def gram(entries: Array, weights: Array) -> Array:
    if sp.issparse(entries):
        scaled = scale_rows(entries.astype(float, copy=False), np.sqrt(weights))
        return (scaled.T @ scaled).toarray()
    if is_scalar(weights) and entries.dtype == float:
        return weights * (entries.T @ entries)
    total = np.zeros((entries.shape[1],) * 2)
    for rows in row_chunks(*entries.shape):
        scaled = scale_rows(entries[rows].astype(float, copy=False), np.sqrt(take(weights, rows)))
        total += scaled.T @ scaled
    return total


def scale_rows(entries: Array, scale: Array) -> Array:
    if is_scalar(scale):
        return entries if equals(scale, 1) else entries * np.float64(scale)
    if not sp.issparse(entries):
        return entries * scale[:, None]
    rows = scale[entries.indices] if entries.format == "csc" else np.repeat(scale, np.diff(entries.indptr))
    return type(entries)((entries.data * rows, entries.indices, entries.indptr), shape=entries.shape)
