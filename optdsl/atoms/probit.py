"""The log of the normal distribution function, for probit and censored (Tobit) models."""

from __future__ import annotations

import math

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms.base import Elementwise
from optdsl.expressions import Curvature, Sign


class LogNormCdf(Elementwise):
    """log Φ(x), where Φ is the standard normal distribution function."""

    name = "log_normcdf"
    smooth = strictly_convex = True
    curvature, monotone = Curvature.CONCAVE, Sign.NONNEGATIVE
    slope_range = (-math.inf, 0.0)

    def sign(self, *signs: Sign) -> Sign:
        return Sign.NONPOSITIVE

    def value(self, t: Array) -> Array:
        from scipy.special import log_ndtr

        return log_ndtr(t)

    def slope(self, t: Array) -> Array:
        from scipy.special import erfcx

        return math.sqrt(2 / math.pi) / erfcx(-t / math.sqrt(2))

    def bend(self, t: Array) -> Array:
        slope = self.slope(t)
        return -slope * _excess(t, slope)

    def conjugate(self, s: Array) -> Array:
        """It has no closed form. The slope's logarithm is concave, so Newton's method inverts it safely."""
        wanted = np.maximum(-s, 1e-280)
        t = np.sqrt(np.maximum(-np.log(2 * math.pi) - 2 * np.log(wanted), 0)) - wanted + 0.5 / (1 + wanted)
        for _ in range(4):
            slope = self.slope(t)
            t = t + np.log(slope / wanted) / _excess(t, slope)
        return s * t + self.value(t)


def _excess(t: Array, slope: Array) -> Array:
    """t + slope, which cancels far to the left."""
    return np.where(t < -1e4, -1 / np.minimum(t, -1), t + slope)
