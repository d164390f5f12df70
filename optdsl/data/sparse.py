"""Sparse input as a checked, canonical CSR or CSC array."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import readable
from optdsl.errors import DataError


def as_compressed(source: Any) -> Any:
    """`source` with sorted indices and no duplicates, sharing its buffers if it has both already."""
    if source.ndim == 1:
        return as_compressed(source.reshape((1, -1))).toarray()[0]
    if source.ndim != 2:
        raise DataError(f"a sparse array has two axes, not {source.ndim}", "reshape it to a matrix")
    if source.format not in ("csr", "csc"):
        source = _to_csr(source)
    by_rows = source.format == "csr"
    data, indices, indptr = _checked_buffers(source, *(source.shape if by_rows else source.shape[::-1]))
    # The buffers are set on an empty array, since the constructor may copy them to narrow the indices.
    matrix = (sp.csr_array if by_rows else sp.csc_array)(source.shape, dtype=data.dtype)
    matrix.data, matrix.indices, matrix.indptr = data, indices, indptr
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _malformed(fault: object) -> DataError:
    return DataError(f"the sparse matrix is malformed: {fault}", "build it again from its rows and columns")


def _to_csr(source: Any) -> Any:
    """SciPy converts in compiled code that trusts the indices, so they are checked first."""
    try:
        if source.format == "bsr":
            source = source.copy()
            source.check_format(full_check=True)
        entries = source.tocoo()
        return sp.coo_array((entries.data, entries.coords), shape=source.shape).tocsr()
    except ValueError as error:
        raise _malformed(error) from None


def _checked_buffers(source: Any, major: int, minor: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    data, indices, indptr = map(np.asarray, (source.data, source.indices, source.indptr))
    if data.dtype.kind not in "biufc" or indices.dtype.kind not in "iu" or indptr.dtype.kind not in "iu":
        raise _malformed("its data must be numbers, and its indices and indptr integers")
    if indptr.shape != (major + 1,) or indptr[0] != 0 or (indptr[1:] < indptr[:-1]).any():
        raise _malformed(f"indptr must be {major + 1} offsets that start at 0 and never fall")
    count = int(indptr[-1])
    if data.ndim != 1 or indices.ndim != 1 or count > min(data.size, indices.size):
        raise _malformed(f"indptr counts {count} entries, more than its data and indices hold")
    index_type = np.int32 if indices.dtype == indptr.dtype == np.int32 else np.int64
    indices = np.ascontiguousarray(indices[:count], index_type)
    # Seen as unsigned, a negative index is huge, so one pass checks both ends.
    if count and int(indices.view(f"u{indices.itemsize}").max()) >= min(minor, np.iinfo(index_type).max + 1):
        raise _malformed(f"an index lies outside 0 to {minor - 1}")
    data = np.ascontiguousarray(data[:count], readable(data.dtype))
    return data, indices, np.ascontiguousarray(indptr, index_type)
