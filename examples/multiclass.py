"""Multiclass logistic regression on handwritten digits, with a penalty that drops whole pixels."""

import numpy as np
from sklearn.datasets import load_digits

import optdsl as od

MODEL = """
data X[m, n], label[m]
param classes, lam = 0.01
var W[n, classes], c[classes]
let scores = X@W + c
minimize mean(logsumexp(scores, axis=1) - sum(onehot(label)*scores, axis=1)) + lam*sum(l2(W, axis=1))
"""

X, label = load_digits(return_X_y=True)
result = od.parse(MODEL, X=X[::2] / 16, label=label[::2], classes=10).solve()
guesses = (X[1::2] / 16 @ result["W"] + result["c"]).argmax(axis=1)
print(result.status, "by", result.solver)
print(f"{np.count_nonzero(result['W'].any(axis=1))} of {X.shape[1]} pixels are used")
print(f"held-out accuracy {np.mean(guesses == label[1::2]):.3f}")
