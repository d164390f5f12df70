"""Sparse quantile regression: a band that holds 80% of outcomes whose spread grows with one feature."""

import numpy as np

import optdsl as od

rng = np.random.default_rng(0)
X = rng.uniform(0, 1, (2000, 8))
y = 1 + 3 * X[:, 0] + (0.2 + 2 * X[:, 1]) * rng.standard_normal(2000)

MODEL = """
data X[m, n], y[m]
param q = 0.5, lam = 0.006
var w[n], c
let prediction = X@w + c
minimize mean(pinball(y - prediction, q)) + lam*l1(w)
"""
problem = od.parse(MODEL, X=X, y=y)
for q in (0.1, 0.5, 0.9):
    problem.parameters["q"].value = q
    result = problem.solve()
    below = np.mean(y < result["prediction"])
    print(f"q = {q}: {result.status}, {below:.1%} of outcomes lie below, w = {result['w'].round(2)}")
