"""Models of images under pdhg, against CVXPY and closed forms."""

import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
from scipy import ndimage

import optdsl as od

RNG = np.random.default_rng(0)
H, W = 11, 14


def scene(height, width, seed=0):
    rows, columns = np.mgrid[:height, :width]
    clean = 0.2 + 0.3 * columns / width + 0.4 * (np.hypot(rows / height - 0.5, columns / width - 0.4) < 0.3)
    return clean + 0.1 * np.random.default_rng(seed).standard_normal(clean.shape)


KERNEL = np.outer([1, 3, 2], [1, 4, 6, 2]) / 78
DATA = {
    "f": scene(H, W),
    "mask": 1.0 * (RNG.random((H, W)) < 0.6),
    "w": RNG.uniform(0.5, 2, (H, W)),
    "counts": RNG.poisson(4 * scene(H, W).clip(0)),
    "k": KERNEL,
}
f, mask, w, counts = (DATA[name] for name in ("f", "mask", "w", "counts"))
BLUR = np.array([ndimage.convolve(e.reshape(H, W), KERNEL, mode="wrap").ravel() for e in np.eye(H * W)]).T


def blur(u):
    return cp.reshape(BLUR @ cp.vec(u, "C"), (H, W), "C")


def gradient(u):
    down = cp.vstack([u[1:] - u[:-1], np.zeros((1, W))])
    across = cp.hstack([u[:, 1:] - u[:, :-1], np.zeros((H, 1))])
    return cp.vstack([cp.vec(down, "C"), cp.vec(across, "C")])


def tv(*channels):
    return cp.sum(cp.norm(cp.vstack([gradient(u) for u in channels]), axis=0))


def squares(u):
    return 0.5 * cp.sum_squares(u - f)


def poisson(u):
    return cp.sum(u) - cp.sum(cp.multiply(counts[counts > 0], cp.log(u[counts > 0])))


MODELS = {
    "0.5*sumsq(u - f) + 0.1*tv(u)": lambda u: [squares(u) + 0.1 * tv(u)],
    "0.5*sumsq(u - f) + 20*tv(u)": lambda u: [squares(u) + 20 * tv(u)],
    "0.5*sumsq(u - f) + 0.1*tv(u) subject to 0.3 <= u <= 0.6": lambda u: [
        squares(u) + 0.1 * tv(u), u >= 0.3, u <= 0.6,
    ],
    "sumsq(mask*(u - f)) + 0.1*tv(u)": lambda u: [cp.sum_squares(cp.multiply(mask, u - f)) + 0.1 * tv(u)],
    "tv(u) subject to mask*u == mask*f": lambda u: [tv(u), u[mask > 0] == f[mask > 0]],
    "l1(u - f) + 0.6*tv(u)": lambda u: [cp.sum(cp.abs(u - f)) + 0.6 * tv(u)],
    "sum(huber(mask*(u - f), 0.05)) + 0.02*tv(u)": lambda u: [
        cp.sum(cp.huber(cp.multiply(mask, u - f), 0.05)) / 2 + 0.02 * tv(u)
    ],
    "sum(u - counts*log(u)) + 0.3*tv(u) subject to u >= 0": lambda u: [poisson(u) + 0.3 * tv(u), u >= 0],
    "sum((0.5 - f)*u) + 0.05*tv(u) subject to 0 <= u <= 1": lambda u: [
        cp.sum(cp.multiply(0.5 - f, u)) + 0.05 * tv(u), u >= 0, u <= 1,
    ],
    "sum(w*(u - f)^2) + 0.1*sum(w*l2(gradient(u), axis=0))": lambda u: [
        cp.sum(cp.multiply(w, (u - f) ** 2)) + 0.1 * w.ravel() @ cp.norm(gradient(u), axis=0)
    ],
    "0.5*sumsq(u - f) + 0.1*l1(diff(u, axis=0)) + 0.2*sum(abs(w[:, 1:]*(u[:, 1:] - u[:, :-1])))": lambda u: [
        squares(u) + 0.1 * cp.sum(cp.abs(gradient(u)[0]))
        + 0.2 * cp.sum(cp.abs(cp.multiply(w[:, 1:], cp.diff(u, axis=1))))
    ],
    "l1(u - f) + 3*(sumsq(u[1:] - u[:-1]) + sumsq(diff(u)))": lambda u: [
        cp.sum(cp.abs(u - f)) + 3 * cp.sum_squares(gradient(u))
    ],
    "0.5*sumsq(u - f) + sum(huber(2*gradient(u), 0.1))": lambda u: [
        squares(u) + cp.sum(cp.huber(2 * gradient(u), 0.1)) / 2
    ],
    "0.5*sumsq(conv(u, k) - f) + 0.02*tv(u) subject to 0 <= u <= 0.7": lambda u: [
        squares(blur(u)) + 0.02 * tv(u), u >= 0, u <= 0.7,
    ],
    "0.5*sumsq(conv(u, k) - f) + 0.0002*tv(u)": lambda u: [squares(blur(u)) + 0.0002 * tv(u)],
    "sumsq(conv(u, k)[::2, ::2] - f[::2, ::2]) + 0.01*tv(u)": lambda u: [
        cp.sum_squares((blur(u) - f)[::2, ::2]) + 0.01 * tv(u)
    ],
    "sum(conv(u, k) - counts*log(conv(u, k))) + 0.1*tv(u) subject to u >= 0": lambda u: [
        poisson(blur(u)) + 0.1 * tv(u), u >= 0,
    ],
    "0.5*sumsq(u - f) + sumsq(gradient(u)) + 0.05*tv(u)": lambda u: [
        squares(u) + cp.sum_squares(gradient(u)) + 0.05 * tv(u)
    ],
}  # fmt: skip


def model(text, **changes):
    return od.parse(f"data f[m, n], mask, w, counts, k\nvar u[m, n]\nminimize {text}", **DATA | changes)


def reference(objective, *constraints):
    problem = cp.Problem(cp.Minimize(objective), list(constraints))
    problem.solve("CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10)
    return problem


@pytest.mark.parametrize("text", MODELS)
def test_the_optimum_is_reached_and_a_loose_gap_is_true(text):
    optimum, problem = reference(*MODELS[text](cp.Variable((H, W)))).value, model(text)
    for tol in (1e-2, 1e-4, 1e-6):
        result = problem.solve("pdhg", tol=tol)
        assert result.status == "optimal"
        assert (
            -1e-8 <= (result.objective - optimum) / abs(result.objective) <= result.gap + 1e-8 <= tol + 1e-8
        )
        assert result[problem.model.objective] == pytest.approx(result.objective, rel=1e-10)
    assert result.certificate == "duality gap" or "conv" in text or "sumsq(gradient" in text


def test_colour_channels_share_one_norm_and_so_do_complex_parts():
    colour = np.stack([scene(H, W, seed) for seed in range(3)], axis=-1)
    for data, channels, declared in (
        (colour, 3, "[m, n, 3]"),
        (colour[..., :2] @ [1, 1j], 2, "[m, n] complex"),
    ):
        us = [cp.Variable((H, W)) for _ in range(channels)]
        fit = sum(cp.sum_squares(u - colour[..., c]) for c, u in enumerate(us))
        text = f"var u{declared}\nminimize sumsq(u - f) + 0.3*tv(u)"
        result = od.parse(text, f=data, m=H, n=W).solve()
        assert (result.status, result.solver) == ("optimal", "pdhg")
        assert result.objective == pytest.approx(reference(fit + 0.3 * tv(*us)).value, rel=1e-6)


def test_bounds_are_exact_and_have_duals():
    text = "0.5*sumsq(u - f) + 0.02*tv(u) subject to top: u <= 0.6"
    result, u = model(text).solve("pdhg", tol=1e-10), cp.Variable((H, W))
    (top,) = reference(squares(u) + 0.02 * tv(u), u <= 0.6).constraints
    assert result["u"].max() == 0.6
    assert result.duals["top"].sum() == pytest.approx(top.dual_value.sum(), rel=1e-3)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("text", ["0.5*sumsq(u - f) + 0.1*w*tv(u)", "w*l1(u - f) + 0.6*w*tv(u)"])
def test_units_do_not_matter(text, unit):
    plain, scaled = model(text, w=1).solve("pdhg"), model(text, f=unit * f, w=unit).solve("pdhg")
    assert scaled.status == "optimal"
    assert scaled.objective == pytest.approx(unit**2 * plain.objective, rel=2e-6)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 2)])
def test_a_strong_penalty_leaves_the_mean(shape):
    data = scene(*shape)
    result = model("0.5*sumsq(u - f) + 9*tv(u)", f=data).solve("pdhg")
    assert result.status == "optimal"
    np.testing.assert_allclose(result["u"], data.mean(), atol=1e-3)


def test_an_optimum_of_zero_is_certified():
    result = model("sumsq(mask*(u - f)) + tv(u)", f=np.full((H, W), 0.3)).solve("pdhg", start=f)
    assert result.status == "optimal"
    assert result.objective < 1e-12


def test_threads_and_precision_change_only_rounding():
    problem = model("0.5*sumsq(u - f) + 0.1*tv(u)", f=scene(410, 700))
    alone, shared = (problem.solve(max_iter=40, threads=n, options={"precision": "double"}) for n in (1, 3))
    assert (alone.status, alone.iterations) == ("iteration_limit", 40)
    np.testing.assert_allclose(shared["u"], alone["u"], atol=1e-10)
    np.testing.assert_allclose(problem.solve(max_iter=40)["u"], alone["u"], atol=1e-4)


def test_memory_stays_a_small_multiple_of_the_image():
    image = scene(600, 600)
    problem = model("0.5*sumsq(u - f) + 0.1*tv(u)", f=image)
    problem.solve(max_iter=32, options={"precision": "double"})  # compiles
    tracemalloc.start()
    problem.solve(max_iter=32, options={"precision": "double"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * image.nbytes  # the stated 12, less the image itself and the interpreter
