"""Convex models that need splitting or lifting, each as text and as an independent CVXPY statement."""

from functools import cache
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

import optdsl as od

M, N = 24, 8
GROUPS = [[0, 1, 2], [2, 3, 4], [4, 5, 6, 7]]


@cache
def data(seed=0):
    rng = np.random.default_rng(seed)
    A, root = rng.standard_normal((M, N)), rng.standard_normal((N - 2, N))
    path = sp.diags_array([-np.ones(N - 1), np.ones(N - 1)], offsets=[0, 1], shape=(N - 1, N))
    return SimpleNamespace(
        A=A,
        b=A @ rng.standard_normal(N) + rng.standard_normal(M),
        c=rng.standard_normal(N),
        p=rng.uniform(0.5, 2, N),
        B=rng.uniform(0.1, 1, (M, N)),
        counts=rng.poisson(2.0, M) * 1.0,
        Q=root.T @ root,
        L=sp.csr_array(path.T @ path),
        G=GROUPS,
        w=np.linspace(2, 0.5, N),
    )


def residual(d, x):
    return d.A @ x - d.b


def squares(d, x):
    return cp.sum_squares(residual(d, x))


def rows(x):
    return cp.reshape(x, (2, 4), order="C")


OBJECTIVES = {
    "sumsq(A@x - b)": squares,
    "c@x + 0.1*sumsq(x)": lambda d, x: d.c @ x + 0.1 * cp.sum_squares(x),
    "l1(A@x - b) + 0.5*l1(x) + l1(x - c)": lambda d, x: (
        cp.norm1(residual(d, x)) + cp.norm1(x) / 2 + cp.norm1(x - d.c)
    ),
    "sum(pinball(A@x - b, 0.8))": lambda d, x: cp.sum(
        cp.maximum(0.8 * residual(d, x), -0.2 * residual(d, x))
    ),
    "linf(A@x - b)": lambda d, x: cp.norm_inf(residual(d, x)),
    "l2(A@x - b) + tv(x)": lambda d, x: cp.norm(residual(d, x)) + cp.tv(x),
    "norm(A@x - b, 3) + norm(x, 1.5)": lambda d, x: cp.norm(residual(d, x), 3) + cp.norm(x, 1.5),
    "sum_largest(abs(A@x - b), 5)": lambda d, x: cp.sum_largest(cp.abs(residual(d, x)), 5),
    "sum(huber(A@x - b)) + group_l1(x, G)": lambda d, x: (
        cp.sum(cp.huber(residual(d, x))) / 2 + sum(cp.norm(x[g]) for g in GROUPS)
    ),
    "sum(logistic(b*(A@x))) + group_linf(x, G)": lambda d, x: (
        cp.sum(cp.logistic(cp.multiply(d.b, d.A @ x))) + sum(cp.norm_inf(x[g]) for g in GROUPS)
    ),
    "logsumexp(A@x - b) + l1(x)^2": lambda d, x: cp.log_sum_exp(residual(d, x)) + cp.norm1(x) ** 2,
    "sum(abs(A@x - b)^1.5) + slope(x, w)": lambda d, x: (
        cp.sum(cp.abs(residual(d, x)) ** 1.5) + cp.dotsort(cp.abs(x), d.w)
    ),
    "sum(x*log(x)) + c@x": lambda d, x: d.c @ x - cp.sum(cp.entr(x)),
    "sum(kl(counts, B@x)) + l1(x)": lambda d, x: cp.sum(cp.kl_div(d.counts, d.B @ x)) + cp.norm1(x),
    "sum(kl(x[:4], x[4:])) + sumsq(x - p)": lambda d, x: (
        cp.sum(cp.kl_div(x[:4], x[4:])) + cp.sum_squares(x - d.p)
    ),
    "quad_over_lin(A@x - b, x[0]) + x[0]": lambda d, x: cp.quad_over_lin(residual(d, x), x[0]) + x[0],
    "sumsq(x - c) - 4*geo_mean(x)": lambda d, x: cp.sum_squares(x - d.c) - 4 * cp.geo_mean(x),
    "sqrt(quad_form(x - c, Q)) + sumsq(x)": lambda d, x: cp.norm(_root(d.Q) @ (x - d.c)) + cp.sum_squares(x),
    "exp(l2(x - c)) + max(A@x)": lambda d, x: cp.exp(cp.norm(x - d.c)) + cp.max(d.A @ x),
    "sum(max(A@x, b, B@x)) + sum(pos(x - c)^2) + sumsq(x)": lambda d, x: (
        cp.sum(cp.maximum(d.A @ x, d.b, d.B @ x)) + cp.sum_squares(cp.pos(x - d.c)) + cp.sum_squares(x)
    ),
    "sumsq(x) - log(min(B@x)) - sum(sqrt(x))": lambda d, x: (
        cp.sum_squares(x) - cp.log(cp.min(d.B @ x)) - cp.sum(cp.sqrt(x))
    ),
    "linf(x - c)^3 + sum(max(abs(A@x - b) - 0.5, 0))": lambda d, x: (
        cp.norm_inf(x - d.c) ** 3 + cp.sum(cp.pos(cp.abs(residual(d, x)) - 0.5))
    ),
}

CONSTRAINTS = {
    "B[:3]@x == sum(B[:3], axis=1)/4, x <= 0.6": lambda d, x: [d.B[:3] @ x == d.B[:3].sum(1) / 4, x <= 0.6],
    "abs(diff(x)) <= 0.2, x[0] >= 0.3": lambda d, x: [cp.abs(cp.diff(x)) <= 0.2, x[0] >= 0.3],
    "l2(x - 0.5) <= 0.7, l1(x) <= 3": lambda d, x: [cp.norm(x - 0.5) <= 0.7, cp.norm1(x) <= 3],
    "sumsq(A@x) <= 4 + x[1]": lambda d, x: [cp.sum_squares(d.A @ x) <= 4 + x[1]],
    "quad_form(x, Q) <= 0.5, x@L@x <= 0.1": lambda d, x: [
        cp.quad_form(x, d.Q, True) <= 0.5,
        cp.sum_squares(cp.diff(x)) <= 0.1,
    ],
    "exp(x) <= 1 + p/4, sum(log(x)) >= -14": lambda d, x: [
        cp.exp(x) <= 1 + d.p / 4,
        cp.sum(cp.log(x)) >= -14,
    ],
    "logsumexp(reshape(x, 2, 4), axis=1) <= 1.6": lambda d, x: [cp.log_sum_exp(rows(x), axis=1) <= 1.6],
    "2*max(reshape(x, 2, 4), axis=0) <= p[:4], min(x) >= -0.1": lambda d, x: [
        2 * cp.max(rows(x), axis=0) <= d.p[:4],
        cp.min(x) >= -0.1,
    ],
    "l2(reshape(x, 2, 4), axis=0) <= p[4:]/2, tv(x) <= 1": lambda d, x: [
        cp.norm(rows(x), axis=0) <= d.p[4:] / 2,
        cp.tv(x) <= 1,
    ],
    "sum(entropy(x)) >= 2.5, sum(huber(x - 1, 0.3)) <= 1.5": lambda d, x: [
        cp.sum(cp.entr(x)) >= 2.5,
        cp.sum(cp.huber(x - 1, 0.3)) / 2 <= 1.5,
    ],
    "geo_mean(x) >= 0.8, norm(x, 4) <= 1.6": lambda d, x: [cp.geo_mean(x) >= 0.8, cp.norm(x, 4) <= 1.6],
}


def _root(Q):
    values, vectors = np.linalg.eigh(Q)
    return np.sqrt(np.maximum(values, 0))[:, None] * vectors.T


def problem(objective, constraints, seed=0):
    return od.parse(f"var x[{N}]\nminimize {objective}\nsubject to {constraints}", **vars(data(seed)))


@cache
def reference(objective, constraints, seed=0):
    d, x = data(seed), cp.Variable(N)
    stated = cp.Problem(cp.Minimize(OBJECTIVES[objective](d, x)), CONSTRAINTS[constraints](d, x))
    stated.solve("CLARABEL")
    return stated
