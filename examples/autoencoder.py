"""A deep autoencoder that squeezes scikit-learn's 8 × 8 digits through eight numbers."""

import numpy as np
from sklearn.datasets import load_digits

import optdsl as od

MODEL = """
data X[m, n]
param h = 32, k = 8
var W1[n, h], b1[h], W2[h, k], b2[k], W3[k, h], b3[h], W4[h, n], b4[n]
let code = tanh(X@W1 + b1)@W2 + b2
minimize sumsq(sigmoid(tanh(code@W3 + b3)@W4 + b4) - X)/m
"""

X = load_digits().data / 16
result = od.parse(MODEL, X=X).solve("sg", max_iter=150)
linear = np.sum(np.linalg.svd(X - X.mean(axis=0), compute_uv=False)[8:] ** 2) / len(X)
print(f"squared error an image: {result.objective:.3f}, against {linear:.3f} for 8 principal components")
