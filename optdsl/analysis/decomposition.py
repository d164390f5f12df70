"""A norm of a matrix variable's singular values, plus costs on its entries, or on those of a partner.

The partner S is tied to the matrix L entry by entry: L + ratio * S = target, exactly or in least squares.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from optdsl.analysis.affine import Affine
from optdsl.analysis.composite import Composite
from optdsl.analysis.normal_form import Condition, Term
from optdsl.analysis.separable import Separable
from optdsl.arrays import Array, is_scalar, spread, take, times
from optdsl.expressions import Variable
from optdsl.operators import Selection


class Link(NamedTuple):
    """Σ (L + ratio * S - target)² / (2 softness). Softness 0 is an equality, and infinity no tie at all."""

    part: Term | Condition
    partner: Variable
    ratio: float
    target: Array
    softness: Array
    index: Array  # the entry that each of the part's rows reads, or None for all in order
    rates: Array  # each row's coefficient of L


def read_link(composite: Composite, variable: Variable, part: Any) -> Link | None:
    if isinstance(part, Condition) and part.relation == "==" and part.expression.is_affine:
        argument, stiffness = composite.form.affine(part.expression), math.inf
    elif isinstance(part, Term) and part.atom.quadratic and part.groups is None and not part.shape:
        argument, stiffness = part.argument, part.weights * part.atom.bend(0.0)  # type: ignore[attr-defined]
    else:
        return None
    partner = next((other for other in argument.blocks if other is not variable), None)
    if (
        partner is None
        or partner.shape != variable.shape
        or (rows := _rows(argument, variable, partner)) is None
    ):
        return None
    index, rates, ratio = rows
    is_tied = (rates != 0) & (stiffness != 0)
    if not np.isfinite(np.sum(rates) + np.sum(argument.offset)) or np.any(
        ~np.asarray(is_tied) & (argument.offset != 0) & (stiffness != 0)
    ):
        return None
    with np.errstate(all="ignore"):
        target = np.where(is_tied, np.divide(-argument.offset, rates), 0.0)[()]
        softness = np.where(is_tied, np.divide(1, stiffness * rates**2), math.inf)[()]
    if index is not None:
        given, target, softness = (
            (target, softness),
            np.zeros(variable.size),
            np.full(variable.size, math.inf),
        )
        target[index], softness[index] = given
    return Link(part, partner, ratio, target, softness, index, rates)


def _rows(argument: Affine, variable: Variable, partner: Variable) -> tuple[Array, Array, float] | None:
    """(index, rates, ratio), if the rows are rates * (L + ratio * S)[index] and no entry is read twice."""
    own, other = argument.blocks.get(variable), argument.blocks[partner]
    if len(argument.blocks) != 2 or not isinstance(own, Selection) or not isinstance(other, Selection):
        return None
    if partner.symmetric or partner.is_complex or not np.any(own.scale) or not own.shape[0]:
        return None
    is_gathered = own.index is not None or other.index is not None
    if is_gathered and (np.any(own.positions != other.positions) or np.bincount(own.positions).max() > 1):
        return None
    first = int(np.argmax(np.abs(own.scale)))
    ratio = float(take(other.scale, first) / take(own.scale, first))
    if not ratio or not np.allclose(other.scale, ratio * own.scale, rtol=1e-15, atol=0):
        return None
    return own.index, times(argument.scale, own.scale), ratio


@dataclass(eq=False)
class Decomposition:
    """weight * atom(L) + own(L) + other(S) + link + constant"""

    composite: Composite
    variable: Variable
    term: Term
    link: Link | None

    def __post_init__(self) -> None:
        slices = self.composite.layout.slices
        self.atom: Any = self.term.atom
        self.weight = float(np.sum(self.term.weights) * abs(self.term.argument.scale))
        self.place = slices[self.variable]
        self.other_place = slices[self.link.partner] if self.link else slice(0, 0)

    def _restricted(self, place: slice) -> Separable:
        """The penalty on one variable, without the costs that are zero there."""
        penalty = self.composite.penalty.restricted(np.arange(place.start, place.stop))
        return replace(
            penalty,
            entry_costs=tuple(cost for cost in penalty.entry_costs if cost.weights.any()),
            group_costs=tuple(cost for cost in penalty.group_costs if len(cost.groups)),
        )

    @cached_property
    def own(self) -> Separable:
        return self._restricted(self.place)

    @cached_property
    def other(self) -> Separable:
        return self._restricted(self.other_place)

    def joined(self, L: Array, S: Array) -> Array:
        x = np.empty(self.composite.layout.size)
        x[self.place], x[self.other_place] = L, S
        return x

    def misses(self, L: Array, S: Array) -> Array:
        """Of the link, on the entries that it ties."""
        assert self.link is not None
        misses = L + times(self.link.ratio, S) - self.link.target
        return misses if is_scalar(self.link.softness) else np.where(self.link.softness < math.inf, misses, 0)

    def costs(self, L: Array, S: Array) -> float:
        """All of the objective but the norm and the model's constant."""
        costs = self.composite.penalty.constant + self.own.value(L)
        if self.link is None:
            return costs
        if isinstance(self.link.part, Term):
            costs += float(np.sum(self.misses(L, S) ** 2 / self.link.softness)) / 2
        return costs + self.other.value(S)

    def row_duals(self, prices: Array) -> Array:
        assert self.link is not None
        index, rates = self.link.index, self.link.rates
        prices = prices if index is None else prices[index]
        return np.divide(prices, rates, out=np.zeros(len(prices)), where=spread(rates != 0, len(prices)))
