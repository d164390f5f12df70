"""Support vector regression: errors within epsilon cost nothing, and larger ones only their size."""

import numpy as np
from sklearn.datasets import load_diabetes

import optdsl as od

X, y = load_diabetes(return_X_y=True)
w, b, epsilon = od.Variable(X.shape[1], name="w"), od.Variable(name="b"), 20
error = X @ w + b - y
result = od.minimize(0.5 * od.sumsq(w) + 100 * od.sum(od.max(abs(error) - epsilon, 0))).solve()
print(f"{result.status} by {result.solver}, with a gap of {result.gap:.1e}")
print(f"{np.mean(np.abs(result[error]) < epsilon):.0%} of the rows lie inside the tube")
