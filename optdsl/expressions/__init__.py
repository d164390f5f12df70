"""The immutable graph: shapes, signs, curvature and values."""

from optdsl.expressions import arithmetic, indexing, masks
from optdsl.expressions.function import Function, Linear, builder
from optdsl.expressions.graph import (
    FUNCTIONS,
    Call,
    Constraint,
    Data,
    Expression,
    Literal,
    Parameter,
    Variable,
    as_expression,
    walk,
)
from optdsl.expressions.model import Model
from optdsl.expressions.traits import Curvature, Sign
from optdsl.expressions.values import Values

__all__ = [
    "FUNCTIONS",
    "Call",
    "Constraint",
    "Curvature",
    "Data",
    "Expression",
    "Function",
    "Linear",
    "Literal",
    "Model",
    "Parameter",
    "Sign",
    "Values",
    "Variable",
    "arithmetic",
    "as_expression",
    "builder",
    "indexing",
    "masks",
    "walk",
]
