"""Methods for differentiable objectives: rules for a direction, over one line search."""

from optdsl.solvers.base import Solver
from optdsl.solvers.descent.first_order import HeavyBall, Lbfgs, Nesterov, NonlinearCG, SteepestDescent
from optdsl.solvers.descent.lagrangian import AugmentedLagrangian
from optdsl.solvers.descent.newton import NewtonCG

DESCENT_SOLVERS: list[type[Solver]] = [
    SteepestDescent,
    HeavyBall,
    Nesterov,
    NonlinearCG,
    AugmentedLagrangian,
    Lbfgs,
    NewtonCG,
]

__all__ = ["DESCENT_SOLVERS"]
