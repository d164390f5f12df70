"""A ridge plus losses of rows, through the dual, against CVXPY."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import optdsl as od

LOSSES = {
    "sum(hinge(y*u))": lambda d, u: cp.sum(cp.pos(1 - cp.multiply(d["y"], u))),
    "s@max(0, 1 - y*(u + z))": lambda d, u: d["s"] @ cp.pos(1 - cp.multiply(d["y"], u + d["z"])),
    "3*sum(max(abs(u - z) - 0.3, 0))": lambda d, u: 3 * cp.sum(cp.pos(cp.abs(u - d["z"]) - 0.3)),
    "l1(s*(u - z))": lambda d, u: cp.norm1(cp.multiply(d["s"], u - d["z"])),
    "sum(pinball(z - u, 0.8))": lambda d, u: cp.sum(cp.maximum(0.8 * (d["z"] - u), 0.2 * (u - d["z"]))),
    "sum(pos(u - z)) + sum(huber(u - y)) - 0.1*sum(u)": lambda d, u: (
        cp.sum(cp.pos(u - d["z"]) + cp.huber(u - d["y"]) / 2) - 0.1 * cp.sum(u)
    ),
    "sum(hinge(y*u)) + sumsq(pos(abs(u - z) - 1))": lambda d, u: (
        cp.sum(cp.pos(1 - cp.multiply(d["y"], u))) + cp.sum_squares(cp.pos(cp.abs(u - d["z"]) - 1))
    ),
}
PENALTIES = {
    "0.5*sumsq(w)": lambda d, w: (cp.sum_squares(w) / 2, []),
    "r@(w - 0.1)^2": lambda d, w: (d["r"] @ (w - 0.1) ** 2, []),
    "sumsq(w) + 2*l1(w)": lambda d, w: (cp.sum_squares(w) + 2 * cp.norm1(w), []),
    "sumsq(w) subject to w >= 0, w <= r/8": lambda d, w: (cp.sum_squares(w), [w >= 0, w <= d["r"] / 8]),
}
STORAGES = [np.asarray, sp.csr_array, np.asfortranarray, sp.csc_array]


def data(m=80, n=12, seed=0):
    rng = np.random.default_rng(seed)
    X = (rng.standard_normal((m, n)) + 0.5) * (rng.random((m, n)) < 0.4)
    z = X @ rng.standard_normal(n) / np.sqrt(n) + 0.5 * rng.standard_normal(m) + 0.3
    s = rng.random(m) * (rng.random(m) < 0.9)
    return {"X": X, "y": np.sign(z), "z": z, "s": s, "r": rng.uniform(0.2, 3, n)}


def model(objective, d, scores="X@w + b", **changes):
    variables = "w[n], b" if "b" in scores else "w[n]"
    text = f"data X[m, n], y[m], z[m], s[m], r[n]\nvar {variables}\nlet u = {scores}\nminimize {objective}"
    return od.parse(text, **d | changes)


def reference(loss, penalty, d, intercept=True):
    w = cp.Variable(d["X"].shape[1])
    cost, constraints = PENALTIES[penalty](d, w)
    u = d["X"] @ w + (cp.Variable() if intercept else 0)
    problem = cp.Problem(cp.Minimize(loss(d, u) + cost), constraints)
    problem.solve(cp.CLARABEL, tol_gap_rel=1e-10, tol_gap_abs=1e-10)
    return problem


def assert_solved(problem, optimum, **settings):
    result = problem.solve("cd", **settings)
    assert (result.status, result.solver, result.certificate) == ("optimal", "cd", "duality gap")
    assert result.objective == pytest.approx(optimum, rel=2e-6)
    assert result.objective == pytest.approx(result[problem.model.objective], rel=1e-9)
    return result


@pytest.mark.parametrize(("k", "pair"), list(enumerate(itertools.product(LOSSES, PENALTIES))))
def test_every_loss_with_every_penalty(k, pair):
    (loss, penalty), intercept = pair, k % 3 > 0
    d = data(*[(80, 12), (30, 50)][k // 3 % 2], seed=k)
    scores, X = "X@w + b" if intercept else "X@w", STORAGES[(k + k // 4) % 4](d["X"])
    problem = model(f"{loss} + {penalty}", d, scores, X=X)
    optimum = reference(LOSSES[loss], penalty, d, intercept).value
    assert_solved(problem, optimum)
    assert_solved(problem, optimum, options={"exact_solve": False})


@pytest.mark.parametrize("C", [1e-4, 1, 1e4])
@pytest.mark.parametrize("shape", [(600, 10), (40, 200)])
def test_any_strength_and_any_units(C, shape):
    d = data(*shape)
    optimum = reference(lambda d, u: C * LOSSES["sum(hinge(y*u))"](d, u), "0.5*sumsq(w)", d).value
    for unit in (1e-8, 1, 1e8):
        text = f"{unit}*({C}*sum(hinge(y*u)) + 0.5*sumsq({unit}*w))"
        assert_solved(model(text, d, X=unit * d["X"]), unit * optimum)


@pytest.mark.parametrize("scores", ["standardize(X)@w", "standardize(X)@w + b"])
def test_standardised_sparse_data(scores):
    d = data(200, 30)
    standard = d | {"X": (d["X"] - d["X"].mean(0)) / d["X"].std(0, ddof=1)}
    optimum = reference(LOSSES["sum(hinge(y*u))"], "r@(w - 0.1)^2", standard, "b" in scores).value
    problem = model("sum(hinge(y*u)) + r@(w - 0.1)^2", d, scores, X=sp.csr_array(d["X"]))
    assert_solved(problem, optimum)
    assert_solved(problem, optimum, options={"exact_solve": False})


def test_the_squared_hinge_takes_the_dual_on_short_sparse_rows():
    d = data(300, 400)
    d["X"] = sp.csr_array(d["X"] * (np.random.default_rng(1).random((300, 400)) < 0.05) / 4)
    problem = model("sumsq(hinge(y*u)) + 0.5*sumsq(w)", d)
    optimum = reference(lambda d, u: cp.sum_squares(cp.pos(1 - cp.multiply(d["y"], u))), "0.5*sumsq(w)", d)
    assert "dual" in problem.explain("cd").as_dict()["reason"]
    assert_solved(problem, optimum.value)


def test_duals_bounds_and_zeros_are_exact():
    d, loss, penalty = data(), "sum(hinge(y*u))", "sumsq(w) subject to w >= 0, w <= r/8"
    known = reference(LOSSES[loss], penalty, d)
    result = assert_solved(model(f"{loss} + {penalty}", d), known.value, tol=1e-11)
    for position, (constraint, bound) in enumerate(zip(known.constraints, (0, d["r"] / 8), strict=True)):
        np.testing.assert_allclose(result.duals[position], constraint.dual_value, atol=1e-4)
        np.testing.assert_array_equal(result["w"] == bound, constraint.dual_value > 1e-5)
    assert not model(f"{loss} + sumsq(w) + 500*l1(w)", d).solve("cd")["w"].any()


@pytest.mark.parametrize("tol", [0.3, 1e-2])
def test_a_loose_gap_is_still_a_bound(tol):
    d, loss = data(300), "sum(hinge(y*u))"
    result = model(f"{loss} + 0.5*sumsq(w)", d).solve("cd", tol=tol)
    assert result.status == "optimal"
    assert (
        result.objective - reference(LOSSES[loss], "0.5*sumsq(w)", d).value <= result.gap * result.objective
    )


@pytest.mark.parametrize(
    "loss",
    ["insensitive(u - z, 0.3)", "pos(-0.3 + abs(z - u))", "max(abs(u - z), 0.3) - 0.3",
     "max(u - z - 0.3, z - u - 0.3, 0)", "pos(u - z - 0.3) + pos(z - u - 0.3)"],
)  # fmt: skip
def test_spellings_of_the_tube(loss):
    d = data()
    optimum = reference(LOSSES["3*sum(max(abs(u - z) - 0.3, 0))"], "0.5*sumsq(w)", d).value
    assert_solved(model(f"3*sum({loss}) + 0.5*sumsq(w)", d), optimum)


def test_corner_cases_have_their_closed_forms():
    d = data()
    assert_solved(model("sum(hinge(y*u)) + sumsq(w)", d, y=np.ones(80)), 0)
    assert_solved(model("sum(insensitive(u - z, 100)) + sumsq(w)", d), 0)
    fewer = min(np.sum(d["y"] > 0), np.sum(d["y"] < 0))
    assert_solved(model("sum(hinge(y*u)) + sumsq(w)", d, X=sp.csr_array((80, 12))), 2 * fewer)
    assert_solved(od.parse("var w\nminimize hinge(w) + w^2"), 0.75)
    exact_fit = model("l1(u - 100) + sumsq(w)", d).solve("cd")
    assert exact_fit.status == "optimal"
    assert exact_fit["b"] == pytest.approx(100, rel=1e-14)


def test_several_free_entries_with_a_linear_term():
    d, (w, b, rho) = data(), (cp.Variable(12), cp.Variable(), cp.Variable())
    margins = cp.multiply(d["y"], d["X"] @ w + b)
    known = cp.Problem(cp.Minimize(cp.sum_squares(w) - 60 * rho + cp.sum(cp.pos(rho - margins))))
    text = "var w[12], b, rho\nminimize sumsq(w) - {}*rho + sum(pos(rho - y*(X@w + b)))"
    assert_solved(od.parse(text.format(60), X=d["X"], y=d["y"]), known.solve(cp.CLARABEL))
    assert_solved(od.parse(text.format(20), X=d["X"], y=d["y"]), 0)  # the classes overlap by more
    with pytest.raises(od.UnsupportedError):  # unbounded, which is for another solver to prove
        od.parse(text.format(500), X=d["X"], y=d["y"]).solve("cd")


def test_limits_are_kept():
    result = model("sum(hinge(y*u)) + 0.5*sumsq(w)", data(300)).solve("cd", max_iter=3)
    assert (result.status, result.iterations) == ("iteration_limit", 3)
