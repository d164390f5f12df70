"""What a curved part of the model gives to each Newton step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from optdsl.arrays import Array

_NONE = np.empty(0)


class Rows(NamedTuple):
    """Further rows of the Newton system, as triples over the entries and then the part's own unknowns."""

    values: Array = _NONE
    rows: Array = np.empty(0, dtype=np.intp)
    columns: Array = np.empty(0, dtype=np.intp)
    weights: Array = _NONE
    stiffness: Array = _NONE  # the weights' natural sizes
    own_stiffness: Array = _NONE  # and the unknowns'


class Part(ABC):
    pairs = 0  # of complementary quantities
    unknowns = 0

    def violation(self, u: Array) -> float:
        """In the model's units."""
        return 0.0

    @abstractmethod
    def start(self, u: Array, distance: float, product: float) -> None:
        """At least `distance` units inside, with complementary products near `product`."""

    @abstractmethod
    def linearise(self, u: Array, weights: Array, y: Array) -> float:
        """Add curvatures and multipliers to the entries'; returns the part's share of the gap."""

    @abstractmethod
    def rows(self, first_unknown: int) -> Rows: ...

    def hessian(self) -> Array:
        """A dense one in x, where no rows can stand for it."""
        return None

    @abstractmethod
    def targets(self, target: float, second: float, pushes: Array) -> Array:
        """The rows' targets, for products of `target` less `second` times the last step's own."""

    @abstractmethod
    def complete_step(self, du: Array, values: Array, multipliers: Array) -> tuple[float, ...]:
        """As for `Hinges`, from the changes of the entries, of the part's rows and of their multipliers."""

    def surprise(self, length: float) -> tuple[float, float]:
        """The cost of curvature that a step of this length would meet, and how much of it was foreseen."""
        return 0.0, 0.0

    @abstractmethod
    def advance(self, primal: float, dual: float) -> None: ...

    @abstractmethod
    def minorant(self) -> float:
        """The value of the part's affine bound at the entries that were linearised."""

    def mark_exact(self, exact: Array, z: Array) -> None:
        """Mark the entries whose final values are known, and put those in z."""
        return
