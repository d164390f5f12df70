"""One linear predictor under several smooth losses. Only the loss's line changes."""

from sklearn.datasets import load_diabetes

import optdsl as od

LOSSES = {
    "logistic": "mean(logistic(-high*t))",
    "probit": "-mean(log_normcdf(high*t))",
    "squared hinge": "mean(hinge(high*t)^2)",
    "0.9 expectile": "mean(0.9*pos(y - t)^2 + 0.1*pos(t - y)^2)",
    "power 1.5": "mean(abs(y - t)^1.5)",
    "gamma, log link": "mean(y*exp(-t) + t)",
    "Poisson, identity link": "mean(t - y*log(t))",
}
MODEL = """
data X[m, n], y[m]
var w[n], c
let t = standardize(X)@w + c
let high = signs(y > 140)
minimize {} + 0.001*sumsq(w)
"""

X, y = load_diabetes(return_X_y=True)
for name, loss in LOSSES.items():
    result = od.parse(MODEL.format(loss), X=X, y=y).solve()
    print(f"{name:<24}{result.status} by {result.solver}; the weight of body mass is {result['w'][2]:.3g}")
