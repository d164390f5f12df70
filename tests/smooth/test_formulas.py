"""Formulas and constraints that are not convex, or have no duality gap, against known answers."""

import numpy as np
import pytest
from scipy.optimize import least_squares

import optdsl as od

METHODS = ["auto", "newton-cg", "lbfgs", "nonlinear-cg"]
t = np.linspace(50, 800, 25)
y = 240 * (1 - np.exp(-5e-4 * t)) + np.random.default_rng(0).normal(0, 0.1, 25)


def saturation(bounds=(-np.inf, np.inf)):
    fit = least_squares(
        lambda b: b[0] * (1 - np.exp(-b[1] * t)) - y,
        [200, 5e-4],
        bounds=bounds,
        x_scale="jac",
        xtol=1e-14,
        ftol=1e-14,
        gtol=None,
    )
    return fit.x


@pytest.mark.parametrize("start", ["", " = [500, 1e-4]"])
@pytest.mark.parametrize("of_t, of_y", [(1, 1), (1e-6, 1e8), (1e5, 1e-8)])
def test_curve_fit_in_any_units(start, of_t, of_y):
    start = start and f" = [{500 * of_y}, {1e-4 / of_t}]"
    if not start and of_t != 1:
        start = f" = [0, {1e-4 / of_t}]"
    result = od.parse(
        f"var b[2]{start}\nminimize sumsq(b[0]*(1 - exp(-b[1]*t)) - y)", t=t * of_t, y=y * of_y
    ).solve()
    assert result.status == "stationary"
    np.testing.assert_allclose(result["b"] * [1 / of_y, of_t], saturation(), rtol=1e-6)


@pytest.mark.parametrize("solver", METHODS[:3])
def test_curve_fit_at_a_bound(solver):
    text = "var b[2] = [100, 1e-3]\nminimize sumsq(b[0]*(1 - exp(-b[1]*t)) - y) subject to cap: b[0] <= 220"
    result = od.parse(text, t=t, y=y).solve(solver)
    right = saturation((-np.inf, [220, np.inf]))
    assert (result.status, result["b"][0]) == ("stationary", 220)
    assert result["b"][1] == pytest.approx(right[1], rel=1e-5)
    rise = 1 - np.exp(-right[1] * t)
    assert result.duals["cap"] == pytest.approx(-2 * (220 * rise - y) @ rise, rel=1e-2)


@pytest.mark.parametrize("solver", METHODS[:3])
def test_single_index_model_with_an_l1_term(solver):
    random = np.random.default_rng(1)
    A = random.standard_normal((80, 40))
    b = np.tanh(A[:, :3] @ [1, -1, 0.5]) + 0.05 * random.standard_normal(80)
    result = od.parse("var x[40]\nminimize sumsq(tanh(A@x) - b) + l1(x)", A=A, b=b).solve(solver, tol=1e-10)
    x = result["x"]
    fit = np.tanh(A @ x)
    gradient = 2 * A.T @ ((fit - b) * (1 - fit**2))
    assert result.status == "stationary" and 3 <= np.count_nonzero(x) < 20
    np.testing.assert_allclose(gradient[x != 0], -np.sign(x[x != 0]), atol=1e-3)
    assert np.abs(gradient).max() < 1.001


@pytest.mark.parametrize("solver", METHODS)
@pytest.mark.parametrize("size", [2, 100])
def test_rosenbrock_reaches_an_optimum_of_zero(solver, size):
    text = f"var x[{size}] = 0.5\nminimize 100*sumsq(x[1:] - x[:-1]^2) + sumsq(1 - x[:-1])"
    result = od.parse(text).solve(solver)
    assert result.status == "stationary"
    np.testing.assert_allclose(result["x"], 1, rtol=1e-6)


@pytest.mark.parametrize("solver", METHODS)
def test_factors_leave_the_saddle_at_zero(solver):
    M = np.random.default_rng(2).standard_normal((30, 20))
    result = od.parse("var U[30, 3], V[20, 3]\nminimize sumsq(U@V.T - M)", M=M).solve(solver)
    assert result.status == "stationary"
    assert result.objective == pytest.approx(np.sum(np.linalg.svd(M)[1][3:] ** 2), rel=1e-5)


@pytest.mark.parametrize("solver", METHODS)
@pytest.mark.parametrize(
    "text, status, least",
    [
        ("var x = 1e-9\nminimize 100 + (x^2 - 1)^2", "stationary", 100),  # beside a saddle
        ("var x = 3\nminimize x^4 - 4*x", "optimal", -3),
        ("var x = 3\nminimize x^4", "optimal", 0),
        ("var x[3] = 2\nminimize exp(sumsq(x - 1)) + exp(sumsq(x + 1))", "optimal", 2 * np.exp(3)),
        (
            "var x[2] = 9\nminimize -log(1 - sumsq(x)) + 2*x[0]",
            "optimal",
            1 - 5**0.5 - np.log((5**0.5 - 1) / 2),
        ),
        ("var x = 1e-200\nminimize 5 + exp(x^2) - 2*sqrt(x)", "optimal", 4.86822),  # at the edge of a domain
        ("var x, y\nminimize exp(exp(x)) + exp(y^2)", "unbounded", None),
        ("var x = 1, y = 1\nminimize x*y + sin(x)", "unbounded", None),
        ("var x = 1\nminimize -x^2", "unbounded", None),
        ("var x[2] = 0.1\nminimize -sumsq(x) subject to -1 <= x <= 2", "stationary", -8),
        ("var x = -3\nminimize log(x)^2 + 1/x + x", "stationary", 2),
    ],
)
def test_small_formulas(text, status, least, solver):
    result = od.parse(text).solve(solver, time_limit=5)
    assert result.status == status
    assert least is None or result.objective == pytest.approx(least, rel=1e-3, abs=1e-30)


@pytest.mark.parametrize("solver", METHODS)
def test_a_bounded_loss_from_its_inflection(solver):
    random = np.random.default_rng(4)
    A = random.standard_normal((200, 5))
    labels = np.sign(A[:, 0] + 0.2 + 0.3 * random.standard_normal(200))
    text = "var x[5], c\nminimize sum(sigmoid(-y*(A@x + c))) + sumsq(x)"
    result = od.parse(text, A=A, y=labels).solve(solver)
    assert result.status == "stationary"
    assert np.mean(np.sign(A @ result["x"] + result["c"]) == labels) > 0.85


@pytest.mark.parametrize("units", [1, 1e-7, 1e7])
def test_hock_schittkowski_71(units):
    text = f"""var x[4] = [1, 5, 5, 1]
    minimize {units}*(x[0]*x[3]*(x[0] + x[1] + x[2]) + x[2])
    subject to
        product: x[0]*x[1]*x[2]*x[3]/{units} >= 25/{units}
        sphere: sumsq(x) == 40
        1 <= x <= 5"""
    result = od.parse(text).solve()
    assert result.status == "stationary"
    assert result.objective / units == pytest.approx(17.0140173, rel=1e-6)
    np.testing.assert_allclose(result["x"], [1, 4.7429996, 3.8211500, 1.3794083], rtol=1e-5)
    assert result.duals["product"] / units**2 == pytest.approx(0.5522937, rel=1e-3)
    assert result.duals["sphere"] / units == pytest.approx(0.1614686, rel=1e-3)


@pytest.mark.parametrize("size", [5, 80])
def test_least_eigenvalue_on_the_sphere(size):
    Q = np.random.default_rng(3).standard_normal((size, size))
    Q = Q + Q.T
    result = od.parse(f"var x[{size}]\nminimize x@Q@x subject to unit: sumsq(x) == 1", Q=Q).solve()
    least = np.linalg.eigvalsh(Q)[0]
    assert result.status == "stationary"
    assert result.objective == pytest.approx(least, rel=2e-6)
    assert result.duals["unit"] == pytest.approx(-least, rel=1e-3)


@pytest.mark.parametrize(
    "text, least",
    [
        ("var x[3]\nmaximize x[0]*x[1]*x[2] subject to sum(x) == 3, x >= 0", 1),
        ("var x[2]\nminimize sumsq(x - [0.3, 0.4]) subject to sumsq(x) >= 1", 0.25),
        ("var x[2]\nminimize sumsq(x - [3, 4]) subject to sumsq(x) >= 1", 0),
        ("var x = 2, y = 1\nminimize (x - 2)^2 + (y - 1)^2 subject to x*y == 0", 1),
        ("var r = 1, h = 1\nminimize r^2 + r*h subject to r^2*h == 2000, r >= 0", 300),
        ("var x[2] = [-1.2, 1]\nminimize (1 - x[0])^2 subject to 10*(x[1] - x[0]^2) == 0", 0),
        ("var x[2]\nminimize l1(x) + x[0] subject to x[0]*x[1] >= 2, x >= 0", 4),
    ],
)
def test_constraints_that_are_not_convex(text, least):
    result = od.parse(text).solve()
    assert result.status == "stationary"
    assert result.objective == pytest.approx(least, rel=1e-5, abs=1e-20)


def test_constraints_that_cannot_hold_are_never_called_solved():
    result = od.parse("var x[2]\nminimize sum(x) subject to sumsq(x) == 1, x[0]*x[1] == 3").solve()
    assert result.status == "stalled" and result.residual > 0.01
