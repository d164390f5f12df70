"""What every linear map offers, and the maps that combine others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from optdsl.arrays import Array

if TYPE_CHECKING:
    from optdsl.operators.matrix import Matrix

_PROBES = 16


class Operator(ABC):
    """A linear map between flat vectors, which keeps its kind instead of becoming a matrix.

    Neither product changes its argument, but either may return it.
    """

    shape: tuple[int, int]
    explicit = True  # whether `columns` is cheap; false where each column costs a product

    @property
    def definiteness(self) -> int:
        """1 or −1 if the map is by its make symmetric and semidefinite of that sign; or else 0."""
        return 0

    @abstractmethod
    def apply(self, x: Array) -> Array: ...

    @abstractmethod
    def adjoint(self, y: Array) -> Array: ...

    def images(self, vectors: Array) -> Array:
        """The image of each row of `vectors`, in one pass over the data where that can be."""
        return np.array([self.apply(x) for x in vectors])

    def adjoints(self, vectors: Array) -> Array:
        """The adjoint of each row of `vectors`, in one pass over the data where that can be."""
        return np.array([self.adjoint(y) for y in vectors])

    @abstractmethod
    def columns(self, index: Array) -> Matrix:
        """The columns at the distinct positions `index`; sparse wherever the map is."""

    @property
    @abstractmethod
    def cost(self) -> float:
        """Multiply-adds in one product."""

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    def key(self) -> Hashable:
        """Equal keys mean the same map."""
        return id(self)

    def rows(self, index: Array | slice) -> Operator:
        """The map to some rows. A slice of stored data is a view."""
        from optdsl.operators.combinations import compose
        from optdsl.operators.selection import Selection

        return compose(Selection(self.shape[0], np.arange(self.shape[0])[index]), self)

    @property
    def is_dense(self) -> bool:
        return self.cost > 0.25 * self.shape[0] * self.shape[1]

    def write_columns(self, index: Array, out: Array) -> None:
        """The columns at the ascending positions `index`, into a dense array that is stored by columns."""
        out[:] = self.columns(index).to_dense()

    def matrix(self) -> Matrix:
        return self.columns(np.arange(self.shape[1]))

    def column_squares(self, weights: Array = 1.0) -> Array:
        """The diagonal of AᵀWA. This default estimates it from random sign vectors."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, self.shape[0]))
        root = np.sqrt(weights)
        return sum(self.adjoint(root * probe) ** 2 for probe in signs) / _PROBES

    @cached_property
    def column_norms(self) -> Array:
        return np.sqrt(self.column_squares())

    def then(self, outer: Operator) -> Operator | None:
        """`outer` after this map as one map of a simpler kind, if there is one."""
        return None

    def is_identity(self) -> bool:
        return False


class Combination(Operator):
    """A map made of `parts`."""

    def __init__(self, parts: Sequence[Operator], shape: tuple[int, int]) -> None:
        self.parts, self.shape = tuple(parts), shape
        self.explicit = all(part.explicit for part in parts)

    @cached_property
    def cost(self) -> float:
        return sum(part.cost for part in self.parts)

    @property
    def key(self) -> Hashable:
        return (type(self), self.shape, *(part.key for part in self.parts))
