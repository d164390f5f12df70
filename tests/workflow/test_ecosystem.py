import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest
from sklearn.linear_model import Lasso, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import optdsl as od

RANDOM = np.random.default_rng(0)
A = RANDOM.standard_normal((40, 6))
B = A[:, :2].sum(axis=1) + RANDOM.standard_normal(40)
HEAD = "data X[m, n], y[m]\nparam tau = 0.01\nvar w[n], c\nminimize "
LASSO = HEAD + "sumsq(y - X@w - c)/(2*m) + tau*l1(w)"
SOFTMAX = """data X[m, n], y[m], Y[m, k] = onehot(y)
param tau
var W[n, k]
minimize sum(logsumexp(X@W, axis=1)) - sum(Y*(X@W)) + tau*sumsq(W)"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [od.Regressor(LASSO), od.Classifier(HEAD + "mean(logistic(-y*(X@w + c))) + tau*sumsq(w)", tau=0.01)],
)
def test_estimator_checks(estimator):
    check_estimator(estimator)


def test_regressor_in_a_grid_search():
    def search(estimator, param):
        pipeline = make_pipeline(StandardScaler(), estimator)
        return GridSearchCV(pipeline, {param: [1, 0.1, 0.01]}, cv=3).fit(A, B)

    ours, theirs = (
        search(od.Regressor(LASSO, tol=1e-10), "regressor__tau"),
        search(Lasso(tol=1e-10), "lasso__alpha"),
    )
    np.testing.assert_allclose(ours.predict(A), theirs.predict(A), atol=1e-4)
    np.testing.assert_allclose(ours.best_estimator_[-1].coef_, theirs.best_estimator_[-1].coef_, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        (HEAD + "sum(logistic(-y*(X@w))) + c^2 + tau*sumsq(w)", 2),
        (HEAD + "sum(logistic((1 - 2*y)*(X@w))) + c^2 + tau*sumsq(w)", 2),
        (HEAD + "sum(logistic(X@w) - y*(X@w)) + c^2 + tau*sumsq(w)", 2),
        (SOFTMAX, 3),
    ],
)
def test_classifier_matches_logistic_regression(text, classes):
    labels = np.array(["a", "b", "c"])[np.digitize(B, [0, 1][: classes - 1])]
    ours = od.Classifier(text, tau=0.5, tol=1e-10).fit(A, labels)
    theirs = LogisticRegression(fit_intercept=False, tol=1e-10).fit(A, labels)
    np.testing.assert_allclose(ours.predict_proba(A), theirs.predict_proba(A), atol=1e-4)
    assert (ours.predict(A) == theirs.predict(A)).all()


X, M, POINT = cp.Variable(6), cp.Variable((2, 3)), RANDOM.random(6) + 0.1
SQUARE = cp.Variable((3, 3), symmetric=True)
ATOMS = [
    cp.huber(X, 0.5), cp.pos(X - 0.5), cp.neg(X - 0.5), cp.logistic(X), cp.entr(X), cp.kl_div(X, 2),
    cp.rel_entr(X, 2), cp.sqrt(X), cp.inv_pos(X), cp.power(X, 1.5), cp.maximum(X, 0.3, 1 - X),
    cp.norm(M, 2, axis=0), cp.norm(M, "fro"), cp.norm(M, 1), cp.norm(X, "inf"), cp.norm(M, "nuc"),
    cp.sigma_max(M), cp.tv(X), cp.tv(M), cp.diff(X, 2), cp.cumsum(M, 1), cp.vec(M, order="F"),
    cp.reshape(X, (2, 3), order="C"), M[1, ::-1], X[[0, 3]], M[M.shape[0] - 1],
    cp.sum(M, axis=1, keepdims=True), cp.log_sum_exp(M, axis=1), cp.hstack([X, 2 * X]),
    cp.vstack([M, X[:3]]), cp.diag(X), cp.trace(SQUARE), cp.log_det(SQUARE), cp.lambda_max(SQUARE),
    cp.lambda_min(SQUARE), cp.upper_tri(SQUARE), M.T, cp.quad_form(X, A.T @ A),
    cp.matrix_frac(X[:3], SQUARE), cp.quad_over_lin(X, X[0]), cp.sum_largest(X, 2), cp.geo_mean(X),
    cp.multiply(POINT, X) / 2, cp.mean(X), cp.max(M, axis=0), cp.min(X), M + X[:3], cp.log1p(X),
]  # fmt: skip


@pytest.mark.parametrize("atom", ATOMS, ids=lambda atom: type(atom).__name__)
def test_cvxpy_atoms_keep_their_values(atom):
    X.value, M.value, SQUARE.value = POINT, POINT.reshape(2, 3) ** 2, A[:, :3].T @ A[:, :3]
    weights = np.arange(1.0, atom.size + 1).reshape(atom.shape)
    problem = od.from_cvxpy(cp.Problem(cp.Minimize(cp.sum(cp.multiply(weights, atom)))))
    given = [(problem.variables[variable.name()], variable.value) for variable in atom.variables()]
    value = od.expressions.Values(given).numeric(problem.model.objective)
    assert value == pytest.approx(np.sum(weights * np.reshape(atom.value, atom.shape)))


def test_cvxpy_gets_values_and_duals_back():
    x, tau = cp.Variable(6, nonneg=True), cp.Parameter(nonneg=True, value=1)
    budget, cap = cp.sum(x) == 1, x <= 0.4
    theirs = cp.Problem(cp.Minimize(cp.sum_squares(A @ x - B) + tau * cp.norm1(x)), [budget, cap])
    ours = od.from_cvxpy(theirs)
    tau.value = 3
    result = ours.solve(tol=1e-10)
    found = x.value, budget.dual_value, cap.dual_value
    assert result.objective == pytest.approx(theirs.solve("CLARABEL"))
    for mine, other in zip(found, (x.value, budget.dual_value, cap.dual_value), strict=True):
        np.testing.assert_allclose(mine, other, atol=2e-3)
    with pytest.raises(od.UnsupportedError, match="xexp"):
        od.from_cvxpy(cp.Problem(cp.Minimize(cp.sum(cp.xexp(x)))))
    with pytest.raises(od.UnsupportedError, match="integer"):
        od.from_cvxpy(cp.Problem(cp.Minimize(cp.Variable(integer=True))))


def test_nothing_heavy_is_imported_until_used():
    code = "import sys, optdsl.cli.commands; print({'sklearn', 'cvxpy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
