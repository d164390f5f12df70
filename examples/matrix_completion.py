"""Complete a matrix of rank 3 from a fifth of its entries.

Give a file name to draw it, which needs matplotlib.
"""

import sys

import numpy as np

import optdsl as od

rng = np.random.default_rng(0)
m, n = 90, 110
truth = np.sin(np.outer(np.linspace(0, 3, m), [1, 3, 5])) @ np.cos(np.outer([2, 5, 7], np.linspace(0, 3, n)))
i, j = np.nonzero(rng.random((m, n)) < 0.2)
r = truth[i, j] + 0.05 * rng.standard_normal(len(i))

model = """
var X[m, n]
minimize 0.5*sumsq(X[i, j] - r) + 0.7*nuclear(X)
"""
result = od.parse(model, m=m, n=n, i=i, j=j, r=r).solve()
error = np.linalg.norm(result["X"] - truth) / np.linalg.norm(truth)
print(f"{result.status}; relative error {error:.1%}; singular values {result.factors['X'].s.round(1)}")

if len(sys.argv) > 1:
    import matplotlib.pyplot as plt

    seen = np.full((m, n), np.nan)
    seen[i, j] = r
    panels = {"Truth": truth, "Entries seen": seen, "Completed": result["X"]}
    _, axes = plt.subplots(1, 3, figsize=(8, 2.6), layout="constrained")
    for axis, (title, matrix) in zip(axes, panels.items(), strict=True):
        axis.imshow(matrix, cmap="RdBu_r", vmin=-3, vmax=3, interpolation="nearest")
        axis.set(title=title, xticks=[], yticks=[])
    plt.savefig(sys.argv[1], dpi=80)
