"""Smooth functions that are neither convex nor concave."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.base import Elementwise
from optdsl.expressions import Curvature, Sign


class Wavy(Elementwise):
    smooth = True
    curvature = Curvature.UNKNOWN


class Sin(Wavy):
    """The sine, in radians."""

    name = "sin"

    def value(self, t: Array) -> Array:
        return np.sin(t)

    def slope(self, t: Array) -> Array:
        return np.cos(t)

    def bend(self, t: Array) -> Array:
        return -np.sin(t)


class Cos(Wavy):
    """The cosine, in radians."""

    name = "cos"

    def value(self, t: Array) -> Array:
        return np.cos(t)

    def slope(self, t: Array) -> Array:
        return -np.sin(t)

    def bend(self, t: Array) -> Array:
        return -np.cos(t)


class Atan(Wavy):
    """The inverse tangent."""

    name = "atan"
    monotone = Sign.NONNEGATIVE

    def value(self, t: Array) -> Array:
        return np.arctan(t)

    def slope(self, t: Array) -> Array:
        return 1 / (1 + t * t)

    def bend(self, t: Array) -> Array:
        return -2 * t / (1 + t * t) ** 2


class Tanh(Wavy):
    """The hyperbolic tangent."""

    name = "tanh"
    monotone = Sign.NONNEGATIVE

    def value(self, t: Array) -> Array:
        return np.tanh(t)

    def slope(self, t: Array) -> Array:
        return 1 - np.tanh(t) ** 2

    def bend(self, t: Array) -> Array:
        return -2 * np.tanh(t) * self.slope(t)
