"""The driver's limits and hooks, and each solver's options."""

import numpy as np
import pytest
from catalogue import data, problem, reference
from scipy.sparse.linalg import aslinearoperator

import optdsl as od


@pytest.fixture(scope="module")
def lasso():
    return problem("squares", "lasso", data("wide"))


@pytest.mark.parametrize("penalty", ["lasso", "groups"])
@pytest.mark.parametrize(
    ("solver", "options"),
    [
        *(("cd", {"order": order}) for order in ("cyclic", "shuffled", "random", "lipschitz", "greedy")),
        ("cd", {"working_set": False, "extrapolation": False, "exact_solve": False}),
        ("cd", {"sketch": True}),
        *(("fista", {"method": method}) for method in ("accelerated", "plain", "bb")),
        ("fista", {"restart": False, "scaling": False, "continuation": True}),
    ],
)
def test_every_option_reaches_the_optimum(penalty, solver, options):
    result = problem("logistic", penalty, data()).solve(solver, options=options)
    assert (result.status, result.solver) == ("optimal", solver)
    assert result.objective == pytest.approx(reference("logistic", penalty, data()).value, rel=2e-6)


def test_a_linear_operator_goes_to_fista():
    d = data("wide")
    model = problem("squares", "lasso", d, A=aslinearoperator(d.A))
    assert model.solve("fista").objective == pytest.approx(reference("squares", "lasso", d).value, rel=2e-6)
    assert model.solve().status == "optimal"
    with pytest.raises(od.ModelError, match=r"cd cannot take this model: 0.5\*sumsq.* matrix-free"):
        model.solve("cd")


@pytest.mark.parametrize("solver", ["cd", "fista"])
def test_limits_return_the_best_point_with_its_own_objective(lasso, solver):
    for limit, status in (({"max_iter": 3}, "iteration_limit"), ({"time_limit": 0}, "time_limit")):
        result = lasso.solve(solver, **limit)
        assert result.status == status
        assert result.iterations <= 3
        assert result.objective == pytest.approx(result[lasso.model.objective])
        assert result.objective == min(entry.objective for entry in result.history)


def test_ctrl_c_returns_the_best_point(lasso):
    seen = []

    def interrupt(progress):
        seen.append(progress.objective)
        if len(seen) == 3:
            raise KeyboardInterrupt

    result = lasso.solve("fista", callback=interrupt)
    assert result.status == "interrupted"
    assert result.objective == min(seen) == pytest.approx(result[lasso.model.objective])


def test_a_callback_sees_the_history_and_may_stop_the_solve(lasso):
    seen = []
    assert lasso.solve(callback=seen.append).history == seen
    assert lasso.solve(callback=lambda progress: True).status == "interrupted"


def test_the_progress_bar_goes_to_standard_error_only_when_asked(lasso, capsys):
    lasso.solve()
    assert capsys.readouterr() == ("", "")
    lasso.solve(progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "%" in err


def test_a_start_at_the_optimum_needs_no_step(lasso):
    assert lasso.solve("cd", start=lasso.solve(tol=1e-10)).iterations == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"solver": "fist"}, "did you mean 'fista'"),
        ({"tol": 0}, "between 0 and 1"),
        ({"max_iter": 1.5}, "whole number"),
        ({"solver": "cd", "options": {"oder": "cyclic"}}, "did you mean 'order'"),
        ({"options": {"order": "backwards"}}, "choose from cyclic"),
        ({"start": {"z": 0}}, "not a variable"),
        ({"start": {"x": np.ones(2)}}, "has shape"),
    ],
)
def test_a_bad_setting_is_named(lasso, settings, message):
    with pytest.raises(od.ModelError, match=message):
        lasso.solve(**settings)


def test_explain_uses_the_users_words_and_shows_readable_code(lasso):
    plan = lasso.explain("cd")
    for words in (
        "0.5*sumsq(A@x + c - b)",
        "2*l1(x)",
        "separable by entry",
        "order = cyclic",
        "lstsq",
        "24 × 60",
    ):
        assert words in str(plan)
    assert {"cd", "fista"} <= set(plan.eligible)
    assert "def sweep(" in plan.source
    compile(plan.source, "generated", "exec")


@pytest.mark.parametrize(
    ("constraints", "named"),
    [
        ("2 <= x <= 1", "2 <= x <= 1"),
        ("x >= 1, sum(x) == 1", "sum(x) == 1"),
        ("x >= 1, l2(x) <= 1", "l2(x) <= 1"),
        ("1 <= 0", "1 <= 0"),
    ],
)
def test_constraints_that_cannot_hold_are_infeasible_and_named(constraints, named):
    result = od.parse(f"var x[3]\nminimize sumsq(x) subject to {constraints}").solve()
    assert result.status == "infeasible"
    assert named in result.message


@pytest.mark.parametrize("solver", ["cd", "fista"])
def test_classes_that_one_feature_separates_in_part_are_unbounded(solver):
    d = data()
    A = np.c_[d.A, (d.y > 0) & (np.arange(len(d.y)) < 10)]
    result = od.parse("var x[13], c\nminimize sum(logistic(-y*(A@x + c)))", A=A, y=d.y).solve(solver)
    assert result.status == "unbounded"
