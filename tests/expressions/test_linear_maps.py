"""Each linear function agrees with NumPy, as a value and as an operator."""

import numpy as np
import pytest
import scipy.sparse as sp

import optdsl as od
from optdsl.expressions import Values
from optdsl.expressions.spelling import Rewriter

rng = np.random.default_rng(0)

MAPS = [
    ((2, 6), lambda f, x: f.reshape(x, (-1, 3))),
    ((4, 3), lambda f, x: f.vstack([x, x])),
    ((4, 3), lambda f, x: f.hstack([x, x])),
    ((3,), lambda f, x: f.vstack([x, x])),
    ((3,), lambda f, x: f.hstack([x, x])),
    ((4,), lambda f, x: f.diag(x)),
    ((4,), lambda f, x: f.diag(x, -2)),
    ((3, 5), lambda f, x: f.diag(x, 1)),
    ((5, 3), lambda f, x: f.diag(x, -1)),
    ((6,), lambda f, x: f.diff(x, 3)),
    ((1,), lambda f, x: f.diff(x)),
    ((4, 5), lambda f, x: f.diff(x)),
    ((4, 5), lambda f, x: f.diff(x, 2, axis=0)),
    ((2, 4, 3), lambda f, x: f.diff(x, axis=-2)),
    ((3, 4), lambda f, x: f.cumsum(x)),
    ((3, 4), lambda f, x: f.cumsum(x, axis=0)),
    ((3, 4), lambda f, x: f.cumsum(x, axis=-1)),
    ((3, 4), lambda f, x: x[[0, 2, 0], 1:]),
    ((3, 4), lambda f, x: x.T),
]


@pytest.mark.parametrize(("shape", "apply"), MAPS)
def test_values_and_operators(shape, apply):
    x, point = od.Variable(shape), rng.normal(size=shape)
    call, expected, values = apply(od, x), apply(np, point), Values([(x, point)])
    assert call.shape == expected.shape and call.is_affine
    np.testing.assert_allclose(values.numeric(call), expected)
    parts = [values.function(call).operator(slot, call, values) for slot in range(len(call.operands))]
    np.testing.assert_allclose(sum(part.apply(point.ravel()) for part in parts), expected.ravel())
    for part in parts:
        matrix, y = part.matrix().to_dense(), rng.normal(size=call.size)
        np.testing.assert_allclose(part.apply(point.ravel()), matrix @ point.ravel())
        np.testing.assert_allclose(part.adjoint(y), y @ matrix)
        np.testing.assert_allclose(part.column_squares(), (matrix**2).sum(axis=0))


@pytest.mark.parametrize(
    "apply",
    [
        lambda f, x: f.reshape(x, (2, 6)),
        lambda f, x: f.vstack([x, np.ones(3)]),
        lambda f, x: f.hstack([np.ones((4, 1)), x]),
        lambda f, x: f.diff(x),
        lambda f, x: f.diff(x, 2, axis=0),
        lambda f, x: f.diag(f.diag(x)),
    ],
)
def test_sparse_data_stays_sparse(apply):
    matrix = sp.random_array((4, 3), density=0.5, rng=rng, format="csr")
    value = Values().stored(apply(od, matrix))
    np.testing.assert_allclose(value.toarray(), apply(np, matrix.toarray()))


def test_outer_and_column_major_reshape():
    a, M = rng.normal(size=3), rng.normal(size=(2, 6))
    np.testing.assert_allclose(Values().numeric(od.outer(a, M)), np.outer(a, M))
    np.testing.assert_allclose(Values().numeric(od.reshape(M, 3, 4, order="F")), M.reshape(3, 4, order="F"))


@pytest.mark.parametrize("product", [lambda S, X: S @ X, lambda S, X: -(X @ S), lambda S, X: X.T @ X])
def test_the_trace_of_a_product_forms_no_product(product):
    X, S, point = od.Variable((3, 4)), rng.normal(size=(4, 3)), rng.normal(size=(3, 4))
    rewritten = Rewriter()(od.trace(product(S, X)))
    assert "@" not in str(rewritten)
    assert Values([(X, point)]).numeric(rewritten) == pytest.approx(np.trace(product(S, point)))
