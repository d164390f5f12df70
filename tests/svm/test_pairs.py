"""Quadratic forms by pairs of coordinates, and `rbf`, against CVXPY and scikit-learn."""

import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import cdist
from sklearn.svm import SVC

import optdsl as od

BOX = "subject to low: a >= 0, high: a <= C, balance: y@a == 0"


def data(m=90, n=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((m, n))
    z = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * rng.standard_normal(m)
    return {"X": X, "y": np.sign(z), "z": z}


def gaussian(X, Z=None, gamma=0.5):
    return np.exp(-gamma * cdist(X, X if Z is None else Z, "sqeuclidean"))


def model(text, d, variables="a[m]", K="rbf(X, 0.5)", C=5.0):
    head = f"data X[m, n], y[m], z[m]\nparam C = {C}\nvar {variables}\n"
    if isinstance(K, str):
        return od.parse(f"{head}let K = {K}\nminimize {text}", **d)
    return od.parse(f"{head}minimize {text}", K=K, **d)


def assert_solved(problem, optimum, **settings):
    assert "pairs" in problem.explain(**settings).as_dict()["reason"]
    result = problem.solve(**settings)
    assert (result.status, result.solver) == ("optimal", "cd")
    assert result.objective == pytest.approx(optimum, rel=2e-6)
    assert result.objective == pytest.approx(result[problem.model.objective], rel=1e-9)
    return result


def libsvm(d, C=5.0):
    fit = SVC(C=C, gamma=0.5, tol=1e-7).fit(d["X"], d["y"])
    signed = fit.dual_coef_[0]
    return signed @ gaussian(fit.support_vectors_) @ signed / 2 - np.abs(signed).sum(), fit.intercept_[0]


@pytest.mark.parametrize("m", [60, 1100])
@pytest.mark.parametrize(
    "form",
    ["0.5*quad_form(y*a, K)", "0.5*a@(outer(y, y)*K)@a", "0.5*(y*a)@K@(y*a)", "(a*y)@(K@(a*y))/2",
     "quad_form(a, y[:, None]*K*y/2)", "0.5*quad_form(a, diag(y)@K@diag(y))"],
)  # fmt: skip
def test_spellings_of_the_dual(form, m):
    d = data(m)
    optimum, intercept = libsvm(d)
    result = assert_solved(model(f"{form} - sum(a) {BOX}", d), optimum)
    assert result.duals["balance"] == pytest.approx(intercept, abs=1e-3)


CASES = {
    f"0.5*quad_form(y*a, K) - sum(a) {BOX}": lambda d, a, q: (
        q(cp.multiply(d["y"], a)) / 2 - cp.sum(a),
        [a >= 0, a <= 5, d["y"] @ a == 0],
    ),
    "quad_form(a, K) - z@a + 0.1*l1(a) subject to a >= -2, a <= C, sum(a) == 0": lambda d, a, q: (
        q(a) - d["z"] @ a + 0.1 * cp.norm1(a),
        [a >= -2, a <= 5, cp.sum(a) == 0],
    ),
    "quad_form(a, K) subject to a >= 0, a <= 0.05, sum(a) == 1": lambda d, a, q: (
        q(a),
        [a >= 0, a <= 0.05, cp.sum(a) == 1],
    ),
    "quad_form(y*a, K) + sumsq(a) - sum(a) subject to a >= 0, z@a == 3": lambda d, a, q: (
        q(cp.multiply(d["y"], a)) + cp.sum_squares(a) - cp.sum(a),
        [a >= 0, d["z"] @ a == 3],
    ),
    "quad_form(a - z, K) + sumsq(a - 1) subject to a >= 0, sum(a) <= 10": lambda d, a, q: (
        q(a - d["z"]) + cp.sum_squares(a - 1),
        [a >= 0, cp.sum(a) <= 10],
    ),
}


@pytest.mark.parametrize("stored", ["no", "whole", "as a triangle"])
@pytest.mark.parametrize("text", CASES)
def test_values_and_duals_agree_with_cvxpy(text, stored):
    d, a = data(), cp.Variable(90)
    K = gaussian(d["X"])
    objective, constraints = CASES[text](d, a, lambda t: cp.quad_form(t, cp.psd_wrap(K)))
    optimum = cp.Problem(cp.Minimize(objective), constraints).solve(
        cp.CLARABEL, tol_gap_rel=1e-11, tol_gap_abs=1e-11
    )
    given = {"no": "rbf(X, 0.5)", "whole": K, "as a triangle": np.triu(K) + np.triu(K, 1)}[stored]
    result = assert_solved(model(text, d, K=given), optimum, solver="cd", tol=1e-10)
    for dual, constraint in zip(result.duals.values(), constraints, strict=True):
        np.testing.assert_allclose(dual, constraint.dual_value, atol=1e-4)


def test_a_box_alone_and_two_variables_on_one_row():
    d, a = data(), cp.Variable(90)
    form = cp.quad_form(a, cp.psd_wrap(gaussian(d["X"]))) - d["z"] @ a + 0.1 * cp.norm1(a)
    optimum = cp.Problem(cp.Minimize(form), [cp.abs(a) <= 5]).solve(cp.CLARABEL)
    text = "quad_form(p - q, K) - z@(p - q) + 0.1*sum(p + q) subject to 0 <= p <= C, 0 <= q <= C"
    assert_solved(model(text, d, "p[m], q[m]"), optimum)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("t", ["a", "(y*a)"])
def test_the_primal_with_a_kernel(t, stored):
    d = data(200)
    optimum, intercept = libsvm(d)
    text = f"0.5*quad_form({t}, K) + C*sum(hinge(y*(K@{t} + b)))"
    problem = model(text, d, "b, a[m]", gaussian(d["X"]) if stored else "rbf(X, 0.5)")
    assert assert_solved(problem, -optimum)["b"] == pytest.approx(intercept, abs=1e-3)


def test_kernel_regression_in_the_primal():
    d, w = data(), cp.Variable(90)
    fit = np.linalg.cholesky(gaussian(d["X"])) @ w
    optimum = cp.Problem(cp.Minimize(cp.sum_squares(w) + 5 * cp.sum(cp.pos(cp.abs(fit - d["z"]) - 0.1))))
    assert_solved(model("a@K@a + C*sum(pos(abs(K@a - z) - 0.1))", d), optimum.solve(cp.CLARABEL))


@pytest.mark.parametrize("megabytes", [0.001, 4])
def test_a_small_cache_changes_nothing(megabytes):
    d = data(2500)
    problem = model(f"0.5*quad_form(y*a, K) - sum(a) {BOX}", d)
    assert_solved(problem, libsvm(d)[0], options={"cache_mb": megabytes})


def test_many_rows_need_no_square_matrix():
    problem = model(f"0.5*a@(outer(y, y)*K)@a - sum(a) {BOX}", data(40_000))
    tracemalloc.start()
    result = problem.solve(max_iter=1, options={"cache_mb": 50})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.status, result.solver) == ("iteration_limit", "cd")
    assert result.objective < 0
    assert peak < 4e8


@pytest.mark.parametrize("scale", [1, 1e7])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_entries_of_rbf(storage, scale):
    rng = np.random.default_rng(0)
    X = scale * rng.standard_normal((30, 60)) * (rng.random((30, 60)) < 0.1)
    Z, v = X[:7] + 0.3 * (X[:7] != 0), rng.standard_normal(7)
    for centres, product in (
        (Z, od.rbf(storage(X), 0.5, storage(Z)) @ v),
        (X[:7], od.rbf(storage(X), 0.5)[:, :7] @ v),
    ):
        np.testing.assert_allclose(od.Parameter(product).value, gaussian(X, centres) @ v, atol=1e-7)


@pytest.mark.parametrize(
    ("K", "words"), [("rbf(X, -1)", "gamma"), ("rbf(X, y)", "one number"), ("rbf(X, 1, y)", "columns")]
)
def test_faults_of_rbf(K, words):
    with pytest.raises(od.ModelError, match=words):
        model(f"quad_form(a, K) {BOX}", data(), K=K).solve()


def test_a_kernel_is_convex_only_if_scaled_alike_on_both_sides():
    d, a = data(), od.Variable(90)
    K, y = od.rbf(d["X"], 0.5), d["y"]
    found = [od.quad_form(a, Q).curvature for Q in (K, -2 * K, y[:, None] * K * y, K * y)]
    assert found == ["convex", "concave", "convex", "unknown"]


def test_a_badly_conditioned_matrix_is_handed_over():
    d, w = data(150, 6), cp.Variable(6)
    X = d["X"] * np.geomspace(1e-2, 1e3, 6)
    loss = cp.sum(cp.pos(1 - cp.multiply(d["y"], X @ w + cp.Variable())))
    optimum = cp.Problem(cp.Minimize(cp.sum_squares(w) / 2 + 100 * loss)).solve(cp.CLARABEL)
    result = model(f"0.5*quad_form(y*a, K) - sum(a) {BOX}", d, K=X @ X.T, C=100).solve(tol=1e-4)
    assert result.status == "optimal"
    assert result.objective == pytest.approx(-optimum, rel=1e-4)
