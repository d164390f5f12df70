"""A language for the optimisation problems of data analysis.

Every function of the model language is also here, under the same name: `od.sumsq`, `od.group_l1`, ...
"""

from importlib import import_module
from typing import Any

from optdsl import atoms
from optdsl.atoms import Coupled, Proximal
from optdsl.atoms.custom import Elementwise
from optdsl.errors import DataError, ModelError, ParseError, ShapeError, UnsupportedError
from optdsl.expressions import FUNCTIONS, Constraint, Curvature, Expression, Parameter, Sign, Variable
from optdsl.planning import Plan
from optdsl.problem import Problem, load, maximize, minimize, parse
from optdsl.result import Result
from optdsl.status import Progress, Status
from optdsl.workflow.paths import Path
from optdsl.workflow.streams import solve_stream
from optdsl.workflow.validation import Stability, Study

# Imported when first used, since some need scikit-learn.
_LAZY = {
    "Classifier": "integrations.estimators",
    "Regressor": "integrations.estimators",
    "from_cvxpy": "integrations.cvxpy_bridge",
    "load_result": "workflow.saving",
    "plot": "workflow.plots",
    "save": "workflow.exporting",
}

__all__ = [
    "Constraint",
    "Coupled",
    "Curvature",
    "DataError",
    "Elementwise",
    "Expression",
    "ModelError",
    "Parameter",
    "ParseError",
    "Path",
    "Plan",
    "Problem",
    "Progress",
    "Proximal",
    "Result",
    "ShapeError",
    "Sign",
    "Stability",
    "Status",
    "Study",
    "UnsupportedError",
    "Variable",
    "atoms",
    "load",
    "maximize",
    "minimize",
    "parse",
    "solve_stream",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        try:
            return getattr(import_module(f"optdsl.{_LAZY[name]}"), name)
        except ModuleNotFoundError as error:
            raise ImportError(f"{name} needs {error.name}: pip install 'optdsl[sklearn]'") from error
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    raise AttributeError(f"module 'optdsl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY, *filter(str.isidentifier, FUNCTIONS)})
