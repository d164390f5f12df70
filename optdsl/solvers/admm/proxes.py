"""The prox of every part of a split model, in a diagonal metric. An atom's traits choose the way."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from optdsl.analysis.conjugate_gradients import solve_definite
from optdsl.analysis.normal_form import Term
from optdsl.analysis.pieces import domain_of
from optdsl.analysis.split import ConeRows, EpigraphRows, Split
from optdsl.analysis.split.form import term_values
from optdsl.arrays import Array, norm
from optdsl.atoms import Coupled, Elementwise, Norm
from optdsl.operators import Operator

_STEPS = 100


class Proxes:
    def __init__(self, split: Split) -> None:
        self.split = split
        self.terms = [(part.rows, TermProx(part.term)) for part in split.terms]
        self.epigraphs = [Projection(part) for part in split.epigraphs]
        self._has_kinks = bool(split.low.any() or split.high.any())
        self._has_bounds = bool(np.isfinite(split.lower).any() or np.isfinite(split.upper).any())

    def set_steps(self, steps: Array) -> None:
        self.steps, self._least, self._most = steps, steps * self.split.low, steps * self.split.high

    def __call__(self, v: Array) -> Array:
        split, steps = self.split, self.steps
        if self._has_kinks:
            z = np.maximum(v - self._most, np.minimum(v - self._least, split.knot))
        else:
            z = v.copy()
        if self._has_bounds:
            np.minimum(np.maximum(z, split.lower, out=z), split.upper, out=z)
        if split.is_polyhedral:
            return z
        z += split.offset
        for rows, prox in self.terms:
            z[rows] = prox(z[rows], steps[rows])
        for cones in split.cones:
            _project_on_cones(cones, z)
        for projection in self.epigraphs:
            projection(z, steps)
        z -= split.offset
        return z

    def value(self, z: Array) -> float:
        """Of the terms, at a point that the prox returned."""
        t = z + self.split.offset
        return float(
            sum(np.sum(term_values(term, t[rows])) for term, rows, is_set in self.split.terms if not is_set)
        )


class TermProx:
    """Steps are equal within each group of a norm, and throughout an atom that is not separable."""

    def __init__(self, term: Term) -> None:
        self.term, self.domain = term, domain_of(term)
        self._previous: Array = None

    def __call__(self, t: Array, steps: Array) -> Array:
        term, atom = self.term, self.term.atom
        if not len(t):
            return t
        if isinstance(atom, Norm):
            assert term.groups is not None
            firsts = np.minimum(term.groups.starts[:-1], len(t) - 1)
            return atom.shrunk(t, term.weights * steps[firsts], term.groups)
        if isinstance(atom, Elementwise):
            if atom.offers("prox"):
                return atom.prox(t, term.weights * steps)
            self._previous = self._by_bracketed_newton(atom, t, term.weights * steps)
            return self._previous
        step = float(np.sum(term.weights) * steps[0])
        if isinstance(atom, Coupled):
            self._previous = self._by_newton(atom, t, step)
            return self._previous
        return atom.prox(t.reshape(term.shape), step).ravel()  # type: ignore[attr-defined]

    def _by_bracketed_newton(self, atom: Elementwise, t: Array, steps: Array) -> Array:
        """Solves z + step * f'(z) = t. Its left side rises at least as fast as z, which brackets the root."""
        low, high = (np.full(len(t), end) for end in self.domain)
        z = t if self._previous is None else self._previous
        z = np.where(z > low, z, low + 1e-3 * np.abs(t - low) + 1e-100)
        miss = 0.0
        for _ in range(_STEPS):
            miss, missed = z - t + steps * atom.slope(z), miss
            low = np.where(miss > 0, np.fmax(low, z - miss), z)
            high = np.where(miss > 0, z, np.fmin(high, z - miss))
            trial = z - miss / (1 + steps * atom.bend(z))
            # Halving in the exponent crosses many orders of magnitude, near a domain's edge or far from 0.
            middle = np.sinh((np.arcsinh(np.maximum(low, -1e300)) + np.arcsinh(np.minimum(high, 1e300))) / 2)
            middle = np.where(low == self.domain[0], low + 1e-3 * (middle - low), middle)
            is_inside = (low <= trial) & (trial <= high) & (trial > self.domain[0])
            is_inside &= miss * missed >= -0.5 * missed**2  # Newton's steps can leap to and fro for ever
            z, before = np.where(is_inside, trial, middle), z
            if not np.any(np.abs(z - before) > 1e-9 * np.abs(z) + 1e-15 * np.abs(t)):  # NaN stops too
                break
        return z

    def _by_newton(self, atom: Coupled, t: Array, step: float) -> Array:
        z = t if self._previous is None else self._previous
        miss = z - t + step * atom.gradient(z)
        for _ in range(_STEPS):
            if not norm(miss) > 1e-12 * (norm(t) + norm(z)):
                break
            factor, hessian = atom.hessian(z)

            def product(v: Array, hessian: Operator = hessian, weight: float = step * factor) -> Array:
                return v + weight * hessian.apply(v)

            move = solve_definite(product, -miss, 1e-4)
            for _ in range(40):
                new = z + move - t + step * atom.gradient(z + move)
                if norm(new) < norm(miss):
                    break
                move /= 2
            else:
                break
            z, miss = z + move, new
        return z


def _project_on_cones(cones: ConeRows, z: Array) -> None:
    heads, tails = z[cones.heads], z[cones.tails]
    sizes = np.sqrt(cones.groups.sums(tails * tails))
    middle = np.maximum((heads + sizes) / 2, 0)
    tails *= np.where(middle < sizes, middle / sizes, 1.0)[cones.groups.owner]
    np.maximum(heads, middle, out=heads)


class Projection:
    """On an epigraph: the prox at the price for which the function's value meets its bound."""

    def __init__(self, part: EpigraphRows) -> None:
        self.part, self.prox = part, TermProx(part.term)
        self.count = part.bounds.stop - part.bounds.start
        self.prices: Array = None
        self.divisors = np.ones(self.count)

    def _sums(self, values: Array) -> Array:
        return (
            np.sum(values, keepdims=True)
            if self.count == 1
            else np.bincount(self.part.owner, values, self.count)
        )

    def __call__(self, z: Array, steps: Array) -> None:
        part = self.part
        v, bounds, own = z[part.rows].copy(), z[part.bounds].copy(), steps[part.rows]
        wanted = None if part.divisors is None else z[part.divisors].copy()

        def room(prices: Array) -> Array:
            if wanted is None:
                z[part.rows] = self.prox(v, own * prices[part.owner])
                values = self._sums(term_values(part.term, z[part.rows]))
            else:
                ratios = self._ratios(v, own * prices[part.owner], wanted, steps[part.divisors] * prices)
                z[part.rows], z[part.divisors] = ratios * self.divisors[part.owner], self.divisors
                values = self.divisors * self._sums(term_values(part.term, ratios))
            z[part.bounds] = bounds + steps[part.bounds] * prices
            return z[part.bounds] - values

        natural = (np.abs(bounds) + 1e-100) / steps[part.bounds] + self._sums(np.abs(v)) * 1e-8 / steps[
            part.bounds
        ]
        self.prices = positive_root(room, natural if self.prices is None else self.prices, 1e-18 * natural)

    def _ratios(self, v: Array, steps: Array, wanted: Array, pliancy: Array) -> Array:
        """u / s at the prox of the perspective; it leaves s in `divisors`."""
        atom, owner, ratios = self.part.term.atom, self.part.owner, v.copy()
        assert isinstance(atom, Elementwise)

        def slope(s: Array) -> Array:
            ratios[:] = self.prox(v / s[owner], steps / s[owner])
            return s - wanted + pliancy * self._sums(atom.value(ratios) - ratios * atom.slope(ratios))

        self.divisors = positive_root(
            slope, self.divisors, 1e-15 * (np.abs(wanted) + self._sums(np.abs(v))) + 1e-100
        )
        return ratios


def positive_root(rising: Callable[[Array], Array], guess: Array, least: Array) -> Array:
    """Where each of some rising functions is 0, or `least` if it is positive there.

    Secant steps, kept within a bracket. The last call is at the answer.
    """
    low, high = np.zeros_like(guess), np.full_like(guess, np.inf)
    point = np.maximum(guess, least)
    value = rising(point)
    trial = point * np.where(value > 0, 0.99, 1.01)
    for _ in range(_STEPS):
        low, high = np.where(value > 0, low, point), np.where(value >= 0, point, high)
        middle = np.where(low > 0, np.where(high < np.inf, np.sqrt(low * high), 1e3 * low), least)
        trial = np.maximum(
            np.where((low <= trial) & (trial <= high) & (trial < np.inf), trial, middle), least
        )
        is_settled = np.abs(trial - point) <= 1e-11 * point
        if is_settled.all() or np.isnan(value).all():
            break
        trial = np.where(is_settled, point, trial)
        before, at_before, point, value = point, value, trial, rising(trial)
        trial = np.where(is_settled, point, point - value * (point - before) / (value - at_before))
        trial[
            (np.abs(value) > 0.7 * np.abs(at_before)) & (np.abs(point / before - 1) > 0.02) & ~is_settled
        ] = np.nan
    return point
