"""One loss under several penalties, on the breast cancer data that scikit-learn ships (Wolberg et al.)."""

import numpy as np
from sklearn.datasets import load_breast_cancer

import optdsl as od

X, y = load_breast_cancer(return_X_y=True)
LOSS = "var w[30], c\nminimize mean(logistic(-signs(y)*(standardize(X)@w + c))) + "
PENALTIES = [
    "0.02*l1(w)",
    "0.03*group_l1(w, measurement)",  # each of ten measurements has a mean, a spread and a worst value
    "0.05*group_linf(w, measurement) subject to -1 <= w <= 1",
    "slope(w, ranks)",
    "mcp(w, 0.05, 10) + 0.001*sumsq(w)",
]

for penalty in PENALTIES:
    problem = od.parse(
        LOSS + penalty, X=X, y=y, measurement=np.arange(30) % 10, ranks=np.linspace(0.03, 0.01, 30)
    )
    result = problem.solve()
    print(f"{result.status:10} by {result.solver:9} {np.count_nonzero(result['w']):2} nonzeros  {penalty}")
