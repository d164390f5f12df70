"""A nonnegative group lasso in Python expressions, and the plan that solves it."""

import numpy as np

import optdsl as od

rng = np.random.default_rng(0)
A, groups = rng.standard_normal((100, 300)), np.arange(300) // 5
b = A[:, :10] @ rng.uniform(1, 2, 10) + 0.1 * rng.standard_normal(100)

x, tau = od.Variable(300, name="x"), od.Parameter(20, name="tau")
problem = od.minimize(0.5 * od.sumsq(A @ x - b) + tau * od.group_l1(x, groups), subject_to=[x >= 0])
print(problem.explain())

result = problem.solve()
print(f"\n{result.status}; the groups in use are {np.unique(groups[result[x] > 0])}")
