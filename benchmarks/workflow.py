"""Times 5-fold cross-validation beside scikit-learn's on the same folds, and solving again after a change."""

import time
import warnings

import numpy as np
from sklearn.linear_model import LassoCV, LogisticRegressionCV
from sklearn.model_selection import KFold

import optdsl as od

HEAD = "data A[m, n], b[m]\nparam tau = 1\nvar x[n], c\nminimize "
LASSO = HEAD + "sumsq(A@x + c - b)/(2*m) + tau*l1(x)"
LOGISTIC = HEAD + "mean(logistic(-b*(A@x + c))) + tau*l1(x)"


def regression(m, n):
    random = np.random.default_rng(0)
    A = random.standard_normal((m, n))
    A[:, 1:] += 0.6 * A[:, :-1]
    signal = A[:, : n // 2 : max(n // 100, 1)].sum(axis=1)
    return A, signal / signal.std() + 0.3 * random.standard_normal(m)


def timed(job):
    started = time.perf_counter()
    return job(), time.perf_counter() - started


def compare(name, text, A, b, count, fit):
    def study():
        return od.parse(text, A=A, b=b).cross_validate("tau", count=count, ratio=0.01, folds=KFold(5))

    study()  # compiles
    ours, seconds = timed(study)
    best, theirs = timed(lambda: fit(ours.values))
    print(
        f"{name} {A.shape}: optdsl {seconds:.3g} s, scikit-learn {theirs:.3g} s, {theirs / seconds:.2f}x; "
        f"best {ours.best:.5g} and {best:.5g}",
        flush=True,
    )


def lasso(m, n):
    A, b = regression(m, n)
    compare("lasso", LASSO, A, b, 100, lambda taus: LassoCV(alphas=taus, cv=KFold(5)).fit(A, b).alpha_)


def logistic(m, n):
    A, b = regression(m, n)
    b, training = np.sign(b), 0.8 * m

    def fit(taus):
        settings = {"l1_ratios": [1], "solver": "liblinear", "scoring": "neg_log_loss", "cv": KFold(5)}
        fitted = LogisticRegressionCV(Cs=1 / (training * taus), **settings).fit(A, b)
        return 1 / (training * np.ravel(fitted.C_)[0])

    compare("logistic", LOGISTIC, A, b, 20, fit)


def solving_again(text):
    A, b = regression(50, 20)
    problem = od.parse(text, A=A, b=b)
    result, seconds = problem.solve(), []
    for tau in np.random.default_rng(0).uniform(0.01, 0.1, 300):
        problem.parameters["tau"].value = tau
        result, taken = timed(lambda start=result: problem.solve(start=start))
        seconds.append(taken)
    print(f"{text.splitlines()[-1]}, again: median {1e3 * np.median(seconds):.2f} ms", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    solving_again(LASSO.replace(" + c", "").replace(", c", ""))
    solving_again(LASSO)
    for shape in [(440, 10), (5000, 300), (500, 5000)]:
        lasso(*shape)
    for shape in [(5000, 300), (500, 5000)]:
        logistic(*shape)
