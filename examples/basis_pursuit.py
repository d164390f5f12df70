"""Basis pursuit: 12 nonzeros among 400 unknowns, from 100 measurements without noise and with it."""

import numpy as np

import optdsl as od

rng = np.random.default_rng(0)
A, truth = rng.standard_normal((100, 400)), np.zeros(400)
truth[rng.choice(400, 12, replace=False)] = rng.choice([-1, 1], 12) * rng.uniform(1, 3, 12)
noise = 0.05 * rng.standard_normal(100)

exact = od.parse("minimize l1(x) subject to A@x == b", A=A, b=A @ truth).solve()
noisy = od.parse("minimize l1(x) subject to l2(A@x - b) <= 0.55", A=A, b=A @ truth + noise).solve()
for name, result in (("exact", exact), ("noisy", noisy)):
    error = np.abs(result["x"] - truth).max()
    print(f"{name}: {result.status}, {np.count_nonzero(result['x'])} nonzeros, largest error {error:.1e}")
