"""The piece around x on which a separable function is smooth, for Newton steps that stay on it."""

from __future__ import annotations

import numpy as np

from optdsl.analysis.separable import Separable
from optdsl.arrays import Array, spread
from optdsl.atoms import Norm


class Face:
    """`movable` entries are off every kink and bound, and stay so between `lower` and `upper`."""

    def __init__(self, penalty: Separable, x: Array) -> None:
        self.penalty, self.x = penalty, x
        low, high = penalty.entry_slopes(x)
        self.movable = spread(low == high, len(x)) & (penalty.lower < x) & (x < penalty.upper)
        self.lower, self.upper, self._bends = penalty.lower, penalty.upper, penalty.ridge
        for cost in penalty.entry_costs:
            kinked = cost.weights > 0
            self.lower = np.where(kinked & (x > cost.shift), np.maximum(self.lower, cost.shift), self.lower)
            self.upper = np.where(kinked & (x < cost.shift), np.minimum(self.upper, cost.shift), self.upper)
            bends = cost.weights * cost.scale**2 * cost.atom.bend(cost.argument(x))
            self._bends = self._bends + np.where(self.movable, bends, 0)
        for grouped in penalty.group_costs:
            smooth = (grouped.weights == 0) | (grouped.sizes(x) > 0) & (grouped.norm.bend is not Norm.bend)
            self.movable[grouped.groups.members] &= smooth[grouped.groups.owner]
        self.slopes = np.where(self.movable, low + penalty.group_pulls(x, 0.0 * x, 0.0, 0.0), 0.0)

    def bend(self, directions: Array) -> Array:
        """The penalty's Hessian times each column of `directions`."""
        product = spread(self._bends, len(self.x))[:, None] * directions
        for cost in self.penalty.group_costs:
            if cost.norm.bend is not Norm.bend:
                members, scale = cost.groups.members, cost.scale[:, None]
                bent = cost.norm.bend(cost.scale * self.x[members], scale * directions[members], cost.groups)
                product[members] += cost.weights[cost.groups.owner, None] * scale * bent
        return product

    def hessian(self, chosen: Array) -> Array:
        """The penalty's Hessian on the entries at `chosen`."""
        if not self.penalty.group_costs:
            return np.diag(spread(self._bends, len(self.x))[chosen])
        units = np.zeros((len(self.x), len(chosen)))
        units[chosen, np.arange(len(chosen))] = 1
        return self.bend(units)[chosen]

    def clip(self, z: Array) -> Array:
        return np.minimum(np.maximum(z, self.lower), self.upper)

    def reach(self, step: Array) -> float:
        """The largest multiple of `step` that stays on the face."""
        room = np.where(step > 0, self.upper, self.lower) - self.x
        return float(np.min(room[step != 0] / step[step != 0], initial=np.inf))
