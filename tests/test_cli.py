"""The command, from files to a printed and a saved result."""

import csv
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.io

import optdsl as od
from optdsl.cli import main
from optdsl.workflow.saving import load_result, result_json, save

# With orthonormal columns, the lasso's answer is the soft threshold of Aᵀb.
A, b = np.eye(4, 3), np.array([3, -0.5, -2, 1])
ANSWER = [2, 0, -1]
LASSO = "data A[m, n], b[m]\nparam tau = 1\nvar x[n]\nminimize 0.5*sumsq(A@x - b) + tau*l1(x)\n"
NAMED = 'data T\nvar x[3]\nminimize 0.5*sumsq(drop(T, "y")@x - T.y) + l1(x)\n'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("lasso.opt").write_text(LASSO)
    Path("named.opt").write_text(NAMED)
    Path("bare.opt").write_text("minimize 0.5*sumsq(A@x - b) + l1(x)")
    np.savez("all.npz", A=A, b=b, spare=np.ones(7))
    np.save("A.npy", A)
    np.savetxt("target.csv", b)
    scipy.io.savemat("all.mat", {"A": A, "b": b})
    Path("rows.svm").write_text("3 1:1\n-0.5 2:1\n-2 3:1\n1\n")
    np.savetxt("table.csv", np.c_[A, b], delimiter=",", header="age,dose,=1+1,y", comments="")

    def run(command):
        return main(command.split()), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "arguments",
    [
        "lasso.opt --data all.npz",
        "lasso.opt --data all.mat",
        "lasso.opt --data A=A.npy --data b=target.csv",
        "lasso.opt --data A.npy --data target.csv",
        "lasso.opt --data A.npy --set b=[3,-1/2,-2,1]",
        "lasso.opt --data A,b=rows.svm",
        "lasso.opt --data rows.svm --solver fista --tol 1e-12 --max-iter 1e4 --threads 1 --time-limit 60",
        "bare.opt --data all.mat",
        "bare.opt --data rows.svm",
        "named.opt --data table.csv",
    ],
)
def test_every_way_to_bind_data(run, arguments):
    status, out, _ = run(f"solve {arguments} --json")
    record = json.loads(out)
    assert (status, record["status"]) == (0, "optimal")
    assert record["objective"] == pytest.approx(4.625)
    np.testing.assert_allclose(record["variables"]["x"], ANSWER, atol=1e-5)


def test_a_setting_outranks_the_default_and_the_archive(run):
    _, out, _ = run("solve lasso.opt --data all.npz --set tau=2 --set b=[5,0,0,0] --json")
    np.testing.assert_allclose(json.loads(out)["variables"]["x"], [3, 0, 0])


def test_the_printed_result_names_the_nonzero_coefficients(run):
    _, out, _ = run("solve named.opt --data T=table.csv")
    rows = [line.split() for line in out.splitlines()]
    assert ["status", "optimal"] in rows and ["age", "2"] in rows and ["=1+1", "-1"] in rows
    assert "dose" not in out


def test_an_unsolved_model_exits_with_1_and_strict_json(run):
    Path("clash.opt").write_text("var x\nminimize x^2 subject to 2 <= x <= 1")
    status, out, _ = run("solve clash.opt --json")
    assert (status, json.loads(out, parse_constant=pytest.fail)["status"]) == (1, "infeasible")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("solve laso.opt", "lasso.opt"),
        ("solve lasso.opt", "lasso.opt:1:6"),
        ("solve lasso.opt --data al.npz", "all.npz"),
        ("solve lasso.opt --data all.npz --set tua=1", "did you mean 'tau'"),
        ("solve lasso.opt --data all.npz --set tau=0,5", "cannot read --set"),
        ("solve lasso.opt --data all.npz --set tau", "NAME=VALUE"),
        ("solve lasso.opt --data all.npz --set tau=1 --set tau=2", "twice"),
        ("solve lasso.opt --data all.npz --data all.mat", "both"),
        ("solve lasso.opt --data all.npz --tol 0", "between 0 and 1"),
        ("solve lasso.opt --data all.npz --solver fsita", "fista"),
        ("solve lasso.opt --data table.csv", "which name"),
        ("solve lasso.opt --data A=rows.svm", "X,y="),
        ("solve lasso.opt --data all.npz --out fit.txt", ".json"),
        ("solve lasso.opt --data all.npz --out absent/fit.csv", "no folder"),
        ("solve lasso.opt --data all.npz --out all.npz", "is an input"),
        ("explain all.npz", "UTF-8"),
    ],
)
def test_bad_input_exits_with_2(run, arguments, message):
    status, out, err = run(arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_a_file_that_the_model_loads_is_never_replaced(run):
    Path("own.opt").write_text(NAMED.replace("data T", 'data T = load("table.csv")'))
    before = Path("table.csv").read_text()
    assert run("solve own.opt --out table.csv")[0] == 2
    assert Path("table.csv").read_text() == before


@pytest.mark.parametrize("suffix", ["json", "npz", "csv"])
def test_a_saved_result_loads_again(run, suffix):
    assert run(f"solve named.opt --data table.csv --out fit.{suffix}")[0] == 0
    saved = load_result(f"fit.{suffix}")
    np.testing.assert_allclose(saved.variables["x"], ANSWER)
    assert saved.labels == {"x": (("age", "dose", "=1+1"),)}
    assert (saved.summary["status"], saved.summary["version"]) == ("optimal", 1)
    Path(f"fit.{suffix}").write_bytes(Path(f"fit.{suffix}").read_bytes()[:40])
    with pytest.raises(od.DataError, match="damaged"):
        load_result(f"fit.{suffix}")


@pytest.mark.parametrize("suffix", ["json", "npz", "csv"])
def test_every_shape_and_kind_is_saved_exactly(tmp_path, suffix):
    values = {"file": np.float64(1 / 3), "W": np.arange(6.0).reshape(2, 3) / 7, "z": np.array([1e-300, 2j])}
    model = od.parse("var file, W[2, 3], z[2] complex\nminimize file").model
    solved = od.parse("minimize (x - 1)^2").solve()
    result = replace(solved, model=model, variables=values, duals={"c": [np.ones(2), np.ones(3)]})
    save(result, tmp_path / f"fit.{suffix}")
    for name, value in load_result(tmp_path / f"fit.{suffix}").variables.items():
        np.testing.assert_array_equal(value, values.pop(name), strict=True)
    assert not values
    assert json.loads(result_json(result))["duals"] == {"c/0": [1, 1], "c/1": [1, 1, 1]}


def test_a_saved_table_holds_no_formula(run):
    run("solve named.opt --data table.csv --out fit.csv")
    with open("fit.csv") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["age", "dose", "'=1+1"]


def test_explain(run):
    status, out, _ = run("explain lasso.opt --data all.npz --solver cd --code")
    assert status == 0 and "l1(x)" in out and "def " in out
    assert json.loads(run("explain lasso.opt --data all.npz --solver cd --json")[1])["solver"] == "cd"


def test_help_and_explain_load_no_compiler(run):
    script = (
        "import sys; from optdsl.cli import main\n"
        "for line in ('--help', '--version', 'solve --help', 'explain lasso.opt --data all.npz --code'):\n"
        "    assert main(line.split()) == 0\n"
        "assert 'numba' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "examples:" in done.stdout
