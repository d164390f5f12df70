import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

import optdsl as od

FORMS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "csr": sp.csr_matrix,
    "csc": sp.csc_array,
    "operator": aslinearoperator,
}


def system(m, n):
    rng = np.random.default_rng(0)
    return rng.standard_normal((m, n)) * (rng.random((m, n)) < 0.2), rng.standard_normal(m)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(80, 20), (20, 80)])
def test_plain_least_squares_gives_the_shortest_solution(form, shape):
    A, b = system(*shape)
    result = od.parse("minimize sumsq(A@x - b)", A=FORMS[form](A), b=b).solve()
    assert (result.status, result.solver) == ("optimal", "lstsq")
    np.testing.assert_allclose(result["x"], np.linalg.lstsq(A, b)[0], atol=1e-8)


@pytest.mark.parametrize("method", ["cholesky", "kernel", "qr", "lsmr"])
def test_weighted_ridge_with_an_intercept(method):
    A, b = system(20, 80)
    w, x0 = np.linspace(0.5, 2, 20), np.linspace(-1, 1, 80)
    text = "var x[80], c\nminimize w@(A@x + c - b)^2 + 3*sumsq(x - x0) + sum(x)"
    result = od.parse(text, A=A, b=b, w=w, x0=x0).solve("lstsq", options={"method": method})
    X = np.c_[A, np.ones(20)]
    expected = np.linalg.solve(X.T * w @ X + np.diag([3] * 80 + [0]), X.T @ (w * b) + np.r_[3 * x0 - 0.5, 0])
    assert result.status == "optimal"
    np.testing.assert_allclose(np.r_[result["x"], result["c"]], expected, atol=1e-7)


def test_a_polynomial_fit_is_as_accurate_as_qr():
    A = np.vander(np.linspace(3, 9, 60), 9)
    result = od.parse("minimize sumsq(A@x - b)", A=A, b=A @ np.ones(9)).solve()
    assert result.status == "optimal"
    np.testing.assert_allclose(result["x"], 1, rtol=1e-2)


def test_dummies_beside_an_intercept():
    groups, b = np.arange(30) % 3, np.arange(30.0) ** 2
    result = od.parse("var x[3], c\nminimize sumsq(onehot(g)@x + c - b)", g=groups, b=b).solve()
    assert result.status == "optimal"
    np.testing.assert_allclose(result["x"] + result["c"], [b[groups == k].mean() for k in range(3)])
