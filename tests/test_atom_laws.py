"""Laws that every atom obeys. A new atom is found by its kind, and needs no test of its own for these."""

from dataclasses import MISSING, fields

import numpy as np
import pytest

from optdsl.analysis import Separable
from optdsl.analysis.chains import Ascending, Fused
from optdsl.analysis.nesting import Nested
from optdsl.analysis.separable import GroupCost
from optdsl.atoms import Elementwise, Groups, Norm
from optdsl.atoms.euclidean import Euclidean
from optdsl.atoms.slope import Slope
from optdsl.codegen import Program
from optdsl.expressions import Curvature
from optdsl.expressions.function import subclasses
from optdsl.solvers.budget_prox import prox_blocks
from optdsl.solvers.prox import bindings, table_of

REQUIRED = {"p": 1.5, "q": 0.3}  # other settings without a default get 0.7


def instance(kind):
    needed = [field.name for field in fields(kind) if field.default is MISSING]
    return kind(**{name: np.float64(REQUIRED.get(name, 0.7)) for name in needed})


ATOMS = [
    instance(kind)
    for kind in dict.fromkeys(subclasses(Elementwise))
    if "name" in vars(kind) and kind.arity == 1 and kind.__module__.startswith("optdsl.")
]
NORMS = list(dict.fromkeys(kind.kind() for kind in subclasses(Norm) if "name" in vars(kind)))
GROUPS = Groups.from_sizes(np.arange(9), [1, 3, 5])
WHOLES = [
    Slope(np.linspace(2, 0.1, 9)),
    Fused(np.linspace(0.1, 1, 8)),
    Ascending(),
    Nested.of(
        Euclidean, Groups.from_sizes(np.r_[0:9, 0:4, 2:4, 6:8], [9, 4, 2, 2]), np.array([0.3, 1, 0.5, 2])
    ),
]


def laws(atoms):
    return pytest.mark.parametrize(
        "atom", atoms, ids=lambda atom: getattr(atom, "__name__", type(atom).__name__)
    )


def inside(atom, count=200):
    low, high = atom.domain
    return np.random.default_rng(0).uniform(max(low + 0.05, -4), min(high - 0.05, 4), count)


def side(atom):
    return -1 if atom.curvature is Curvature.CONCAVE else 1


def difference(function, t, step=1e-6):
    return (function(t + step) - function(t - step)) / (2 * step)


@laws([atom for atom in ATOMS if atom.offers("slope")])
def test_derivatives_match_differences(atom):
    t = inside(atom)
    np.testing.assert_allclose(atom.slope(t), difference(atom.value, t), rtol=1e-5, atol=1e-7)
    if atom.offers("bend"):
        np.testing.assert_allclose(atom.bend(t) + 0 * t, difference(atom.slope, t), rtol=1e-5, atol=1e-7)


@laws([atom for atom in ATOMS if atom.curvature in (Curvature.CONVEX, Curvature.CONCAVE)])
def test_the_stated_curvature_sign_and_slopes_hold(atom):
    a, b = inside(atom).reshape(2, -1)
    assert np.all(side(atom) * (atom.value(a) + atom.value(b) - 2 * atom.value((a + b) / 2)) >= -1e-12)
    assert not atom.nonnegative or np.all(atom.value(a) >= 0)
    slopes = side(atom) * difference(atom.value, a)
    assert np.all((atom.slope_range[0] - 1e-6 <= slopes) & (slopes <= atom.slope_range[1] + 1e-6))


@laws([atom for atom in ATOMS if atom.offers("prox")])
@pytest.mark.parametrize("step", [0.1, 1.0, 6.0])
def test_no_point_beats_the_prox(atom, step):
    t, rivals = np.linspace(-5, 5, 61), inside(atom, 3000)[:, None]

    def cost(z):
        return side(atom) * atom.value(z) + (z - t) ** 2 / (2 * step)

    assert np.all(cost(atom.prox(t, step)) <= cost(rivals).min(axis=0) + 1e-10)


@laws([atom for atom in ATOMS if atom.offers("conjugate") and atom.curvature is not Curvature.UNKNOWN])
def test_fenchels_inequality_is_tight_at_the_slope(atom):
    t = inside(atom)
    s = side(atom) * atom.slope(t)
    gaps = side(atom) * atom.value(t)[:, None] + atom.conjugate(s) - np.outer(t, s)
    assert gaps.min() >= -1e-9
    np.testing.assert_allclose(gaps.diagonal(), 0, atol=1e-9)


@laws(NORMS)
def test_a_norm_meets_its_dual_at_a_subgradient(atom):
    t, s = np.random.default_rng(1).standard_normal((2, 9))
    assert np.all(GROUPS.sums(s * t) <= atom.sizes(t, GROUPS) * atom.dual_sizes(s, GROUPS) + 1e-12)
    pull = atom.subgradient(t, s, GROUPS)
    np.testing.assert_allclose(atom.dual_sizes(pull, GROUPS), 1)
    np.testing.assert_allclose(GROUPS.sums(pull * t), atom.sizes(t, GROUPS))


@laws(NORMS)
def test_a_compiled_group_prox_is_optimal_in_any_metric_and_box(atom):
    rng = np.random.default_rng(2)
    for _ in range(50):
        lower, cost = (
            rng.uniform(-2, 0.2, 9),
            GroupCost(atom, GROUPS, rng.uniform(0, 3, 3), rng.uniform(0.5, 2, 9)),
        )
        penalty = Separable(
            9, lower, lower + rng.uniform(0.5, 4, 9), ridge=rng.uniform(0, 1, 9), group_costs=(cost,)
        )
        point, steps, out = 2 * rng.standard_normal(9), rng.uniform(0.1, 3, 9), np.empty(9)
        compiled = Program.of([prox_blocks], bindings(penalty))[prox_blocks]
        compiled(table_of(penalty), GROUPS.starts, 0, 3, point, steps, out)
        np.testing.assert_allclose(penalty.violations(out, (point - out) / steps), 0, atol=1e-7)


@laws(WHOLES)
def test_a_whole_prox_is_not_beaten_nearby(atom):
    rng = np.random.default_rng(3)
    for t in 2 * rng.standard_normal((20, 9)):
        z = atom.prox(t, 0.7)
        rivals = [atom.prox(t + move, 0.7) for move in 0.1 * rng.standard_normal((10, 9))]
        for rival in [*rivals, *(z + 1e-3 * rng.standard_normal((10, 9)))]:
            assert atom.value(rival) >= atom.value(z) + (t - z) @ (rival - z) / 0.7 - 1e-10
