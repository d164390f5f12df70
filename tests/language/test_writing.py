"""A printed model builds the same model again."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

import optdsl as od
from optdsl.expressions import Values
from optdsl.language import build_model, model_bindings, model_text

rng = np.random.default_rng(0)


def assert_same(model, again):
    point = [rng.uniform(1, 2, variable.shape) for variable in model.variables]

    def evaluated(model):
        values = Values(zip(model.variables, point, strict=True))
        sides = [side for rule in model.constraints for side in (rule.left, rule.right)]
        return [values.numeric(node) for node in (model.objective, *sides)]

    for first, second in zip(evaluated(model), evaluated(again), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-12)
    assert [rule.relation for rule in model.constraints] == [rule.relation for rule in again.constraints]
    assert model.maximize == again.maximize


def rebuilt(model):
    return build_model(model_text(model), model_bindings(model))


FORMULAS = {
    "brackets": lambda x, X: x[0] / (x[1] * x[2]) - (x[0] - x[1]) - (-x[2]) ** 2 + x[0] / -(x[1] * x[2]),
    "powers": lambda x, X: (x[0] ** 1.5) ** -2 + 2 ** x[1] - x[2] ** 2 + (-2) * x[0],
    "indices": lambda x, X: od.sum(X.T[::-1, None, [0, 2]]) + od.sum(x[np.array([True, False, True])]),
    "maps": lambda x, X: od.l1(od.diff(od.vstack([X, x]), 2, axis=0)) + od.trace(od.outer(x, x) + od.eye(3)),
    "settings": lambda x, X: od.group_l1(x, [[0], [1, 2]], [1, 2]) + od.max(od.max(X, axis=0), 1.5) @ x,
    "generated": lambda x, X: od.reshape(X, 9, order="F") @ od.randn(9) + od.ones(3) @ x + abs(x[0] - 2j),
    "large data": lambda x, X: od.sumsq(rng.normal(size=(50, 3)) @ x) + od.sumsq(sp.eye_array(3) @ X),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_python_models_round_trip(name):
    x, X = od.Variable(3, name="x"), od.Variable((3, 3), name="X")
    model = od.maximize(FORMULAS[name](x, X), {"cap": [x <= np.inf, X[0] >= -x]}).model
    assert_same(model, rebuilt(model))


def test_a_python_model_reads_well():
    x, tau = od.Variable(2, name="x", start=1), od.Parameter(0.1, name="tau")
    r = np.eye(2) @ x - 1
    assert str(od.minimize(r @ r + tau * od.l1(x), {"floor": x >= 0})).splitlines() == [
        "var x[2] = 1",
        "data data1[2, 2] = [[1.0, 0.0], [0.0, 1.0]]",
        "let t = data1@x - 1",
        "param tau = 0.1",
        "minimize t@t + tau*l1(x)",
        "subject to",
        "    floor: x >= 0",
    ]


def test_awkward_names_and_deep_graphs_round_trip():
    first, second, third = (od.Variable(name=name) for name in ("sin", "2 for\n", "for"))
    shared = nested = first
    for _ in range(300):
        shared, nested = (shared + shared) / 2, od.sin(nested) + 1
    model = od.minimize(shared + nested + second * third).model
    assert len(repr(shared)) < 200_000
    assert_same(model, rebuilt(model))


def test_a_text_model_prints_as_written_and_from_its_graph():
    text = "data A[m, n], k\nparam tau = 2\nvar x[n]\n"
    text += 'minimize tau*sumsq((A@x)[k == "a"])\nsubject to c: 0 <= x <= m'
    bindings = {"A": rng.normal(size=(3, 2)), "k": ["a", "b", "a"]}
    model = build_model(text, bindings)
    assert model_text(model) == text
    assert_same(model, build_model(model_text(replace(model, text=None)), bindings))
