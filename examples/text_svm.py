"""A linear SVM on sparse text, in five passes of stochastic gradient with no step size given."""

import numpy as np
import scipy.sparse as sp

import optdsl as od

MODEL = """
data X[m, n], y[m]
param lam = 1e-5
var w[n], b
minimize mean(hinge(y*(X@w + b))) + lam/2*sumsq(w)
"""

random = np.random.default_rng(0)
documents, vocabulary, length = 60_000, 20_000, 40
frequency = 1 / (np.arange(vocabulary) + 10)
words = random.choice(vocabulary, documents * length, p=frequency / frequency.sum())
X = sp.csr_array((np.full(len(words), length**-0.5), (np.arange(len(words)) // length, words)))
y = np.sign(X @ random.standard_normal(X.shape[1]) + 0.2 * random.standard_normal(documents))

problem = od.parse(MODEL, X=X[:50_000], y=y[:50_000])
print(problem.explain("sg"), end="\n\n")
result = problem.solve("sg", max_iter=5)
right = np.sign(X[50_000:] @ result["w"] + result["b"]) == y[50_000:]
print(f"objective {result.objective:.4f}; {right.mean():.1%} of held-out documents are classified correctly")
