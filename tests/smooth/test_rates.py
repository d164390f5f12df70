"""The textbook rates of convergence, on quadratics whose eigenvalues run from μ to L."""

import numpy as np
import pytest

import optdsl as od

SIZE, L = 60, 1.0


def quadratic(mu, spacing=np.linspace):
    random = np.random.default_rng(0)
    axes = np.linalg.qr(random.standard_normal((SIZE, SIZE)))[0]
    A, best = np.sqrt(spacing(mu, L, SIZE))[:, None] * axes.T, axes.sum(axis=1)
    return od.parse(f"var x[{SIZE}]\nminimize 0.5*sumsq(A@x - b)", A=A, b=A @ best), A, best


def errors(problem, solver, steps, seed=0, **options):
    """The iteration numbers, and the objective at each as a share of the first. The optimum is 0."""
    history = problem.solve(solver, max_iter=steps, seed=seed, options=options).history
    values = np.array([entry.objective for entry in history])
    return np.array([entry.iteration for entry in history]), values / values[0]


@pytest.mark.parametrize("options", [{"step": 1 / L}, {"scaling": False}])
def test_gradient_descent(options):
    k, error = errors(quadratic(0.01)[0], "steepest-descent", 300, **options)
    assert k[-1] == 300 and np.all(error <= (1 - 0.01) ** k)
    if "step" in options:  # the slowest axis is left in the end, and the objective is its square
        assert error[-1] / error[-2] == pytest.approx((1 - 0.01) ** 2, rel=1e-4)


@pytest.mark.parametrize("mu", [1e-2, 1e-3])
def test_momentum_needs_the_root_of_the_condition_number(mu):
    problem, root = quadratic(mu)[0], np.sqrt(mu / L)
    ratio, steps = (1 - root) / (1 + root), int(10 / root)
    k, error = errors(problem, "nesterov", steps, step=1 / L, momentum=ratio)
    assert k[-1] == steps and np.all(error <= 2 * (1 - root) ** k)
    k, error = errors(problem, "heavy-ball", steps, step=4 / L / (1 + root) ** 2, momentum=ratio**2)
    assert k[-1] == steps and np.all(error <= ((2 * k + 1) * ratio**k) ** 2)
    assert error[-1] < 1e-6 * errors(problem, "steepest-descent", steps, step=1 / L)[1][-1]


@pytest.mark.parametrize("solver", ["nesterov", "heavy-ball"])
def test_momentum_adapts_by_itself(solver):
    _, error = errors(quadratic(1e-4, np.geomspace)[0], solver, 1500)
    assert error[-1] < 1e-9  # gradient descent would leave 5e-5


@pytest.mark.parametrize("mu", [1e-2, 1e-3])
def test_conjugate_gradients(mu):
    root = np.sqrt(mu / L)
    k, error = errors(quadratic(mu, np.geomspace)[0], "nonlinear-cg", int(6 / root), scaling=False)
    assert len(k) > 30 and np.all(error <= 4 * ((1 - root) / (1 + root)) ** (2 * k) + 1e-25)


def test_fista_falls_with_the_square_of_the_iterations():
    problem, A, best = quadratic(1e-7, np.geomspace)
    k, error = errors(problem, "fista", 1000, step=1 / L, restart=False)
    bound = 2 * L * best @ best / (k + 1) ** 2 / (0.5 * np.sum((A @ best) ** 2))
    assert k[-1] == 1000 and np.all(error <= bound)
    assert errors(problem, "fista", 1000, step=1 / L, method="plain")[1][-1] > bound[-1]


def test_random_coordinate_descent():
    problem, A, _ = quadratic(0.05)
    plain = {"order": "random", "extrapolation": False, "exact_solve": False, "working_set": False}
    runs = [errors(problem, "cd", 20, seed, **plain) for seed in range(10)]
    largest = np.max(np.sum(A**2, axis=0))
    assert all(k[-1] == 20 for k, _ in runs)
    assert 1e-9 < np.mean([error[-1] for _, error in runs]) <= (1 - 0.05 / (SIZE * largest)) ** (20 * SIZE)
