"""Stochastic gradient: `sg`, `hogwild`, streams of batches, and warm starts from a growing sample."""

from optdsl.solvers.stochastic.solver import Hogwild, StochasticGradient

__all__ = ["Hogwild", "StochasticGradient"]
