"""Columns for X @ W with a dense X: the tasks, W's columns, share one copy of each feature."""

from __future__ import annotations

from copy import copy
from typing import Any

import numpy as np

from optdsl import operators
from optdsl.analysis import Composite
from optdsl.arrays import Array, spread, take
from optdsl.operators import Operator
from optdsl.operators.combinations import SideBySide
from optdsl.operators.features import features_of
from optdsl.solvers.cd.columns import Columns, GatheredDense


class TaskColumns(Columns):
    """Entry j is feature j // tasks in task j % tasks."""

    def __init__(self, design: Operator, features: Operator) -> None:
        super().__init__(design)
        self.tasks = design.shape[1] // features.shape[1]
        self._features = GatheredDense(features, may_read_in_place=False)

    def select(self, index: Array) -> None:
        features, self._places = np.unique(index // self.tasks, return_inverse=True)
        self._features.select(features)
        self.index, self.slots = index, self._features.slots[self._places] * self.tasks + index % self.tasks
        self.source = operators.along(self._features.source, 1, self.tasks)

    @property
    def stored(self) -> float:
        return float(self._features.height * len(self.index))

    def storage(self, count: int, scale: Array, dtype: Any) -> tuple[Array, ...]:
        """For the kernels, whose state holds one task after another."""
        height = self._features.height
        data = self._features.factor(len(self._features.index), 1.0, dtype).entries.ravel(order="F")
        roots = spread(scale, self.height).reshape(height, self.tasks).T.astype(dtype, order="C").ravel()
        starts, offsets = (
            height * part[:count].astype(np.uint64) for part in (self._places, self.index % self.tasks)
        )
        return data, roots, starts, np.ones(count), offsets, np.uint64(height)


def shared_features(design: Operator) -> Operator | None:
    """The dense X, with a column of ones for an intercept a task, if the design is X @ W."""
    found = features_of(design)
    if found is None or not found.matrix.is_dense:
        return None
    return found.matrix if np.array_equal(found.places.ravel(), np.arange(design.shape[1])) else None


class Centring:
    """The same model in X - means and c + means @ W, where c is a free intercept a task.

    Minimising that many intercepts out of each step would cost more than the step.
    """

    def __init__(self, composite: Composite, features: SideBySide, which: int) -> None:
        self.composite, self.intercept = copy(composite), int(features.edges[which])
        self.tasks = composite.layout.size // features.shape[1]
        level = features.parts[which].apply(np.ones(1))[:, None]
        self.means = features.adjoint(level[:, 0]) / np.sum(level**2)
        self.means[self.intercept] = 0.0
        parts = [
            part.matrix().plus_low_rank(-level, self.means[a:b, None])
            for part, a, b in zip(features.parts, features.edges, features.edges[1:], strict=False)
        ]
        self.composite.smooth = copy(composite.smooth)
        self.composite.smooth.design = SideBySide([operators.along(part, 1, self.tasks) for part in parts])

    @staticmethod
    def of(composite: Composite) -> Centring | None:
        design, penalty = composite.smooth.design, composite.penalty
        features = shared_features(design)
        if not isinstance(features, SideBySide) or (which := _intercept(features)) is None:
            return None
        tasks = design.shape[1] // features.shape[1]
        own = slice(features.edges[which] * tasks, features.edges[which + 1] * tasks)
        is_free = penalty.is_free[own].all() and not np.any(take(penalty.linear, own))
        return (
            Centring(composite, features, which)
            if is_free and penalty.is_convex and not composite.loose
            else None
        )

    def shifted(self, x: Array, sign: int) -> Array:
        """Into the centred unknowns for +1, and back for -1."""
        matrix = x.reshape(-1, self.tasks).copy()
        matrix[self.intercept] += sign * (self.means @ matrix)
        return matrix.ravel()


def _intercept(features: SideBySide) -> int | None:
    """Which part is one column of equal entries."""
    lines = ((k, part.apply(np.ones(1))) for k, part in enumerate(features.parts) if part.shape[1] == 1)
    return next((k for k, line in lines if line[0] and np.all(line == line[0])), None)
