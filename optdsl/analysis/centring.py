"""Moves the level of nearly constant columns, such as timestamps, into a free intercept.

Beside an intercept such a column is collinear to within rounding, and no gradient tells how far the
optimum is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optdsl.analysis.normal_form import NormalForm, Shift, summands
from optdsl.arrays import Array
from optdsl.expressions import Call, Expression, Variable, walk
from optdsl.expressions.arithmetic import MatMul, Multiply

_NEARLY_CONSTANT = 1e-4  # a column's range, as a share of its level
_PROBE = 2.0**200  # so large that every offset is lost beside it


class _Product(NamedTuple):
    """A@x, or a column times a number, with the level to take from each column."""

    node: Call
    data: Expression
    variable: Variable
    levels: Array


def centred(form: NormalForm) -> NormalForm:
    """The same model with those columns centred and its `shifts` set; or else `form` itself."""
    intercepts = [v for v in form.model.variables if v.size == 1 and not v.is_complex]
    if not intercepts or len(form.model.variables) < 2:
        return form
    roots = [*map(form.rewrite, summands(form.model.objective)), *(c.expression for c in form.conditions)]
    calls = [n for n in walk(roots, lambda n: not n.is_constant) if isinstance(n, Call) and not n.is_constant]
    if not (products := list(_far_products(form, calls))):
        return form
    uses = Counter(id(arg) for call in calls for arg in call.args)
    for constant in (arg for call in calls for arg in call.args if arg.is_constant):
        form.values.stored(constant)  # while the data that it may read is as given
    outermost = [*roots, *(operand for call in calls if not call.is_affine for operand in call.operands)]
    affines = [node for node in outermost if node.is_affine and not node.is_constant]
    shifts, changes, places = [], [], form.layout.slices
    for node, data, variable, levels in products:
        if uses[id(data)] == 1 and (found := _stand_in(form, affines, node, intercepts)):
            shifts.append(Shift(places[found[0]].start, places[variable], found[1] * np.ravel(levels)))
            changes.append((data, form.values.numeric(data) - levels))
    if not shifts:
        return form
    form = NormalForm(form.model, form.values.at(changes), form.rewrite)
    form.shifts = shifts
    return form


def _far_products(form: NormalForm, calls: list[Call]) -> Iterator[_Product]:
    for call in calls:
        if call.function not in (MatMul, Multiply) or call.ndim != 1 or call.size < 2 or call.is_complex:
            continue
        data, variable = call.operands
        if call.function is Multiply and variable.is_constant:
            data, variable = variable, data
        if not (data.is_constant and isinstance(variable, Variable)):
            continue
        is_dense = isinstance(entries := form.values.stored(data), np.ndarray) and entries.dtype.kind in "fiu"
        fits = variable.ndim == 1 if call.function is MatMul else variable.size == 1
        if is_dense and fits and _is_far(entries[[0, len(entries) // 2, -1]]).any():
            is_far = _is_far(entries) & form.layout.readers[variable].is_identity()
            if is_far.any():
                yield _Product(call, data, variable, np.where(is_far, entries[0], 0.0))


def _is_far(entries: Array) -> Array:
    highest, lowest = entries.max(axis=0).astype(float), entries.min(axis=0).astype(float)
    return (highest > lowest) & (highest - lowest < _NEARLY_CONSTANT * np.abs(highest))


def _stand_in(
    form: NormalForm, affines: list[Expression], product: Call, intercepts: list[Variable]
) -> tuple[Variable, float] | None:
    """An intercept and a sign, if moving it has the same effect everywhere as raising the whole product."""
    zeros = [(variable, np.zeros(variable.shape)) for variable in form.model.variables]

    def effect(node: Expression, size: float) -> Array:
        values = form.values.at([*zeros, (node, np.full(node.shape, size))])
        return np.concatenate([np.ravel(values.numeric(affine)) for affine in affines])

    wanted = effect(product, _PROBE)
    for intercept in intercepts:
        for sign in (1.0, -1.0):
            if np.allclose(effect(intercept, sign * _PROBE), wanted, rtol=1e-14, atol=0):
                return intercept, sign
    return None


def shifted(form: NormalForm, x: Array, direction: int) -> Array:
    """Into the centred unknowns for +1, and back to the user's for -1."""
    for intercept, place, levels in form.shifts:
        x = np.array(x)
        x[intercept] += direction * (levels @ x[place])
    return x
