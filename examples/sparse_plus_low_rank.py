"""Robust PCA: split a matrix into low rank and gross errors.

Give a file name to draw it, which needs matplotlib.
"""

import sys

import numpy as np

import optdsl as od

rng = np.random.default_rng(0)
m, n = 80, 100
smooth = np.sin(np.outer(np.linspace(0, 3, m), [2, 5])) @ np.cos(np.outer([3, 6], np.linspace(0, 3, n)))
errors = rng.choice([-3, 0, 3], (m, n), p=[0.04, 0.92, 0.04])
M = smooth + errors

model = """
data M[m, n]
var L[m, n], S[m, n]
minimize nuclear(L) + l1(S)/sqrt(max(m, n))
subject to L + S == M
"""
result = od.parse(model, M=M).solve()
wrong = np.count_nonzero((result["S"] != 0) != (errors != 0))
print(f"{result.status}; rank {len(result.factors['L'].s)}; {wrong} entries wrongly kept or dropped")

if len(sys.argv) > 1:
    import matplotlib.pyplot as plt

    panels = {"M": M, "L, of low rank": result["L"], "S, sparse": result["S"]}
    _, axes = plt.subplots(1, 3, figsize=(8, 2.6), layout="constrained")
    for axis, (title, matrix) in zip(axes, panels.items(), strict=True):
        axis.imshow(matrix, cmap="RdBu_r", vmin=-3, vmax=3, interpolation="nearest")
        axis.set(title=title, xticks=[], yticks=[])
    plt.savefig(sys.argv[1], dpi=80)
