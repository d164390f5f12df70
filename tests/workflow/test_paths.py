import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import lasso_path

import optdsl as od

LASSO = "data A[m, n], b[m]\nparam tau = 1\nvar x[n]\nminimize 0.5*sumsq(A@x - b) + tau*l1(x)"


def data(m, n, seed=0):
    random = np.random.default_rng(seed)
    A = random.standard_normal((m, n))
    return A, A[:, :5].sum(axis=1) + random.standard_normal(m)


@pytest.mark.parametrize("shape", [(30, 8), (20, 60), (40, 300), (130, 4100), (1300, 220)])
def test_lasso_path_matches_scikit_learn(shape):
    A, b = data(*shape)
    path = od.parse(LASSO, A=A, b=b).path("tau", count=40, ratio=0.03)
    assert path.values[0] == pytest.approx(np.abs(A.T @ b).max(), rel=1e-12)
    assert path[0].nonzeros == 0 < path[1].nonzeros
    assert {result.status for result in path} == {"optimal"}
    expected = lasso_path(A, b, alphas=path.values / len(b), tol=1e-11, max_iter=10**5)[1].T
    np.testing.assert_allclose(path["x"], expected, atol=1e-5)


@pytest.mark.parametrize("n", [12, 240])
@pytest.mark.parametrize(
    "objective",
    [
        "sumsq(A@x + c - b) + tau*l1(x)",
        "sumsq(A@x + c - b)/(2*m) + tau*(0.3*l1(x) + sumsq(x))/m",
        "sumsq(S@x + c - b) + tau*l1(x - 0.1)",
        "sumsq(hstack(A[:, :n//2], A[:, :n//2])@x + c - b) + (tau + 1)*l1(x)",
        "sumsq(A@x + c - b) + tau*sumsq(x)",
        "sumsq(A@x + c - b) + tau*sum(x) subject to 0 <= x <= 0.4",
        "sum(logistic(-signs(b > 0)*(A@x + c))) + tau*l1(x)",
        "sum(huber(A@x + c - b)) + tau*l1(x)",
        "sum(exp(A@x + c) - (b > 0)*(A@x + c)) + tau*l1(x)",
        "sumsq(A@x + c - b) + tau*group_l1(x, G)",
        "tau*sumsq(A@x + c - b) + 20*l1(x)",
        "sumsq(A@x + c - b) subject to l1(x) <= tau/10",
    ],
)
def test_each_result_is_that_of_a_solve(objective, n):
    A, b = data(40, n)
    given = {"A": A, "b": b, "S": sp.csr_array(A * (A > 1)), "G": np.arange(n) // 3}
    problem = od.parse(f"data A[m, n]\nparam tau = 1\nvar x[n], c\nminimize {objective}", **given)
    path = problem.path("tau", [3, 30, 9, 8, 7, 6, 6, 1])
    assert problem.parameters["tau"].value == 1
    for value, result in zip(path.values[::2], path[::2], strict=True):
        problem.parameters["tau"].value = value
        assert result.status == "optimal"
        assert result["tau"] == value
        assert result.objective == pytest.approx(float(result[problem.model.objective]), rel=1e-9)
        assert result.objective == pytest.approx(problem.solve().objective, rel=2e-6)


@pytest.mark.parametrize("loss", ["sumsq(A@x + c - b)", "sum(logistic(-signs(b > 0)*(A@x + c)))"])
def test_a_screened_path_with_an_intercept_and_uneven_columns(loss):
    A, b = data(130, 4100)
    A = (A + 5) * np.geomspace(1, 1e-3, 4100)
    problem = od.parse(f"param tau = 1\nvar x[4100], c\nminimize {loss} + tau*l1(x)", A=A, b=b)
    path = problem.path("tau", count=40, ratio=0.1)
    assert {result.status for result in path} == {"optimal"}
    for k in (7, 22, 39):
        problem.parameters["tau"].value = path.values[k]
        assert path[k].objective == pytest.approx(problem.solve().objective, rel=2e-6)
    threaded, serial = (problem.cross_validate("tau", path.values[::13], folds=2, threads=k) for k in (2, 1))
    np.testing.assert_allclose(threaded.scores, serial.scores, rtol=1e-3)


def test_grids_start_where_the_penalised_variables_vanish():
    A, b = data(30, 6)
    x, c, tau = od.Variable(6, "x"), od.Variable(name="c"), od.Parameter(1, "tau")
    pulls = A.T @ (b - b.mean())
    grouped = od.minimize(0.5 * od.sumsq(A @ x + c - b) + tau * od.group_l1(x, [0, 0, 0, 1, 1, 1]))
    top = np.linalg.norm(pulls.reshape(2, 3), axis=1).max()
    assert grouped.path(tau, count=2).values[0] == pytest.approx(top)
    fused = od.minimize(0.5 * od.sumsq(x - b[:6]) + tau * od.tv(x))
    top = np.abs(np.cumsum(b[:6] - b[:6].mean())).max()
    assert fused.path(tau, count=2).values[0] == pytest.approx(top, rel=0.05)


def test_limits_and_faults():
    A, b = data(30, 8)
    problem = od.parse(LASSO, A=A, b=b)
    assert {result.status for result in problem.path("tau", [2, 1], time_limit=0)} == {"time_limit"}
    assert [r.status for r in problem.path("tau", [2, 1], callback=lambda _: True)] == ["interrupted"]
    assert {result.solver for result in problem.path("tau", [2, 1], solver="fista")} == {"fista"}
    for arguments, cause in [(("taux",), "'tau'"), (("tau", []), "shape"), (("tau", [1, np.nan]), "NaN")]:
        with pytest.raises(od.ModelError, match=cause):
            problem.path(*arguments)


def test_solving_again_never_uses_stale_data():
    A, b = data(30, 8)
    problem = od.parse(LASSO.replace("0.5*", "w*"), A=A, b=b, w=0.5)
    result = problem.solve()
    for step, tau in enumerate([2, 3, 1, 4, 5, 2, 7]):
        problem.parameters["tau"].value = tau
        A[0, 0] += step == 2
        b[1] += step == 3
        if step == 5:
            problem.parameters["w"].value = 2
        result = problem.solve(start=result)
        assert result.objective == pytest.approx(problem.solve().objective, rel=2e-6)
    assert pickle.loads(pickle.dumps(problem)).solve().objective == pytest.approx(result.objective)


def test_long_sums_pickle():
    x = od.Variable(2, "x")
    problem = od.minimize(sum((x[k % 2] * float(k) for k in range(3000)), od.sumsq(x)))
    result = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(problem)).solve()))
    np.testing.assert_allclose(result["x"], [-1499 * 750, -1500 * 750], rtol=1e-3)
    assert float(result[result.model.objective]) == pytest.approx(result.objective)
