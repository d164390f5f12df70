"""Solves over shards of generated data. docs/clusters.md gives the results.

    python benchmarks/consensus.py rounds    rounds against the number of shards
    python benchmarks/consensus.py memory    files 4 times as large as the process's memory limit (Linux)
    python benchmarks/consensus.py workers   one worker process against two
    python benchmarks/consensus.py rival     time to one accuracy, against dask-glm's ADMM

It needs the extra `benchmarks`. Clusters are LocalClusters on loopback, with one thread a worker.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import optdsl as od
from optdsl import sessions

MODELS = {
    "lasso": "param tau = 0.05*linf(A.T@b)\nminimize 0.5*sumsq(A@x - b) + tau*l1(x)",
    "logistic": "param tau = 0.002*m\nminimize sum(logistic(-y*(A@x))) + tau*l1(x)",
    "svm": "minimize sum(hinge(y*(A@x))) + 0.0005*m*sumsq(x)",
}


def draw(rows, columns, seed):
    """Neighbouring columns have correlation 0.5, and a fifth of them matter."""
    random = np.random.default_rng(seed)
    noise = random.standard_normal((rows, columns + 1))
    A = (noise[:, 1:] + noise[:, :-1]) / np.sqrt(2)
    truth = np.random.default_rng(0).standard_normal(columns) * (np.arange(columns) % 5 == 0)
    b = A @ (2 * truth / np.linalg.norm(truth)) + random.standard_normal(rows)
    return {"A": A, "b": b, "y": np.sign(b)}


def write_shards(folder, rows, columns, shards):
    for k in range(shards):
        if not (file := Path(folder, f"part-{k}.npz")).exists():
            np.savez(file, **draw(rows // shards, columns, k + 1))


def on_files(model, folder):
    load = f'load("{folder}/part-*.npz")'
    return od.parse(f"data A[m, n] = {load}, b = {load}, y = {load}\nvar x[n]\n{MODELS[model]}")


@contextmanager
def cluster_of(workers):
    from distributed import Client, LocalCluster

    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=workers, **settings) as cluster, Client(cluster) as client:
        yield client


def solved(problem, solver, cluster=None, **settings):
    """The result, its seconds and its rounds."""
    started = time.perf_counter()
    with sessions.placed(cluster) as session:
        result = problem.solve(solver, **settings)
    if result.status != "optimal":
        sys.exit(f"{result.solver} ended {result.status}")
    return result, time.perf_counter() - started, session.rounds


def rounds(arguments):
    """Every round counts: those of the analysis and of the certificate too."""
    import dask.array as da

    data = draw(arguments.rows or 25_600, arguments.columns or 30, 1)
    order, counts = np.argsort(data["y"], kind="stable"), (2, 4, 8, 16, 32, 64)
    print(f"{'shards':32}", *(f"{count:5}" for count in counts))
    for model in [arguments.model] if arguments.model else MODELS:
        for solver, is_sorted in (("consensus", 0), ("consensus", 1), ("fista", 0), ("newton-cg", 0)):
            if (model, solver) == ("svm", "fista") or arguments.solver not in (None, solver):
                continue
            found = []
            for count in counts:
                chunks = len(order) // count
                split = {
                    k: da.from_array(v[order] if is_sorted else v, chunks, name=False)
                    for k, v in data.items()
                }
                found.append(solved(od.parse(f"data A[m, n]\nvar x[n]\n{MODELS[model]}", **split), solver)[2])
            print(
                f"{f'{model}, {solver}' + ', sorted' * is_sorted:32}", *(f"{n:5}" for n in found), flush=True
            )


def memory(arguments):
    """The limit is on the address space, so it counts Python, NumPy, SciPy and Numba too."""
    limit, columns = arguments.limit * 2**20, arguments.columns or 100
    if arguments.limited:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        result, seconds, count = solved(on_files(arguments.model or "lasso", arguments.folder), "auto")
        size = sum(file.stat().st_size for file in Path(arguments.folder).glob("part-*.npz"))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        print(f"{size / 2**20:,.0f} MiB of files under a limit of {arguments.limit} MiB: {size / limit:.1f}x")
        print(
            f"{result.solver}: gap {result.gap:.1e}, {count} rounds, {seconds:.1f} s, {peak:.0f} MiB resident"
        )
        return
    rows = 2**24 // (8 * columns)
    shards = -(-4 * limit // (8 * columns * rows))
    write_shards(arguments.folder, rows * shards, columns, shards)
    command = [sys.executable, *sys.argv, "--folder", arguments.folder, "--limited"]
    one_thread = dict.fromkeys(
        ("OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"), "1"
    )  # each maps memory of its own
    sys.exit(subprocess.run(command, env=os.environ | one_thread).returncode)


def workers(arguments):
    """Each time is of a whole solve, with the reading of the files, after one that warms the workers."""
    write_shards(arguments.folder, arguments.rows or 240_000, arguments.columns or 300, 8)
    problem, times = on_files(arguments.model or "logistic", arguments.folder), []
    solver = arguments.solver or "consensus"
    for count in (1, 2):
        with cluster_of(count) as client:
            problem.solve(solver, cluster=client, max_iter=0)
            result, seconds, count_of_rounds = solved(problem, solver, client)
        times.append(seconds)
        print(f"{count} workers: {result.solver}, {count_of_rounds} rounds, {seconds:.2f} s", flush=True)
    print(f"ratio {times[0] / times[1]:.2f}")


def rival(arguments):
    """dask-glm is stopped as soon as it is within 1e-6 of the optimum. optdsl must also prove that it is."""
    import dask.array as da
    from dask_glm.algorithms import admm
    from dask_glm.regularizers import L1

    data = draw(arguments.rows or 100_000, arguments.columns or 100, 1)
    text, rows = f"data A[m, n]\nvar x[n]\n{MODELS['logistic']}", len(data["y"])
    best, tau = od.parse(text, **data).solve(tol=1e-10).objective, 0.002 * rows

    class Watched(L1):
        """The prox sees each iterate. The clock stops while one is judged."""

        def __init__(self):
            self.seconds, self.error, self.rounds, self.since = 0.0, np.inf, 0, time.perf_counter()

        def proximal_operator(self, beta, t):
            x = super().proximal_operator(beta, t)
            self.seconds, self.rounds = self.seconds + time.perf_counter() - self.since, self.rounds + 1
            value = np.logaddexp(0, -data["y"] * (data["A"] @ x)).sum() + tau * np.abs(x).sum()
            self.error, self.since = value / best - 1, time.perf_counter()
            if self.error <= 1e-6 or self.seconds > arguments.patience:
                raise TimeoutError
            return x

    with cluster_of(2) as client:
        from distributed import wait

        A, y = (da.from_array(data[name], rows // 8).persist() for name in "Ay")
        wait([A, y, classes := ((y + 1) / 2).persist()])
        problem = od.parse(text, A=A, y=y)
        settings = {"lamduh": tau, "abstol": 0, "reltol": 0, "normalize": False}
        problem.solve(cluster=client, max_iter=0)
        admm(A, classes, max_iter=1, **settings)
        for solver in ("auto", "consensus"):
            result, seconds, count = solved(problem, solver, client)
            error = result.objective / best - 1
            print(
                f"optdsl {solver} ({result.solver}): {seconds:.2f} s, {count} rounds, error {error:.1e}",
                flush=True,
            )
        for rho in arguments.rho:
            with suppress(TimeoutError):
                admm(A, classes, regularizer=(seen := Watched()), rho=rho, max_iter=10**6, **settings)
            print(
                f"dask-glm, rho {rho:g}: {seen.seconds:.2f} s, {seen.rounds} rounds, error {seen.error:.1e}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=["rounds", "memory", "workers", "rival"])
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--solver", help="for rounds and workers")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--columns", type=int)
    parser.add_argument("--limit", type=int, default=768, help="for memory, in MiB")
    parser.add_argument(
        "--rho", type=float, nargs="+", default=[1, 300, 1000], help="dask-glm's; its default is 1"
    )
    parser.add_argument("--patience", type=float, default=20, help="seconds for each run of dask-glm")
    parser.add_argument("--folder", help="keeps the shards for a later run of the same benchmark and sizes")
    parser.add_argument("--limited", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.folder = arguments.folder or scratch
        os.makedirs(arguments.folder, exist_ok=True)
        globals()[arguments.benchmark](arguments)
