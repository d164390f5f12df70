"""The primal-dual method for images."""

from optdsl.solvers.primal_dual.solver import PrimalDual

__all__ = ["PrimalDual"]
