"""Any text gives a Model or a ModelError that points at the slip."""

import random
import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from optdsl.errors import ModelError
from optdsl.expressions import FUNCTIONS, Values
from optdsl.language import build_model

DATA = {
    "A": np.arange(6.0).reshape(3, 2),
    "S": sp.csr_array(np.eye(3)),
    "b": np.array([1, 0, 1]),
    "G": [[0], [0, 1]],
    "T": pd.DataFrame({"age": [1, 2, 4], "kind": list("aba")}),
}


@pytest.mark.parametrize(
    ("text", "blamed", "remedy"),
    [
        ("minimise sum(x)", "minimise", "write minimize"),
        ("minimize sumsq(A@x - b\nsubject to x >= 0", "(", "add its )"),
        ("minimize sum(x))", ")", "remove it"),
        ("minimize sum(x) s.t. x >= 0", "s", "write subject to"),
        ("minimize sum(x)\ns.t. x >= 0", "s.t. x >= 0", "write subject to"),
        ("minimize sum(x) subject to x = 0", "=", "write =="),
        ("minimize sum(x) subject to x < 0", "<", "write <="),
        ("minimize sum(x) subject to x ≤ 0", "≤", "write <="),
        ("minimize sum(x) subject to x", "x", "add =="),
        ("minimize sum(x)\nx >= 0", "x >= 0", "subject to"),
        ("minimize sum(2x)", "x", "write *"),
        ("minimize sum(x) +", "+", "finish it"),
        ("minimize sum(A'*b + A'*b)", "'*b + A'", "A.T"),
        ("minimize np.sum(x)", "(", "write sum(...)"),
        ("minimize sumsqr(x)", "sumsqr", "'sumsq'"),
        ("minimize sum(x)*tua\nparam tau = 1", "tua", "'tau'"),
        ("minimize sumsq(drop(T, kind)@x)", "kind", "in quotes"),
        ("minimize sumsq(A.T@x)", "A.T@x", "try A"),
        ("minimize sumsq(A@x - b[:, None])", "A@x - b[:, None]", "[:, 0]"),
        ("minimize sum(x^1j)", "x^1j", "real(...)"),
        ("minimize x[2]", "x[2]", "start at 0"),
        ("minimize 2*x", "2*x", "sum(...)"),
        ("minimize sum(x)\nmaximize sum(x)", "maximize", "add the two"),
        ("var z[3] integer\nminimize sum(z)", "integer", "relax"),
        ("var x\nminimize x", "x", "its own name"),
        ("data A[m, n], b[n]\nminimize sum(x)", "n", "transposed"),
        ("param tau\nminimize sum(x)", "tau", "--set tau="),
        ("param sum = 1\nminimize sum(x)", "sum", "another name"),
        ("let p = q\nlet q = p\nminimize p", "p", "new name"),
        ('data Z = load("no/such.csv")\nminimize sum(x)', 'load("no/such.csv")', "no folder"),
    ],
)
def test_slips_are_pointed_at(text, blamed, remedy):
    with pytest.raises(ModelError) as caught:
        build_model(f"var x[2]\n{text}", DATA, "m.opt")
    assert caught.value.span.text == blamed
    assert remedy in caught.value.hint
    assert re.match(r"m\.opt:\d+:\d+: .*\n.*\n +\^", str(caught.value))


def test_several_unbound_names_are_listed():
    with pytest.raises(ModelError, match="x, tau"):
        build_model("minimize sumsq(A@x - b) + tau*l1(x)", DATA)


@pytest.mark.parametrize(
    "text",
    [
        "minimize " + "(" * 5000 + "x" + ")" * 5000,
        "minimize " + "-" * 5000 + "x",
        "minimize x" + "^x" * 5000,
        "minimize x" + " " * 1_000_000,
        "minimize sum(x for k in range(1e15))",
        "minimize sum(x for i in range(1000) for j in range(1000))",
        "minimize sum(sum(x for i in range(1000)) for j in range(1000))",
        "var y[1e6, 1e6]\nminimize x",
        "minimize x*sum(ones(1e5, 1e5))",
        "var y[sum(ones(1e5, 1)*ones(1, 1e5))]\nminimize x",
    ],
    ids=lambda text: text[:40],
)
def test_limits(text):
    with pytest.raises(ModelError, match="past the limit"):
        build_model(f"var x\n{text}", {})


def random_formula(draw, depth):
    leaves = [
        "x",
        "X",
        "c",
        *DATA,
        "T.age",
        "T.kind",
        "n",
        "0",
        "1",
        "2",
        "-1",
        "0.5",
        "inf",
        "1j",
        '"a"',
        "None",
    ]
    if depth == 0 or draw.random() < 0.2:
        return draw.choice([*leaves, "[]", "1e30"])
    names = sorted(filter(str.isidentifier, FUNCTIONS))
    forms = [
        "F({})",
        "F({})",
        "F({}, {})",
        "F({}, axis={})",
        "F([{}, {}])",
        "F({} for k in {})",
        "F()",
        "-{}",
    ]
    forms += [f"({{}} {symbol} {{}})" for symbol in ("+", "-", "*", "/", "@", "^", "//", "==")]
    forms += ["({})[{}]", "({})[{}:{}]", "({})[:, {}]", "({}).T", "[{}, {}]", "range({})"]
    form = draw.choice(forms).replace("F", draw.choice(names))
    return form.format(*(random_formula(draw, depth - 1) for _ in range(form.count("{}"))))


def random_text(draw):
    formula = random_formula(draw, draw.choice([1, 2, 3]))
    text = f"data A[m, n]\nvar x[n], X[3, 3], c\nminimize sum({formula})\nsubject to top: x <= 1"
    if draw.random() < 0.7:
        return text
    pieces = re.findall(r"\w+|\W", text)
    for _ in range(draw.choice([1, 2])):
        stray = [*"()[],:=.;'\"\\\n\0é ", "", "for", "var", "let ", "minimize", draw.choice(pieces)]
        pieces[draw.randrange(len(pieces))] = draw.choice(stray)
    return "".join(pieces)


def evaluates(text):
    try:
        model = build_model(text, DATA)
        values = Values((variable, np.ones(variable.shape)) for variable in model.variables)
        return values.numeric(model.objective).size == 1
    except ModelError as error:
        assert error.cause in str(error)
        return False


def test_random_texts_raise_nothing_else():
    draw = random.Random(0)
    assert 200 < sum(evaluates(random_text(draw)) for _ in range(2000)) < 1800
