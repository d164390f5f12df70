"""What makes large matrix models quick: partial SVDs, factors and components."""

import tracemalloc

import numpy as np
import pytest

import optdsl as od
from optdsl.atoms.matrices import Nuclear
from optdsl.operators.low_rank import Pattern
from optdsl.report import report
from optdsl.workflow.saving import load_result, save

COMPLETION = "var X[m, n]\nminimize 0.5*sumsq(X[i, j] - r) + tau*nuclear(X)"
PURSUIT = "data M[m, n]\nvar L[m, n], S[m, n]\nminimize nuclear(L) + tau*l1(S) subject to L + S == M"
PRECISION = "minimize trace(S@P) - logdet(P) + tau*l1(W*P)"


def low_rank(rng, m, n, rank):
    return rng.normal(size=(m, rank)) @ rng.normal(size=(rank, n))


def ratings(m, n, count):
    rng = np.random.default_rng(0)
    i, j = rng.integers(m, size=count), rng.integers(n, size=count)
    r = np.sum(rng.normal(size=(m, 2))[i] * rng.normal(size=(n, 2))[j], axis=1)
    return {"m": m, "n": n, "i": i, "j": j, "r": r}


@pytest.mark.parametrize("shape", [(150, 120), (60, 200)])
def test_a_warm_prox_is_exact_while_the_rank_changes(shape):
    rng, atom = np.random.default_rng(0), Nuclear()
    matrix = low_rank(rng, *shape, 3)
    for step in (5, 5, 5, 0.01, 5, 1e4, 5, 1e-9):
        matrix = matrix + 0.003 * rng.normal(size=shape) + 0.1 * low_rank(rng, *shape, 1)
        U, s, Vt = np.linalg.svd(matrix, full_matrices=False)
        np.testing.assert_allclose(atom.prox(matrix, step), U * np.maximum(s - step, 0) @ Vt, atol=1e-9)


@pytest.mark.parametrize("known", [0, 3])
def test_the_norm_of_a_large_sparse_matrix_is_a_close_upper_bound(known):
    rng, shape = np.random.default_rng(0), (9000, 400)
    positions = np.unique(rng.integers(np.prod(shape), size=30_000))
    pattern, values = Pattern(shape, positions), rng.normal(size=len(positions))
    G = pattern.matrix(values)
    squares, axes = np.linalg.eigh((G.T @ G).toarray())
    V = np.linalg.qr(axes[:, 400 - known :] + 1e-6 * rng.normal(size=(400, known)))[0]
    assert -1e-14 <= pattern.norm(values, V) / np.sqrt(squares[-1]) - 1 < 1e-6


def test_a_large_completion_is_never_written_out(tmp_path):
    data = ratings(8000, 5000, 200_000)
    problem = od.parse("let some = X[i[:9], j[:9]]\n".join(COMPLETION.splitlines(True)), **data, tau=24)
    od.parse(COMPLETION, **ratings(20, 20, 99), tau=1).solve("low-rank")  # compiles
    tracemalloc.start()
    result = problem.solve()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.status == "optimal" and peak < 0.4 * 8 * 8000 * 5000

    U, s, Vt = result.factors["X"]
    fitted = np.sum((U * s)[data["i"]] * Vt.T[data["j"]], axis=1)
    assert len(s) and result.objective == pytest.approx(np.sum((fitted - data["r"]) ** 2) / 2 + 24 * s.sum())
    np.testing.assert_allclose(result["some"], fitted[:9], atol=1e-12)
    assert f"rank {len(s)}" in report(result) and "low-rank" in str(problem.explain())
    for suffix in ("npz", "json", "csv"):
        save(result, tmp_path / f"fit.{suffix}")
        start = load_result(tmp_path / f"fit.{suffix}").variables
        assert problem.solve(start=start, max_iter=0).objective == pytest.approx(result.objective, rel=1e-12)
    with pytest.raises(od.UnsupportedError, match="40,000,000 entries"):
        problem.solve("fista")


def test_robust_pca_returns_an_exact_rank_and_exact_zeros():
    rng = np.random.default_rng(0)
    clean, spikes = low_rank(rng, 120, 100, 3), 10.0 * (rng.random((120, 100)) < 0.05)
    result = od.parse(PURSUIT, M=clean + spikes, tau=0.1).solve()
    assert result.status == "optimal" and len(result.factors["L"].s) == 3
    np.testing.assert_array_equal(result["S"] != 0, spikes != 0)
    np.testing.assert_allclose(result["L"], clean, atol=1e-4)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_units_do_not_matter(unit):
    rng, data = np.random.default_rng(0), ratings(30, 20, 300)
    M, S, W = low_rank(rng, 20, 15, 2) + 9 * np.eye(20, 15), np.cov(rng.normal(size=(10, 8))), 1 - np.eye(10)
    for name, power, make in [
        ("X", 1, lambda u: od.parse(COMPLETION, **data | {"r": u * data["r"]}, tau=u)),
        ("L", 1, lambda u: od.parse(PURSUIT, M=u * M, tau=0.3)),
        ("P", -1, lambda u: od.parse(PRECISION, S=u * S, W=W, tau=0.1 * u)),
    ]:
        plain, scaled = make(1.0).solve(tol=1e-10), make(unit).solve(tol=1e-10)
        assert plain.status == scaled.status == "optimal"
        np.testing.assert_allclose(scaled[name] / unit**power, plain[name], atol=1e-3)


def test_components_meet_the_optimality_conditions_of_the_whole():
    rng = np.random.default_rng(0)
    owners = rng.permutation(np.r_[np.zeros(60, int), np.arange(3, 123) // 3, 41 + np.arange(20)])
    S = np.corrcoef(rng.normal(size=(61, 400))[owners] + rng.normal(size=(200, 400)))
    W = 1 - np.eye(200)
    result = od.parse(PRECISION, S=S, W=W, tau=0.3).solve(tol=1e-12)
    P, excess = result["P"], np.linalg.inv(result["P"]) - S
    assert result.status == "optimal" and not P[owners[:, None] != owners].any()
    np.testing.assert_allclose(excess[P != 0], (0.3 * W * np.sign(P))[P != 0], atol=1e-4)
    assert np.abs(excess).max() <= 0.3 + 1e-4
    assert result.objective == pytest.approx(
        np.sum(S * P) - np.linalg.slogdet(P)[1] + 0.3 * np.abs(W * P).sum()
    )


def test_a_singular_covariance_in_closed_form():
    result = od.parse(PRECISION, S=np.ones((2, 2)), W=1 - np.eye(2), tau=0.1).solve(tol=1e-10)
    np.testing.assert_allclose(result["P"], np.array([[1, -0.9], [-0.9, 1]]) / 0.19, rtol=1e-4)


def test_data_that_is_all_zero():
    assert od.parse(PURSUIT, M=np.zeros((5, 4)), tau=1).solve().status == "optimal"
    result = od.parse(COMPLETION, m=5, n=4, i=[0, 1], j=[1, 1], r=[0, 0], tau=1).solve("low-rank")
    assert result.status == "optimal" and not result["X"].any()
