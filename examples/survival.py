"""Cox's proportional hazards with a lasso: five of 300 markers matter, and some patients are censored."""

import numpy as np

import optdsl as od

MODEL = """
data X[m, n], months[m], died[m]
var beta[n]
minimize cox(X@beta, months, died)/m + 0.1*l1(beta)
"""

random = np.random.default_rng(0)
X = random.standard_normal((400, 300))
lifetime = 30 * random.exponential(np.exp(-X[:, :5] @ [1, -1, 0.8, -0.8, 0.6]))
followed = random.uniform(12, 120, len(X))
months = np.ceil(np.minimum(lifetime, followed))
result = od.parse(MODEL, X=X, months=months, died=lifetime <= followed).solve()
print(result.status, "by", result.solver)
print({int(j): round(float(result["beta"][j]), 2) for j in np.flatnonzero(result["beta"])})
