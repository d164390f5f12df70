"""The functions that prepare data, and the names that follow the data to the variables."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import optdsl as od
from optdsl.expressions import Data, Values
from optdsl.expressions.labels import axis_labels, class_labels

rng = np.random.default_rng(0)
X = np.c_[rng.normal(size=(7, 2)) * (rng.random((7, 2)) < 0.6), np.full(7, 0.1), np.zeros(7)]
STANDARD = np.c_[(X[:, :2] - X[:, :2].mean(axis=0)) / X[:, :2].std(axis=0, ddof=1), np.zeros((7, 2))]
KINDS = [np.array, sp.csr_array, sp.csc_matrix, pd.DataFrame]


@pytest.mark.parametrize("kind", KINDS)
def test_standardize(kind):
    once = od.standardize(kind(X))
    for node in (once, od.standardize(once)):
        np.testing.assert_allclose(Values().numeric(node), STANDARD, atol=1e-14)
        assert not Values().numeric(node)[:, 2:].any()
    np.testing.assert_allclose(Values().numeric(once[1:5, [1, 0]]), STANDARD[1:5, [1, 0]])
    np.testing.assert_allclose(Values().numeric(once[:, 1]), STANDARD[:, 1])


def test_a_standardized_sparse_matrix_stays_sparse():
    matrix = sp.random_array((100_000, 50_000), density=1e-5, rng=rng, format="csr")
    Z = od.standardize(matrix)
    assert Values().stored(Z[:500, 1:]).entries.nnz <= matrix.nnz
    np.testing.assert_allclose(Values().numeric(od.ones(100_000) @ Z), 0, atol=1e-8)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_other_rows_get_the_training_transform(kind):
    np.testing.assert_allclose(Values().numeric(od.standardize(kind(X[:2]), like=kind(X))), STANDARD[:2])
    features, labels = Data(kind(X)), Data(list("abcabca"))
    new = Values([(features, kind(X[:2])), (labels, np.array(["c"]))], training=Values())
    np.testing.assert_allclose(new.numeric(od.standardize(features)), STANDARD[:2])
    assert new.numeric(od.onehot(labels)).tolist() == [[0, 0, 1]]


def test_encodings_follow_sort_order():
    assert Values().numeric(od.signs(["yes", "no", "yes"])).tolist() == [1, -1, 1]
    assert Values().numeric(od.signs([[10], [9]])).tolist() == [1, -1]
    assert Values().stored(od.ids([2**60 + 1, 7, 2**60])).tolist() == [2, 0, 1]
    assert Values().numeric(od.onehot(["b", "a"])).tolist() == [[0, 1], [1, 0]]
    assert sp.issparse(Values().stored(od.onehot(np.arange(1000))))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: od.signs([1, 2, 3]), "found 3"),
        (lambda: od.ids(["z"], like=["a"]), "'z' is not among"),
        (lambda: od.standardize([1, np.inf]), "infinite"),
        (lambda: od.standardize(od.Variable(3)), "data only"),
        (lambda: od.drop(X, "a"), "takes a table"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(od.ModelError, match=message):
        Values().stored(build())


def test_randn_follows_the_seed():
    def drawn(seed):
        names = od.parse("let a = randn(3)\nlet b = randn(3)\nvar x\nminimize x").model.names
        return [Values(seed=seed).numeric(names[name]).tolist() for name in "ab"]

    assert drawn(1) == drawn(1) != drawn(2)
    assert drawn(1)[0] != drawn(1)[1]


TABLE = pd.DataFrame({"age": [1, 2, 4], "dose": [3, 1, 0], "site": list("ycx"), "user": [70, 5, 70]})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('var w[2]\nminimize sumsq(standardize(drop(T, "site", "user"))[1:]@w)', ["age dose"]),
        ("var w[2]\nminimize sumsq(w@T[:, [1, 0]].T)", ["dose age"]),
        (
            "var w[6]\nminimize sumsq(hstack([ones(3), T[:, :2], onehot(T.site)])@w)",
            ["ones(3) age dose c x y"],
        ),
        ("var w[2, 3]\nminimize sumsq(T[:, :2]@w - onehot(T.site))", ["age dose", "c x y"]),
        ("var w[2, 4]\nlet i = ids(T.user)\nminimize sumsq(w[i[:2]])", ["5 70", None]),
        ("var w[3]\nminimize sumsq(T[:, :2]@w[1:])", ["0 age dose"]),
        ("var v[2], w[2]\nminimize sumsq(T[:, :2]@v) subject to abs(v) <= w", ["age dose"]),
        ("var w[3]\nminimize sumsq(w - T.age)", [None]),
    ],
)
def test_labels_reach_the_variable(text, expected):
    labels = axis_labels(od.parse(text, T=TABLE).model)["w"]
    assert [along and " ".join(along) for along in labels] == expected


def test_class_labels_and_a_series_index():
    returns = pd.Series([0.1, 0.2], index=["bonds", "gold"])
    model = od.parse("maximize (r*signs(y))@w", r=returns, y=["up", "down"]).model
    assert axis_labels(model) == {"w": (("bonds", "gold"),)}
    assert class_labels(model) == {"signs(y)": ("down", "up")}
