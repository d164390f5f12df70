"""A quadratic form over a box with one equality, by pairs of coordinates.

Pairs are chosen by second-order gain (Fan, Chen and Lin, "Working set selection using second order
information for training support vector machines", 2005), within a small working set whose block of the
matrix stays in the processor's cache (Joachims, "Making large-scale SVM learning practical", 1999).
"""

from optdsl.solvers.pairs.expansion import KernelExpansion
from optdsl.solvers.pairs.solver import PairDescent

__all__ = ["KernelExpansion", "PairDescent"]
