"""l1 trend filtering: a piecewise linear fit to a long, noisy series."""

import numpy as np

import optdsl as od

rng = np.random.default_rng(0)
trend = np.interp(np.arange(10_000), [0, 2500, 4000, 8000, 9999], [0, 8, 3, 4, -2])
y = trend + rng.standard_normal(len(trend))

problem = od.parse("minimize 0.5*sumsq(x - y) + lam*l1(diff(x, 2))", y=y, lam=1e4)
print(problem.explain(), "\n")
result = problem.solve()
bends = np.abs(np.diff(result["x"], 2))
print(f"{result.status} after {result.iterations} iterations")
print("the sharpest bends are at", np.sort(np.argsort(-bends)[:5] + 1))
print(f"root mean square error: {np.sqrt(np.mean((result['x'] - trend) ** 2)):.3f}, against noise of 1")
