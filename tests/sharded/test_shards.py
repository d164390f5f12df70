import json
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from shard_data import HEAD, MODELS, agrees, arrays, parts, sharded, write

import optdsl as od
from optdsl.cli import main
from optdsl.sessions import session

DATA = arrays()
MORE = {
    "least squares": "minimize mean((A@x + c - b)^2)",
    "quantile": "minimize sum(pinball(b - A@x - c, 0.3)) + 3*l1(x)",
    "simplex": "minimize sum(huber(A@x - b)) subject to x >= 0, sum(x) == 1",
    "likelihood": "maximize y@(A@x) - sum(logistic(A@x)) - group_l1(x, [0, 0, 1, 1, 2, 2, 3, 3])",
    "smoothed": "minimize sumsq(hstack([A[:, 1:], ones(m)])@x - b) + 50*sumsq(cumsum(x)) - 9*sum(cumsum(x))",
    "fused": "minimize sumsq(A@x - b) + 100*tv(x)",
}


@pytest.fixture
def pattern(tmp_path):
    return write(tmp_path, DATA)


@pytest.mark.parametrize("solver", ["consensus", "newton-cg", "fista"])
@pytest.mark.parametrize("name", [*MODELS, *MORE])
def test_shards_give_the_optimum_of_all_rows(pattern, name, solver):
    text = (MODELS | MORE)[name]
    problem = sharded(text, pattern)
    if solver == "fista" and name in ("svm", "quantile"):
        assert solver not in problem.explain().eligible
        return
    result = problem.solve(solver)
    assert result.solver == solver and agrees(result, text, DATA)
    assert "4 shards" in str(problem.explain(solver))


@pytest.mark.parametrize("name", MODELS)
def test_consensus_splits_data_in_memory(name):
    data = DATA | {"A": sp.csr_array(DATA["A"])}
    problem = od.parse(HEAD + MODELS[name], **data)
    assert agrees(problem.solve("consensus", options={"shards": 3}), MODELS[name], data)
    assert "consensus" not in problem.explain().eligible


def test_newton_by_products_alone(pattern):
    assert agrees(sharded(MODELS["svm"], pattern).solve(options={"hessian": "products"}), MODELS["svm"], DATA)


def test_functions_of_data_see_all_rows(pattern):
    A, b = DATA["A"], DATA["b"]
    lets = "let Z = standardize(hstack([A, y])), s = mean(b), t = max(A, axis=0), u = l2(b), r = A@x - b\n"
    result = sharded(lets + MODELS["lasso"], pattern).solve()
    joined = np.column_stack([A, DATA["y"]])  # y is constant within most shards
    expected = {
        "Z": (joined - joined.mean(axis=0)) / joined.std(axis=0, ddof=1),
        "s": b.mean(),
        "t": A.max(axis=0),
        "u": np.linalg.norm(b),
        "r": A @ result["x"] - b,
        "tau": 0.05 * np.abs(A.T @ b).max(),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(result[name], value, atol=1e-10)
    np.testing.assert_allclose(result.predict(A=A[:3]), A[:3] @ result["x"])


def test_libsvm_shards_share_their_width_and_first_index(tmp_path):
    rows = ["1 0:1 2:1\n-1 1:2\n", "1 1:1\n-1 2:3\n", "1 4:1\n"]
    for k, text in enumerate(rows):
        (tmp_path / f"{k}.svm").write_text(text)
    text = f'data X, y = load("{tmp_path}/*.svm")\nminimize sumsq(X@w - y) + sumsq(w)'
    X = np.array([[1, 0, 1, 0, 0], [0, 2, 0, 0, 0], [0, 1, 0, 0, 0], [0, 0, 3, 0, 0], [0, 0, 0, 0, 1.0]])
    expected = np.linalg.solve(X.T @ X + np.eye(5), X.T @ [1, -1, 1, -1, 1])
    np.testing.assert_allclose(od.parse(text).solve(tol=1e-12)["w"], expected, atol=1e-6)


def test_tables_keep_their_names_and_classes(tmp_path):
    lines = [
        f"{a[0]},{a[1]},{'abc'[int(b > 0) + int(b > 2)]},g{k % 5}"
        for k, (a, b) in enumerate(zip(DATA["A"], DATA["b"], strict=True))
    ]
    for name, own in {"part-1": lines[:100], "part-2": lines[100:], "whole": lines}.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(["height,width,kind,site", *own]))
    text = """data T = load("{}")
        let X = standardize(drop(T, "kind", "site")), Y = onehot(T.kind)
        var W[2, 3], U[5, 3]
        let S = X@W + U[ids(T.site)]
        minimize sum(logsumexp(S, axis=1)) - sum(Y*S) + sumsq(W) + sumsq(U)"""
    whole = od.parse(text.format(tmp_path / "whole.csv")).solve(tol=1e-9)
    result = od.parse(text.format(tmp_path / "part-*.csv")).solve("consensus")
    assert result.status == "optimal" and result.objective == pytest.approx(whole.objective, rel=1e-6)
    assert result.frame().drop("value").equals(whole.frame().drop("value"))


def test_rows_that_do_not_fit_are_streamed(pattern, monkeypatch):
    monkeypatch.setattr(session, "memory_for_rows", lambda: 20_000)
    assert "streamed" in str(sharded(MODELS["logistic"], pattern).explain())
    assert agrees(sharded(MODELS["logistic"], pattern).solve(), MODELS["logistic"], DATA)
    with pytest.raises(od.UnsupportedError, match="not a sum over the rows"):
        sharded("minimize l2(A@x - b)", pattern).solve()


@pytest.mark.parametrize("text", ["minimize l2(A@x - b) + l1(x)", "minimize sumsq(A[:500]@x - b[:500])"])
def test_rows_that_fit_are_joined_for_other_models(pattern, text):
    assert agrees(sharded(text, pattern).solve(), text, DATA)


@pytest.mark.parametrize("solver", ["consensus", "newton-cg"])
def test_separable_classes_are_unbounded(pattern, solver):
    problem = sharded("minimize sum(logistic(-signs(A[:, 0] > 0)*(A@x + c)))", pattern)
    assert problem.solve(solver).status == "unbounded"


def test_an_exact_fit_is_certified(tmp_path):
    problem = sharded(MORE["least squares"], write(tmp_path, DATA | {"b": DATA["A"].sum(axis=1)}))
    result = problem.solve()
    assert result.status == "optimal"
    np.testing.assert_allclose(result["x"], 1)


def test_threads_can_judge_rounding():
    """These shards are large enough for threads, and an exact fit asks each for its rounding errors."""
    A = np.random.default_rng(0).standard_normal((20_000, 8))
    result = od.parse("minimize sumsq(A@x - b)", A=A, b=A.sum(axis=1)).solve("consensus", threads=2)
    assert result.status == "optimal"
    np.testing.assert_allclose(result["x"], 1)


def test_faults_name_their_place(tmp_path, pattern):
    with pytest.raises(od.DataError, match=r"no file matches .*none-\*"):
        sharded(MODELS["lasso"], tmp_path / "none-*.npz")
    with pytest.raises(od.DataError, match="0 and 1"):
        sharded("minimize sum(logistic(-y*(A@x)))", pattern).solve()
    part = parts(DATA)[1]
    faults = {
        "other columns": {"A": part["A"][:, 1:]},
        "rows": {"b": part["b"][1:]},
        "NaN": {"b": part["b"] * np.nan},
    }
    for words, change in faults.items():
        np.savez(tmp_path / "part-5.npz", **part | change)
        with pytest.raises(od.DataError, match=words) as caught:
            sharded(MODELS["lasso"], pattern).solve()
        assert "part-5.npz" in str(caught.value)


def test_paths_and_folds_over_shards(pattern):
    values, text = [0.1, 0.01], MODELS["logistic"]
    whole = od.parse(HEAD + text, **DATA).cross_validate("tau", values, folds=3)
    study = sharded(text, pattern).cross_validate("tau", values, folds=3)
    np.testing.assert_allclose(study.scores, whole.scores, rtol=1e-3)
    assert study.result.solver == "newton-cg"
    path = sharded(MODELS["lasso"], pattern).path("tau", count=3)
    assert [result.nonzeros > 0 for result in path] == [False, True, True]


@pytest.mark.parametrize("solver", ["consensus", "fista"])
def test_a_checkpoint_resumes(tmp_path, solver):
    file, problem = tmp_path / "run.ckpt", od.parse(HEAD + MODELS["logistic"], **DATA)
    fresh = problem.solve(solver, tol=1e-8)
    first = problem.solve(solver, max_iter=fresh.iterations // 2, checkpoint=file)
    resumed = problem.solve(solver, tol=1e-8, checkpoint=file)
    assert first.status != "optimal" or first.gap > 1e-8
    assert resumed.history[0].objective == pytest.approx(first.objective, rel=1e-12)
    assert resumed.iterations < fresh.iterations and agrees(resumed, MODELS["logistic"], DATA)


def test_other_files_are_never_taken_for_checkpoints(tmp_path):
    file, problem = tmp_path / "run.npz", od.parse("minimize sumsq(x - b)", b=np.ones(2))
    problem.solve(checkpoint=file)
    with pytest.raises(od.DataError, match="other variables"):
        od.parse("minimize sumsq(x - b)", b=np.ones(3)).solve(checkpoint=file)
    np.savez(file, header=json.dumps({"format": "optdsl checkpoint", "version": 2}))
    with pytest.raises(od.DataError, match="version 2"):
        problem.solve(checkpoint=file)
    file.write_text("notes")
    with pytest.raises(od.DataError, match="not a checkpoint"):
        problem.solve(checkpoint=file)
    assert file.read_text() == "notes"


def test_the_command_takes_a_pattern(tmp_path, pattern, capsys):
    (model := tmp_path / "model.opt").write_text(HEAD + MODELS["lasso"])
    assert main(["solve", str(model), "--data", pattern, "--json"]) == 0
    best = od.load(model, **DATA).solve().objective
    assert json.loads(capsys.readouterr().out)["objective"] == pytest.approx(best, rel=2e-6)
    assert main(["solve", str(model), "--data", pattern, "--out", str(tmp_path / "part-0.npz")]) == 2


def test_dask_is_not_imported_for_files(pattern):
    text = f'data A = load("{pattern}"), b = load("{pattern}")\nminimize sumsq(A@x - b)'
    code = f"import sys, optdsl; optdsl.parse({text!r}).solve(); sys.exit('dask' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
