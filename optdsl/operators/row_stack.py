"""Many maps of one vector as a single matrix: a sparse part, a dense part, and maps left unformed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, equals, spread
from optdsl.operators import loops, storage
from optdsl.operators.base import Operator
from optdsl.operators.selection import Selection

_TINY = 30_000  # cells up to which a dense product is the quickest, however few are filled
_SMALL = 250_000  # cells up to which any map is written out
_PROBES = 4


class Block(NamedTuple):
    """diag(scale) @ operator, with its corner at (row, column)."""

    row: int
    column: int
    operator: Operator
    scale: Array = 1.0

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.operator.shape[0])

    @property
    def columns(self) -> slice:
        return slice(self.column, self.column + self.operator.shape[1])


class Dense(NamedTuple):
    """Entries at the crossings of some rows and columns, each a slice or ascending positions."""

    rows: Array
    columns: Array
    entries: Array


class RowStack:
    """sparse + dense + Σ unformed. `blocks` keeps every map as it was given."""

    def __init__(
        self, sparse: Array, dense: Dense | None, unformed: Sequence[Block] = (), blocks: Sequence[Block] = ()
    ) -> None:
        self.sparse, self.dense, self.unformed, self.blocks = sparse, dense, unformed, blocks
        self.shape: tuple[int, int] = sparse.shape
        self._has_sparse, self._buffers = bool(len(sparse.data)), storage.compressed(sparse)
        self._is_whole = dense is not None and dense.entries.shape == self.shape and not self._has_sparse

    @staticmethod
    def of(blocks: Sequence[Block], shape: tuple[int, int]) -> RowStack:
        triples, dense, unformed = [], [], []
        for block in blocks:
            operator, scale = block.operator, block.scale
            is_small = operator.shape[0] * operator.shape[1] <= _SMALL
            if isinstance(operator, Selection):
                rows = np.arange(operator.shape[0])
                values = spread(operator.scale * scale, len(rows))
                triples.append((values, rows + block.row, operator.positions + block.column))
            elif not (operator.explicit or is_small) or ((matrix := operator.matrix()).rank and not is_small):
                unformed.append(block)
            elif matrix.is_plain_sparse:
                triples.append(_triples(block, matrix.entries))
            else:
                dense.append((block, matrix.to_dense()))
        if shape[0] * shape[1] <= _TINY:
            entries = np.zeros(shape)
            for values, rows, columns in triples:
                np.add.at(entries, (rows, columns), values)
            for block, values in dense:
                entries[block.rows, block.columns] += _scaled(values, block.scale)
            return RowStack(_empty(shape), Dense(slice(None), slice(None), entries), unformed, blocks)
        # Small dense blocks would widen the dense part by more than they fill.
        dense.sort(key=lambda pair: -pair[1].size)
        count = len(dense)
        while count > 1 and _fill([block for block, _ in dense[:count]], shape) < 0.4:
            count -= 1
        triples += [_triples(block, values) for block, values in dense[count:]]
        sparse = _empty(shape)
        if triples:
            values, rows, columns = map(np.concatenate, zip(*triples, strict=True))
            sparse = sp.csr_array((values.astype(float), (rows, columns)), shape=shape)
            sparse.eliminate_zeros()
        return RowStack(sparse, _joined(dense[:count], shape), unformed, blocks)

    @cached_property
    def T(self) -> RowStack:
        """Of the formed parts."""
        dense = self.dense and Dense(self.dense.columns, self.dense.rows, self.dense.entries.T)
        return RowStack(self.sparse.T.tocsr() if self._has_sparse else _empty(self.shape[::-1]), dense)

    def _formed_product(self, x: Array) -> Array:
        if self._is_whole:
            return self.dense.entries @ x  # type: ignore[union-attr]
        product = np.empty(self.shape[0]) if self._has_sparse else np.zeros(self.shape[0])
        if self._has_sparse:
            loops.line_dots(*self._buffers, np.ascontiguousarray(x), product)
        if self.dense:
            product[self.dense.rows] += self.dense.entries @ x[self.dense.columns]
        return product

    def apply(self, x: Array) -> Array:
        product = self._formed_product(x)
        for block in self.unformed:
            product[block.rows] += block.scale * block.operator.apply(x[block.columns])
        return product

    def adjoint(self, y: Array) -> Array:
        product = self.T._formed_product(y)
        for block in self.unformed:
            product[block.columns] += block.operator.adjoint(block.scale * y[block.rows])
        return product

    @cached_property
    def squared(self) -> RowStack:
        """The formed parts, with each entry squared."""
        sparse = sp.csr_array(
            (self.sparse.data**2, self.sparse.indices, self.sparse.indptr), shape=self.shape
        )
        return RowStack(sparse, self.dense and self.dense._replace(entries=self.dense.entries**2))

    def counts(self) -> tuple[Array, Array]:
        """The formed parts' nonzeros in each row and in each column."""
        rows, columns = np.diff(self.sparse.indptr), np.bincount(self.sparse.indices, minlength=self.shape[1])
        if self.dense:
            is_filled = self.dense.entries != 0
            is_full = is_filled.all()
            rows[self.dense.rows] += is_filled.shape[1] if is_full else is_filled.sum(axis=1)
            columns[self.dense.columns] += is_filled.shape[0] if is_full else is_filled.sum(axis=0)
        return rows, columns

    def row_squares(self, weights: Array) -> Array:
        """The diagonal of A diag(weights) Aᵀ; estimated where a map is unformed."""
        squares = self.squared.apply(weights)
        random = np.random.default_rng(0) if self.unformed else None
        for block in self.unformed:
            root = np.sqrt(weights[block.columns])
            for probe in random.standard_normal((_PROBES, len(root))):  # type: ignore[union-attr]
                squares[block.rows] += (block.scale * block.operator.apply(root * probe)) ** 2 / _PROBES
        return squares

    def column_squares(self, weights: Array) -> Array:
        """The diagonal of Aᵀ diag(weights) A."""
        squares = self.squared.adjoint(weights)
        for block in self.unformed:
            squares[block.columns] += block.operator.column_squares(weights[block.rows] * block.scale**2)
        return squares

    def gram(self, weights: Array) -> Array:
        """Aᵀ diag(weights) A of the formed parts, as a dense array."""
        size, dense = self.shape[1], self.dense
        if dense and self._is_whole:
            return storage.gram(dense.entries, weights)
        gram = np.zeros((size, size))
        if self._has_sparse:
            weighted = self.T.sparse.copy()
            weighted.data *= weights[weighted.indices]
            (weighted @ self.sparse).toarray(out=gram)
        if dense:
            columns = dense.columns
            corner = (columns, columns) if isinstance(columns, slice) else np.ix_(columns, columns)
            gram[corner] += storage.gram(dense.entries, weights[dense.rows])
            if self._has_sparse and self._beside_dense.nnz:
                crossed = self._beside_dense.multiply(weights[dense.rows]) @ dense.entries
                gram[:, columns] += crossed
                gram[columns] += crossed.T
        return gram

    def outer_gram(self, weights: Array) -> Array:
        """A diag(weights) Aᵀ of the formed parts, dense, from only the columns that have weight."""
        used = np.flatnonzero(weights)
        columns = self._by_columns[used]
        if sp.issparse(columns):
            return storage.gram(columns, weights[used])
        columns *= np.sqrt(weights[used])[:, None]
        return columns.T @ columns

    @cached_property
    def _by_columns(self) -> Array:
        if not self.dense or 4 * self.cost < self.shape[0] * self.shape[1]:
            return self.T.as_sparse
        return self.T.as_dense()

    def as_dense(self) -> Array:
        """The formed parts, in a new array."""
        entries = self.sparse.toarray() if self._has_sparse else np.zeros(self.shape)
        if self.dense:
            entries[_crossings(self.dense, self.shape)] += self.dense.entries
        return entries

    @cached_property
    def _beside_dense(self) -> Array:
        assert self.dense
        return sp.csr_array(self.sparse[self.dense.rows].T)

    @cached_property
    def as_sparse(self) -> Array:
        """The formed parts, by rows."""
        if not self.dense:
            return self.sparse
        rows, columns = np.nonzero(self.dense.entries)
        places = (
            np.arange(self.shape[0])[self.dense.rows][rows],
            np.arange(self.shape[1])[self.dense.columns][columns],
        )
        return self.sparse + sp.csr_array((self.dense.entries[rows, columns], places), shape=self.shape)

    @property
    def cost(self) -> float:
        formed = self.sparse.nnz + (self.dense.entries.size if self.dense else 0)
        return formed + sum(block.operator.cost for block in self.unformed)

    def extended(self, values: Array, rows: Array, columns: Array, count: int, extra: int) -> RowStack:
        """These rows over `count` more, given as triples over [x; A x; a], for `extra` new unknowns a."""
        height, width = self.shape
        shape = (height + count, width + extra)
        if not self._has_sparse and self.dense and shape[0] * (height + shape[1]) <= _SMALL:
            entries, mixing = np.zeros(shape), np.zeros((count, height + shape[1]))
            entries[:height, :width][_crossings(self.dense, self.shape)] = self.dense.entries
            mixing[rows, columns] = values
            entries[height:] = mixing[:, width : width + height] @ entries[:height]
            entries[height:] += np.hstack([mixing[:, :width], mixing[:, width + height :]])
            return RowStack(_empty(shape), Dense(slice(None), slice(None), entries))
        mixing = sp.csr_array((values, (rows, columns)), shape=(count, height + shape[1]))
        of_rows = mixing[:, width : width + height]
        below = sp.hstack([mixing[:, :width] + of_rows @ self.sparse, mixing[:, width + height :]])
        above = sp.csr_array(
            (self.sparse.data, self.sparse.indices, self.sparse.indptr), shape=(height, shape[1])
        )
        dense = self.dense
        if dense:
            rows, columns = np.arange(height)[dense.rows], np.arange(width)[dense.columns]
            reading = of_rows[:, rows]
            touched = np.flatnonzero(np.diff(reading.indptr))
            entries = (
                np.vstack([dense.entries, reading[touched] @ dense.entries])
                if len(touched)
                else dense.entries
            )
            dense = Dense(np.r_[rows, height + touched], columns, entries)
        return RowStack(sp.vstack([above, below], format="csr"), dense)


@lru_cache(maxsize=16)
def _empty(shape: tuple[int, ...]) -> Array:
    """Shared, since SciPy takes longer to make one than a small model takes for a step."""
    return sp.csr_array(shape)


def _crossings(dense: Dense, shape: tuple[int, int]) -> tuple[Array, ...]:
    if isinstance(dense.rows, slice) and isinstance(dense.columns, slice):
        return dense.rows, dense.columns
    return np.ix_(np.arange(shape[0])[dense.rows], np.arange(shape[1])[dense.columns])


def _scaled(entries: Array, scale: Array) -> Array:
    return entries if equals(scale, 1) else np.reshape(scale, (-1, 1)) * entries


def _triples(block: Block, entries: Array) -> tuple[Array, Array, Array]:
    listed = sp.coo_array(entries)
    values = listed.data * spread(block.scale, entries.shape[0])[listed.row]
    return values, listed.row.astype(np.intp) + block.row, listed.col.astype(np.intp) + block.column


def _covered(blocks: Sequence[Block], shape: tuple[int, int]) -> tuple[Array, Array]:
    rows, columns = np.zeros(shape[0], dtype=bool), np.zeros(shape[1], dtype=bool)
    for block in blocks:
        rows[block.rows] = columns[block.columns] = True
    return np.flatnonzero(rows), np.flatnonzero(columns)


def _fill(blocks: Sequence[Block], shape: tuple[int, int]) -> float:
    rows, columns = _covered(blocks, shape)
    return sum(np.prod(block.operator.shape) for block in blocks) / max(len(rows) * len(columns), 1)


def _joined(parts: list[tuple[Block, Array]], shape: tuple[int, int]) -> Dense | None:
    if len(parts) <= 1:
        return next((Dense(b.rows, b.columns, _scaled(values, b.scale)) for b, values in parts), None)
    rows, columns = _covered([block for block, _ in parts], shape)
    entries = np.zeros((len(rows), len(columns)))
    for block, values in parts:
        top, left = np.searchsorted(rows, block.row), np.searchsorted(columns, block.column)
        entries[top : top + values.shape[0], left : left + values.shape[1]] += _scaled(values, block.scale)
    return Dense(rows, columns, entries)
