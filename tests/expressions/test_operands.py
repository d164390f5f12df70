"""Other libraries' arrays work on either side of every operator."""

import operator

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

import optdsl as od
from optdsl.expressions import Values

M = np.arange(1.0, 10).reshape(3, 3) / 4
POINT = M.T[::-1] + 0.5
MATRICES = [
    np.array,
    np.ndarray.tolist,
    sp.csr_array,
    sp.csc_matrix,
    sp.coo_array,
    pd.DataFrame,
    pl.DataFrame,
]
OPERANDS = [(kind, M) for kind in MATRICES] + [
    (kind, M[0]) for kind in (np.array, list, pd.Series, pl.Series)
]


@pytest.mark.parametrize(("kind", "array"), OPERANDS)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "matmul", "pow"])
def test_arithmetic(kind, array, name):
    x, apply, data = od.Variable((3, 3)), getattr(operator, name), kind(array)
    values = Values([(x, POINT)])
    np.testing.assert_allclose(values.numeric(apply(x, data)), apply(POINT, array))
    if name != "pow" or not sp.issparse(data):  # SciPy raises a sparse matrix to numbers only
        np.testing.assert_allclose(values.numeric(apply(data, x)), apply(array, POINT))


@pytest.mark.parametrize(("kind", "array"), OPERANDS)
def test_comparisons(kind, array):
    x, data = od.Variable((3, 3)), kind(array)
    rules = [x <= data, data >= x, x >= data, data <= x, x == data, data == x, x >> data, data << x]
    assert [rule.relation for rule in rules] == ["<=", "<=", ">=", ">=", "==", "==", ">>", ">>"]
    for rule in rules:
        assert rule.left is x
        np.testing.assert_array_equal(Values().numeric(rule.right), array)


def test_a_linear_operator_multiplies_from_either_side():
    x, A = od.Variable(3), aslinearoperator(M)
    values = Values([(x, POINT[0])])
    np.testing.assert_allclose(values.numeric(A @ x), M @ POINT[0])
    np.testing.assert_allclose(values.numeric(x @ A), POINT[0] @ M)


def test_the_libraries_still_work_among_themselves():
    od.Variable()
    assert (pl.Series([1, 2]) + 1).to_list() == [2, 3]
    np.testing.assert_allclose(pd.DataFrame(M) @ M[0], aslinearoperator(M) @ M[0])
