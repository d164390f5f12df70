"""Named columns of numbers or text, whose bad cells are faults only once they are used."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np

from optdsl.errors import DataError, did_you_mean

_NAMES_SHOWN = 12


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length. A missing cell is NaN among numbers and "" among text."""

    names: tuple[str, ...]
    # One 1-D array a column, or one numeric 2-D array whose rows are the columns.
    columns: Sequence[np.ndarray] | np.ndarray = field(repr=False)
    source: str = "the table"
    # The file's line for each row; None for a table that came from no text file.
    lines: np.ndarray | None = field(default=None, repr=False)
    # Each row's position before any `rows`; None while nothing has been picked.
    positions: np.ndarray | None = field(default=None, repr=False)
    # For a column of numbers that one cell turned into text: that cell's position, and the remedy.
    strays: dict[str, tuple[int, str]] = field(default_factory=dict, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.columns[0]) if self.names else 0, len(self.names)

    def column(self, name: str) -> np.ndarray:
        """The column's numbers, booleans or text."""
        index = self._find(name)
        self._require_filled(index)
        return self.columns[index]

    def drop(self, *names: str) -> Table:
        dropped = {self._find(name) for name in names}
        return self._take([index for index in range(len(self.names)) if index not in dropped])

    def select(self, names: Iterable[str]) -> Table:
        return self._take([self._find(name) for name in names])

    def rows(self, index: slice | Sequence[int] | np.ndarray) -> Table:
        """The rows that a slice, an array of positions or a mask picks."""
        picked: Any = index if isinstance(index, slice) else np.atleast_1d(index)
        if not isinstance(picked, slice) and picked.size == 0:
            picked = slice(0)
        try:
            positions = self._positions()[picked]
        except IndexError as error:
            raise DataError(f"cannot pick these rows of {self.source}: {error}") from None
        if positions.ndim != 1:
            raise DataError(f"the rows of {self.source} are picked by a vector, not by a matrix")
        if isinstance(self.columns, np.ndarray):
            return replace(self, columns=self.columns[:, picked], positions=positions)
        return replace(self, columns=[column[picked] for column in self.columns], positions=positions)

    def matrix(self) -> np.ndarray:
        """All cells as floats (complex where a column is), with no copy if they are held that way."""
        if isinstance(self.columns, np.ndarray):
            cells = self.columns if self.columns.dtype.kind in "fc" else self.columns.astype(float)
        else:
            is_complex = any(column.dtype.kind == "c" for column in self.columns)
            cells = np.empty(self.shape[::-1], complex if is_complex else float)
            for index, column in enumerate(self.columns):
                cells[index] = self._numbers_in_text(index) if column.dtype.kind == "U" else column
        if cells.size and np.isnan(cells.min()):
            self._require_filled(int(np.isnan(cells).any(axis=1).argmax()))
        return cells.T

    def place(self, row: int, name: str) -> str:
        """A cell's place, in the words of a message."""
        position = int(self._positions()[row])
        if self.lines is None:
            return f"{self.source}, row {position} (counting from 0), column {name!r}"
        return f"{self.source}, row {position + 1} (line {self.lines[position]}), column {name!r}"

    def _positions(self) -> np.ndarray:
        return np.arange(self.shape[0]) if self.positions is None else self.positions

    def _take(self, indices: list[int]) -> Table:
        if not indices:
            raise DataError(f"no column of {self.source} is left", "keep at least one column")
        names = tuple(self.names[index] for index in indices)
        if isinstance(self.columns, np.ndarray) and (np.diff(indices) == 1).all():
            return replace(self, names=names, columns=self.columns[indices[0] : indices[-1] + 1])
        return replace(self, names=names, columns=[self.columns[index] for index in indices])

    @cached_property
    def _by_loose_name(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices.setdefault(_loose(name), []).append(index)
        return indices

    def _find(self, name: str) -> int:
        name = str(name)
        alike = self._by_loose_name.get(_loose(name), [])
        matches = [index for index in alike if self.names[index] == name] or alike
        if len(matches) == 1:
            return matches[0]
        if matches:
            clashing = " and ".join(repr(self.names[index]) for index in matches[:_NAMES_SHOWN])
            raise DataError(
                f"{name!r} fits {len(matches)} columns of {self.source}: {clashing}",
                "give the columns different names",
            )
        listed = ", ".join(self.names[:_NAMES_SHOWN]) + (", ..." if len(self.names) > _NAMES_SHOWN else "")
        hint = did_you_mean(name, self.names) or f"its columns are {listed}"
        raise DataError(f"{self.source} has no column {name!r}", hint)

    def _require_filled(self, index: int) -> None:
        column = self.columns[index]
        missing = column == "" if column.dtype.kind == "U" else np.isnan(column)
        if missing.any():
            count = f" ({missing.sum()} cells of this column are)" if missing.sum() > 1 else ""
            raise DataError(
                f"{self.place(int(missing.argmax()), self.names[index])}: the cell is empty or NaN{count}",
                "fill it in, delete its row, or leave the column out with drop",
            )

    def _numbers_in_text(self, index: int) -> np.ndarray:
        """A text column as numbers, which it may be once the rows with stray text are left out."""
        column, name = self.columns[index], self.names[index]
        self._require_filled(index)
        position, remedy = self.strays.get(name, (-1, ""))
        for row in np.flatnonzero(self._positions() == position)[:1]:
            raise self._not_a_number(row, index, remedy)
        numbers = np.array([_number_or_nan(cell) for cell in column.tolist()])
        is_text = np.isnan(numbers)
        if not is_text.any():
            return numbers
        remedy = f'leave the column out with drop(T, "{name}"), or encode it with signs, onehot or ids'
        raise self._not_a_number(
            int(is_text.argmax()), index, remedy if is_text.all() else f"correct the cell, or {remedy}"
        )

    def _not_a_number(self, row: int, index: int, remedy: str) -> DataError:
        cell = str(self.columns[index][row])
        return DataError(f"{self.place(row, self.names[index])}: cannot read {cell!r} as a number", remedy)


def _loose(name: str) -> str:
    return normalize("NFKC", name).strip().casefold()


def _number_or_nan(cell: str) -> float:
    try:
        return np.nan if "_" in cell else float(cell)
    except ValueError:
        return np.nan
