"""Chooses and configures a solver, and says why."""

from optdsl.planning.plan import Plan
from optdsl.planning.planner import make_plan

__all__ = ["Plan", "make_plan"]
