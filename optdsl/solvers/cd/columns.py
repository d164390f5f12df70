"""Keeps the columns of the design that the working set has needed, so that each is gathered once."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl import memory
from optdsl.analysis import Curvatures
from optdsl.analysis.hessian import hessian
from optdsl.arrays import Array
from optdsl.operators import Matrix, Operator, join
from optdsl.operators.storage import csc_of

_ALWAYS_FITS = 2**21  # entries
_SHARE = 0.28  # of a large dense design that may be copied


class Columns:
    """`select` names the working set; the other methods then act on its columns, in that order.

    They are the columns of `source` at `slots`. This base class reads the design in place.
    """

    def __init__(self, design: Operator) -> None:
        self.design = self.source = design
        self.height, self.width = design.shape
        self._hessian: tuple[Curvatures | None, Array, Array] = (None, None, None)

    def select(self, index: Array) -> None:
        self.index = self.slots = index

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.source, Matrix) and self.source.is_sparse

    @property
    def has_factor(self) -> bool:
        """False where the columns are too many to copy, and only their Hessian can be had."""
        return True

    @property
    def stored(self) -> float:
        """How many entries the working set's columns hold."""
        if isinstance(self.source, Matrix) and self.source.is_sparse:
            return float(np.diff(self.source.entries.indptr)[self.slots].sum())
        return float(self.height * len(self.index))

    def factor(self, count: int, scale: Array, dtype: Any) -> Matrix:
        """The first `count` columns with their rows scaled. It may overwrite the factor before it."""
        return self.source.matrix().columns(self.slots[:count], scale, dtype)

    def apply(self, step: Array) -> Array:
        full = np.zeros(self.source.shape[1])
        full[self.slots] = step
        return self.source.apply(full)

    def adjoint(self, y: Array) -> Array:
        return self.source.adjoint(y)[self.slots]

    def hessian(self, curvatures: Curvatures, chosen: Array, keep_sparse: bool = False) -> Array:
        """On some of the working set. Under the same curvatures, the last one is reused if it covers them."""
        last, place, matrix = self._hessian
        if last is curvatures and np.all((known := place[self.index[chosen]]) >= 0):
            return matrix[np.ix_(known, known)]
        matrix = hessian(self.source, self.slots[chosen], curvatures, keep_sparse)
        if isinstance(matrix, np.ndarray):
            place = np.full(self.width, -1)
            place[self.index[chosen]] = np.arange(len(matrix))
            self._hessian = curvatures, place, matrix
        return matrix


class Gathered(Columns):
    """Copies each column once, when it is first needed. Buffers cost nothing until they are written."""

    def __init__(self, design: Operator) -> None:
        super().__init__(design)
        self._entries, self._slot = np.empty(0, np.intp), np.full(self.width, -1)

    def select(self, index: Array) -> None:
        new = np.sort(index[self._slot[index] < 0])
        self.source = self._with(new)
        self._slot[new] = len(self._entries) + np.arange(len(new))
        self._entries, self.index, self.slots = np.concatenate([self._entries, new]), index, self._slot[index]

    def _with(self, new: Array) -> Operator:
        """The columns held so far, followed by those at `new`."""
        raise NotImplementedError


class GatheredSparse(Gathered):
    _buffers: tuple[Array, Array] = (np.empty(0), np.empty(0, np.int32))

    def _with(self, new: Array) -> Operator:
        if not len(new):
            return self.source
        added = self.design.columns(new)
        added = Matrix(sp.csc_array(added.entries), added.left, added.right) if not added.is_sparse else added
        if not len(self._entries):
            return added
        held = self.source.matrix()
        old, fresh = held.entries, added.entries.tocsc()
        if held.rank or added.rank or not held.is_sparse or old.nnz + fresh.nnz >= 2**31:
            return join([held, added], axis=1)
        total = old.nnz + fresh.nnz
        if total > len(self._buffers[0]):
            block = memory.scratch(12 * (room := 2 * total))
            self._buffers = block[: 8 * room].view(float), block[8 * room :].view(np.int32)
            self._buffers[0][: old.nnz], self._buffers[1][: old.nnz] = old.data, old.indices
        data, rows = (buffer[:total] for buffer in self._buffers)
        data[old.nnz :], rows[old.nnz :] = fresh.data, fresh.indices
        starts = np.concatenate([old.indptr, old.nnz + fresh.indptr[1:]], dtype=np.int32, casting="unsafe")
        return Matrix(csc_of(self.height, data, rows, starts))


class GatheredDense(Gathered):
    def __init__(self, design: Operator, may_read_in_place: bool = True) -> None:
        super().__init__(design)
        self._may_read_in_place = may_read_in_place
        self._room = max(int(_SHARE * self.width), _ALWAYS_FITS // max(self.height, 1))
        self._buffer, self._scratch = np.empty((self.height, 0), order="F"), np.empty(0, np.uint8)

    @property
    def has_factor(self) -> bool:
        return not (self._may_read_in_place and self._room < len(self.index) < self.height / 2)

    def select(self, index: Array) -> None:
        self.index = self.slots = index
        self.source = self.design
        if self.has_factor:
            self._make_room()
            super().select(index)

    def _make_room(self) -> None:
        """Evict unused columns once the store would outgrow its share."""
        index, entries = self.index, self._entries
        if len(index) > self._buffer.shape[1]:
            self._slot[entries], self._entries = -1, entries[:0]
            self._buffer = np.empty(
                (self.height, min(max(5 * len(index) // 4, self._room), self.width)), order="F"
            )
            return
        count = max(self._room, len(index)) - np.count_nonzero(self._slot[index] < 0)
        if count < len(entries):
            used = np.isin(entries, index)
            for hole, mover in zip(
                np.flatnonzero(~used[:count]), count + np.flatnonzero(used[count:]), strict=False
            ):
                self._buffer[:, hole], entries[[hole, mover]] = self._buffer[:, mover], entries[[mover, hole]]
            self._slot[entries[count:]], self._entries = -1, entries[:count]
            self._slot[self._entries] = np.arange(count)

    def _with(self, new: Array) -> Operator:
        count = len(self._entries)
        self.design.write_columns(new, self._buffer[:, count : count + len(new)])
        return Matrix(self._buffer[:, : count + len(new)])

    def factor(self, count: int, scale: Array, dtype: Any) -> Matrix:
        column = self.height * np.dtype(dtype).itemsize
        if self._scratch.size < count * column:
            self._scratch = np.empty(min(self._buffer.shape[1], 2 * count) * column, np.uint8)
        out = self._scratch[: count * column].view(dtype).reshape((self.height, count), order="F")
        return self.source.matrix().columns(self.slots[:count], scale, dtype, out)


def columns_of(design: Operator) -> Columns:
    if design.is_dense:
        return GatheredDense(design)
    by_columns = isinstance(design, Matrix) and design.is_sparse and design.entries.format == "csc"
    return Columns(design) if by_columns else GatheredSparse(design)
