"""Matrix factorisation with biases, from a table of ratings whose users and films have raw identifiers."""

import numpy as np
import polars as pl

import optdsl as od

MODEL = """
data T
param k = 4, tau = 0.02
let i = ids(T.user)
let j = ids(T.film)
param m = max(i) + 1, n = max(j) + 1
var U[m, k], V[n, k], a[m], b[n], mu
let prediction = mu + a[i] + b[j] + sum(U[i]*V[j], axis=1)
minimize sumsq(prediction - T.rating) + tau*(sumsq(U[i]) + sumsq(V[j]) + sumsq(a[i]) + sumsq(b[j]))
"""

random = np.random.default_rng(0)
user, film = np.sort(random.integers(2000, size=200_000)), random.integers(500, size=200_000)
tastes, traits = random.normal(0, 0.6, (2000, 4)), random.normal(0, 0.6, (500, 4))
rating = 3.5 + random.normal(0, 0.4, 500)[film] + (tastes[user] * traits[film]).sum(axis=1)
rating += random.normal(0, 0.3, len(rating))
table = pl.DataFrame({"user": 100_000 + 7 * user, "film": [f"tt{k:05}" for k in film], "rating": rating})

result = od.parse(MODEL, T=table).solve()
error = np.sqrt(np.mean((result["prediction"] - rating) ** 2))
print(f"{result.status} to {result.tol:g} by {result.solver}, in {result.iterations} passes")
print(f"the root mean square error is {error:.3f}, under noise of 0.3")
