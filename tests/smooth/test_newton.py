"""The paths that only larger data takes: samples, preconditioners, one-pass gradients, decoupled sweeps."""

from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import LogisticRegression

import optdsl as od

LOGISTIC = "var x[n], c\nminimize sum(w*logistic(-y*(A@x + c))) + 0.5*sumsq(x)"


@cache
def classes(m, n):
    """Uncentred columns, a rare one, and rows sorted by label."""
    random = np.random.default_rng(0)
    A = random.standard_normal((m, n)) + random.standard_normal((m, 1)) + 1
    A[:, 0] = 5 * (random.random(m) < 10 / m)
    y = np.sign(A @ random.standard_normal(n) / np.sqrt(n) + random.logistic(size=m))
    order, w = np.argsort(y), random.uniform(0.5, 2, m)
    A, y = A[order], y[order]
    fit = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(A, y, w)
    x = fit.coef_[0]
    least = w @ np.logaddexp(0, -y * (A @ x + fit.intercept_)) + x @ x / 2
    return {"A": A, "y": y, "w": w, "n": n}, least


@pytest.mark.parametrize("storage", [np.asarray, np.asfortranarray])
def test_tall_data_takes_few_steps(storage):
    data, least = classes(110_000, 40)
    result = od.parse(LOGISTIC, **data | {"A": storage(data["A"])}).solve()
    assert (result.solver, result.status, result.certificate) == ("newton-cg", "optimal", "duality gap")
    assert result.objective == pytest.approx(least, rel=1e-6) and result.iterations <= 12


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    "options",
    [
        *({"preconditioner": kind} for kind in ("factorised", "low-rank", "diagonal", "none")),
        {"sample": 0.01},
        {"sample": 0.01, "preconditioner": "diagonal"},
        {"products": "differences"},
    ],
    ids=str,
)
def test_options(options, storage):
    data, least = classes(1500, 50)
    result = od.parse(LOGISTIC, **data | {"A": storage(data["A"])}).solve("newton-cg", options=options)
    assert result.status == "optimal" and result.objective == pytest.approx(least, rel=1e-6)


@pytest.mark.parametrize("solver", ["nonlinear-cg", "nesterov", "heavy-ball", "steepest-descent"])
@pytest.mark.parametrize("rest", ["", " + 2*l1(x) subject to x <= 0.3"])
def test_textbook_methods_solve_a_loss(solver, rest):
    problem = od.parse(LOGISTIC + rest, **classes(200, 5)[0])
    result = problem.solve(solver)
    assert solver not in problem.explain().eligible
    assert result.status == "optimal" and result.objective == pytest.approx(problem.solve("cd").objective)


@pytest.mark.parametrize("scores", ["A@W + c", "A@V.T + c"])
def test_softmax_with_many_unknowns(scores):
    random = np.random.default_rng(1)
    A = random.standard_normal((1500, 40)).cumsum(axis=1) + 3
    labels = (A @ random.standard_normal((40, 6)) / 30 + random.gumbel(size=(1500, 6))).argmax(axis=1)
    fit = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(A, labels)
    least = -fit.predict_log_proba(A)[np.arange(1500), labels].sum() + np.sum(fit.coef_**2) / 2
    name, shape = ("W", "[40, 6]") if "W" in scores else ("V", "[6, 40]")
    text = f"var {name}{shape}, c[6]\nlet Z = {scores}\n"
    text += f"minimize sum(logsumexp(Z, axis=1)) - sum(onehot(labels)*Z) + 0.5*sumsq({name})"
    result = od.parse(text, A=A, labels=labels).solve("newton-cg")
    assert result.status == "optimal" and result.iterations < 40
    assert result.objective == pytest.approx(least, rel=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "var W[60, 4], c[4]\nlet Z = A@W + c\nminimize sum(logsumexp(Z, axis=1)) - sum(Y*Z) + 8*l1(W)",
        "var x[60]\nminimize cox(A@x, Y@[1, 2, 3, 4], A[:, 9] > 1) + 8*l1(x)",
    ],
)
def test_coupled_losses_under_cd_take_few_rounds(text):
    random = np.random.default_rng(2)
    A = random.standard_normal((2000, 60)) + 1
    Y = np.eye(4)[
        (A[:, :8] @ random.standard_normal((8, 4)) / 2 + random.gumbel(size=(2000, 4))).argmax(axis=1)
    ]
    problem = od.parse(text, A=A, Y=Y)
    result = problem.solve("cd")
    assert result.status == "optimal" and len(result.history) < 25
    assert result.objective == pytest.approx(problem.solve("newton-cg").objective, rel=2e-6)


@pytest.mark.parametrize("tol", [1e-2, 1e-6])
def test_dense_softmax_is_priced_as_a_matrix_product(tol):
    text = "var W[100, 10]\nminimize sum(logsumexp(A@W, axis=1)) - sum(Y*(A@W)) + sumsq(W)"
    problem = od.parse(text, A=np.ones((20_000, 100)), Y=np.full((20_000, 10), 0.1))
    assert problem.explain(tol=tol).solver == "newton-cg"
