"""The table through which compiled code sees a separable penalty: one row an entry of x.

Entry j costs  RIDGE/2 * x² + SLOPE * x + WEIGHT * f(SCALE * (x - SHIFT))  between LOWER and UPPER, where f
is the atom numbered KIND. Its group, the rows that follow one another up to the next group's first,
costs GROUP_WEIGHT * ‖GROUP_SCALE * x‖ in the norm numbered GROUP_KIND. Kind 0 is no atom.
"""

from __future__ import annotations

from optdsl.arrays import Array
from optdsl.codegen import slot

RIDGE, SLOPE, WEIGHT, GROUP_WEIGHT = range(4)  # these add when two penalties do
LOWER, UPPER, KIND, SCALE, SHIFT, GROUP_KIND, GROUP_SCALE = range(4, 11)
CONIC = 11  # 1 where a group's entries share RIDGE and GROUP_SCALE, and the rest scales with x
SETTINGS = 12  # the first column of f's settings


@slot
def entry_prox(table: Array, j: int, point: float, step: float) -> float:
    """The prox of entry j's own costs, without its group's."""
    raise NotImplementedError


@slot
def unbounded_prox(table: Array, j: int, point: float, step: float) -> float:
    """The same without its bounds."""
    raise NotImplementedError
