"""Solves a smooth + separable model for one penalty after another, keeping all that it can between them.

Each solution is predicted from the last two, and so is the gradient that screens the entries. Only the
working set is solved, and the exact gradients of many solutions are then taken in one matrix product and
certified. After Friedman, Hastie and Tibshirani, 2010 (glmnet), and Osborne, Presnell and Turlach, 2000.
"""

from optdsl.solvers.path.follower import Follower

__all__ = ["Follower"]
