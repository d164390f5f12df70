"""How an atom states itself through simpler ones (Grant and Boyd, "Graph implementations", 2008)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from optdsl.arrays import Array, Shape
from optdsl.expressions import Constraint, Expression

if TYPE_CHECKING:
    from optdsl.atoms.base import Elementwise
    from optdsl.atoms.groups import Groups


class Lifting(Protocol):
    """Takes the new variables and constraints of an `epigraph`."""

    def variable(self, shape: Shape = ()) -> Expression:
        """A new unknown."""

    def require(self, constraint: Constraint) -> None:
        """Any constraint that the composition rules prove convex."""

    def within_domain(self, atom: Elementwise, operand: Expression) -> Expression:
        """A smooth atom that is convex for operands that are not negative, with the operand kept so."""

    def cones(self, tails: Expression, heads: Expression, groups: Groups) -> None:
        """‖tails[group g]‖₂ <= heads[g]; the groups index the flat entries."""

    def perspective(
        self, atom: Elementwise, u: Expression, divisor: Expression, bound: Expression, owner: Array
    ) -> None:
        """Σ s * atom(u[i] / s) over owner[i] == g is at most bound[g], where s = divisor[g] > 0.

        The atom is smooth, and convex on its domain.
        """
