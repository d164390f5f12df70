"""Texts mean what NumPy computes, however they are laid out."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from optdsl.errors import ModelError
from optdsl.expressions import Parameter, Values
from optdsl.language import build_model, load_model

rng = np.random.default_rng(0)
A, b, x = rng.normal(size=(5, 3)), rng.normal(size=5), rng.normal(size=3)
FIT = np.sum((A @ x - b) ** 2)


def objective(model, *point):
    return float(Values(zip(model.variables, point, strict=True)).numeric(model.objective))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("-x[0]^2", -(x[0] ** 2)),
        ("2^3**2*x[0]", 512 * x[0]),
        ("2^-1*x[-1]", x[-1] / 2),
        ("x[0]/2/4 - x[1] - x[2]", x[0] / 8 - x[1] - x[2]),
        ("sumsq(A@x - b)/(2*m)", FIT / 10),
        ("sum(x[::-1][:n//2 + 1]) + m % n", x[2] + x[1] + 2),
        ("sum(x[None, :]*A[..., [0, 0, 2]])", np.sum(x * A[:, [0, 0, 2]])),
        ("x@[1, .5, 1_0e-1,] + pi", x @ [1, 0.5, 1] + np.pi),
        ("abs(x[0] + 1j)", abs(x[0] + 1j)),
        ("sum(sum(A*x, axis=(0, 1)))", np.sum(A * x)),
        ("sum((A[i]@x - b[i])^2 for i in range(m))", FIT),
        ("sum(x[i]*x[j] for i in range(n) for j in range(i))", x[1] * x[0] + x[2] * (x[0] + x[1])),
        ("sum(sum(A[i, j]*x[j] for j in range(n)) for i in range(m))", np.sum(A @ x)),
        ("sum(x[i] for i in range(n) if i != 1)", x[0] + x[2]),
        ("sum(l2(x[g]) for g in [[0], [1, 2]])", abs(x[0]) + np.hypot(x[1], x[2])),
        ("max(row@x for row in A)", np.max(A @ x)),
        ("sum(x[i] for i in range(0)) + x[0]", x[0]),
        ("sum((A@x)[(b > 0)*(b < 1)])", np.sum((A @ x)[(b > 0) & (b < 1)])),
    ],
)
def test_formulas_read_as_in_numpy(formula, expected):
    model = build_model(f"data A[m, n], b[m]\nvar x[n]\nminimize {formula}", {"A": A, "b": b})
    assert objective(model, x) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [
        "var x[3]\nminimize sumsq(A@x - b) - l1(x) subject to -1 <= x <= 1, sum(x) == 0",
        "var x[3]\nminimize sumsq(A@x - b)\n - l1(x)\nsubject to\n sum(x) == 0\n -1 <= x <= 1\n",
        "var x[3]\nminimize sumsq(A@x - b)\n # why\n\n - l1(x) subject to -1 <= x, x <= 1,\n sum(x) == 0,",
        "var x[3]\nminimize\n sumsq(A@x\n - b) -\n l1(x)\nsubject to:\n c:\n -1 <= x\n <= 1\n sum(x) ==\n 0",
        "\ufeffvar\tx[3]\r\nminimize sumsq(A@x - b) \\\r\n - l1(x)\r\nsubject to -1 <= x <= 1\r\nsum(x) == 0",
        "minimize sumsq(r) - l1(x); subject to x[k] <= 1 for k in range(n);"
        "let r = A@x - b; var x[n]; data A[m, n]",
    ],
)
def test_layout_does_not_matter(text):
    model = build_model(text, {"A": A, "b": b})
    assert objective(model, x) == pytest.approx(FIT - np.abs(x).sum())
    assert len(model.constraints) == 3


def test_links_and_members_share_their_name_and_place():
    model = build_model("var x[3]\nminimize sum(x) subject to box: 0 <= x[k] <= k for k in range(3)", {})
    assert [rule.name for rule in model.constraints] == ["box"] * 6
    assert {rule.words() for rule in model.constraints} == {"0 <= x[k] <= k for k in range(3)"}


def test_a_named_node_keeps_its_own_place():
    model = build_model("var x[3]\nlet r = 2*x\nminimize sum((r).T) + sum(+r)", {})
    assert model.names["r"].words() == "2*x"
    assert model.names["x"].span.line == 1


def test_any_word_may_be_a_name():
    text = "data subject, data\nparam lambda = 2, τ = 3, µ\nvar var, max\n"
    text += "minimize lambda*τ*µ*var + max*subject*data"
    model = build_model(text, dict(subject=5, data=7, µ=10))  # noqa: C408  (Python respells the µ)
    assert objective(model, 1.0, 2.0) == 130


def test_a_spare_binding_hides_no_function():
    assert objective(build_model("var x[3]\nminimize sum(x)", {"sum": A}), x) == pytest.approx(x.sum())


def test_params_follow_their_bindings():
    text = "param a = 2, c = 3*a\nvar x\nminimize c*x + d"
    assert objective(build_model(text, {"d": 1}), 1.0) == 7
    a = Parameter(5.0)
    model = build_model(text, {"a": a, "d": 1})
    assert model.names["a"] is a and a.span is None
    a.value, model.parameters["d"].value = 10, 2
    assert objective(model, 1.0) == 32


@pytest.mark.parametrize(("declared", "bound"), [("tau", "Tau"), ("lambda", "lam"), ("alpha", "aplha")])
def test_a_near_miss_of_a_param_is_refused(declared, bound):
    text = f"param {declared} = 1\nvar x\nminimize {declared}*x"
    with pytest.raises(ModelError, match=f"did you mean '{declared}'"):
        build_model(text, {bound: 2})
    assert objective(build_model(text, {bound: 2, declared: 3}), 1.0) == 3
    assert objective(build_model(text, {f"{declared}s": b, "seed": 0}), 1.0) == 1


@pytest.mark.parametrize("column", [b[:, None], b[None, :], pd.DataFrame({"b": b}), sp.csr_array(b[:, None])])
def test_a_declared_vector_takes_a_row_or_column(column):
    model = build_model("data A[m, n], b[m]\nvar x[n]\nminimize sumsq(A@x - b)", {"A": A, "b": column})
    assert objective(model, x) == pytest.approx(FIT)


def test_data_may_be_given_by_other_data():
    text = "data A[m, n], b[m], c = b, d[m] = A[:, 0]\nvar x[n]\nminimize sumsq(A@x - c) + 0*sum(d)"
    assert objective(build_model(text, {"A": A, "b": b[:, None], "m": 5}), x) == pytest.approx(FIT)


def test_traits_and_starts():
    text = "data Q[n, n] psd\nvar P[n, n] symmetric, z[n + 1] complex, c[2] = [500, 1e-4]\nminimize sum(c)"
    names = build_model(text, {"Q": np.eye(2)}).names
    assert names["Q"].psd and names["P"].symmetric and names["z"].is_complex and names["z"].shape == (3,)
    assert Values().numeric(names["c"].start).tolist() == [500, 1e-4]


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("minimize (x - 1)^2", ()),
        ("minimize sumsq(A@x - b) subject to x >= 0", (3,)),
        ("minimize l1(x) + sumsq(x - b)", (5,)),
        ("minimize sumsq(x - A) subject to x >= A[0]", (5, 3)),
        ("minimize sumsq(A@x - A[:, :2])", (3, 2)),
        ("minimize sumsq(A@x - b[:, None])", (3, 1)),
        ("minimize sumsq(hstack([A, ones(5)])@x - b)", (4,)),
        ("minimize sumsq(x - b) + sumsq(x - mean(x))", (5,)),
        ("minimize sumsq(x) subject to sum(x, axis=1) == b, sum(x, axis=0) == A[0]", (5, 3)),
        ("minimize trace(A.T@A@x) subject to x >> 0", (3, 3)),
    ],
)
def test_an_undeclared_variable_takes_the_shape_that_it_meets(text, shape):
    (variable,) = build_model(text, {"A": A, "b": b}).variables
    assert (variable.name, variable.shape, variable.symmetric) == ("x", shape, ">>" in text)


@pytest.mark.parametrize(
    "formula", ["sumsq(A@x - b[:4])", "sumsq(x - b) + sumsq(x - A[0])", "sumsq(x[[0, 1, 1, 0, 2]] - b)"]
)
def test_an_undeclared_variable_is_never_bent_to_fit(formula):
    with pytest.raises(ModelError, match="declare it"):
        build_model(f"minimize {formula}", {"A": A, "b": b})


def test_files_are_found_beside_the_model_and_read_once(tmp_path):
    (tmp_path / "t.csv").write_text("size,unit price,kind\n1,10,a\n2,20,b\n3,40,a\n")
    (tmp_path / "s.svm").write_text("1 1:2\n-1 2:3\n")
    np.savez(tmp_path / "z.npz", A=A, b=b)
    (tmp_path / "m.opt").write_text(
        'data T = load("t.csv"), again = load("t.csv")\ndata X[m, n], y[m] = load("s.svm", width=4)\n'
        'data A, b = load("z.npz")\nvar x\n'
        'minimize x*(T.size@T["unit price"] + sum(T[T.kind == "a"].size) + n + y@X[:, 1]) + b@load("z.npz").b'
    )
    model = load_model(tmp_path / "m.opt", {})
    assert objective(model, 1.0) == pytest.approx(170 + 4 + 4 - 3 + b @ b)
    assert model.names["T"].source is model.names["again"].source


def test_a_binding_spares_the_file():
    model = build_model('data X, y = load("absent")\nvar x[3]\nminimize sumsq(X@x - y)', {"X": A, "y": b})
    assert objective(model, x) == pytest.approx(FIT)


@pytest.mark.parametrize("formula", [" + ".join(["x"] * 10_000), "sum(x for k in range(10000))"], ids=len)
def test_long_sums(formula):
    assert objective(build_model(f"var x\nminimize {formula}", {}), 1.0) == 10_000
