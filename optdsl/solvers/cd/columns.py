"""Keeps the columns of the design that the working set has needed, so that each is gathered once."""

from __future__ import annotations

import numpy as np

from optdsl.analysis import Curvatures
from optdsl.analysis.hessian import hessian
from optdsl.arrays import Array
from optdsl.operators import Matrix, Operator, join

_ALWAYS_FITS = 2**22  # entries
_SHARE = 0.25  # of a large dense design that may be copied


class Columns:
    """`select` names the working set; the other methods then act on its columns, in that order."""

    def __init__(self, design: Operator) -> None:
        self.design = design
        self.height, self.width = design.shape
        self._room = max(int(_SHARE * self.width), _ALWAYS_FITS // max(self.height, 1))
        self._buffer: Array = None
        self._hessian: tuple[Curvatures | None, Array, Array] = (None, None, None)
        self._forget()

    def _forget(self) -> None:
        self.held: Matrix | None = None
        self._slot = np.full(self.width, -1)

    def select(self, index: Array) -> None:
        self.index = index
        new = index[self._slot[index] < 0]
        count = 0 if self.held is None else self.held.shape[1]
        if self.design.is_dense and count + len(new) > self._room:
            self._forget()
            if len(index) > self._room and 2 * len(index) < self.height:
                return  # their Hessian is far smaller than they are, and the design can be read in place
            new, count = index, 0
        if len(new):
            new = np.sort(new)
            self._slot[new] = np.arange(count, count + len(new))
            self.held = self._extended(new, count)
        self.slots = self._slot[index]

    def _extended(self, new: Array, count: int) -> Matrix:
        if not self.design.is_dense:
            return join([*([self.held] if self.held else []), self.design.columns(new)], axis=1)
        total = count + len(new)
        if self._buffer is None or total > self._buffer.shape[1]:
            self._buffer = None
            self._buffer = np.empty((self.height, min(max(total, self._room), self.width)), order="F")
        self.design.write_columns(new, self._buffer[:, count:total])
        return Matrix(self._buffer[:, :total])

    def _source(self) -> tuple[Operator, Array]:
        return (self.design, self.index) if self.held is None else (self.held, self.slots)

    @property
    def stored(self) -> float:
        """How many entries the working set's columns hold."""
        if self.held is not None and self.held.is_sparse:
            return float(np.diff(self.held.entries.indptr)[self.slots].sum())
        return float(self.height * len(self.index))

    def apply(self, step: Array) -> Array:
        source, places = self._source()
        full = np.zeros(source.shape[1])
        full[places] = step
        return source.apply(full)

    def adjoint(self, y: Array) -> Array:
        source, places = self._source()
        return source.adjoint(y)[places]

    def hessian(self, curvatures: Curvatures, chosen: Array, keep_sparse: bool = False) -> Array:
        """On some of the working set. Under the same curvatures, the last one is reused if it covers them."""
        source, places = self._source()
        last, place, matrix = self._hessian
        if last is curvatures and np.all((known := place[self.index[chosen]]) >= 0):
            return matrix[np.ix_(known, known)]
        matrix = hessian(source, places[chosen], curvatures, keep_sparse)
        if isinstance(matrix, np.ndarray):
            place = np.full(self.width, -1)
            place[self.index[chosen]] = np.arange(len(matrix))
            self._hessian = curvatures, place, matrix
        return matrix
