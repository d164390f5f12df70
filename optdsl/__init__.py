"""A language for the optimisation problems of data analysis.

Every function of the model language is also here, under the same name: `od.sumsq`, `od.group_l1`, ...
"""

from collections.abc import Callable

from optdsl import atoms
from optdsl.errors import DataError, ModelError, ParseError, ShapeError, UnsupportedError
from optdsl.expressions import FUNCTIONS, Constraint, Expression, Parameter, Variable
from optdsl.planning import Plan
from optdsl.problem import Problem, load, maximize, minimize, parse
from optdsl.result import Result
from optdsl.status import Progress, Status

__all__ = [
    "Constraint",
    "DataError",
    "Expression",
    "ModelError",
    "Parameter",
    "ParseError",
    "Plan",
    "Problem",
    "Progress",
    "Result",
    "ShapeError",
    "Status",
    "UnsupportedError",
    "Variable",
    "atoms",
    "load",
    "maximize",
    "minimize",
    "parse",
]


def __getattr__(name: str) -> Callable[..., Expression]:
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    raise AttributeError(f"module 'optdsl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *filter(str.isidentifier, FUNCTIONS)})
