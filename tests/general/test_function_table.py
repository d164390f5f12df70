"""Values, spellings and bad settings of the functions that are solved through their epigraphs."""

import math

import numpy as np
import pytest

import optdsl as od
from optdsl.expressions.spelling import Rewriter

Q = np.array([[2.0, 1, 0], [1, 2, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("sum(pinball(x - 2, 0.8))", 0.2 + 1.6),
        ("sum(entropy(x - 1))", -3 * math.log(3)),
        ("sum(kl(x - 1, x))", 1 + math.log(0.5) + 1 + 3 * math.log(0.75) + 1),
        ("quad_over_lin(x, x[1])", 10.5),
        ("geo_mean(x)", 2),
        ("sum_largest(x, 2)", 6),
        ("sum_largest(x, 1.5)", 5),
        ("sum_largest(x, 7)", 7),
        ("norm(x, 3)", 73 ** (1 / 3)),
        ("sqrt(quad_form(x, Q))", math.sqrt(14)),
    ],
)
def test_values(text, value):
    result = od.parse(
        f"var x[3]\nminimize sumsq(x - [1, 2, 4])\nlet f = {text}\nsubject to x == [1, 2, 4]", Q=Q
    ).solve()
    assert result["f"] == pytest.approx(value)


@pytest.mark.parametrize(
    ("spelled", "plain"),
    [
        ("sum(x*log(x))", "-sum(entropy(x))"),
        ("x@log(x)", "-sum(entropy(x))"),
        ("sum(x*log(x/p)) - sum(x) + sum(p)", "sum(kl(x, p))"),
        ("sum(max(0.3*(x - p), -0.7*(x - p)))", "sum(pinball(x - p, 0.3))"),
        ("sum(abs(x)^3)^(1/3)", "norm(x, 3)"),
        ("norm(x, 3)^3", "sum(abs(x)^3)"),
        ("quad_over_lin(x, 4)", "sumsq(x)/4"),
        ("sqrt(4*x@Q@x)", "2*sqrt(quad_form(x, Q))"),
    ],
)
def test_spellings_get_one_plan_and_answer(spelled, plain):
    first, second = (
        od.parse(f"var x[3]\nminimize {text} + sumsq(x - [1, 5, 2])", Q=Q, p=[1, 2, 3]).solve()
        for text in (spelled, plain)
    )
    assert first.status == second.status == "optimal"
    assert first.solver == second.solver
    assert first.objective == pytest.approx(second.objective, rel=2e-6)


def test_the_root_of_an_indefinite_form_is_not_a_norm():
    x = od.Variable(2)
    assert Rewriter()(od.sqrt(od.quad_form(x, np.diag([1.0, -1])))).curvature == "unknown"


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("sum(pinball(x, 80))", "between 0 and 1"),
        ("sum_largest(x, 0)", "above 0"),
        ("quad_over_lin(x, x)", "one number"),
        ("quad_over_lin(x, -1)", "not positive"),
        ("sum(kl(x, [1, -1]))", "negative"),
    ],
)
def test_bad_settings(text, mention):
    with pytest.raises(od.ModelError, match=mention):
        od.parse(f"var x[2]\nminimize {text}").solve()
