"""The simple constraints that lifting leaves, and the traits by which it sorts atoms."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from optdsl.analysis.affine import Affine
from optdsl.analysis.normal_form import Condition, Origin, Term
from optdsl.arrays import Array
from optdsl.atoms import Atom, Elementwise, Groups
from optdsl.operators import Operator


class Limit(NamedTuple):
    """argument <= 0 or == 0. Relaxing the user's `condition` by d lowers the argument by `give` @ d."""

    argument: Affine
    is_equality: bool
    condition: Condition | None
    give: Operator | None


class Cones(NamedTuple):
    """‖tails[group g]‖₂ <= heads[g], with the tails listed group by group."""

    tails: Affine
    heads: Affine
    groups: Groups
    origin: Origin


class Epigraph(NamedTuple):
    """The part of `term` with owner == g is at most bounds[g]; with divisors, its perspective is."""

    term: Term
    bounds: Affine
    owner: Array
    divisors: Affine | None = None


def domain_of(term: Term) -> tuple[float, float]:
    """An atom such as x³ is here only because its operand is known not to be negative."""
    if not isinstance(term.atom, Elementwise):
        return -np.inf, np.inf
    return term.atom.domain if term.is_convex else (0.0, np.inf)


def is_kinked(atom: Atom) -> bool:
    """Whether it is the larger of two lines through zero."""
    return isinstance(atom, Elementwise) and atom.degree == 1 and atom.arity == 1


def has_rule(atom: Atom) -> bool:
    return atom.offers("epigraph") or atom.offers("at_most")
