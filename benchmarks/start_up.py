"""Whole processes on a 200 × 500 lasso beside scikit-learn, and a small model in one process beside CVXPY."""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import cvxpy as cp
import numpy as np

import optdsl as od

MODEL = "data A[m, n], b[m]\nparam tau = 0.1*linf(A.T@b)\nvar x[n]\nminimize 0.5*sumsq(A@x - b) + tau*l1(x)"
SCRIPT = """
import numpy as np
from sklearn.linear_model import Lasso
A, b = np.load("data.npz").values()
print(Lasso(0.1 * abs(A.T @ b).max() / len(b), fit_intercept=False, tol=1e-6).fit(A, b).coef_)
"""


def lasso(m, n):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((m, n))
    return A, A[:, :10] @ rng.standard_normal(10) + 0.5 * rng.standard_normal(m)


def processes(folder):
    A, b = lasso(200, 500)
    np.savez(folder / "data.npz", A=A, b=b)
    (folder / "lasso.opt").write_text(MODEL)
    environment = os.environ | {"OPTDSL_CACHE_DIR": str(folder / "cache")}

    def seconds(*arguments):
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, check=True, capture_output=True
        )
        return time.perf_counter() - start

    first, *warm = (seconds("-m", "optdsl", "solve", "lasso.opt", "--data", "data.npz") for _ in range(5))
    theirs = min(seconds("-c", SCRIPT) for _ in range(4))
    print(f"process: optdsl {first:.2f} s at first, then {min(warm):.2f} s; scikit-learn {theirs:.2f} s")


def milliseconds(task):
    return 1e3 * min(timeit.repeat(task, number=1, repeat=100))


def in_process():
    A, b = lasso(50, 20)
    taus = iter(np.tile([5.0, 5.5], 200))
    problem = od.parse(MODEL, A=A, b=b, tau=5.0)
    result = problem.solve()

    def again():
        problem.parameters["tau"].value = next(taus)
        problem.solve(start=result)

    x, tau = cp.Variable(20), cp.Parameter(nonneg=True)
    theirs = cp.Problem(cp.Minimize(0.5 * cp.sum_squares(A @ x - b) + tau * cp.norm1(x)))

    def theirs_again():
        tau.value = next(taus)
        theirs.solve()

    def theirs_afresh():
        cp.Problem(cp.Minimize(0.5 * cp.sum_squares(A @ x - b) + 5 * cp.norm1(x))).solve()

    afresh = milliseconds(lambda: od.parse(MODEL, A=A, b=b, tau=5.0).solve())
    print(f"50 × 20, built and solved: optdsl {afresh:.2f} ms; CVXPY {milliseconds(theirs_afresh):.2f} ms")
    print(f"with a new param: optdsl {milliseconds(again):.2f} ms; CVXPY {milliseconds(theirs_again):.2f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        processes(Path(scratch))
    in_process()
