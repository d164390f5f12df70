"""Data bound from Python, and the tables that frames become."""

import pickle
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

from optdsl.data import as_data
from optdsl.errors import DataError

DENSE = np.array([[1.0, 0, 2], [0, 0, 3]])
COLUMNS = {"Price": [1.5, 2.5, 4.0], "rooms": [1, 2, 3], "town": ["x", "y", "x"], "sold": [True, False, True]}


def test_importing_loads_no_heavy_library():
    heavy = "pandas", "polars", "scipy.io", "sklearn", "PIL", "h5py"
    script = f"import sys, optdsl.data; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32, float, complex])
def test_arrays_are_not_copied(dtype):
    array = np.ones((4, 6), dtype)[::2].T
    assert as_data(array) is array


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (2, 2),
        (Fraction(1, 4), 0.25),
        (10**30, 1e30),
        (range(3), [0, 1, 2]),
        (((1, 2), (3, 4)), [[1, 2], [3, 4]]),
        (DENSE.view(np.matrix), DENSE.tolist()),
        (np.ma.array([1, 2]), [1, 2]),
        (np.array([1, 2.5], object), [1, 2.5]),
        (np.array([1.0, 2], ">f8"), [1, 2]),
        (np.array(["a", "b"], object), ["a", "b"]),
        (pd.Series([1, 2], dtype="Int64"), [1, 2]),
        (pd.Series(["b", "a"], dtype="category"), ["b", "a"]),
        (pl.Series([True, False]), [True, False]),
        (sp.coo_array(np.array([0, 2.0])), [0, 2]),
    ],
)
def test_values_become_plain_arrays(source, expected):
    array = as_data(source)
    assert type(array) is np.ndarray and array.dtype.isnative and array.dtype != object
    assert array.tolist() == expected


def test_ragged_lists_are_index_groups():
    groups = as_data([[0, 1], [], range(2, 5), np.array([5.0])])
    assert [group.tolist() for group in groups] == [[0, 1], [], [2, 3, 4], [5]]
    assert {group.dtype.kind for group in groups} == {"i"}


def test_a_linear_operator_is_kept():
    operator = aslinearoperator(DENSE)
    assert as_data(operator) is operator


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "NoneType"),
        ({"a": 1}, "dict"),
        (len, "builtin_function"),
        (Path("a.csv"), "is a path"),
        ([1, None], r"entry \[1\].*missing"),
        (["a", None], r"entry \[1\].*missing"),
        ([[0.5, 1], [2]], "item 0"),
        (np.ma.array([[1, 2]], mask=[[0, 1]]), r"entry \[0, 1\].*masked"),
        (np.array(["2024-01-01"], "datetime64[D]"), "datetime64"),
        (pd.Series([1, None], dtype="Int64"), "row 1"),
        (pl.Series(["a", None]), "row 1"),
        (pl.LazyFrame({"a": [1]}), "collect"),
    ],
)
def test_what_is_not_data_is_refused(source, message):
    with pytest.raises(DataError, match=message):
        as_data(source)


@pytest.mark.parametrize("kind", [sp.csr_matrix, sp.csc_matrix, sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_compressed_matrices_share_their_buffers(kind, index_type):
    source = kind(DENSE)
    source.indices, source.indptr = source.indices.astype(index_type), source.indptr.astype(index_type)
    matrix = as_data(source)
    assert isinstance(matrix, sp.sparray) and matrix.format == source.format
    for buffer in ("data", "indices", "indptr"):
        assert np.shares_memory(getattr(matrix, buffer), getattr(source, buffer))


@pytest.mark.parametrize("layout", ["coo", "lil", "dok", "dia", "bsr"])
def test_other_sparse_formats_become_csr(layout):
    matrix = as_data(sp.csr_array(DENSE).asformat(layout))
    assert matrix.format == "csr" and np.array_equal(matrix.toarray(), DENSE)


def test_duplicates_are_summed_on_a_copy():
    source = sp.csr_array(([1.0, 2, 4], [2, 0, 2], [0, 3]), shape=(1, 3))
    matrix = as_data(source)
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([0, 2], [2, 5])
    assert (source.indices.tolist(), source.data.tolist()) == ([2, 0, 2], [1, 2, 4])


@pytest.mark.parametrize(
    ("buffer", "values"),
    [
        ("indices", [0, 3, 2]),
        ("indices", [-1, 2, 2]),
        ("indptr", [0, 2, 9]),
        ("indptr", [0, 3, 2]),
        ("indptr", [1, 2, 3]),
        ("indptr", [0, 3]),
        ("data", [1]),
    ],
)
def test_malformed_sparse_matrices_are_refused(buffer, values):
    source = sp.csr_array(DENSE)
    setattr(source, buffer, np.array(values, np.int32))
    with pytest.raises(DataError, match="malformed"):
        as_data(source)


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_become_tables(library):
    table = pickle.loads(pickle.dumps(as_data(library.DataFrame(COLUMNS))))
    assert table.shape == (3, 4)
    assert {name: table.column(name).tolist() for name in table.names} == COLUMNS
    assert table.drop("town").rows(table.column("sold")).matrix().tolist() == [[1.5, 1, 1], [4, 3, 1]]
    assert table.select(["rooms", " price"]).rows([2, 0]).matrix().tolist() == [[3, 4], [1, 1.5]]
    with pytest.raises(DataError, match=r"row 1 \(counting from 0\), column 'town'(.|\n)*onehot"):
        table.rows(slice(1, None)).matrix()
    with pytest.raises(DataError, match="did you mean 'rooms'"):
        table.column("room")
    with pytest.raises(DataError, match="cannot pick"):
        table.rows([3])


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("cells", [[1.5, None], ["x", None], [True, None]])
def test_a_missing_cell_is_a_fault_only_when_used(library, cells):
    table = as_data(library.DataFrame({"a": [1, 2], "b": cells}))
    assert table.drop("b").matrix().tolist() == [[1], [2]]
    for use in (table.matrix, lambda: table.column("b")):
        with pytest.raises(DataError, match="row 1 .*column 'b'"):
            use()


def test_a_float_frame_gives_its_matrix_without_a_copy():
    frame = pd.DataFrame(DENSE, columns=["a", "A", "y"])
    table = as_data(frame)
    assert np.shares_memory(table.matrix(), frame.to_numpy())
    assert np.shares_memory(table.drop("y").matrix(), frame.to_numpy())
    assert table.column("A").tolist() == [0, 0]
    with pytest.raises(DataError, match="fits 2 columns"):
        table.column("a ")
