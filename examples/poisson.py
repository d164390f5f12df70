"""Claim counts: Poisson regression with an exposure offset, and a group penalty on each factor's levels."""

import numpy as np

import optdsl as od

rng = np.random.default_rng(0)
levels, exposure = rng.integers(4, size=(5000, 6)), rng.uniform(0.2, 2, 5000)
X = np.hstack([np.eye(4)[factor] for factor in levels.T])
claims = rng.poisson(exposure * np.exp(0.4 * (levels[:, 0] == 1) - 0.5 * (levels[:, 3] == 2) - 1))

MODEL = """
data X[m, n], claims[m], exposure[m], factor[n]
var w[n], c
let rate = X@w + c + log(exposure)
minimize mean(exp(rate) - claims*rate) + 0.012*group_l1(w, factor)
"""
result = od.parse(MODEL, X=X, claims=claims, exposure=exposure, factor=np.arange(24) // 4).solve()
print(result.status, "\neffects, a row a factor:\n", result["w"].reshape(6, 4).round(2))
