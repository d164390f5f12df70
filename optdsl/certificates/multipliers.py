"""The duals of the constraints that were folded into a prox."""

from __future__ import annotations

import numpy as np

from optdsl.analysis import Composite, Separable
from optdsl.arrays import Array, take
from optdsl.expressions import Constraint


def multipliers(
    composite: Composite, penalty: Separable, x: Array, v: Array, prices: Array
) -> dict[Constraint, Array]:
    """v is the pull on x of everything but `penalty`; what its costs do not take up, the bounds do."""
    duals = {}
    if composite.bounds:
        rest = v - penalty.group_pulls(x, v, *penalty.entry_slopes(x))
        rest = rest - np.clip(rest, *penalty.entry_slopes(x, bounded=False))
    for bound in composite.bounds:
        index, pull = bound.index, rest[bound.index]
        holding = np.flatnonzero(
            (bound.rate != 0) & (x[index] == np.where(pull > 0, bound.upper, bound.lower))
        )
        holding = holding[np.unique(index[holding], return_index=True)[1]]  # a bound stated twice counts once
        dual = np.zeros(len(index))
        dual[holding] = pull[holding] / take(bound.rate, holding)
        rest[index[holding]] = 0
        dual = dual if bound.condition.relation == "==" else np.abs(dual)
        duals[bound.condition.origin] = dual if len(dual) == bound.condition.expression.size else dual.sum()
    for condition, first, rows, rate in composite.budgets.shares if composite.budgets else ():
        duals[condition.origin] = np.zeros(condition.expression.size)
        duals[condition.origin][rows] = rate * prices[first : first + len(rows)]
    return duals
