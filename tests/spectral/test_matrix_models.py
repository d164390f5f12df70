"""Models with matrix functions and cones, against CVXPY."""

import cvxpy as cp
import numpy as np
import pytest

import optdsl as od

rng = np.random.default_rng(0)
m, n = 12, 8
M = rng.normal(size=(m, 2)) @ rng.normal(size=(2, n)) + 6 * rng.normal(size=(m, n)) * (
    rng.random((m, n)) < 0.1
)
K, H = 1.0 * (rng.random((m, n)) < 0.6), rng.uniform(0.5, 2, (m, n))
i, j = rng.integers(m, size=70), rng.integers(n, size=70)  # some entries repeat
r = M[i, j] + 0.1 * rng.normal(size=70)
C, few = np.cov(rng.normal(size=(n, 30)) + rng.normal(size=30)), np.cov(rng.normal(size=(n, 4)))
G = np.tanh(M[:n] + M[:n].T)
W, I = rng.uniform(0.2, 2, (n, n)), np.eye(n)  # noqa: E741
DATA = {"M": M, "K": K, "H": H, "i": i, "j": j, "r": r, "C": C, "few": few, "G": G, "W": W, "I": I}
DATA |= {"y": np.sign(r), "Y": 1.0 * (M > 0), "g": G[0]}

X, S, P = cp.Variable((m, n)), cp.Variable((m, n)), cp.Variable((n, n), symmetric=True)
a, b, c = cp.Variable(m), cp.Variable(n), cp.Variable()
DECLARED = {"X": "X[12, 8]", "S": "S[12, 8]", "P": "P[8, 8] symmetric", "a": "a[12]", "b": "b[8]", "c": "c"}
nuclear, sumsq, times = cp.normNuc, cp.sum_squares, cp.multiply


def l1(x):
    return cp.sum(cp.abs(x))


def likelihood(covariance=C):
    return cp.trace(covariance @ P) - cp.log_det(P)


# The variables, the text after them, and CVXPY's objective to minimise with its constraints.
COMPLETION = {
    "gather": (
        "X",
        "minimize 0.5*sumsq(X[i, j] - r) + 2*nuclear(X)",
        sumsq(X[i, j] - r) / 2 + 2 * nuclear(X),
    ),
    "mask": ("X", "minimize sumsq(K*X - M) + 2*nuclear(X)", sumsq(times(K, X) - M) + 2 * nuclear(X)),
    "weights": (
        "X",
        "minimize sum(K*H*(M - X)^2) + nuclear((3*X).T)",
        cp.sum(times(K * H, (M - X) ** 2)) + 3 * nuclear(X),
    ),
    "huber": (
        "X",
        "minimize sum(huber(X[i, j] - r, 0.5)) + 0.7*nuclear(X)",
        cp.sum(cp.huber(X[i, j] - r, 0.5)) / 2 + 0.7 * nuclear(X),
    ),
    "signs": (
        "X",
        "minimize sum(logistic(-y*X[i, j])) + 0.4*nuclear(X)",
        cp.sum(cp.logistic(-times(np.sign(r), X[i, j]))) + 0.4 * nuclear(X),
    ),
    "likelihood under a mask": (
        "X",
        "minimize sum(K*(logistic(X) - Y*X)) + 0.4*nuclear(X)",
        cp.sum(times(K, cp.logistic(X) - times(1.0 * (M > 0), X))) + 0.4 * nuclear(X),
    ),
    "offsets": (
        "aXbc",
        "minimize sumsq(X[i, j] + a[i] + b[j] + c - r) + 3*nuclear(X) + sumsq(a)",
        sumsq(X[i, j] + a[i] + b[j] + c - r) + 3 * nuclear(X) + sumsq(a),
    ),
    "rankings": (
        "X",
        "minimize sum(logistic(X[i, j] - X[i, j[::-1]])) + 0.4*nuclear(X)",
        cp.sum(cp.logistic(X[i, j] - X[i, j[::-1]])) + 0.4 * nuclear(X),
    ),
    "rank 0": ("Xc", "minimize sumsq(X[i, j] + c - r) + 1e3*nuclear(X)", sumsq(c - r)),
    "full rank": (
        "X",
        "minimize sumsq(H*(X - M)) + 0.01*nuclear(X)",
        sumsq(times(H, X - M)) + nuclear(X) / 100,
    ),
}
pursuit = nuclear(X) + 0.3 * l1(S)
PURSUIT = "minimize nuclear(X) + 0.3*l1(S)"
SPLITTING = {
    "robust PCA": ("XS", f"{PURSUIT} subject to X + S == M", pursuit, X + S == M),
    "substituted": ("X", "minimize nuclear(X) + 0.3*l1(M - X)", nuclear(X) + 0.3 * l1(M - X)),
    "masked": ("SX", f"{PURSUIT} subject to K*(M - X) == 2*K*S", pursuit, times(K, M - X) == 2 * times(K, S)),
    "noisy": ("XS", f"{PURSUIT} + sumsq(K*H*(X + S - M))", pursuit + sumsq(times(K * H, X + S - M))),
    "bounded": ("XS", f"{PURSUIT} subject to X + S == M, X >= -1", pursuit, X + S == M, X >= -1),
    "noisy and bounded": (
        "XS",
        f"{PURSUIT} + sumsq(X + S - M) subject to X <= 1, S >= 0",
        pursuit + sumsq(X + S - M),
        X <= 1,
        S >= 0,
    ),
    "outlying rows": (
        "XS",
        "minimize nuclear(X) + 0.6*sum(l2(S, axis=1)) subject to M == X + S",
        nuclear(X) + 0.6 * cp.sum(cp.norm(S, axis=1)),
        cp.Constant(M) == X + S,
    ),
    "exact completion": ("X", "minimize nuclear(X) subject to K*X == K*M", nuclear(X), times(K, X) == K * M),
    "ratings in a range": (
        "X",
        "minimize sumsq(X[i, j] - r) + nuclear(X) subject to -1 <= X, X <= 2",
        sumsq(X[i, j] - r) + nuclear(X),
        X >= -1,
        X <= 2,
    ),
}
FIT = "minimize trace(C@P) - logdet(P)"
DETERMINANT = {
    "no penalty": ("P", FIT, likelihood()),
    "uneven weights": ("P", f"{FIT} + 0.2*l1(W*P)", likelihood() + 0.2 * l1(times(W, P))),
    "maximised": (
        "P",
        "maximize 5*(logdet(P) - sum(C*P)) - l1(P - diag(diag(P))) subject to P >> 0",
        5 * likelihood() + l1(times(1 - I, P)),
    ),
    "singular": (
        "P",
        "minimize trace(P@few) - logdet(P) + 0.02*l1((1 - I)*P)",
        likelihood(few) + 0.02 * l1(times(1 - I, P)),
    ),
    "elastic net": ("P", f"{FIT} + 0.1*l1(P) + sumsq(P - I)", likelihood() + 0.1 * l1(P) + sumsq(P - I)),
    "totally positive": ("P", f"{FIT} subject to (1 - I)*P <= 0", likelihood(), times(1 - I, P) <= 0),
    "known entries": (
        "P",
        f"{FIT} + 0.1*l1(P) subject to P[0, 1] == 0, P[2, 3] == 0.4, P[4, 4] <= 0.2",
        likelihood() + 0.1 * l1(P),
        P[0, 1] == 0,
        P[2, 3] == 0.4,
        P[4, 4] <= 0.2,
    ),
}
Q = cp.Variable((n, n), symmetric=True)
DECLARED["Q"] = "Q[8, 8] symmetric"
OTHERS = {
    "doubly nonnegative": (
        "P",
        "minimize sumsq(P - G) subject to P >> 0, P >= 0",
        sumsq(P - G),
        P >> 0,
        P >= 0,
    ),
    "between matrices": (
        "P",
        "minimize sumsq(P - G) subject to P << C, P >> -I",
        sumsq(P - G),
        P << C,
        P >> -I,
    ),
    "sparse PCA": (
        "P",
        "maximize trace(C@P) - 0.3*l1(P) subject to trace(P) == 1, P >> 0",
        0.3 * l1(P) - cp.trace(C @ P),
        cp.trace(P) == 1,
        P >> 0,
    ),
    "cut": (
        "P",
        "minimize trace(G@P) subject to diag(P) == 1, P >> 0",
        cp.trace(G @ P),
        cp.diag(P) == 1,
        P >> 0,
    ),
    "nuclear ball": (
        "X",
        "minimize sumsq(K*(X - M)) subject to nuclear(X) <= 9",
        sumsq(times(K, X - M)),
        nuclear(X) <= 9,
    ),
    "spectral ball": ("X", "minimize l1(X - M) subject to spectral(X) <= 3", l1(X - M), cp.sigma_max(X) <= 3),
    "spectral": (
        "X",
        "minimize 4*spectral(X) + sumsq(H*(X - M))",
        4 * cp.sigma_max(X) + sumsq(times(H, X - M)),
    ),
    "spread": (
        "b",
        "minimize lambda_max(G + diag(b)) - lambda_min(G + diag(b))",
        cp.lambda_max(G + cp.diag(b)) - cp.lambda_min(G + cp.diag(b)),
    ),
    "least eigenvalue": (
        "P",
        "minimize sumsq(P - G) subject to lambda_min(P) >= 0.5",
        sumsq(P - G),
        cp.lambda_min(P) >= 0.5,
    ),
    "volume": ("P", "minimize trace(C@P) subject to logdet(P) >= 2", cp.trace(C @ P), cp.log_det(P) >= 2),
    "design": (
        "a",
        "minimize -logdet(M.T@diag(a)@M) subject to sum(a) == 1, a >= 0",
        -cp.log_det(M.T @ cp.diag(a) @ M),
        cp.sum(a) == 1,
        a >= 0,
    ),
    "average variance": (
        "a",
        "minimize matrix_frac(I, M.T@diag(a)@M) subject to sum(a) == 1, a >= 0",
        cp.matrix_frac(I, M.T @ cp.diag(a) @ M),
        cp.sum(a) == 1,
        a >= 0,
    ),
    "volume with a side constraint": (
        "a",
        "minimize -logdet(H.T@diag(a)@H) subject to sum(a) == 1, a >= 0, K[:, 0]@a <= 0.3",
        -cp.log_det(H.T @ cp.diag(a) @ H),
        cp.sum(a) == 1,
        a >= 0,
        K[:, 0] @ a <= 0.3,
    ),
    "from outside the domain": (
        "b",
        "minimize sum(b) - logdet(G + diag(b))",
        cp.sum(b) - cp.log_det(G + cp.diag(b)),
    ),
    "fixed numerator": (
        "P",
        "minimize matrix_frac(g, P) + sumsq(P - C)",
        cp.matrix_frac(G[0], P) + sumsq(P - C),
    ),
    "fraction": (
        "bP",
        "minimize matrix_frac(b - g, P) + sumsq(P - C) + l1(b)",
        cp.matrix_frac(b - G[0], P) + sumsq(P - C) + l1(b),
    ),
    "fixed fraction": ("b", "minimize matrix_frac(b - g, C) + l1(b)", cp.matrix_frac(b - G[0], C) + l1(b)),
    "latent variables": (
        "PQ",
        "minimize trace(C@(P - Q)) - logdet(P - Q) + 0.1*l1(P) + 0.2*trace(Q) subject to Q >> 0",
        cp.trace(C @ (P - Q)) - cp.log_det(P - Q) + 0.1 * l1(P) + 0.2 * cp.trace(Q),
        Q >> 0,
    ),
    "symmetric completion": (
        "P",
        "minimize sumsq(W*(P - G)) + nuclear(P)",
        sumsq(times(W, P - G)) + nuclear(P),
    ),
    "squared norm": ("X", "minimize sumsq(X - M) + 0.1*nuclear(X)^2", sumsq(X - M) + 0.1 * nuclear(X) ** 2),
}
CASES = {
    name: (solver, *case)
    for solver, cases in (
        ("low-rank", COMPLETION),
        ("admm", SPLITTING),
        ("logdet-newton", DETERMINANT),
        ("auto", OTHERS),
    )
    for name, case in cases.items()
}


def parsed(variables, text):
    declared = ", ".join(DECLARED[name] for name in variables)
    return od.parse(f"data {', '.join(DATA)}\nvar {declared}\n{text}", **DATA)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_cvxpy(name):
    solver, variables, text, objective, *constraints = CASES[name]
    optimum = cp.Problem(cp.Minimize(objective), constraints).solve(solver="CLARABEL")
    result = parsed(variables, text).solve(solver, max_iter=20_000)
    assert result.status == "optimal"
    assert result.objective * (-1 if text.startswith("max") else 1) == pytest.approx(optimum, rel=3e-6)
    assert result[result.model.objective] == pytest.approx(result.objective, rel=1e-9)
    if solver != "auto" or name in ("doubly nonnegative", "between matrices", "design", "average variance"):
        assert result.certificate == "duality gap"


@pytest.mark.parametrize(
    "name",
    ["robust PCA", "noisy and bounded", "known entries", "between matrices", "cut", "nuclear ball", "volume"],
)
def test_duals_agree_with_cvxpy(name):
    solver, variables, text, objective, *constraints = CASES[name]
    cp.Problem(cp.Minimize(objective), constraints).solve(solver="SCS", eps=1e-9)
    duals = parsed(variables, text).solve(solver, tol=1e-9).duals
    for position, constraint in enumerate(constraints):
        if (name, position) in {("noisy and bounded", 1), ("known entries", 0)}:
            continue  # a bound at a kink has many duals
        np.testing.assert_allclose(duals[position], constraint.dual_value, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("variables", "text", "status"),
    [
        ("P", "minimize trace(few@P) - logdet(P)", "unbounded"),
        ("P", "minimize trace(G@P) - logdet(P) + 0.01*l1(P)", "unbounded"),
        ("P", "minimize l1((1 - I)*P) - logdet(P)", "unbounded"),
        ("P", "minimize trace(G@P) subject to P >> 0", "unbounded"),
        ("b", "minimize lambda_max(G + diag(b))", "unbounded"),
        ("P", "minimize trace(P) subject to P >> I, trace(P) <= 3", "infeasible"),
        ("P", "minimize sumsq(P) subject to P >> 0, P[0, 0] == -1", "infeasible"),
    ],
)
def test_models_without_an_optimum(variables, text, status):
    assert parsed(variables, text).solve(max_iter=5000).status == status


@pytest.mark.parametrize(
    ("variables", "text", "words"),
    [
        ("X", "minimize sumsq(X) subject to X[:8] >> 0", "can differ"),
        ("P", "minimize sumsq(P) subject to P << W", r"<< takes a symmetric matrix.* of W differ"),
        ("P", "minimize sumsq(P) subject to 1e-20*C@P + I >> 0", "symmetric"),
        ("P", "minimize lambda_max(P + W)", "lambda_max takes a symmetric"),
        ("P", "minimize sumsq(P) + exp(-logdet(W*P))", "logdet takes a symmetric"),
        ("b", "minimize sumsq(b) + lambda_min(W)", "lambda_min takes a symmetric"),
        ("b", "minimize matrix_frac(b, W)", "matrix_frac takes a symmetric"),
        ("b", "minimize matrix_frac(b, G)", "not positive definite"),
        ("a", "minimize matrix_frac(a, C)", "shapes do not match"),
        ("X", "minimize -logdet(X)", "square matrix"),
        ("b", "minimize nuclear(b)", "takes a matrix"),
    ],
)
def test_bad_matrices_are_named(variables, text, words):
    with pytest.raises(od.ModelError, match=words):
        parsed(variables, text).solve()


@pytest.mark.parametrize("seed", range(6))
def test_a_matrix_that_is_singular_but_for_rounding_has_no_logdet(seed):
    model = "var w[2]\nmaximize logdet(V.T@diag(w)@V) subject to w >= 0, sum(w) == 1"
    result = od.parse(model, V=np.random.default_rng(seed).normal(size=(2, 3))).solve(max_iter=20)
    assert not result.status.is_solved and result.objective == -np.inf
