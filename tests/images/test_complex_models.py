"""Complex unknowns and data, and the transforms, against NumPy and CVXPY."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.fft
import scipy.sparse as sp
from scipy import ndimage
from scipy.sparse.linalg import aslinearoperator

import optdsl as od
from optdsl.analysis import NormalForm
from optdsl.expressions import Values


def noise(seed, *shape, complex=True):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((*shape, 2)) @ [1, 1j if complex else 0]


A, B, K = noise(1, 3, 4), noise(2, 5, 2), noise(3, 2, 3)


def blurred(x, kernel):
    return ndimage.convolve(x, kernel, mode="wrap")


MAPS = {
    "fft(x)": lambda x: np.fft.fftn(x, norm="ortho"),
    "ifft(x + 1)[1:]": lambda x: np.fft.ifftn(x + 1, norm="ortho")[1:],
    "dct(x)": lambda x: scipy.fft.dctn(x, norm="ortho"),
    "idct(2j*x - 1j)": lambda x: scipy.fft.idctn(2j * x - 1j, norm="ortho"),
    "conv(x, real(K))": lambda x: blurred(x, K.real),
    "conv(x, K)": lambda x: blurred(x, K),
    "conv(A@A.T, x[:2, :3])": lambda x: blurred(A @ A.T, x[:2, :3]),
    "conv(x[0], K[0])": lambda x: blurred(x[0], K[0]),
    "A@x@B": lambda x: A @ x @ B,
    "real(A)@x": lambda x: A.real @ x,
    "S@x[:, 0]": lambda x: A @ x[:, 0],
    "conj(S)@x": lambda x: A.conj() @ x,
    "L@x": lambda x: A @ x,
    "x.T@conj(L).T": lambda x: x.T @ A.conj().T,
    "B[:, 0]*conj(x)/(1 + 2j)": lambda x: B[:, 0] * x.conj() / (1 + 2j),
    "B[:, 0]*x[0, 0]": lambda x: B[:, 0] * x[0, 0],
    "real(x) + 1j*imag(2j*x)": lambda x: x.real + 1j * (2j * x).imag,
    "hstack([sum(x, axis=0), 1j, cumsum(x[0])])": lambda x: np.r_[x.sum(0), 1j, x[0].cumsum()],
    "x[:, :-1] - x[:, 1:]": lambda x: -np.diff(x),
    "gradient(x)": lambda x: np.array([np.diff(x, axis=0, append=x[-1:]), np.diff(x, append=x[:, -1:])]),
}


@pytest.mark.parametrize("kind", ["", "complex"])
@pytest.mark.parametrize("text", MAPS)
def test_an_operator_agrees_with_its_formula_and_its_own_columns(text, kind):
    data = {"A": A, "B": B, "K": K, "S": sp.csr_array(A), "L": aslinearoperator(A)}
    head = "data A, B, K, S, L\n"
    model = od.parse(f"{head}var x[4, 5] {kind}\nlet y = {text}\nminimize sumsq(y)", **data).model
    form, (variable,), y = NormalForm(model, Values()), model.variables, model.names["y"]
    x = noise(4, 4, 5, complex=bool(kind))
    expected = np.ravel(MAPS[text](x))
    np.testing.assert_allclose(np.ravel(Values([(variable, x)]).numeric(y)), expected, atol=1e-12)

    affine, packed = form.affine(form.rewrite(y)), form.layout.pack({variable: x})
    operator = affine.operator(form.layout)
    found = operator.apply(packed) + affine.offset
    np.testing.assert_allclose(found.view(complex) if y.is_complex else found, expected, atol=1e-12)
    matrix, dual = operator.matrix().to_dense(), noise(5, len(found), complex=False)
    np.testing.assert_allclose(matrix @ packed, operator.apply(packed), atol=1e-12)
    np.testing.assert_allclose(dual @ matrix, operator.adjoint(dual), atol=1e-12)
    if text in ("conv(x, K)", "gradient(x)", "conj(S)@x", "real(A)@x"):
        np.testing.assert_allclose(operator.column_squares(dual**2), dual**2 @ matrix**2, atol=1e-12)


def test_the_kernel_of_a_colour_image_can_be_the_unknown():
    image, kernel = noise(0, 6, 7, 3, complex=False), K.real
    seen = blurred(image, kernel[..., None])
    result = od.parse("var k[2, 3]\nminimize sumsq(conv(f, k) - g)", f=image, g=seen).solve()
    np.testing.assert_allclose(result["k"], kernel, atol=1e-8)


G = np.arange(12) // 3
PENALTIES = {
    "0": lambda z: 0,
    "3*sumsq(z - 1j)": lambda z: 3 * cp.sum_squares(z - 1j),
    "9*l1(z)": lambda z: 9 * cp.norm1(z),
    "30*group_l1(z, G)": lambda z: 30 * sum(cp.norm(z[g == G]) for g in range(4)),
    "real(conj(z)@z) + l1(imag(z))": lambda z: cp.sum_squares(z) + cp.norm1(cp.imag(z)),
    "9*l1(fft(z))": lambda z: 9 * cp.norm1(np.fft.fft(np.eye(12), norm="ortho") @ z),
}


@pytest.mark.parametrize("stored", [np.asarray, sp.csr_array, aslinearoperator])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_complex_regression_under_every_solver(penalty, stored):
    design, b, z = noise(6, 30, 12), 2 * noise(7, 30), cp.Variable(12, complex=True)
    optimum = cp.Problem(cp.Minimize(cp.sum_squares(design @ z - b) + PENALTIES[penalty](z))).solve(
        "CLARABEL"
    )
    text = f"data A, b, G\nvar z[12] complex\nminimize sumsq(A@z - b) + {penalty}"
    problem = od.parse(text, A=stored(design), b=b, G=G)
    eligible = problem.explain().eligible
    assert "fista" in eligible
    for solver in {"fista", "cd", "lstsq"}.intersection(eligible):
        result = problem.solve(solver)
        assert result.status == "optimal", solver
        assert result.objective == pytest.approx(optimum, rel=2e-6), solver
        assert result[problem.model.objective] == pytest.approx(result.objective, rel=1e-10)


def test_shrinkage_is_by_modulus():
    f = noise(8, 40)
    result = od.parse("var z[40] complex\nminimize 0.5*sumsq(z - f) + l1(z)", f=f).solve(tol=1e-12)
    np.testing.assert_allclose(result["z"], f * np.maximum(1 - 1 / abs(f), 0), atol=1e-6)
    assert np.array_equal(result["z"] == 0, abs(f) <= 1)


def test_an_l1_penalty_on_a_transform_has_a_prox():
    f = noise(9, 6, 8, complex=False)
    result = od.parse("var u[6, 8]\nminimize 0.5*sumsq(u - f) + l1(dct(u))", f=f).solve(tol=1e-12)
    c = scipy.fft.dctn(f, norm="ortho")
    np.testing.assert_allclose(result["u"], scipy.fft.idctn(c - np.clip(c, -1, 1), norm="ortho"), atol=1e-6)
    assert result.certificate == "duality gap"


def test_a_complex_equality_has_a_complex_dual():
    f = noise(10, 5)
    result = od.parse("var z[5] complex\nminimize 0.5*sumsq(z - f)\nsubject to c: z[:2] == 1j", f=f).solve()
    np.testing.assert_allclose(result["z"], np.r_[1j, 1j, f[2:]], atol=1e-6)
    np.testing.assert_allclose(result.duals["c"], f[:2] - 1j, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("var u[4, 4]\nminimize sumsq(conv(u, ones(5, 3)))", "kernel of conv is larger"),
        ("var u[4, 4]\nminimize sumsq(conv(u, ones(3)))", "shapes do not match in conv"),
        ("var u[2, 2, 2, 2]\nminimize tv(u)", "a vector or an image"),
        ("var u[2] = [1j, 0]\nminimize sumsq(u)", "start is complex"),
        ("var z[2] complex\nminimize sum(huber(z))", "takes real numbers"),
    ],
)
def test_bad_input_is_named(text, message):
    with pytest.raises(od.ModelError, match=message):
        od.parse(text).solve()
