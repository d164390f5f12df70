"""Finds the matrix variable that a spectral function or a cone applies to."""

from __future__ import annotations

import numpy as np

from optdsl.analysis.affine import Affine, Layout
from optdsl.analysis.normal_form import Condition, NormalForm
from optdsl.arrays import Shape, is_scalar
from optdsl.expressions import Variable


def variable_under(argument: Affine, layout: Layout, shape: Shape) -> Variable | None:
    """The variable, if the argument is a multiple of it, and of that shape."""
    (variable, block), *others = argument.blocks.items()
    is_itself = not others and block is layout.readers[variable] and variable.shape == shape
    is_multiple = (
        is_scalar(argument.scale) and 0 < abs(argument.scale) < np.inf and not np.any(argument.offset)
    )
    return variable if is_itself and is_multiple and not variable.is_complex else None


def cone_sign(form: NormalForm, condition: Condition) -> tuple[Variable, int] | None:
    """(X, 1) for X >> 0, and (X, -1) for X << 0."""
    if condition.relation != "<<" or not condition.expression.is_affine:
        return None
    argument = form.affine(condition.expression)
    variable = variable_under(argument, form.layout, condition.expression.shape)
    return None if variable is None else (variable, -int(np.sign(argument.scale)))
