"""What a user binds from Python, as one of the few kinds of value that a model works on."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from optdsl.arrays import readable
from optdsl.data.frames import NUMERIC_KINDS, from_objects, from_pandas, from_polars, is_instance
from optdsl.data.sharded import DaskRows, Sharded
from optdsl.data.table import Table
from optdsl.errors import DataError

_ACCEPTED = "bind a number, an array, a list, a sparse matrix, a frame or a LinearOperator"


def as_data(source: object) -> Any:
    """An ndarray, a CSR or CSC array, a Table, a LinearOperator, or a list of index arrays.

    The result shares the memory of `source` wherever it can, and `source` is never modified.
    """
    if isinstance(source, np.ndarray | np.generic | int | float | complex | str):
        return _as_array(source)
    if isinstance(source, Table | Sharded) or is_instance(source, "scipy.sparse.linalg", "LinearOperator"):
        return source
    if is_instance(source, "scipy.sparse", "sparray") or is_instance(source, "scipy.sparse", "spmatrix"):
        from optdsl.data.sparse import as_compressed

        return as_compressed(source)
    for library, convert in (("pandas", from_pandas), ("polars", from_polars)):
        if is_instance(source, library, "DataFrame"):
            return convert(source)
        if is_instance(source, library, "Series"):
            table = convert(source.to_frame(), "the series")  # type: ignore[attr-defined]
            return table.column(table.names[0])
    if is_instance(source, "dask.array", "Array") and source.ndim:  # type: ignore[attr-defined]
        return DaskRows.of(source)
    if is_instance(source, "dask.dataframe", "DataFrame") or is_instance(source, "dask.dataframe", "Series"):
        raise DataError("a Dask frame does not know its rows", "bind its .to_dask_array(lengths=True)")
    if is_instance(source, "polars", "LazyFrame"):
        raise DataError("a LazyFrame holds no data yet", "bind its .collect()")
    if isinstance(source, DataError):  # an array on which a pattern's files disagree
        raise source
    if isinstance(source, os.PathLike):
        raise DataError(f"{source} is a path, not data", "read it with load(...) in the model")
    return _as_array(source)


def _as_array(source: Any) -> Any:
    if is_instance(source, "numpy.ma", "MaskedArray") and source.dtype.names is None:
        _refuse_any(np.ma.getmaskarray(source), "masked")
    try:
        array = np.asarray(source)
    except (ValueError, TypeError) as error:
        if isinstance(source, list | tuple):
            return _index_groups(source)
        raise DataError(f"cannot use a {type(source).__name__} as data: {error}", _ACCEPTED) from None
    kind = array.dtype.kind
    if kind in NUMERIC_KINDS:
        return array.astype(readable(array.dtype), copy=False)
    if kind == "U":
        return array
    if kind == "S":
        return np.strings.decode(array, "utf-8", "replace")
    if kind in "OT":
        return _from_object_array(array.astype(object, copy=False))
    if array.dtype.names and array.ndim == 1 and not any(array[name].ndim > 1 for name in array.dtype.names):
        return Table(array.dtype.names, [_as_array(source[name]) for name in array.dtype.names], "the array")
    raise DataError(f"cannot use an array of {array.dtype} as data", "convert it to numbers")


def _from_object_array(cells: np.ndarray) -> Any:
    kinds = set(map(type, cells.flat))
    if cells.ndim == 1 and any(issubclass(kind, list | tuple | range | set | np.ndarray) for kind in kinds):
        return _index_groups(cells)
    has_text = any(issubclass(kind, str) for kind in kinds)
    if cells.ndim and (has_text or type(None) in kinds):
        missing = [cell is None or (isinstance(cell, float) and cell != cell) for cell in cells.flat]
        _refuse_any(np.reshape(missing, cells.shape), "missing")
    array = from_objects(cells, np.zeros(cells.shape, bool))
    if array.dtype.kind == "U" and not has_text:
        names = " or ".join(sorted(kind.__name__ for kind in kinds))
        raise DataError(f"cannot use a value of type {names} as data", _ACCEPTED)
    return array


def _refuse_any(faulty: np.ndarray, fault: str) -> None:
    if faulty.any():
        entry = [int(index) for index in np.unravel_index(faulty.argmax(), faulty.shape)]
        raise DataError(f"entry {entry} of the array is {fault}", "fill it in, or leave its row out")


def _index_groups(items: Any) -> list[np.ndarray]:
    groups = []
    for position, item in enumerate(items):
        try:
            group = np.asarray(sorted(item) if isinstance(item, set) else item)
        except (ValueError, TypeError):
            group = np.asarray(None)
        if group.ndim == 1 and group.dtype.kind == "f" and (np.abs(group) < 2**53).all():
            group = group.astype(np.intp) if (group == np.rint(group)).all() else group
        if group.ndim != 1 or group.dtype.kind not in "iu":
            raise DataError(
                f"the list's items differ in length, and item {position} is not a list of whole numbers",
                "give a matrix rows of one length; only groups of indices may differ",
            )
        groups.append(group.astype(np.intp, copy=False))
    return groups
