"""Recognises a design that is X @ W, perhaps with an intercept for each column of W."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from optdsl.arrays import Array, is_scalar
from optdsl.operators.base import Operator
from optdsl.operators.combinations import AlongAxis, Product, SideBySide, side_by_side
from optdsl.operators.matrix import Matrix
from optdsl.operators.selection import Selection


class Features(NamedTuple):
    """A design that is `matrix` @ W, where W = x[places] has a column for each class or task."""

    matrix: Operator
    places: Array


def features_of(design: Operator) -> Features | None:
    parts = design.parts if isinstance(design, SideBySide) else [design]
    inner = (part.outer if isinstance(part, Product) else part for part in parts)
    classes = next((part.after for part in inner if isinstance(part, AlongAxis)), 1)
    if classes < 2 or design.shape[0] % classes:
        return None
    found, first = [], 0
    for part in parts:
        if (own := _features_of_part(part, classes)) is None:
            return None
        found.append(Features(own.matrix, own.places + first))
        first += part.shape[1]
    return Features(side_by_side([own.matrix for own in found]), np.vstack([own.places for own in found]))


def _features_of_part(part: Operator, classes: int) -> Features | None:
    if part.shape[1] % classes:
        return None
    places = np.arange(part.shape[1]).reshape(-1, classes)
    if isinstance(part, Product) and isinstance(order := part.inner, Selection):  # W is stored transposed
        if not (
            is_scalar(order.scale)
            and order.scale == 1
            and order.shape[0] == order.shape[1]
            and order.is_injective
        ):
            return None
        part, places = part.outer, order.positions.reshape(-1, classes)
    if isinstance(part, AlongAxis) and (part.before, part.after) == (1, classes):
        return Features(part.operator, places) if part.explicit else None
    is_intercept = isinstance(part, Selection) and len(places) == 1 and is_scalar(part.scale)
    if is_intercept and np.all(part.positions.reshape(-1, classes) == places):  # type: ignore[attr-defined]
        return Features(Matrix(np.full((part.shape[0] // classes, 1), part.scale)), places)  # type: ignore[attr-defined]
    return None
