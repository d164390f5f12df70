"""The solvers for rows that are spread over files or machines."""

from optdsl.solvers.base import Solver
from optdsl.solvers.sharded.consensus import Consensus
from optdsl.solvers.sharded.fista import ShardedFista
from optdsl.solvers.sharded.newton import ShardedNewton

SHARDED_SOLVERS: list[type[Solver]] = [ShardedFista, ShardedNewton, Consensus]

__all__ = ["SHARDED_SOLVERS", "Consensus", "ShardedNewton"]
