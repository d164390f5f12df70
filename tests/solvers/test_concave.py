"""MCP and SCAD."""

import numpy as np
import pytest
from catalogue import data

import optdsl as od


@pytest.mark.parametrize("solver", ["cd", "fista"])
@pytest.mark.parametrize(
    ("penalty", "expected"),
    [("mcp(x, 1, 3)", [0, 0.75, -2.25, 5]), ("scad(x, 1, 3.7)", [0, 0.5, -(2.7 * 2.5 - 3.7) / 1.7, 5])],
)
def test_thresholding_is_convex_and_has_the_published_form(solver, penalty, expected):
    result = od.parse(f"minimize 0.5*sumsq(x - b) + {penalty}", b=[0.9, 1.5, -2.5, 5]).solve(solver)
    assert result.status == "optimal"
    np.testing.assert_allclose(result["x"], expected, rtol=1e-6)


@pytest.mark.parametrize("solver", ["cd", "fista"])
@pytest.mark.parametrize("penalty", ["mcp", "scad"])
def test_strong_signals_come_out_unshrunk(solver, penalty):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((80, 200))
    b = A[:, :3] @ [3, -2, 2] + 1 + 0.1 * rng.standard_normal(80)
    text = f"var x[200], c\nminimize mean((A@x + c - b)^2)/2 + {penalty}(x, 0.2)"
    result = od.parse(text, A=A, b=b).solve(solver, tol=1e-9)
    oracle = np.linalg.lstsq(np.c_[A[:, :3], np.ones(80)], b)[0]
    assert result.status == "stationary"
    assert np.count_nonzero(result["x"]) == 3
    np.testing.assert_allclose([*result["x"][:3], result["c"]], oracle, rtol=1e-4)


@pytest.mark.parametrize("penalty", ["mcp(x, 0.05*f)", "scad(x, 0.05*f)"])
def test_a_logistic_fit_within_bounds_ends_at_a_local_minimum(penalty):
    d = data()
    text = f"var x[n], c\nminimize mean(logistic(-y*(A@x + c))) + {penalty} subject to -0.3 <= x <= 1"
    problem = od.parse(text, **vars(d))
    result = problem.solve("cd", tol=1e-10)
    assert result.status == "stationary"
    for move in 1e-4 * np.random.default_rng(0).standard_normal((30, d.n)):
        start = {"x": np.clip(result["x"] + move, -0.3, 1), "c": result["c"]}
        assert problem.solve("cd", start=start, max_iter=0).objective >= result.objective


def test_a_loss_that_curves_more_than_the_penalty_is_proved_optimal():
    d = data()
    problem = od.parse("minimize sumsq(A@x - b) + mcp(x, 5, 50)", A=d.A, b=d.b)
    assert problem.solve().status == "optimal"
