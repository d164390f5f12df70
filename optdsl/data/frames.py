"""pandas and polars objects as tables, recognised without importing either library."""

from __future__ import annotations

import sys
from decimal import Decimal
from numbers import Number
from typing import Any

import numpy as np

from optdsl.data.table import Table

NUMERIC_KINDS = "biufc"


def is_instance(source: object, module: str, name: str) -> bool:
    """`isinstance` against a class of a module that has no instances unless it is already loaded."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def from_pandas(frame: Any, source: str = "the frame") -> Table:
    names = tuple(map(str, frame.columns.tolist()))
    by_dtype: dict[Any, list[int]] = {}
    for index, dtype in enumerate(frame.dtypes.tolist()):
        is_plain = isinstance(dtype, np.dtype) and dtype.kind in NUMERIC_KINDS
        by_dtype.setdefault(dtype if is_plain else None, []).append(index)
    if len(by_dtype) == 1 and None not in by_dtype:
        return Table(names, frame.to_numpy().T, source)
    columns: dict[int, np.ndarray] = {}
    for dtype, indices in by_dtype.items():
        if dtype is None:
            columns |= {index: _pandas_column(frame.iloc[:, index]) for index in indices}
        else:  # One call a dtype, since pandas takes tens of microseconds to hand over a column.
            columns.update(zip(indices, frame.iloc[:, indices].to_numpy().T, strict=True))
    return Table(names, [columns[index] for index in range(len(names))], source)


def from_polars(frame: Any, source: str = "the frame") -> Table:
    return Table(tuple(frame.columns), [_polars_column(series) for series in frame.get_columns()], source)


def from_objects(cells: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Python objects as numbers if all are, or else as text, with a Table's marks for `missing`."""
    if all(issubclass(kind, Number | np.bool_ | Decimal) for kind in set(map(type, cells[~missing]))):
        numbers = np.array(np.where(missing, np.nan, cells).tolist()).reshape(cells.shape)
        return numbers if numbers.dtype.kind in NUMERIC_KINDS else numbers.astype(float)
    texts = [str(cell) for cell in np.where(missing, "", cells).flat]
    return np.array(texts, dtype=str).reshape(cells.shape)


def _pandas_column(series: Any) -> np.ndarray:
    cells = series.to_numpy()
    if cells.dtype.kind in NUMERIC_KINDS:
        return cells
    return from_objects(series.to_numpy(dtype=object), series.isna().to_numpy())


def _polars_column(series: Any) -> np.ndarray:
    if not series.dtype.is_nested() and (cells := series.to_numpy()).dtype.kind in NUMERIC_KINDS:
        return cells
    return from_objects(np.fromiter(series.to_list(), object, len(series)), series.is_null().to_numpy())
