"""Gram operators in their bases, their solvers, image output and the refusal of what cannot fit."""

import numpy as np
import pytest
import scipy.fft
from scipy import ndimage

import optdsl as od
from optdsl import memory
from optdsl.cli import main
from optdsl.data import write_image
from optdsl.data.images import read_image
from optdsl.expressions import Values
from optdsl.operators.gram_bases import gram_spectrum
from optdsl.running import analyse

KERNEL = np.outer([1, 3, 2], [1, 4, 6, 2]) / 78


def model(text, shape, kind=""):
    rng = np.random.default_rng(0)
    f = ndimage.gaussian_filter(rng.standard_normal(shape), 2) + 0.05 * rng.standard_normal(shape)
    data = {"f": f, "mask": 1.0 * (rng.random(shape) < 0.6), "k": KERNEL}
    return od.parse(f"data f[m, n], mask, k\nvar u[m, n] {kind}\nminimize {text}", **data), data


@pytest.mark.parametrize("kind", ["", "complex"])
@pytest.mark.parametrize(
    ("text", "exact"),
    [
        ("sumsq(conv(u, k)) + sumsq(u)", True),
        ("sumsq(mask*fft(u)) + 2*sumsq(conv(conv(u, k), k))", True),
        ("sumsq(mask*ifft(u))", True),
        ("sumsq(fft(conv(u, k))[1:3])", True),
        ("sumsq(gradient(u)) + 3*sumsq(diff(u)) + sumsq(mask*dct(u))", True),
        ("sumsq(idct(u)) + sumsq(fft(u))", True),
        ("sumsq(conv(u, k)) + sumsq(gradient(u))", False),
        ("sumsq(mask*conv(u, k))", False),
        ("sumsq(real(fft(u)))", False),
        ("sumsq(mask*idct(u))", False),
    ],
)
def test_a_spectrum_is_called_exact_only_when_it_is(text, exact, kind):
    smooth = analyse(model(text, (6, 7), kind)[0].model, Values()).smooth
    weights = smooth.curvatures(np.zeros(smooth.height)).diagonal
    spectrum = gram_spectrum(smooth.design, weights, 0.5)
    x = np.random.default_rng(1).standard_normal(smooth.design.shape[1])
    product = smooth.design.adjoint(weights * smooth.design.apply(x)) + 0.5 * x
    assert spectrum.exact == exact == np.allclose(spectrum.apply(x), product)
    np.testing.assert_allclose(spectrum.solve(spectrum.apply(x)), x, atol=1e-12)


def test_a_ridge_under_a_blur_is_wieners_filter():
    problem, data = model("sumsq(conv(u, k) - f) + 0.01*sumsq(u)", (80, 90))
    impulse = np.zeros((80, 90))
    impulse[0, 0] = 1
    gains = np.fft.fft2(ndimage.convolve(impulse, KERNEL, mode="wrap"))
    expected = np.fft.ifft2(gains.conj() * np.fft.fft2(data["f"]) / (abs(gains) ** 2 + 0.01)).real
    result = problem.solve()
    assert (result.status, result.solver, result.iterations) == ("optimal", "lstsq", 1)
    np.testing.assert_allclose(result["u"], expected, atol=1e-10)


@pytest.mark.parametrize(
    ("text", "kind", "other"),
    [
        ("sumsq(mask*(fft(u) - f)) + 0.1*l1(u)", "complex", "fista"),
        ("sumsq(mask*(fft(u) - f)) + 0.1*l1(mask*u) + sumsq(u - 1j)", "complex", "fista"),
        ("sumsq(mask*(u - f)) + 0.1*l1(dct(u))", "", "fista"),
        ("sumsq(conv(u, k) - f) + 0.05*l1(u) subject to u >= 0", "", "fista"),
        ("sumsq(conv(u, k) - f) + 0.1*sumsq(gradient(u))", "", "lstsq"),
        ("sumsq(conv(u, k) - f) + 0.003*tv(u)", "", "pdhg"),
        ("sumsq(u - f) + 0.02*l1(gradient(u))", "", "pdhg"),
    ],
)
def test_admm_by_transforms_agrees_with_the_specialist(text, kind, other, monkeypatch):
    for limit in ("grid._FACTORED", "grid._BANDED", "transforms._SMALL"):  # as for a large image
        monkeypatch.setattr(f"optdsl.operators.{limit}", 0)
    problem = model(text, (26, 40), kind)[0]
    assert "Fourier, cosine" in str(problem.explain("admm"))
    general, special = problem.solve("admm", tol=1e-5), problem.solve()
    assert (general.status, special.status, special.solver) == ("optimal", "optimal", other)
    assert general.objective == pytest.approx(special.objective, rel=2e-5)
    assert special[problem.model.objective] == pytest.approx(special.objective, rel=1e-9)


def test_basis_pursuit_recovers_a_sparse_spectrum():
    rng = np.random.default_rng(0)
    signal = scipy.fft.idct(rng.standard_normal(600) * (rng.random(600) < 0.03), norm="ortho")
    seen = rng.permutation(600)[:250]
    result = od.parse("var x[600]\nminimize l1(dct(x)) subject to x[i] == y", i=seen, y=signal[seen]).solve()
    assert result.status == "optimal"
    np.testing.assert_allclose(result["x"], signal, atol=1e-5)


def test_out_writes_the_image(tmp_path, capsys):
    picture = np.random.default_rng(0).integers(0, 256, (5, 7, 3)) / 255
    write_image(tmp_path / "in.png", picture)
    (tmp_path / "m.opt").write_text('data f = load("in.png")\nminimize sumsq(u - (1 - f))')
    assert main(["solve", str(tmp_path / "m.opt"), "--out", str(tmp_path / "out.png")]) == 0
    with open(tmp_path / "out.png", "rb") as stream:
        np.testing.assert_allclose(read_image(stream, "out.png"), 1 - picture, atol=1e-12)
    (tmp_path / "m.opt").write_text("var x[3]\nminimize sumsq(x)")
    assert main(["solve", str(tmp_path / "m.opt"), "--out", str(tmp_path / "out.png")]) == 2
    assert "shaped as an image" in capsys.readouterr().err


def test_a_plan_that_cannot_fit_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda: 4e8)
    with pytest.raises(od.UnsupportedError, match="480.0 GB of memory, and there are 0.4 GB"):
        od.parse("var u[100000, 100000]\nminimize sumsq(u - 1) + tv(u)").solve()
    problem = od.parse("var u[1500, 1500]\nminimize sumsq(u - 1) + tv(u)")
    assert problem.explain().solver == "pdhg"
    with pytest.raises(od.UnsupportedError, match="admm cannot take this model: it would need about"):
        problem.solve("admm")
