"""Accelerated gradient steps on a smooth loss, around a prox that is only approximate."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from optdsl.analysis import Point
from optdsl.analysis.smooth import Smooth
from optdsl.arrays import Array, norm
from optdsl.operators.gram_bases import gram_spectrum

Prox = Callable[[Array, Array, float], Array]  # from a point, the gradient there and a curvature

_POWER_STEPS = 8


class Descent:
    """`curvature` bounds the loss's along the steps taken: from its spectrum, or else by backtracking."""

    def __init__(self, smooth: Smooth, clip: Callable[[Array], Array], x: Array) -> None:
        point = Point(smooth, x)
        if not math.isfinite(point.loss):  # a logarithm's domain, most likely
            point = Point(smooth, clip(np.ones(len(x))))
        self.smooth, self.x, self.previous, self.momentum = smooth, point.x, point.x, 1.0
        self.u = self.previous_u = point.u
        curvatures = smooth.curvatures(point.u, caution=1.0)
        is_plain = smooth.is_quadratic and not curvatures.coupled
        spectrum = gram_spectrum(smooth.design, curvatures.diagonal) if is_plain else None
        self.hessian = spectrum if spectrum and spectrum.exact else None
        if self.hessian:
            self.gradient_at_zero = Point(smooth, np.zeros(len(x))).gradient
            curvature = np.max(self.hessian.values)
        else:
            probe = np.random.default_rng(0).random(len(x))
            for _ in range(_POWER_STEPS):
                probe = smooth.design.adjoint(curvatures.apply(smooth.design.apply(probe / norm(probe))))
            curvature = norm(probe)
        self.curvature = float(curvature) if 0 < curvature < math.inf else 1.0

    def advance(self, prox: Prox) -> None:
        following = (1 + math.sqrt(1 + 4 * self.momentum**2)) / 2
        weight = (self.momentum - 1) / following
        ahead = self.x - self.previous
        ahead *= weight
        ahead += self.x
        if self.hessian:
            new = prox(ahead, self.hessian.apply(ahead) + self.gradient_at_zero, self.curvature)
        else:
            start = Point(self.smooth, ahead, self.u + weight * (self.u - self.previous_u))
            start = start if math.isfinite(start.loss) else Point(self.smooth, self.x, self.u)
            point = self._backtracked(start, prox)
            ahead, new, self.previous_u, self.u = start.x, point.x, self.u, point.u
        is_uphill = (new - ahead) @ (new - self.x) < 0
        self.previous, self.x, self.momentum = self.x, new, 1.0 if is_uphill else following

    def _backtracked(self, start: Point, prox: Prox) -> Point:
        for _ in range(60):
            new = Point(self.smooth, prox(start.x, start.gradient, self.curvature))
            change, length = new.u - start.u, norm(new.x - start.x) ** 2
            met = float((new.dual - start.dual) @ change) if math.isfinite(new.loss) else math.inf
            if met <= self.curvature * length * 1.001 or length <= 1e-28 * norm(new.x) ** 2:
                may_ease = not self.smooth.is_quadratic and met < 0.5 * self.curvature * length
                self.curvature *= 0.95 if may_ease else 1.0
                return new
            self.curvature = min(1.2 * met / length, 4 * self.curvature)
        return Point(self.smooth, self.x, self.u)
