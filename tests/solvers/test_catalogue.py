"""Every solver on every catalogue model that it accepts, against CVXPY."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from catalogue import LOSSES, PENALTIES, data, problem, reference

CASES = [(*pair, k) for k, pair in enumerate(itertools.product(LOSSES, PENALTIES))]


@pytest.mark.parametrize(("loss", "penalty", "k"), CASES)
def test_every_eligible_solver_reaches_the_optimum(loss, penalty, k):
    variant = (k + k // len(PENALTIES)) % 4
    d = data("wide" if variant > 1 else "tall", seed=variant % 2)
    model = problem(loss, penalty, d, A=sp.csr_array(d.A) if variant % 2 else d.A)
    optimum = reference(loss, penalty, d).value
    for solver in model.explain().eligible:
        result = model.solve(solver)
        assert result.status == "optimal", solver
        assert result.objective == pytest.approx(optimum, rel=2e-6), solver
        assert result.objective == pytest.approx(result[model.model.objective], rel=1e-10), solver
        assert result.residual <= 1e-6


@pytest.mark.parametrize(
    "penalty", ["lasso", "nonnegative", "groups", "simplex", "scaled groups under a ceiling"]
)
@pytest.mark.parametrize("loss", ["squares", "logistic", "poisson"])
@pytest.mark.parametrize("tol", [1e-1, 1e-3])
def test_a_loose_tolerance_is_still_a_true_bound(loss, penalty, tol):
    d = data("wide")
    result = problem(loss, penalty, d).solve("fista", tol=tol)
    assert result.status == "optimal"
    assert result.certificate == "duality gap"
    assert result.gap <= tol
    assert result.objective - reference(loss, penalty, d).value <= (result.gap + 1e-7) * abs(result.objective)


@pytest.mark.parametrize(
    "penalty",
    ["simplex", "l1 ball", "l2 ball, off centre", "nonnegative", "zero sum", "descending", "a few rows"],
)
def test_duals_agree_with_cvxpy(penalty):
    d = data()
    result = problem("squares", penalty, d).solve(tol=1e-11)
    for position, constraint in enumerate(reference("squares", penalty, d).constraints):
        np.testing.assert_allclose(result.duals[position], constraint.dual_value, rtol=2e-3, atol=1e-4)
