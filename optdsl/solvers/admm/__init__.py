"""The alternating direction method of multipliers."""

from optdsl.solvers.admm.solver import Admm

__all__ = ["Admm"]
