"""A small data set in uneven shards, sorted by label, and models of it."""

import numpy as np

import optdsl as od

EDGES = [0, 40, 300, 550, 800]
HEAD = "data A[m, n], b[m], y[m]\nvar x[n], c\n"
MODELS = {
    "lasso": "param tau = 0.05*linf(A.T@b)\nminimize 0.5*sumsq(A@x - b) + tau*l1(x)",
    "logistic": "param tau = 0.01\nminimize mean(logistic(-signs(y)*(standardize(A)@x + c))) + tau*l1(x)",
    "svm": "minimize sum(hinge(signs(y)*(A@x + c))) + 5*sumsq(x)",
}


def arrays():
    random = np.random.default_rng(0)
    A = random.standard_normal((EDGES[-1], 8)) * random.uniform(0.5, 2, 8)
    b = A[:, :3].sum(axis=1) + random.standard_normal(len(A))
    order = np.argsort(b > 0, kind="stable")
    return {"A": A[order], "b": b[order], "y": 1.0 * (b[order] > 0)}


def parts(data):
    return [
        {name: value[a:b] for name, value in data.items()} for a, b in zip(EDGES, EDGES[1:], strict=False)
    ]


def write(folder, data):
    for k, part in enumerate(parts(data)):
        np.savez(folder / f"part-{5 * k}.npz", **part)
    return str(folder / "part-*.npz")


def sharded(text, pattern):
    loads = ", ".join(
        f'{name}{shape} = load("{pattern}")' for name, shape in (("A", "[m, n]"), ("b", "[m]"), ("y", "[m]"))
    )
    return od.parse(f"data {loads}\nvar x[n], c\n{text}")


def agrees(result, text, data):
    """With the optimum in one process, and with the model's own value at the returned point."""
    whole = od.parse(HEAD + text, **data)
    best = whole.solve(tol=1e-9)
    assert (result.status, best.status) == ("optimal", "optimal")
    assert abs(result.objective - best.objective) <= 1.01e-6 * abs(best.objective)
    at_point = od.expressions.Values([(v, result[name]) for name, v in whole.variables.items()])
    assert np.isclose(at_point.numeric(whole.model.objective), result.objective, rtol=1e-10)
    return True
