"""Catches labels of 0 and 1 where a margin loss needs -1 and +1."""

from __future__ import annotations

import numpy as np

from optdsl.analysis.normal_form import Term, Total
from optdsl.arrays import is_scalar, spread
from optdsl.atoms import Elementwise
from optdsl.errors import DataError
from optdsl.expressions import Sign


def check_labels(objective: Total) -> None:
    """Such labels multiply the scores inside the loss, so one class costs the same whatever the model says.

    Weights of 0 and 1 stand outside the loss, or make it 0. Cross-entropy has a second term on the same scores.
    """
    for term in objective.terms:
        if _ignores_a_class(term):
            others = [*objective.linear, *(other for other in objective.terms if other is not term)]
            if all(other.argument.key != term.argument.key for other in others):
                raise DataError(
                    f"the labels in {term.origin.words()} are 0 and 1, so the rows labelled 0 count for nothing",
                    "a margin loss needs -1 and +1: write signs(y) for y",
                    term.origin.span,
                )


def _ignores_a_class(term: Term) -> bool:
    atom, argument = term.atom, term.argument
    if is_scalar(scale := argument.scale) or scale.all() or not isinstance(atom, Elementwise):
        return False
    if atom.monotone is Sign.UNKNOWN or not term.is_convex or np.isfinite(atom.domain).any():
        return False
    counted = spread(term.weights != 0, argument.size)
    labels = scale[counted & (scale != 0)]
    ignored = counted & (scale == 0) & (atom.value(spread(argument.offset, argument.size)) != 0)
    return bool(ignored.any() and len(labels) and np.all(labels == labels[0]))
