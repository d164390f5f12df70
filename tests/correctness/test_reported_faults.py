"""Small models of kinds that other tools were reported to get wrong. The ids name the reports."""

from math import inf, log

import numpy as np
import pytest
import scipy.sparse as sp

import optdsl as od

STAMPS = 1.6e12 + 500.0 * np.arange(30)
ROWS = np.array([[0.0], [1], [0], [2], [5]])
SKEWED = np.vander(np.linspace(1e-4, 1e-3, 9), 3)
WEIGHTED = "var x[1], c\nminimize sum(w*(A@x + c - b)^2)"

# A model, its data, and the right values, in which a 0 is exact.
SOLVED = {
    "cvxpy 513: the value of a form of order one": (
        "var x[2]\nlet f = quad_form(B@x, [[2]]) - sum(B@x)\nminimize f",
        {"B": [[1, 3]]},
        {"f": -0.125},
    ),
    "cvxpy 657: the best of many close scores": (
        "var x[900]\nmaximize s@x subject to x >= 0, sum(x) == 1",
        {"s": 1 + 1e-4 * np.arange(900)},
        {"x": np.eye(900)[-1]},
    ),
    "cvxpy 682: a function of a param alone": (
        "param a = -2\nvar x\nlet f = x^2 + abs(a)\nminimize f",
        {},
        {"f": 2},
    ),
    "cvxpy 793: the largest entry along an axis": (
        "var x[2, 3]\nminimize sum(C*x) subject to linf(x, axis=0) <= [1, 2, 3]",
        {"C": [[1, -2, 3], [-1, -1, 2]]},
        {"x": [[-1, 2, -3], [1, 2, -3]]},
    ),
    "cvxpy 1116: tiny variances are not unbounded": (
        "var x[3]\nminimize quad_form(x, diag(v)) - 0.04*sum(x) subject to x[0] - x[1] <= 0",
        {"v": [1e-7, 3e-7, 8e-7]},
        {"x": [1e5, 1e5, 2.5e4]},
    ),
    "cvxpy 1146: weights a little below zero": (
        "var x[4]\nminimize quad_over_lin(b - x, 50) subject to sum(x) == 1, x >= 0, x <= 1",
        {"b": [0.7, -0.2, 0.5, 0.05]},
        {"x": [0.6, 0, 0.4, 0]},
    ),
    "cvxpy 1201: flows a little below zero": (
        "var x[5]\nminimize sum(x) subject to E@x == [1, 0, 0, -1], 0 <= x <= 1",
        {"E": [[1, 0, 0, 0, 0], [-1, 1, 1, 0, -1], [0, -1, 0, 1, 1], [0, 0, -1, -1, 0]]},
        {"x": [1, 0, 1, 0, 0]},
    ),
    "cvxpy 1678: running sums along an axis of one": (
        "var x[3, 1]\nminimize 0 subject to cumsum(x, axis=1) == 2",
        {},
        {"x": [[2]] * 3},
    ),
    "osqp 485: a feasible set of one point": (
        "var x[2]\nminimize sumsq(x - 9) subject to x[0] + x[1] <= 0.3, x[0] - x[1] >= -0.1, 3*x[1] >= 0.6",
        {},
        {"x": [0.1, 0.2]},
    ),
    "scs 121: a bound that others imply": (
        "var x[3]\nmaximize [3, 2, 1]@x subject to 0 <= x <= 1, x <= 0.5, sum(x) == 1, l2(x) <= 5",
        {},
        {"x": [0.5, 0.5, 0]},
    ),
    "scs 234: a large objective is not infeasible": (
        "var x[3000]\nlet f = sumsq(x - s)\nminimize f subject to x >= 0, sum(x) == 3, x[1:] + x[:-1] <= 50",
        {"s": 10.0 * np.arange(3000)},
        {"f": 100 * 2999 * 3000 * 5999 / 6 - 6 * 29990 + 9},
    ),
    "scikit-learn 5362: targets that are integers": (
        "var x[2]\nminimize 0.5*sumsq(A@x - b) + l1(x)",
        {"A": np.int8([[100, 0], [0, 2]]), "b": np.uint8([250, 1])},
        {"x": [2.4999, 0.25]},
    ),
    "scikit-learn 7130: several targets of a sparse design": (
        "var x[2, 2]\nminimize 0.5*sumsq(A@x - B) + l1(x)",
        {"A": sp.coo_matrix([[0, 1], [2, 0]]), "B": [[3, 0.5], [1, -4]]},
        {"x": [[0.25, -1.75], [2, 0]]},
    ),
    "scikit-learn 14902: an order on mixed types": (
        "var x[3]\nminimize sum(w*(x - b)^2) subject to diff(x) >= 0",
        {"w": np.float32([1, 3, 1]), "b": np.int64([4, 1, 5])},
        {"x": [1.75, 1.75, 5]},
    ),
    "scikit-learn 15438: a sparse ridge with weights and an intercept": (
        f"{WEIGHTED} + 4*sumsq(x)",
        {"A": sp.csr_matrix(ROWS), "b": [1, 3, 1, 5, 99], "w": [1, 4, 1, 2, 0]},
        {"x": [1], "c": 2},
    ),
    "scikit-learn 19578: sparse columns of very different sizes, with weights": (
        "var x[3]\nminimize sum(w*(A@x - b)^2)",
        {"A": sp.csr_matrix(SKEWED), "b": SKEWED @ [4e6, -2e3, 1], "w": 3.0 ** np.arange(9)},
        {"x": [4e6, -2e3, 1]},
    ),
    "scikit-learn 27777: a robust line through timestamps": (
        "var x, c\nminimize sum(huber(t*x + c - b, 1.35))",
        {"t": STAMPS, "b": 3e-3 * (STAMPS - STAMPS[0]) + 2},
        {"x": 3e-3},
    ),
    "scikit-learn 27777: the same with labels": (
        "var x, c\nminimize sum(logistic(-y*(t*x + c)))",
        {"t": 1.6e12 + np.repeat([0, 1e4], 4), "y": [1, -1, -1, -1, 1, 1, 1, -1]},
        {"x": 2 * log(3) / 1e4},
    ),
    "skglm 178: slope with equal weights is the lasso": (
        "var x[5]\nminimize 0.5*sumsq(x - b) + slope(x, ones(5))",
        {"b": [1.5, 0.4, -0.95, 2.25, 0.99]},
        {"x": [0.5, 0, 0, 1.25, 0]},
    ),
    "skglm 332: one unpenalised entry in a sparse group": (
        "var x[4]\nminimize 0.5*sumsq(x - b) + l1(w*x) + group_l1(x, [0, 0, 1, 1])",
        {"b": [0.5, 3, 1.5, -4], "w": [1, 0, 2, 1]},
        {"x": [0, 2, 0, -2]},
    ),
    "glum 578: bounds on a constant column": (
        "var x[2]\nminimize sumsq(A@x - b) subject to [-inf, 1] <= x <= [0.5, 9]",
        {"A": [[4, -1], [4, 1]], "b": [7, 13]},
        {"x": [0.5, 3]},
    ),
    "siglasso 1: glmnet on a constant target": (
        "var x[1], c\nminimize sumsq(standardize(A)@x + c - b) + 0.1*l1(x)",
        {"A": ROWS, "b": [4] * 5},
        {"x": [0], "c": 4},
    ),
    "pyglmnet 170: a group that is all zero": (
        "var x[4]\nminimize 0.5*sumsq(x - b) + group_l1(x, [0, 0, 1, 1])",
        {"b": [0, 0, 3, 4]},
        {"x": [0, 0, 2.4, 3.2]},
    ),
    "celer 292: a group of infinite weight": (
        "var x[4]\nminimize 0.5*sumsq(x - b) + group_l1(x, [0, 0, 1, 1], w)",
        {"b": [9, 9, 3, 4], "w": [inf, 1]},
        {"x": [0, 0, 2.4, 3.2]},
    ),
}
UNSOLVABLE = {
    "scs 14: a conflict beside a ray": (
        "var x, y\nminimize -x - 2*y subject to 1 <= x, x <= 0",
        "infeasible",
    ),
    "osqp 256: a narrow conflict beside a ray": (
        "var x[2]\nminimize x[0] subject to sum(x) <= 0, 2*sum(x) >= 1e-5",
        "infeasible",
    ),
    "osqp 144: a matrix that no scaling makes doubly stochastic": (
        "var x[2]\nminimize 0.5*sumsq(x) - sum(x) subject to [[1, 0], [1, 1], [0, 1]]@x == 1, x >= 0",
        "infeasible",
    ),
    "ecos 59: a ray is not a conflict": (
        "var x[2]\nmaximize sum(x) subject to [[3, 1], [1, 2]]@x >= 1, x >= 0",
        "unbounded",
    ),
}


@pytest.mark.parametrize("report", SOLVED)
def test_values(report):
    text, data, values = SOLVED[report]
    result = od.parse(text, **data).solve()
    assert result.status == "optimal"
    for name, right in values.items():
        np.testing.assert_allclose(result[name], np.array(right, float), rtol=1e-2, strict=True)


@pytest.mark.parametrize("report", UNSOLVABLE)
def test_statuses(report):
    text, status = UNSOLVABLE[report]
    assert od.parse(text).solve().status == status


@pytest.mark.parametrize("solver", ["auto", "interior-point", "admm"])
def test_cvxpy_591_duals_of_bounds_balance_the_gradient(solver):
    text = "var x[3]\nminimize sumsq(x - [-1, 0.5, 4]) subject to low: 0 <= x, high: x <= 1"
    duals = od.parse(text).solve(solver).duals
    np.testing.assert_allclose([duals["low"], duals["high"]], [[2, 0, 0], [0, 0, 6]], atol=1e-5)


@pytest.mark.parametrize(
    "loss", ["sumsq(r) + l1(x)", "l1(r)", "l2(r)", "sum(huber(r))", "sum(exp(r/50) - r/50)"]
)
@pytest.mark.parametrize("residual", ["A@x + c - b", "b - A@x + c"])
def test_an_intercept_takes_up_the_level_of_timestamps(loss, residual):
    rng = np.random.default_rng(0)
    A, b = np.c_[STAMPS, rng.standard_normal(30)], np.arange(30) + rng.standard_normal(30)
    text = f"var x[2], c\nlet r = {residual}\nminimize {loss}"
    problem, near = od.parse(text, A=A, b=b), od.parse(text, A=A - [STAMPS[0], 0], b=b).solve(tol=1e-9)
    first = problem.solve(tol=1e-9)
    for result in (first, problem.solve(start=first, time_limit=60)):
        assert result.status == "optimal"
        np.testing.assert_allclose(result["r"], near["r"], atol=1e-2)


def test_a_penalised_intercept_is_left_as_it_is():
    t, b = 1e3 + np.array([0, 0.01, 0.02]), np.array([1.0, 2, 4])
    result = od.parse("var x, c\nminimize sumsq(t*x + c - b) + 1e-8*c^2", t=t, b=b).solve()
    right = np.linalg.lstsq(np.r_[np.c_[t, np.ones(3)], [[0, 1e-4]]], np.r_[b, 0])[0]
    assert [result["x"], result["c"]] == pytest.approx(right, rel=1e-3)
