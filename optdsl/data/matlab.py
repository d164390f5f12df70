"""MATLAB files: version 5 through SciPy, and version 7.3, which is HDF5, through h5py."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import scipy.io
import scipy.sparse as sp

from optdsl.data.binding import as_data
from optdsl.data.contents import peek, require
from optdsl.errors import DataError

_DTYPES = {"double": np.float64, "single": np.float32, "logical": np.bool_} | {
    f"{sign}int{bits}": np.dtype(f"{sign}int{bits}").type for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def read_mat(stream: BinaryIO, source: str) -> dict[str, Any]:
    """The variables by name, in MATLAB's shapes, except that 1-by-1 is a scalar."""
    if peek(stream, 12).startswith(b"# Created by"):
        raise DataError(f"{source} is in Octave's text format", "save it with save -v7")
    if scipy.io.matlab.matfile_version(stream)[0] == 2:
        with require("h5py", "matlab", f"reading {source}, a MATLAB 7.3 file,").File(stream) as file:
            variables = {name: _from_hdf5(file[name]) for name in file if not name.startswith("#")}
    else:
        classes = {name: kind for name, _, kind in scipy.io.whosmat(stream)}
        stored = scipy.io.loadmat(stream, spmatrix=False)
        variables = {name: _from_version5(stored[name], classes[name]) for name in classes if name in stored}
    if arrays := dict(_flattened(variables)):
        return arrays
    raise DataError(
        f"{source} holds no arrays", "save numeric arrays; turn a table into one with table2array"
    )


def _flattened(variables: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Field `f` of struct `s` is named `s_f`. What no model could use is left out."""
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}_")
        elif isinstance(value, list):
            try:
                if value and all(isinstance(cell, np.ndarray) for cell in value):
                    yield prefix + name, as_data([_cell_contents(cell) for cell in value])
            except DataError:
                continue
        elif value is not None and not name.startswith("__"):
            is_scalar = isinstance(value, np.ndarray) and value.size == 1
            yield prefix + name, as_data(value.reshape(()) if is_scalar else value)


def _cell_contents(cell: np.ndarray) -> Any:
    if cell.dtype.kind == "U":
        return "".join(cell.flat)
    return cell.ravel() if cell.size in (0, *cell.shape) else cell


def _from_version5(value: Any, kind: str = "") -> Any:
    if sp.issparse(value):
        return value
    if type(value) is not np.ndarray:  # Objects and function handles come as subclasses.
        return None
    if value.dtype.names:
        return {name: _from_version5(value[name].item()) for name in value.dtype.names if value.size == 1}
    if value.dtype == object:
        return [_from_version5(cell) for cell in value.ravel(order="F")]
    # MATLAB stores whole doubles as the smallest integers that hold them.
    return value.astype(_DTYPES.get(kind, np.float64), copy=False) if value.dtype.kind in "iu" else value


def _from_hdf5(node: Any) -> Any:
    kind = np.bytes_(node.attrs.get("MATLAB_class", b"")).decode()
    if "MATLAB_sparse" in node.attrs:
        offsets = node["jc"][()].astype(np.int64)
        matrix = sp.csc_array((int(node.attrs["MATLAB_sparse"]), len(offsets) - 1))
        if "data" in node:
            matrix.data, matrix.indices, matrix.indptr = _numbers(node["data"], kind), node["ir"][()], offsets
        return matrix
    if node.attrs.get("MATLAB_empty"):  # The data of an empty array is its shape.
        return np.empty(tuple(node[()]), _DTYPES.get(kind, str))
    if kind == "struct":
        return {name: _from_hdf5(field) for name, field in node.items()}
    if kind == "cell":
        return [_from_hdf5(node.file[reference]) for reference in node[()].flat]
    if kind == "char":
        return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in node[()].T])
    return _numbers(node, kind).T if kind in _DTYPES else None


def _numbers(dataset: Any, kind: str) -> np.ndarray:
    stored = dataset[()]
    if stored.dtype.names:
        return stored["real"] + 1j * stored["imag"]
    return stored.astype(_DTYPES.get(kind, np.float64), copy=False)
