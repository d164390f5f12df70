"""How long each solver runs past `time_limit`, on models that it cannot finish in that time."""

import time

import numpy as np

import optdsl as od

LIMIT = 0.3
MODELS = [
    "var x[n]\nminimize sum(logistic(-y*(A@x))) + 1e-4*sumsq(x)",
    "var x[n]\nminimize sum(hinge(y*(A@x))) + 1e-3*sumsq(x)",
    "var x[m]\nminimize 0.5*quad_form(y*x, rbf(A[:, :5], 1)) - sum(x) subject to 0 <= x <= 1e3, y@x == 0",
    "var x[m, n]\nminimize sumsq(x - A) + tv(x)",
    "var x[n, n] symmetric\nminimize trace(A[:n].T@A[:n]@x)/n - logdet(x) + 0.01*l1(x)",
]


def model(text: str, m: int, n: int) -> od.Problem:
    rng = np.random.default_rng(0)
    A = rng.standard_normal((m, n)) + 3 * rng.standard_normal((m, 1))
    return od.parse(f"data A[m, n]\n{text}", A=A, y=np.sign(rng.standard_normal(m)))


def main() -> None:
    for number, text in enumerate(MODELS):
        problem = model(text, 4000, 500)
        for solver in problem.explain().eligible[: None if number < 2 else 1]:
            for _ in range(2):  # the first run compiles
                started = time.perf_counter()
                result = problem.solve(solver, tol=1e-14, time_limit=LIMIT)
            over = time.perf_counter() - started - LIMIT
            print(f"model {number}, {solver:<18} {result.status:<12} {over:+.2f} s", flush=True)


if __name__ == "__main__":
    main()
