"""The training and held-out rows of each fold."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from optdsl.arrays import Array
from optdsl.errors import ModelError, ShapeError

Fold = tuple[Array, Array]

_FORMS = "give a count, a fold's label for each row, a list of (training, held-out) rows, or a splitter"


def make_folds(folds: Any, count: int, classes: Array | None, groups: Array | None, seed: int) -> list[Fold]:
    """Of `count` rows. Drawn folds keep each group whole, or else balance the classes."""
    if isinstance(folds, Integral):
        return _by_label(_dealt(int(folds), count, classes, groups, np.random.default_rng(seed)))
    if hasattr(folds, "get_n_splits"):
        try:
            folds = list(folds.split(np.empty((count, 0)), classes, groups))
        except (ValueError, TypeError) as error:
            raise ModelError(f"the splitter failed: {error}", "it gets stratify= as y, and groups=") from None
    if isinstance(folds, str) or not isinstance(folds, Iterable):
        raise ModelError(f"folds is {folds!r}", _FORMS)
    listed = list(folds)
    if all(np.isscalar(item) for item in listed):
        return _by_label(row_labels(listed, count, "folds"))
    if not all(hasattr(item, "__len__") and len(item) == 2 for item in listed):
        raise ModelError("the folds cannot be read", _FORMS)
    return [(_positions(training, count), _positions(held, count)) for training, held in listed]


def row_labels(labels: Any, count: int, role: str) -> Array:
    """As 0 to k - 1."""
    labels = np.asarray(labels)
    if labels.shape not in ((count,), (count, 1)):
        raise ShapeError(
            f"{role} has shape {labels.shape}, and there are {count} rows", "give one label a row"
        )
    return np.unique(labels.ravel(), return_inverse=True)[1]


def _positions(rows: Any, count: int) -> Array:
    try:
        positions = np.arange(count)[np.asarray(rows)]
    except IndexError as error:
        raise ShapeError(f"a fold's rows cannot be picked: {error}", _FORMS) from None
    if positions.ndim != 1 or not len(positions):
        raise ShapeError("each fold needs a list of training rows and one of held-out rows", _FORMS)
    return positions


def _by_label(labels: Array) -> list[Fold]:
    if not labels.any():
        raise ModelError("every row is in the same fold", "use two folds or more")
    return [(np.flatnonzero(labels != k), np.flatnonzero(labels == k)) for k in range(labels.max() + 1)]


def _dealt(folds: int, count: int, classes: Array | None, groups: Array | None, random: Any) -> Array:
    units = count if groups is None else groups.max() + 1
    if not 2 <= folds <= units:
        what = "rows" if groups is None else "groups"
        raise ModelError(f"cannot make {folds} folds of {units} {what}", f"use from 2 to {units} folds")
    order, labels = random.permutation(units), np.empty(units, np.intp)
    if groups is None:
        order = order if classes is None else order[np.argsort(classes[order], kind="stable")]
        labels[order] = np.arange(count) % folds
        return labels
    sizes, loads = np.bincount(groups), np.zeros(folds)
    for group in order[np.argsort(-sizes[order], kind="stable")]:  # the largest first, to the lightest fold
        labels[group] = loads.argmin()
        loads[labels[group]] += sizes[group]
    return labels[groups]
