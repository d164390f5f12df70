"""Nonlinear least squares: two decays and a floor, with amplitudes and rates that cannot be negative."""

import numpy as np

import optdsl as od

MODEL = """
data t[m], y[m]
var size[2] = [1, 1], rate[2] = [1, 0.1], floor
minimize sumsq(exp(-t[:, None]*rate)@size + floor - y)
subject to size >= 0, rate >= 0
"""

t = np.linspace(0, 20, 200)
y = 5 * np.exp(-2 * t) + 2 * np.exp(-0.3 * t) + 0.5 + np.random.default_rng(0).normal(0, 0.01, len(t))
result = od.parse(MODEL, t=t, y=y).solve()
print(result.status, "by", result.solver)
for name in ("size", "rate", "floor"):
    print(name, np.round(result[name], 3))
