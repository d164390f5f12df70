"""A support vector machine with a Gaussian kernel, in its dual. The kernel matrix is never formed."""

import numpy as np
from sklearn.datasets import make_moons

import optdsl as od

X, label = make_moons(12_000, noise=0.25, random_state=0)
X, y, X_new, y_new = X[:10_000], 2 * label[:10_000] - 1, X[10_000:], 2 * label[10_000:] - 1

a, gamma, C = od.Variable(len(y), name="a"), 2.0, 10.0
problem = od.maximize(
    od.sum(a) - 0.5 * od.quad_form(y * a, od.rbf(X, gamma)),
    subject_to={"low": a >= 0, "high": a <= C, "balance": y @ a == 0},
)
result = problem.solve()

# The intercept is the multiplier of the equality.
score = result[od.rbf(X_new, gamma, centres=X) @ (y * a)] + result.duals["balance"]
print(f"{result.status} by {result.solver}, with {np.count_nonzero(result[a])} support vectors")
print(f"{np.mean(np.sign(score) == y_new):.1%} of new rows are classified correctly")
