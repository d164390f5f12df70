"""Gradients and Hessian products of the graph, against central differences of the evaluated model."""

import numpy as np
import pytest
import scipy.sparse as sp

import optdsl as od
from optdsl.analysis.objective import Objective
from optdsl.expressions import Values

HEAD = """data A[5, 3], S[5, 3], y[5], i[7], j[7], Q[3, 3]
var x[3], c, U[5, 2], V[3, 2], P[3, 3] symmetric
minimize """
FORMULAS = [
    "sumsq(c*(1 - exp(-x[0]*y)) - y)",
    "sumsq(U@V.T - A) + sum(sin(x)*cos(x[::-1]))",
    "sumsq(sum(U[i]*V[j], axis=1) - c) + sumsq(U[i])",
    "sum(logistic(-y*(tanh(S@V + c)@V[0])))",
    "sum(atan(A*x/(1 + U[:, :1]^2))) + c^x[1] + sum(x^1.5)/c",
    "x@P@x + sum(sqrt(1 + (P@P)^2)) + trace(P@P@P)",
    "quad_form(sigmoid(x), Q) + (A@x)@(U@V[1])",
    "sumsq(l2(U[i] - V[j], axis=1) - 1) + group_l1(x*c, [0, 0, 1], [2, 3])^2",
    "sum(log(cumsum(exp(x)) + c)) + sumsq(diff(x*x[0])) + sum(hstack(x, x*c)^3)",
    "sumsq(max(x, c*x^2)) + sum(max(U*c, axis=0)) + sumsq(relu(A@x)*c) + sum(huber(x*c, 0.5))",
    "sumsq(A@x - y) + sum(exp(S@x)) + mean(log1p((y - A@x)^2))",
    "y@logsumexp(U@V.T, axis=1) - logsumexp(x*c) + cox(tanh(A@x), y, y > 1) + sum(log_normcdf(c*x))",
    "sum(abs(c*x - 0.6)^2.5) + sumsq(hinge(c*x)) + sumsq(exp(U)/sum(exp(U), axis=0) - 0.1)",
]


def problem_of(formula):
    random = np.random.default_rng(0)
    A = random.standard_normal((5, 3))
    data = {"A": A, "S": sp.csr_array(A * (A > 0)), "y": random.uniform(0.5, 2, 5), "Q": A[:3]}
    return od.parse(HEAD + formula, i=random.integers(5, size=7), j=random.integers(3, size=7), **data)


@pytest.mark.parametrize("formula", FORMULAS)
def test_derivatives_match_differences(formula):
    problem = problem_of(formula)
    composite = problem.analyse(Values())
    objective, layout, random = Objective(composite), composite.layout, np.random.default_rng(1)
    x, direction, h = random.uniform(0.3, 1.2, layout.size), random.standard_normal(layout.size), 1e-5
    local, ahead, behind = (objective.at(x + step * direction) for step in (0, h, -h))

    given = [(problem.variables[name], value) for name, value in layout.unpack(x).items()]
    assert local.value + composite.constant == pytest.approx(Values(given).numeric(problem.model.objective))
    assert local.gradient @ direction == pytest.approx((ahead.loss - behind.loss) / (2 * h), rel=1e-6)
    difference = (ahead.gradient - behind.gradient) / (2 * h)
    np.testing.assert_allclose(local.bend(direction), difference, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(local.hessian(np.arange(len(x))) @ direction, difference, rtol=1e-5, atol=1e-6)
    assert np.all(local.units > 0)
