"""Sparse PCA by its semidefinite relaxation.

Give a file name to draw it, which needs matplotlib.
"""

import sys

import numpy as np

import optdsl as od

rng = np.random.default_rng(0)
n, samples = 50, 100
truth = np.where((np.arange(n) >= 20) & (np.arange(n) < 26), 6**-0.5, 0)
data = 2 * rng.standard_normal((samples, 1)) * truth + rng.standard_normal((samples, n))
C = np.cov(data.T)

model = """
data C[n, n]
var X[n, n] symmetric
maximize trace(C@X) - 0.25*l1(X)
subject to trace(X) == 1, X >> 0
"""
result = od.parse(model, C=C).solve()
plain, sparse = (np.linalg.eigh(matrix)[1][:, -1] for matrix in (C, result["X"]))
print(f"{result.status}; the component uses variables {np.flatnonzero(np.abs(sparse) > 1e-3)}")

if len(sys.argv) > 1:
    import matplotlib.pyplot as plt

    _, axes = plt.subplots(1, 3, figsize=(8, 2.2), sharey=True, layout="constrained")
    for axis, title, loadings in zip(
        axes, ("Truth", "PCA", "Sparse PCA"), (truth, plain, sparse), strict=True
    ):
        axis.bar(range(n), loadings * np.sign(loadings @ truth))
        axis.set(title=title, xlabel="variable")
    axes[0].set_ylabel("loading")
    plt.savefig(sys.argv[1], dpi=80)
