"""Coordinate descent on the dual of a ridge plus losses of rows, such as a support vector machine.

Sweeps with shrinking follow Hsieh et al., "A dual coordinate descent method for large-scale linear SVM",
2008. Where they crawl, Newton steps finish the job, as in Yan and Li, "An efficient augmented Lagrangian
method for support vector machine", 2020.
"""

from optdsl.solvers.dual.solver import DualDescent

__all__ = ["DualDescent"]
