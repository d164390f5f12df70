"""Choosing a file's reader, and the formats that are one library call."""

from __future__ import annotations

import os
import re
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from optdsl.data.binding import as_data
from optdsl.data.contents import opened, peek, read_text
from optdsl.data.frames import from_polars
from optdsl.data.images import IMAGE_SUFFIXES, read_image
from optdsl.data.libsvm import looks_like_libsvm, read_libsvm
from optdsl.data.table import Table
from optdsl.errors import DataError

_LIBSVM_SUFFIXES = (".libsvm", ".svm", ".svmlight")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib")
_NO_PICKLES = "save plain arrays with numpy.savez or scipy.sparse.save_npz, or a table as CSV"


def read(path: str | os.PathLike[str], width: int | None = None) -> Any:
    """An ndarray, a sparse array, a Table, a dict of named arrays (.npz, .mat), or Labelled (LIBSVM).

    `width` states a LIBSVM file's number of features, for a file that never uses the last ones.
    A pattern gives the same kinds, with Sharded in place of each array or table.
    """
    source = os.fspath(path)
    if width is not None and not (isinstance(width, Real) and 0 < width < 2**62 and width % 1 == 0):
        raise DataError(f"the width of {source} is {width}", "state its number of features, a whole number")
    if re.search(r"[*?]|\[.+\]", source) and not os.path.exists(os.path.expanduser(source)):
        from optdsl.data.patterns import read_pattern

        return read_pattern(source, None if width is None else int(width))
    try:
        with opened(Path(os.path.expanduser(source))) as (stream, suffix):
            return _read_stream(stream, suffix, source, None if width is None else int(width))
    except DataError:
        raise
    except MemoryError:
        raise DataError(f"{source} does not fit in memory", "read a part of it, or store it sparse") from None
    except Exception as error:  # On a damaged file, each library raises errors of its own, and of any type.
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise DataError(
            f"cannot read {source}: {cause}",
            "it may be damaged, or in another format than its extension says; save or download it again",
        ) from error


def _read_stream(stream: BinaryIO, suffix: str, source: str, width: int | None) -> Any:
    start = peek(stream, 16)
    if suffix in _PICKLE_SUFFIXES or re.match(rb"\x80[\x02-\x05]", start):
        raise DataError(f"{source} is a pickle, and reading one can run code", _NO_PICKLES)
    reader = _read_matrix_market if start.lower().startswith(b"%%matrixmarket") else _READERS.get(suffix)
    if reader is None:
        text = read_text(stream, source)
        if width is not None or suffix in _LIBSVM_SUFFIXES or looks_like_libsvm(text):
            return read_libsvm(text, source, width)
        from optdsl.data.delimited import read_table

        return read_table(text, source)
    if width is not None:
        raise DataError(f"{source} is not a LIBSVM file, so it takes no width", "leave the width out")
    return reader(stream, source)


def _read_numpy(stream: BinaryIO, source: str) -> Any:
    if not peek(stream, 6).startswith((b"\x93NUMPY", b"PK")):
        raise DataError(f"{source} is not a NumPy file", "save it with numpy.save, or correct its extension")
    try:
        stored = np.load(stream, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return as_data(stored)
        if {"format", "shape", "data"} <= set(stored.files):
            from scipy.sparse import load_npz

            stream.seek(0)
            return as_data(load_npz(stream))
        return {name: as_data(stored[name]) for name in stored.files}
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise DataError(f"{source} holds pickled objects, which can run code", _NO_PICKLES) from None


def _read_mat(stream: BinaryIO, source: str) -> dict[str, Any]:
    from optdsl.data.matlab import read_mat

    return read_mat(stream, source)


def _read_matrix_market(stream: BinaryIO, source: str) -> Any:
    from io import BytesIO

    from scipy.io import mmread

    # SciPy's reader goes on using its stream after an error, so it gets one that is never closed.
    return as_data(mmread(BytesIO(read_text(stream, source)), spmatrix=False))


def _read_parquet(stream: BinaryIO, source: str) -> Table:
    import polars as pl

    try:
        frame = pl.read_parquet(stream.read())
    except pl.exceptions.PanicException as panic:  # Not an Exception, so `read` would let it through.
        raise ValueError(panic) from None
    return from_polars(frame.drop(pl.selectors.matches(r"^__index_level_\d+__$")), source)


def _read_workbook(stream: BinaryIO, source: str) -> Table | np.ndarray:
    from optdsl.data.delimited import read_workbook

    return read_workbook(stream, source)


_READERS = {
    ".mat": _read_mat,
    ".mtx": _read_matrix_market,
    **dict.fromkeys((".npy", ".npz"), _read_numpy),
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _read_workbook),
    **dict.fromkeys(IMAGE_SUFFIXES, read_image),
}
