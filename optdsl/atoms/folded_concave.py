"""Penalties that start as l1 and level off: MCP (Zhang, 2010) and SCAD (Fan and Li, 2001)."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.base import Elementwise
from optdsl.atoms.linear import Sum
from optdsl.errors import ModelError
from optdsl.expressions import Curvature, Expression, builder


class FoldedConcave(Elementwise):
    """Its slope at zero is `lam`. With a long step its prox has two local minima, and takes the lower."""

    curvature = Curvature.UNKNOWN
    nonnegative = even = True
    slope_range = (0.0, 0.0)  # far out it is flat
    lam: Array

    def _check(self, name: str, least: float) -> None:
        if np.any(self.lam < 0) or not np.all(np.isfinite(self.lam)):
            raise ModelError(
                f"the lam of {self.spelled} must be finite and not negative", "0 leaves an entry free"
            )
        if np.any(getattr(self, name) <= least) or not np.all(np.isfinite(getattr(self, name))):
            raise ModelError(f"the {name} of {self.spelled} must be finite and above {least}")

    def subgradients(self, t: Array) -> tuple[Array, Array]:
        slope, kink = self.slope(t), self.lam * (t == 0)
        return slope - kink, slope + kink

    def stiffened(self, factor: float) -> Self:
        return replace(self, lam=factor * self.lam)


class Mcp(FoldedConcave):
    name, spelled = "mcp(entries)", "mcp"
    gamma: Array = 3.0

    def __post_init__(self) -> None:
        self._check("gamma", 0)
        self.concavity = (self.lam > 0) / self.gamma

    def value(self, t: Array) -> Array:
        size = np.minimum(np.abs(t), self.gamma * self.lam)
        return size * (self.lam - size / (2 * self.gamma))

    def slope(self, t: Array) -> Array:
        return np.sign(t) * np.maximum(self.lam - np.abs(t) / self.gamma, 0)

    def bend(self, t: Array) -> Array:
        return (np.abs(t) < self.gamma * self.lam) / -self.gamma

    def prox(self, t: Array, step: Array) -> Array:
        size = np.abs(t)
        shrunk = np.minimum(
            np.maximum(size - step * self.lam, 0.0) / np.maximum(1 - step / self.gamma, 1e-100), size
        )
        kept = size * (size > self.lam * np.sqrt(step * self.gamma))
        return np.sign(t) * ((step < self.gamma) * shrunk + (step >= self.gamma) * kept)


class Scad(FoldedConcave):
    name, spelled = "scad(entries)", "scad"
    a: Array = 3.7

    def __post_init__(self) -> None:
        self._check("a", 1)
        self.concavity = (self.lam > 0) / (self.a - 1)

    def value(self, t: Array) -> Array:
        size = np.minimum(np.abs(t), self.a * self.lam)
        return self.lam * size - np.maximum(size - self.lam, 0.0) ** 2 / (2 * (self.a - 1))

    def slope(self, t: Array) -> Array:
        return np.sign(t) * np.clip((self.a * self.lam - np.abs(t)) / (self.a - 1), 0, self.lam)

    def bend(self, t: Array) -> Array:
        return ((self.lam < np.abs(t)) & (np.abs(t) < self.a * self.lam)) / (1 - self.a)

    def prox(self, t: Array, step: Array) -> Array:
        size = np.abs(t)
        soft = np.maximum(size - step * self.lam, 0.0)
        middle = ((self.a - 1) * size - step * self.a * self.lam) / np.maximum(self.a - 1 - step, 1e-100)
        shrunk = np.minimum(np.maximum(soft, middle), size)
        near, far = np.minimum(soft, self.lam), np.maximum(size, self.a * self.lam)
        goes_far = (far - size) ** 2 + step * (self.a + 1) * self.lam**2 < (
            near - size
        ) ** 2 + 2 * step * self.lam * near
        kept = goes_far * far + (1 - goes_far) * near
        return np.sign(t) * ((step < self.a - 1) * shrunk + (step >= self.a - 1) * kept)


@builder("mcp")
def mcp(x: Any, lam: Any, gamma: Any = 3) -> Expression:
    """The sum of lam|x| − x²/(2 gamma) up to |x| = gamma·lam, and of a constant beyond. Not convex."""
    return Sum.call(Mcp.call(x, lam, gamma))


@builder("scad")
def scad(x: Any, lam: Any, a: Any = 3.7) -> Expression:
    """The sum of lam|x| up to |x| = lam, a parabola up to a·lam, and a constant beyond. Not convex."""
    return Sum.call(Scad.call(x, lam, a))
