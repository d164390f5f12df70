"""Small convex models, each as text and as an independent CVXPY statement."""

from functools import cache
from types import SimpleNamespace

import cvxpy as cp
import numpy as np

import optdsl as od

HEAD = "var x[n], c\n"
FIT = "0.5*sumsq(A@x + c - b)"
LOGIT = "sum(logistic(-y*(A@x + c)))"


@cache
def data(shape="tall", seed=0):
    rng = np.random.default_rng(seed)
    m, n = {"tall": (60, 12), "wide": (24, 60)}[shape]
    A = (rng.standard_normal((m, n)) + 0.7 * rng.standard_normal((m, 1)) + 1) * rng.uniform(0.3, 3, n)
    A[:, 2:] *= rng.random((m, n - 2)) < 0.1 if seed % 2 else 1
    signal = A[:, :4] @ [1, -1, 0.5, 0.5]
    signal = (signal - signal.mean()) / signal.std()
    factor = rng.standard_normal((n + 3, n))
    return SimpleNamespace(
        A=A,
        n=n,
        b=2 + 2 * signal + 0.5 * rng.standard_normal(m),
        y=np.sign(signal + 1.5 * rng.standard_normal(m)),
        counts=rng.poisson(np.exp(0.5 + 0.5 * signal)),
        w=rng.uniform(0, 2, m) * (rng.random(m) > 0.1),
        f=np.r_[0, 0, rng.uniform(0.5, 2, n - 2)],
        x0=0.2 * rng.standard_normal(n).clip(-1.4, 3),
        G=rng.permutation(n) // 4,
        tree=[list(range(n)), list(range(6)), [0, 1], [1], [3, 4, 5], list(range(8, n))],
        ranks=np.linspace(3, 0.5, n),
        Q=factor.T @ factor,
    )


def fit(d, x, c):
    return 0.5 * cp.sum_squares(d.A @ x + c - d.b)


def logit(d, x, c):
    return cp.sum(cp.logistic(-cp.multiply(d.y, d.A @ x + c)))


def groups(d, x, p=2):
    return sum(cp.norm(x[g == d.G], p) for g in np.unique(d.G))


def poisson(d, x, c):
    return cp.sum(cp.exp(d.A @ x + c)) - d.counts @ (d.A @ x + c)


LOSSES = {
    "squares": (FIT, fit),
    "logistic": (LOGIT, logit),
    "weighted huber": (
        "w@huber(b - A@x - c, 0.7)",
        lambda d, x, c: d.w @ cp.huber(d.b - d.A @ x - c, 0.7) / 2,
    ),
    "poisson": ("sum(exp(A@x + c) - counts*(A@x + c))", poisson),
    "quadratic form": (
        "0.5*x@Q@x - 20*x0@x + (c - 1)^2",
        lambda d, x, c: 0.5 * cp.quad_form(x, d.Q) - 20 * d.x0 @ x + (c - 1) ** 2,
    ),
}

# Each gives the penalty, then any constraints.
PENALTIES = {
    "lasso": ("+ 2*l1(x)", lambda d, x: [2 * cp.norm1(x)]),
    "ridge": ("+ 0.3*sumsq(x - x0)", lambda d, x: [0.3 * cp.sum_squares(x - d.x0)]),
    "elastic net with factors": (
        "+ sum(f*(abs(x) + 0.2*x^2))",
        lambda d, x: [d.f @ (cp.abs(x) + 0.2 * cp.square(x))],
    ),
    "shifted lasso in a box": (
        "+ l1(x - x0) subject to -0.1 <= x <= 0.3",
        lambda d, x: [cp.norm1(x - d.x0), x >= -0.1, x <= 0.3],
    ),
    "nonnegative": ("+ 0.5*sum(x) subject to x >= 0", lambda d, x: [0.5 * cp.sum(x), x >= 0]),
    "groups": ("+ 3*group_l1(x, G)", lambda d, x: [3 * groups(d, x)]),
    "sparse groups, nonnegative": (
        "+ group_l1(x, G) + l1(x) subject to x >= 0",
        lambda d, x: [groups(d, x) + cp.norm1(x), x >= 0],
    ),
    "scaled groups under a ceiling": (
        "+ group_l1((f + 0.5)*x, G) + 0.1*sumsq(f*x) subject to x <= 0.1",
        lambda d, x: [
            groups(d, cp.multiply(d.f + 0.5, x)) + 0.1 * cp.sum_squares(cp.multiply(d.f, x)),
            x <= 0.1,
        ],
    ),
    "norm": ("+ 2*l2(x)", lambda d, x: [2 * cp.norm(x)]),
    "simplex": ("subject to x >= 0, sum(x) == 1", lambda d, x: [0, x >= 0, cp.sum(x) == 1]),
    "zero sum": ("+ 2*l1(x) subject to sum(x) == 0", lambda d, x: [2 * cp.norm1(x), cp.sum(x) == 0]),
    "l1 ball": ("subject to l1(x) <= 0.6", lambda d, x: [0, cp.norm1(x) <= 0.6]),
    "l2 ball, off centre": (
        "+ l1(x) subject to l2(x - x0) <= 0.4",
        lambda d, x: [cp.norm1(x), cp.norm(x - d.x0) <= 0.4],
    ),
    "group ball": ("subject to group_l1(x, G) <= 0.5", lambda d, x: [0, groups(d, x) <= 0.5]),
    "group maxima in a box": (
        "+ 2*group_linf(x, G) + 0.3*l1(x) subject to -0.2 <= x <= 0.1 + x0",
        lambda d, x: [2 * groups(d, x, p="inf") + 0.3 * cp.norm1(x), x >= -0.2, x <= 0.1 + d.x0],
    ),
    "row maxima": (
        "+ 3*sum(linf(reshape(x, [-1, 3]), axis=1))",
        lambda d, x: [3 * cp.sum(cp.max(cp.abs(cp.reshape(x, (d.n // 3, 3), order="C")), axis=1))],
    ),
    "nested groups": (
        "+ group_l1(x, tree) + 0.2*l1(x) subject to x[:3] >= 0",
        lambda d, x: [sum(cp.norm(x[g]) for g in d.tree) + 0.2 * cp.norm1(x), x[:3] >= 0],
    ),
    "nested maxima": ("+ 2*group_linf(x, tree)", lambda d, x: [2 * sum(cp.norm_inf(x[g]) for g in d.tree)]),
    "slope": ("+ slope(x, ranks)", lambda d, x: [cp.dotsort(cp.abs(x), d.ranks)]),
    "fused lasso": ("+ l1(x) + 2*tv(x)", lambda d, x: [cp.norm1(x) + 2 * cp.tv(x)]),
    "weighted differences": (
        "+ 3*l1((f[1:] + 0.1)*diff(x))",
        lambda d, x: [3 * cp.norm1(cp.multiply(d.f[1:] + 0.1, cp.diff(x)))],
    ),
    "descending": (
        "+ sumsq((f + 1)*x) subject to x[1:] <= x[:-1]",
        lambda d, x: [cp.sum_squares(cp.multiply(d.f + 1, x)), x[1:] <= x[:-1]],
    ),
    "a few rows": (
        "+ 2*l1(x) subject to Q[:2]@x == 1, Q[2:5]@x <= -0.5",
        lambda d, x: [2 * cp.norm1(x), d.Q[:2] @ x == 1, d.Q[2:5] @ x <= -0.5],
    ),
    "linf ball": ("subject to linf(x) <= 0.05", lambda d, x: [0, cp.norm_inf(x) <= 0.05]),
}


def problem(loss, penalty, d, **replaced):
    return od.parse(f"{HEAD}minimize {LOSSES[loss][0]} {PENALTIES[penalty][0]}", **vars(d) | replaced)


def reference(loss, penalty, d):
    """CVXPY's solved problem."""
    x, c = cp.Variable(d.n), cp.Variable()
    cost, *constraints = PENALTIES[penalty][1](d, x)
    solved = cp.Problem(cp.Minimize(LOSSES[loss][1](d, x, c) + cost), constraints)
    try:
        solved.solve(cp.CLARABEL)
    except cp.SolverError:
        solved.solve(cp.SCS, eps=1e-9)
    return solved
