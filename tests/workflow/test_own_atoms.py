import cvxpy as cp
import numpy as np
import pytest

import optdsl as od
from optdsl.expressions import FUNCTIONS

RANDOM = np.random.default_rng(0)
A = RANDOM.standard_normal((40, 6))
B = 2 * A[:, :2].sum(axis=1) + RANDOM.standard_normal(40)

# Run through exec, as a REPL does, so that there is no source to read.
PENALTY = """
class Berhu(od.Elementwise):
    name = "berhu"
    d: float = 1.0

    def value(self, t):
        return FACTOR * (abs(t) + np.maximum(abs(t) - self.d, 0) ** 2 / (2 * self.d))

    def slope(self, t):
        return FACTOR * np.sign(t) * np.maximum(abs(t) / self.d, 1)

    def prox(self, t, step):
        step = FACTOR * step
        return np.where(abs(t) < self.d + step, t - np.clip(t, -step, step), t / (1 + step / self.d))
"""


@pytest.fixture(autouse=True)
def forget_the_atoms():
    before = dict(FUNCTIONS)
    yield
    FUNCTIONS.clear()
    FUNCTIONS.update(before)


def test_a_penalty_is_compiled_and_follows_its_constants():
    space = {"od": od, "np": np}
    exec(PENALTY, space)
    problem = od.parse("minimize sumsq(A@x - b) + 9*sum(berhu(x, 0.5))", A=A, b=B)
    for space["FACTOR"] in (1.25, 3.0):
        assert str(space["FACTOR"]) in problem.explain("cd").source
        result, x = problem.solve("cd"), cp.Variable(6)
        penalty = cp.norm1(x) + cp.sum_squares(cp.pos(cp.abs(x) - 0.5))
        expected = cp.Problem(cp.Minimize(cp.sum_squares(A @ x - B) + 9 * space["FACTOR"] * penalty)).solve()
        assert (result.status, result.certificate) == ("optimal", "duality gap")
        assert result.objective == pytest.approx(expected, rel=2e-6)


def test_a_loss_needs_only_its_value_and_slope():
    class LogCosh(od.Elementwise):
        name = "logcosh"

        def value(self, t):
            return np.logaddexp(t, -t) - np.log(2)

        def slope(self, t):
            return np.tanh(t)

    text = "param tau = 2\nvar x[6], c\nlet r = A@x + c - b\nminimize sum({}) + tau*l1(x)"
    problem = od.parse(text.format("logcosh(r)"), A=A, b=B)
    expected = od.parse(text.format("logistic(2*r) - r - log(2)"), A=A, b=B).solve().objective
    for result in (problem.solve(), problem.solve("fista"), problem.path("tau", [4, 2])[1]):
        assert result.status == "optimal"
        assert result.objective == pytest.approx(expected, rel=2e-6)
    assert "np.tanh" in problem.explain("sg").source


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("np.sign(t) *", "2 * np.sign(t) *", "slope of berhu"),
        ("1 + step", "2 + step", "prox of berhu"),
        ("def prox", "def other", "kink"),
        ("np.maximum(abs(t) / self.d, 1)", "max(abs(t) / self.d, 1)", "np.where"),
    ],
)
def test_mistakes_are_named(old, new, cause):
    exec(PENALTY.replace(old, new), {"od": od, "np": np, "FACTOR": 1})
    with pytest.raises(od.ModelError, match=cause):
        od.parse("minimize sumsq(A@x - b) + sum(berhu(x))", A=A, b=B).solve()
