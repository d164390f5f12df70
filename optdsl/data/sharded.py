"""Data that is split by rows, which no process need hold whole."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Shape
from optdsl.data.table import Table
from optdsl.errors import DataError
from optdsl.sessions import Piece


@dataclass(frozen=True, eq=False)
class Sharded:
    """Shard k holds the rows from edges[k] to edges[k + 1]. This kind is a set of files."""

    shape: Shape
    dtype: np.dtype
    edges: tuple[int, ...]
    files: Sequence[Piece] = ()
    names: tuple[str, ...] | None = None  # of a table's columns

    def column(self, name: str) -> Sharded:
        """Of a table."""
        Table(self.names or (), np.zeros((self.shape[1], 0)), self.files[0].name).column(name)  # or its error
        pieces = [piece._replace(pick=partial(_column, piece.pick, name)) for piece in self.files]
        return Sharded(self.shape[:1], self.dtype, self.edges, pieces)

    def cut(self, edges: Sequence[int]) -> list[Piece]:
        """A piece for each range of rows."""
        for piece, own, stop in zip(self.files, self.edges[1:], edges[1:], strict=False):
            if own != stop:
                cause = f"{piece.name} ends at row {own:,}, and the matching shard of other data at {stop:,}"
                raise DataError(cause, "split all the data at the same rows")
        return list(self.files)


@dataclass(frozen=True, eq=False)
class DaskRows(Sharded):
    array: Any = None

    @staticmethod
    def of(array: Any) -> DaskRows:
        if np.isnan(array.shape).any():
            raise DataError("the Dask array does not know its shape", "call its compute_chunk_sizes() first")
        edges = np.unique(np.cumsum([0, *array.chunks[0]]))
        return DaskRows(array.shape, array.dtype, tuple(edges.tolist()), array=array)

    def cut(self, edges: Sequence[int]) -> list[Piece]:
        row_bytes = self.array.nbytes // max(self.shape[0], 1)
        return [
            Piece(
                (self.array.name, a, b),
                f"rows {a:,} to {b:,}",
                (b - a) * row_bytes,
                self.array[a:b],
                _computed,
            )
            for a, b in zip(edges, edges[1:], strict=False)
        ]


def _column(pick: Any, name: str, contents: Any) -> Any:
    return pick(contents).column(name)


def _computed(block: Any) -> Any:
    is_persisted = "distributed" in sys.modules and sys.modules["distributed"].futures_of(block)
    return block.compute(scheduler=None if is_persisted else "synchronous")


def bytes_of(value: Any) -> int:
    if isinstance(value, Table):
        return sum(column.nbytes for column in value.columns)
    value = getattr(value, "entries", value)
    return value.data.nbytes + value.indices.nbytes if sp.issparse(value) else int(value.nbytes)


def joined(parts: Sequence[Any], axis: int) -> Any:
    """The shards' values as one."""
    first = parts[0]
    if isinstance(first, Table):
        columns = [np.concatenate(column) for column in zip(*(part.columns for part in parts), strict=True)]
        return replace(first, columns=columns, source="the shards", lines=None, positions=None, strays={})
    if any(map(sp.issparse, parts)):
        return (sp.hstack if axis else sp.vstack)([sp.csr_array(part) for part in parts], format="csr")
    return np.concatenate(parts, axis)
