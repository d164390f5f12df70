"""How the loose parts of a model enter its duality gap: by a linear function that lies below them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from optdsl.analysis.wholes import Whole
from optdsl.arrays import Array, norm
from optdsl.expressions import Constraint


@dataclass(eq=False)
class Support:
    """For all feasible z and s in [0, 1], the loose parts are at least s * (push @ z - offset).

    A solver has it from its multipliers, or from the last prox of each whole.
    """

    push: Array
    offset: float
    value: float  # of the loose parts at x
    involved: Array  # a mask of the entries that they depend on
    residual: float = 0.0
    wholes: Sequence[Whole] = ()
    duals: dict[Constraint, Array] = field(default_factory=dict)

    @staticmethod
    def of_wholes(wholes: Sequence[Whole], x: Array, push: Array) -> Support:
        involved, offset, duals = np.zeros(len(x), dtype=bool), 0.0, {}
        for whole in wholes:
            involved[whole.index] = True
            offset += float(np.sum(push[whole.index] * whole.shift))
            if whole.rates is not None:  # the push on each entry is the difference of its two links' duals
                links = np.cumsum(push[whole.index])[:-1]
                duals[whole.part.origin] = np.maximum(links if whole.rates[0] < 0 else links[::-1], 0) / abs(
                    whole.rates
                )
        value = sum(whole.value(x) for whole in wholes)
        return Support(push, offset, value, involved, 0.0, wholes, duals)  # type: ignore[arg-type]

    def plus(self, other: Support) -> Support:
        sums = (self.push + other.push, self.offset + other.offset, self.value + other.value)
        joined = (max(self.residual, other.residual), [*self.wholes, *other.wholes], self.duals | other.duals)
        return Support(*sums, self.involved | other.involved, *joined)

    def absorb(self, x: Array, excess: Array) -> tuple[Array, float, float]:
        """Let each whole take up the pull that no entry's own cost can.

        Returns what none could take, the scale that makes the rest feasible, and its share of
        push @ x - offset.
        """
        left, ratio, taken = np.zeros(len(x)), 1.0, 0.0
        for whole in self.wholes:
            if (own := excess[whole.index]).any():
                size = _dual_size(whole, self.push[whole.index] + own)
                if size < 1e3:
                    ratio, taken = max(ratio, size), taken + float(own @ (x[whole.index] - whole.shift))
                else:
                    left[whole.index] = own
        return left, 1 / ratio, taken


def _dual_size(whole: Whole, pull: Array) -> float:
    """From the atom, or else from its prox: s is in the dual ball if the prox of s is zero (Dinkelbach)."""
    atom, pull = whole.atom, pull.reshape(whole.shape) / whole.weight
    if atom.offers("dual_size"):
        return atom.dual_size(pull)
    size = 1.0
    for _ in range(0 if atom.precedes_entries else 50):  # those vanish on constants, so they are not norms
        beyond = atom.prox(pull, size)
        if norm(beyond) <= 1e-14 * norm(pull):
            return size
        size = max(np.vdot(pull, beyond) / atom.value(beyond), size) * (1 + 1e-13)
        if not size < 1e3:
            break
    return math.inf
