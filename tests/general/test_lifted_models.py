"""Both general solvers against CVXPY, on objectives and constraints from the whole function table."""

import numpy as np
import pytest
from lifted_models import CONSTRAINTS, OBJECTIVES, problem, reference

PAIRS = [(objective, list(CONSTRAINTS)[k % len(CONSTRAINTS)]) for k, objective in enumerate(OBJECTIVES)]


@pytest.mark.parametrize("solver", ["auto", "interior-point"])
@pytest.mark.parametrize(("objective", "constraints"), PAIRS)
def test_the_optimum(objective, constraints, solver):
    result = problem(objective, constraints).solve(solver)
    assert result.status == "optimal"
    assert result.objective == pytest.approx(reference(objective, constraints).value, rel=3e-6)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_admm_reaches_the_optimum(objective):
    constraints = "l2(x - 0.5) <= 0.7, l1(x) <= 3"
    result = problem(objective, constraints).solve("admm", tol=1e-4)
    assert result.status == "optimal"
    assert result.objective == pytest.approx(reference(objective, constraints).value, rel=1e-4)


@pytest.mark.parametrize("solver", ["admm", "interior-point"])
@pytest.mark.parametrize("constraints", list(CONSTRAINTS)[:-1])
def test_duals_agree_with_cvxpy(constraints, solver):
    objective = "sumsq(A@x - b)"
    result = problem(objective, constraints).solve(solver, tol=1e-8)
    for position, stated in enumerate(reference(objective, constraints).constraints):
        np.testing.assert_allclose(
            result.duals[position], np.squeeze(stated.dual_value), rtol=5e-3, atol=2e-3
        )
