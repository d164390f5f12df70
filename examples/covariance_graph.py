"""Find which variables depend on each other directly.

Give a file name to draw it, which needs matplotlib.
"""

import sys

import numpy as np

import optdsl as od

rng = np.random.default_rng(0)
n, samples = 24, 2000
links = np.roll(np.eye(n), 1, axis=1)  # a ring
links[[0, 4, 9], [12, 17, 20]] = 1  # and three chords
precision = np.eye(n) - 0.38 * (links + links.T)
S = np.corrcoef(rng.multivariate_normal(np.zeros(n), np.linalg.inv(precision), samples, method="cholesky").T)

model = """
data S[n, n]
var P[n, n] symmetric
maximize logdet(P) - trace(S@P) - 0.3*l1(P - diag(diag(P)))
"""
result = od.parse(model, S=S).solve()
edges = np.argwhere(np.triu(result["P"], 1))
found = np.count_nonzero((links + links.T)[tuple(edges.T)])
print(f"{result.status}; {len(edges)} edges, with {found} of the {links.sum():.0f} true ones")

if len(sys.argv) > 1:
    import matplotlib.pyplot as plt

    _, axes = plt.subplots(1, 3, figsize=(8, 2.8), layout="constrained")
    for axis, title, matrix in zip(axes, ("Correlations", "Sparse inverse"), (S, result["P"]), strict=False):
        axis.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1)
        axis.set(title=title, xticks=[], yticks=[])
    places = np.exp(2j * np.pi * np.arange(n) / n)
    for ends in edges:
        axes[2].plot(places[ends].real, places[ends].imag, "k", linewidth=6 * abs(result["P"][tuple(ends)]))
    axes[2].plot(places.real, places.imag, "o")
    axes[2].set(title="Its graph, by strength", aspect="equal", xticks=[], yticks=[])
    plt.savefig(sys.argv[1], dpi=80)
