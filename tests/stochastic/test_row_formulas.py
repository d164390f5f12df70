"""The analysis of sums over rows, and the gradients of both engines against NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp

import optdsl as od
from optdsl.analysis.overlap import overlap

random = np.random.default_rng(0)
DATA = {
    "X": random.standard_normal((40, 5)),
    "S": sp.random_array((40, 5), density=0.5, rng=random, format="csc"),
    "Y": np.eye(3)[random.integers(3, size=40)],
    "y": random.standard_normal(40),
    "w": random.integers(3, size=40),
    "i": random.integers(-7, 7, size=40),
    "j": random.integers(7, size=40).astype(np.int32),
}
MODELS = {
    "factors": "var U[7, 19], V[7, 19], a[7], c\n"
    "minimize sum(w*huber(sum(U[i]*V[j], axis=1) + a[i] + c - y, 0.5 + w)) + sumsq(U[i, :]) + l1(a[j])",
    "network": "var W[5, 4], b[4], V[4, 3]\nlet Z = relu(S@W + b)@V\n"
    "minimize sum(logsumexp(Z, axis=1)) - sum(Y*Z)",
    "tied weights": "var W[5, 2]\nminimize sumsq(sigmoid(X@W)@W.T - X)",
    "distances and ratios": "var P[7, 2], s[2]\n"
    "minimize sumsq(l2(P[i] - P[j] + s, axis=1)/(1 + s[0]^2) - max(y*s[1], s[0]))",
    "operators": "var M[7, 7], x[5]\n"
    "minimize sumsq(M[i, j] + standardize(S)@x - y) + sum(exp(diff(M))) + sum(exp(X@x + 1) - w*(X@x + 1))",
}


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("name", MODELS)
def test_the_objective_and_gradient_by_rows_are_the_models(name, batch):
    problem = od.parse(MODELS[name], **DATA)
    solver = problem.explain("sg", options={"batch": batch}).ranked[0]
    layout, engine = solver.composite.layout, solver.engine

    def value(x):
        given = [(variable, layout.unpack(x)[variable.name]) for variable in problem.model.variables]
        return float(od.expressions.Values(given).numeric(problem.model.objective))

    x, direction = np.random.default_rng(1).normal(0, 0.5, (2, layout.size))
    gradient = np.zeros(layout.size)
    assert engine.objective(x, gradient) == pytest.approx(value(x), rel=1e-12)
    slope = -engine.penalty.violations(x, -gradient) @ direction
    assert slope == pytest.approx(
        (value(x + 1e-6 * direction) - value(x - 1e-6 * direction)) / 2e-6, rel=1e-6
    )


def test_overlap_of_a_ring():
    i = np.arange(100)
    problem = od.parse("var x[100], c\nminimize sumsq(x[i] - x[j] + c - i)", i=i, j=(i + 1) % 100)
    plan = problem.explain("sg")
    assert overlap(plan.ranked[0].rows) == (100, 2, 0.02, 0.04, 1)
    assert "Δ = 0.02, ρ ≤ 0.04" in str(plan)
    assert "def visit" in plan.source


def test_a_term_that_couples_rows_is_named():
    problem = od.parse("var x[5]\nminimize sumsq(X@x - y) + logsumexp(X@x)", **DATA)
    with pytest.raises(od.ModelError, match=r"logsumexp\(X@x\) does not split into rows"):
        problem.solve("sg")


@pytest.mark.parametrize("bad", [7, -8, 2**40, 0.5])
def test_a_bad_index_is_refused_even_if_it_comes_after_parsing(bad):
    text = "var U[7, 2], V[7, 2]\nminimize sumsq(sum(U[i]*V[j], axis=1) - y)"
    i = np.zeros(40, type(bad))
    problem = od.parse(text, **DATA | {"i": i})
    i[17] = bad
    for attempt in (lambda: problem.solve("sg"), lambda: od.parse(text, **DATA | {"i": i})):
        with pytest.raises(od.ModelError, match="index"):
            attempt()
