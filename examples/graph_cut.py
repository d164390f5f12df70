"""Cuts a noisy picture into a disc and its background, through the relaxation of the minimum cut.

The relaxation is tight: almost every level set of its minimiser is a minimum cut.
"""

import numpy as np

import optdsl as od

MODEL = """
data i[e], j[e], source[n], sink[n]
param smoothing = 0.6
var x[n]
minimize smoothing*l1(x[i] - x[j]) + source@(1 - x) + sink@x
subject to 0 <= x <= 1
"""

side = 100
disc = (np.hypot(*(np.indices((side, side)) - side / 2)) < side / 3).ravel()
evidence = disc - 0.5 + np.random.default_rng(0).standard_normal(side * side)
pixels = np.arange(side * side).reshape(side, side)
i, j = np.append(pixels[:-1], pixels[:, :-1]), np.append(pixels[1:], pixels[:, 1:])

before = np.mean((evidence > 0) == disc)
problem = od.parse(MODEL, i=i, j=j, source=np.maximum(evidence, 0), sink=np.maximum(-evidence, 0))
result = problem.solve("hogwild", tol=1e-3)
print(f"{result.status} in {result.iterations} passes: the cut costs {result.objective:.1f}")
print(f"{np.mean((result['x'] > 0.5) == disc):.1%} of pixels are right, against {before:.1%} before")
