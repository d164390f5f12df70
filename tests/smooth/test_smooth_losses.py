"""The smooth losses with each penalty and solver, against CVXPY and plain NumPy."""

from functools import cache

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import minimize
from scipy.special import log_ndtr

import optdsl as od

SOLVERS = ["newton-cg", "lbfgs", "cd", "fista"]
random = np.random.default_rng(0)
A = random.standard_normal((60, 6)) * random.uniform(0.5, 2, 6) + 0.5
score = A @ [1, -0.5, 0, 0, 0.3, 0]
labels = (np.outer(score, [1, 0, -1]) + 2 * random.gumbel(size=(60, 3))).argmax(axis=1)
DATA = {
    "A": A,
    "P": np.abs(A),
    "b": score + random.standard_normal(60),
    "y": np.sign(score + 2 * random.standard_normal(60)),
    "counts": 1.0 + random.poisson(np.exp(score / 3)),
    "time": np.ceil(4 * random.exponential(np.exp(-score / 2))),
    "event": 1.0 * (random.random(60) < 0.7),
    "w": random.uniform(0, 2, 60) * (random.random(60) < 0.9),
    "Y": np.eye(3)[labels],
    "labels": labels,
    "rows": np.arange(60),
}
b, y, counts, Y, w = (DATA[name] for name in ("b", "y", "counts", "Y", "w"))


def parse(text, **changes):
    return od.parse(text, **{name: value for name, value in (DATA | changes).items() if name in words(text)})


def words(text):
    return "".join(c if c.isalnum() else " " for c in text).split()


def efron(t, time=DATA["time"], event=DATA["event"]):
    total = -t @ event
    for moment in np.unique(time[event == 1]):
        tied = np.exp(t[(time == moment) & (event == 1)])
        total += np.log(np.exp(t[time >= moment]).sum() - np.arange(len(tied)) / len(tied) * tied.sum()).sum()
    return total


LOSSES = {
    "sum(hinge(y*t)^2)": lambda t: np.sum(np.maximum(1 - y * t, 0) ** 2),
    "0.8*sumsq(max(0, b - t)) + 0.2*sum(min(b - t, 0)^2)": lambda t: np.where(b > t, 0.8, 0.2) @ (b - t) ** 2,
    "sum(abs(t - b)^1.5)": lambda t: np.sum(np.abs(t - b) ** 1.5),
    "-sum(w*log_normcdf(y*t))": lambda t: -w @ log_ndtr(y * t),
    "cox(t, time, event)": efron,
    "sum(counts/exp(t) + log(exp(t)))": lambda t: np.sum(counts * np.exp(-t) + t),
    "log(sum(exp(t - b))) + log(sum(exp(b - t)))": lambda t: np.log(
        np.exp(t - b).sum() * np.exp(b - t).sum()
    ),
}
PENALTIES = {"": (0, 0, -np.inf), " + sumsq(x)": (0, 1, -np.inf), " + 0.8*l1(x)": (0.8, 0, -np.inf)}
PENALTIES[" + 0.2*l1(x) subject to x >= 0"] = (0.2, 0, 0)


@cache
def least(loss, penalty):
    """By SciPy, on the positive and negative parts of x."""
    lasso, ridge, floor = PENALTIES[penalty]

    def objective(z):
        x = z[:6] - z[6:12]
        return LOSSES[loss](A @ x + z[12]) + lasso * z[:12].sum() + ridge * x @ x

    bounds = [(0, None)] * 6 + [(0, -floor)] * 6 + [(None, None)]
    return minimize(
        objective, np.zeros(13), bounds=bounds, method="SLSQP", tol=1e-11, options={"maxiter": 500}
    ).fun


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", LOSSES)
def test_loss_with_penalty(loss, penalty, solver):
    result = parse(f"var x[6], c\nlet t = A@x + c\nminimize {loss}{penalty}").solve(solver)
    assert result.status == "optimal"
    assert result.objective == pytest.approx(least(loss, penalty), rel=2e-6)


MULTICLASS = {
    "": lambda W: 0,
    " + sumsq(W)": cp.sum_squares,
    " + 2*l1(W)": lambda W: 2 * cp.norm1(cp.vec(W, "C")),
    " + 3*sum(l2(W, axis=1))": lambda W: 3 * cp.sum(cp.norm(W, axis=1)),
}


@cache
def least_multiclass(penalty, weighted=False):
    W, c = cp.Variable((6, 3)), cp.Variable((1, 3))
    Z = A @ W + np.ones((60, 1)) @ c
    losses = cp.log_sum_exp(Z, axis=1) - cp.sum(cp.multiply(Y, Z), axis=1)
    return cp.Problem(cp.Minimize((w if weighted else np.ones(60)) @ losses + MULTICLASS[penalty](W))).solve()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("penalty", MULTICLASS)
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_multiclass(penalty, solver, storage):
    text = f"var W[6, 3], c[3]\nlet Z = A@W + c\nminimize sum(logsumexp(Z, axis=1)) - sum(Y*Z){penalty}"
    result = parse(text, A=storage(A)).solve(solver)
    assert (result.status, result.certificate) == ("optimal", "duality gap")
    assert result.objective == pytest.approx(least_multiclass(penalty), rel=2e-6)


@pytest.mark.parametrize(
    "loss",
    [
        "w@(log(sum(exp(Z), axis=1)) - sum(Y*Z, axis=1))",
        "sum(w*(logsumexp(Z, axis=1) - Z[rows, labels]))",
        "-sum(w[:, None]*Y*log(exp(Z)/sum(exp(Z), axis=1)[:, None]))",
        "w@logsumexp(Z.T, axis=0) - sum(w*Y.T*Z.T)",
    ],
)
def test_spellings_of_weighted_multiclass(loss):
    result = parse(f"var W[6, 3], c[3]\nlet Z = A@W + c\nminimize {loss} + 2*l1(W)").solve()
    assert (result.status, result.certificate) == ("optimal", "duality gap")
    assert result.objective == pytest.approx(least_multiclass(" + 2*l1(W)", weighted=True), rel=2e-6)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("start", [0.0, -5.0])
@pytest.mark.parametrize("units", [1.0, 1e-7])
def test_poisson_with_identity_link_from_outside_the_domain(solver, start, units):
    x = cp.Variable(6)
    right = cp.Problem(cp.Minimize(cp.sum(DATA["P"] @ x) - counts @ cp.log(DATA["P"] @ x))).solve()
    scaled = DATA["P"] * [1, units, 1, 1 / units, 1, 1]
    result = parse("var x[6]\nminimize sum(P@x - counts*log(P@x))", P=scaled).solve(solver, start=start)
    assert result.status == "optimal"
    assert result.objective == pytest.approx(right, rel=2e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_centre_of_a_narrow_polytope_far_from_the_start(solver):
    corner, widths = np.array([100.0, -50.0]), np.array([1e-3, 2.0])
    problem = od.parse(
        "var x[2]\nminimize -sum(log(x - lo)) - sum(log(hi - x))", lo=corner, hi=corner + widths
    )
    result = problem.solve(solver, tol=1e-9)
    assert result.status == "optimal"
    np.testing.assert_allclose((result["x"] - corner) / widths, 0.5, atol=1e-3)


def test_cox_with_scores_too_far_apart_to_exponentiate():
    t, time, event = np.array([5000.0, 1, 0, -1]), np.arange(4.0), np.ones(4)
    result = od.parse("var c\nminimize cox(c + t, time, event) + c^2", t=t, time=time, event=event).solve()
    assert result.objective == pytest.approx(efron(t[1:], time[1:], event[1:]))


SEPARATED = {"y": np.sign(score), "Y": np.eye(3)[np.digitize(score, [-0.5, 1])], "time": -score}
PARTLY = {"A": np.c_[A[:, :5], (y > 0) & (labels == 0) & (DATA["event"] == 0)]}


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("changes", [SEPARATED, PARTLY], ids=["wholly", "partly"])
@pytest.mark.parametrize(
    "text",
    [
        "var x[6], c\nminimize sum(logistic(-y*(A@x + c)))",
        "var x[6], c\nminimize -sum(log_normcdf(y*(A@x + c)))",
        "var x[6]\nminimize cox(A@x, time, event)",
        "var W[6, 3], c[3]\nminimize sum(logsumexp(A@W + c, axis=1)) - sum(Y*(A@W + c))",
    ],
)
def test_separable_classes_are_unbounded(text, changes, solver):
    assert parse(text, **changes).solve(solver, time_limit=5).status == "unbounded"
    mixed = changes.get("A", A) @ np.random.default_rng(1).standard_normal((6, 6))  # no column shows the ray
    assert parse(text, **changes | {"A": mixed}).solve(solver, time_limit=5).status == "unbounded"


@pytest.mark.parametrize(
    "loss",
    [
        "logistic(-y*t)",
        "hinge(y*t)",
        "max(0, 1 - y*t)^2",
        "-log_normcdf(y*t)",
        "w*exp(-t*y)",
        "log(1 + exp(-y*t))",
    ],
)
def test_labels_of_zero_and_one_are_refused(loss):
    with pytest.raises(od.ModelError, match="signs"):
        parse(f"var x[6], c\nlet t = A@x + c\nminimize sum({loss}) + sumsq(x)", y=y > 0).solve()


@pytest.mark.parametrize(
    "loss",
    [
        "logistic(t) - y*t",
        "-y*log(sigmoid(t)) - (1 - y)*log(1 - sigmoid(t))",
        "y*logistic(-t) + (1 - y)*logistic(t)",
        "logistic(-y*t) + logistic((1 - y)*t) - log(2)",
        "logistic(-signs(y)*t) + pos(y*(t - 100))^2",
    ],
)
def test_other_uses_of_zero_and_one_are_taken(loss):
    right = parse("var x[6]\nminimize sum(logistic(-y*(A@x)))").solve().objective
    result = parse(f"var x[6]\nlet t = A@x\nminimize sum({loss})", y=1.0 * (y > 0)).solve()
    assert result.objective == pytest.approx(right, rel=2e-6)


def test_events_must_be_zero_or_one():
    with pytest.raises(od.ModelError, match="censored"):
        parse("var x[6]\nminimize cox(A@x, time, event + 1)").solve()
