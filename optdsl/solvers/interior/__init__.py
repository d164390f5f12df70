"""A primal-dual interior point method."""

from optdsl.solvers.interior.solver import InteriorPoint

__all__ = ["InteriorPoint"]
