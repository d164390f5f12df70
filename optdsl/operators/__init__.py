"""Linear maps that keep their kind."""

from optdsl.operators.base import Operator
from optdsl.operators.combinations import add, along, compose, side_by_side, stacked, zero
from optdsl.operators.matrix import Matrix, MatrixFree, join
from optdsl.operators.selection import Scatter, Selection

__all__ = [
    "Matrix",
    "MatrixFree",
    "Operator",
    "Scatter",
    "Selection",
    "add",
    "along",
    "compose",
    "join",
    "side_by_side",
    "stacked",
    "zero",
]
