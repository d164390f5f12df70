"""A linear support vector machine that tells malignant tumours from benign ones."""

import numpy as np
from sklearn.datasets import load_breast_cancer

import optdsl as od

MODEL = """
data X[m, n], label[m]
param C = 0.1
var w[n], b
let score = standardize(X)@w + b
minimize 0.5*sumsq(w) + C*sum(hinge(signs(label)*score))
"""

X, label = load_breast_cancer(return_X_y=True)
result = od.parse(MODEL, X=X, label=label).solve()
score = (X - X.mean(axis=0)) / X.std(axis=0, ddof=1) @ result["w"] + result["b"]
print(f"{result.status} by {result.solver}, with a gap of {result.gap:.1e}")
print(f"{np.mean((score > 0) == label):.1%} of the rows are classified correctly")
