"""A long-short portfolio with trading costs, and limits on risk, leverage and turnover."""

import numpy as np

import optdsl as od

rng = np.random.default_rng(0)
market = rng.standard_normal((250, 3)) @ rng.normal(0.04, 0.05, (3, 60))
returns = market + rng.uniform(0.05, 0.2, 60) * rng.standard_normal((250, 60))

MODEL = """
data mu[n], Sigma[n, n], held[n]
param volatility = 0.06, cost = 0.002
var w[n]
maximize mu@w - cost*l1(w - held)
subject to
    budget: sum(w) == 1
    risk: sqrt(quad_form(w, Sigma)) <= volatility
    leverage: l1(w) <= 1.3
    turnover: l1(w - held) <= 0.7
    -0.03 <= w <= 0.08
"""
data = {"mu": rng.uniform(0, 0.12, 60), "Sigma": np.cov(returns.T), "held": np.full(60, 1 / 60)}
problem = od.parse(MODEL, **data)
result = problem.solve()
print(f"{result.status}: net return {result.objective:.2%}")
print("positions left untouched:", np.sum(result["w"] == data["held"]))
for name in ("risk", "leverage", "turnover"):
    print(f"return gained by each further unit of {name}: {result.duals[name]:.4f}")

problem.parameters["volatility"].value = 0.001
print("\nWith almost no risk allowed,", problem.solve().message)
