"""Logistic regression on rows in several files."""

import tempfile

import numpy as np
from sklearn.datasets import load_breast_cancer

import optdsl as od

MODEL = """
data X[m, n] = load(parts), y[m] = load(parts)
var w[n], c
minimize mean(logistic(-signs(y)*(standardize(X)@w + c))) + 0.02*l1(w)
"""

X, y = load_breast_cancer(return_X_y=True)
with tempfile.TemporaryDirectory() as folder:
    for k, rows in enumerate(np.array_split(np.argsort(y), 4)):  # most files hold one class alone
        np.savez(f"{folder}/part-{k}.npz", X=X[rows], y=y[rows])
    problem = od.parse(MODEL, parts=f"{folder}/part-*.npz")
    print(problem.explain("consensus"))
    print(problem.solve("consensus"))
