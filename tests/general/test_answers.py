"""Statuses, duals and exact values from the solvers that split a model."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.fft import dct
from scipy.optimize import linprog
from scipy.sparse.linalg import aslinearoperator

import optdsl as od

BOTH = pytest.mark.parametrize("solver", ["interior-point", "admm"])
UNITS = pytest.mark.parametrize("unit", [1e-8, 1.0, 1e8])


@BOTH
@UNITS
def test_a_conflict_names_only_its_own_lines(solver, unit):
    text = """var x[4], t
minimize sumsq(x) + l1(x - 1) + t
subject to
    t >= 0
    x[0] + x[1] >= 2*s
    sum(x) <= 50*s
    l2(x[:2]) <= s
    x[2] - x[3] == s"""
    result = od.parse(text, s=unit).solve(solver)
    assert result.status == "infeasible"
    assert [line for line in range(1, 9) if f"line {line}:" in result.message] == [5, 7]


@BOTH
@pytest.mark.parametrize(
    "constraints",
    [
        "x[0] + x[1] <= 1, x[0] + x[1] >= 1.0001",
        "sum(x) == 1, 2*sum(x) == 3",
        "diff(x) >= 1, x[2] <= x[0]",
        "zeros(1, 3)@x >= 1",
        "sum(exp(x)) <= 1, sum(x) >= 0",
        "abs(x - x[0]) <= -1",
        "sumsq(x) <= 1, l1(x - 2) <= 1",
        "sum(sqrt(x)) >= 4, sum(x) <= 3",
    ],
)
def test_infeasible(solver, constraints):
    assert (
        od.parse(f"var x[3]\nminimize linf(x) + x[0]\nsubject to {constraints}").solve(solver).status
        == "infeasible"
    )


@BOTH
def test_infeasible_outranks_a_ray(solver):
    problem = od.parse("var x[2], z\nminimize z\nsubject to x[0] - x[1] >= 1, x[1] - x[0] >= 1")
    assert problem.solve(solver).status == "infeasible"


@BOTH
@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("minimize l1(x - 1) + y subject to y <= sum(x)", "y"),
        ("minimize x[0] - x[1] + y^2 subject to x[0] + x[1] == y", "x"),
        ("minimize l2(x) - 2*y subject to y <= x[0] + 1", "x, y"),
        ("minimize 1e-9*y + linf(x - 1) + x[0]/2", "y"),
        ("maximize log(y) - l1(x) subject to x[0] + x[1] >= 1", "y"),
        ("minimize y subject to sumsq(x) <= -y, x[0] >= x[1] + 1", "y"),
        ("minimize exp(y) + l1(x) subject to x[0] + x[1] >= 1 + exp(y)", "y"),
    ],
)
def test_unbounded_names_the_variables(solver, model, names):
    result = od.parse("var x[2], y\n" + model).solve(solver, time_limit=5)
    assert result.status == "unbounded"
    assert f"as {names} runs" in result.message


@BOTH
@pytest.mark.parametrize("seed", range(3))
def test_a_linear_program_in_any_units(solver, seed):
    rng = np.random.default_rng(seed)
    A, c = rng.uniform(0.1, 1, (6, 14)), rng.uniform(0.5, 1, 14)
    b = A @ rng.random(14)
    vertex = linprog(c, A_eq=A, b_eq=b)
    rows, columns, cost = (
        10.0 ** rng.integers(-8, 9, 6),
        10.0 ** rng.integers(-8, 9, 14),
        10.0 ** (8 * seed - 8),
    )
    problem = od.parse(
        "minimize c@x subject to rows: A@x == b, x >= 0",
        A=rows[:, None] * A * columns,
        b=rows * b,
        c=cost * c * columns,
    )
    result = problem.solve(solver)
    assert result.status == "optimal"
    assert result.objective == pytest.approx(cost * vertex.fun, rel=1e-6)
    np.testing.assert_allclose(result["x"] * columns, vertex.x, rtol=1e-4, atol=0)
    np.testing.assert_allclose(result.duals["rows"] * rows / cost, -vertex.eqlin.marginals, rtol=1e-4)


@BOTH
@UNITS
@pytest.mark.parametrize("ball", ["l2(x) <= s", "sumsq(x) <= s^2", "quad_form(x, eye(2)) <= s^2"])
def test_a_ball_in_any_units(solver, unit, ball):
    result = od.parse(f"var x[2]\nminimize 3*x[0] + 4*x[1] subject to {ball}", s=unit).solve(solver)
    assert result.status == "optimal"
    np.testing.assert_allclose(result["x"], [-0.6 * unit, -0.8 * unit], rtol=3e-3)
    assert result.objective == pytest.approx(-5 * unit, rel=1e-6)


@BOTH
@pytest.mark.parametrize(
    "model",
    [
        "minimize l1(A@x - A@ones(3)) subject to sum(x) <= 5",
        "minimize l2(A@x - A@ones(3)) subject to sum(x) <= 5",
        "minimize sumsq(A@x - A@ones(3)) subject to diff(x) >= 0",
        "minimize linf(A@x) + l1(x) subject to diff(x) >= 0",
        "minimize 0 subject to A@x <= 1, l2(x - 1) <= 3",
    ],
)
def test_an_optimum_of_zero(solver, model):
    result = od.parse("var x[3]\n" + model, A=np.random.default_rng(0).standard_normal((7, 3))).solve(solver)
    assert result.status == "optimal"
    assert abs(result.objective) < 1e-10


@BOTH
def test_a_far_bound_does_not_loosen_the_answer(solver):
    result = od.parse("var x[2]\nminimize sumsq(x - 1) + l1(diff(x) - 4) subject to abs(x) <= 1e12").solve(
        solver
    )
    assert result.status == "optimal"
    assert result.objective == pytest.approx(3.5, rel=1e-6)


@BOTH
@pytest.mark.parametrize("store", [np.array, sp.csr_array, aslinearoperator])
def test_basis_pursuit_has_exact_zeros(solver, store):
    A, truth = np.random.default_rng(1).standard_normal((30, 60)), np.r_[2.0, -1, 0.5, np.zeros(57)]
    result = od.parse("minimize l1(x) subject to A@x == b", A=store(A), b=A @ truth).solve(solver)
    assert result.status == "optimal"
    np.testing.assert_allclose(result["x"], truth, rtol=1e-5, atol=0)


@BOTH
def test_overlapping_groups_have_exact_zeros(solver):
    text = "var x[5]\nminimize 0.5*sumsq(x - y) + group_l1(x, [[0, 1, 2], [2, 3, 4]])"
    result = od.parse(text, y=[3, 4, 0.1, 0.2, 0.1]).solve(solver)
    np.testing.assert_allclose(result["x"], [2.4, 3.2, 0, 0, 0], rtol=1e-3, atol=0)


@BOTH
def test_infinite_weights_and_bounds(solver):
    text = "var x[3]\nminimize sumsq(x - 3) + w@abs(diff(x) - 1) subject to x[0] + x <= top"
    result = od.parse(text, w=[np.inf, 0], top=[np.inf, 4, np.inf]).solve(solver)
    assert result.status == "optimal"
    np.testing.assert_allclose(result["x"], [1.5, 2.5, 3], rtol=1e-4)


def test_admm_takes_a_map_too_large_to_form():
    rng = np.random.default_rng(0)
    y = rng.standard_normal(600)
    result = od.parse("minimize sumsq(x - y) subject to abs(cumsum(x)) <= 3", y=y).solve("admm")
    written_out = od.parse("minimize sumsq(x - y) subject to abs(L@x) <= 3", y=y, L=np.tri(600)).solve()
    assert result.status == "optimal"
    assert result.objective == pytest.approx(written_out.objective, rel=2e-6)


@pytest.mark.parametrize("limits", ["", ", F[:3]@x <= 0.001, -1e-4 <= F[3]@x <= 1e-4"])
def test_few_rows_go_to_the_dual_newton_method(limits):
    rng = np.random.default_rng(0)
    problem = od.parse(
        "minimize sumsq(F@x) + sumsq(s*x) - mu@x + 0.01*l1(x - 0.001)\n"
        f"subject to budget: sum(x) == 1, 0 <= x <= 0.02{limits}",
        F=0.1 * rng.standard_normal((20, 1000)),
        s=rng.uniform(0.1, 0.4, 1000),
        mu=0.05 * rng.standard_normal(1000),
    )
    result, other = problem.solve(), problem.solve("interior-point", tol=1e-9)
    assert (result.solver, result.status) == ("dual-newton", "optimal")
    assert result.objective == pytest.approx(other.objective, rel=1e-6)
    assert result.duals["budget"] == pytest.approx(other.duals["budget"], rel=1e-3)


def test_explain_shows_the_split():
    problem = od.parse("var x[50]\nminimize sumsq(x - 1) + l1(diff(x, 2))\nsubject to l2(x) <= 1")
    text = str(problem.explain("admm"))
    assert "l1(diff(x, 2))" in text.partition("Solver:")[2]
    assert "second-order cones" in text
    assert "linear step" in text


@BOTH
def test_limits_end_with_the_value_of_the_point(solver):
    rng = np.random.default_rng(0)
    A, b = rng.standard_normal((40, 9)), rng.standard_normal(40)
    result = od.parse("minimize linf(A@x - b)", A=A, b=b).solve(solver, max_iter=3)
    assert (result.status, result.iterations) == ("iteration_limit", 3)
    assert result.objective == pytest.approx(np.abs(A @ result["x"] - b).max())


def test_a_refusal_names_the_term():
    with pytest.raises(od.ModelError, match=r"sin\(x\) is not proved convex"):
        od.parse("var x\nminimize abs(x) + sin(x)").solve("admm")
    with pytest.raises(od.ModelError, match=r"nuclear\(X\)"):
        od.parse("var X[2, 2]\nminimize nuclear(X)").solve("interior-point")


@pytest.mark.parametrize(
    "model",
    [
        "minimize 0.5*sumsq(r) + l1(x) subject to named: r == A@x - b",
        "minimize sum(logistic(r)) + 0.1*l1(x) subject to named: A@x == 2*r + b, x >= -0.1",
        "maximize sum(r) - sumsq(r) subject to named: b*r + A@x == 1",
    ],
)
def test_a_defined_variable_is_substituted_away(model):
    rng = np.random.default_rng(0)
    problem = od.parse(
        "var x[8], r[300]\n" + model, A=rng.standard_normal((300, 8)), b=rng.uniform(1, 2, 300)
    )
    assert "substituted = r" in str(problem.explain())
    result, other = problem.solve(tol=1e-10), problem.solve("interior-point", tol=1e-10)
    assert result.status == "optimal"
    assert result.certificate == "duality gap"
    np.testing.assert_allclose(result["r"], other["r"], atol=1e-4)
    np.testing.assert_allclose(result.duals["named"], other.duals["named"], atol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        "minimize sumsq(r - b) + l1(dct(x)) subject to r == x",
        "minimize sumsq(r - b) + l1(x) subject to dct(r) == x",
        "minimize sumsq(r - b) + l1(x) subject to r == idct(x)",
        "minimize sumsq(x - b) + l1(r) subject to r == dct(x)",
    ],
)
def test_substitution_keeps_each_variables_basis(model):
    b = np.random.default_rng(0).standard_normal(16)
    sizes = np.abs(dct(b, norm="ortho"))
    optimum = np.sum(np.where(sizes > 0.5, sizes - 0.25, sizes**2))
    problem = od.parse("var x[16], r[16]\n" + model, b=b)
    for solver in problem.explain().eligible:
        result = problem.solve(solver)
        assert result.status == "optimal", solver
        assert result.objective == pytest.approx(optimum, rel=1e-5), solver
        assert result[problem.model.objective] == pytest.approx(optimum, rel=1e-5), solver


@pytest.mark.parametrize(
    ("model", "shape", "step"),
    [
        ("sum(huber(A@x - b)) + linf(x)", (1500, 30), "without the unknowns that lie in one row"),
        ("l1(A@x - b) + l1(x)", (1500, 30), "dense Cholesky"),
        ("sumsq(A@x - b) + l1(x - 1) + sumsq(x)", (30, 1500), "diagonal plus low rank"),
        ("sumsq(x - A[0]) + l1(diff(x, 3))", (1, 1500), "banded"),
        ("sumsq(x - A[0]) + l1(diff(x)) + 100*linf(x)", (1, 1500), "sparse LDL"),
    ],
)
def test_the_linear_step_follows_the_maps(model, shape, step):
    rng = np.random.default_rng(0)
    A, b = rng.standard_normal(shape), rng.standard_normal(shape[0])
    problem = od.parse(f"var x[{shape[1]}]\nminimize {model}", A=A, b=b)
    assert step in str(problem.explain("interior-point"))
    result, other = problem.solve("interior-point"), problem.solve("admm", tol=1e-4)
    assert result.status == other.status == "optimal"
    assert result.objective == pytest.approx(other.objective, rel=1e-4)
