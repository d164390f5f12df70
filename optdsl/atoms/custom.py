"""The base of a user's own loss or penalty. It derives and checks what the built-in atoms spell out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms import base
from optdsl.codegen.tracing import traced
from optdsl.errors import ModelError
from optdsl.expressions import Call, Curvature, Function, Values

_COMPILED = {"value": ("t",), "slope": ("t",), "bend": ("t",), "prox": ("t", "step")}
_PROBES = np.outer([-1, 1], np.geomspace(1.234e-3, 87.6, 24)).ravel()
_FAR = 1e100


class Elementwise(base.Elementwise):
    """A function of each entry, written with NumPy's elementwise functions; see docs/extending.md.

    Give it a `name`, `value(t)` and `slope(t)`. One with a kink at zero also has `prox(t, step)`.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "smooth" not in vars(cls) and "prox" in vars(cls):
            cls.smooth = False

    smooth = True

    @classmethod
    def bound(cls, call: Call, values: Values) -> Function:
        """An instance of a class of its own for each formula, so that no cache can outlive a change."""
        atom: Any = super().bound(call, values)
        names = tuple(field.name for field in fields(cls))
        with np.errstate(all="ignore"):
            _check(cls(**{name: np.ravel(getattr(atom, name))[0] for name in names}))
        texts = {}
        for method in filter(lambda method: _defines(cls, method), _COMPILED):
            try:
                texts[method] = traced(getattr(cls, method), cls, names, _COMPILED[method])
            except (TypeError, AttributeError, ValueError) as error:
                if not cls.smooth and method in ("value", "prox"):
                    hint = "use arithmetic, NumPy's elementwise functions, np.where and the settings"
                    raise ModelError(
                        f"the {method} of {cls.name} cannot be compiled: {error}", hint
                    ) from None
                texts[method] = ""
        return _with_kernels(cls, tuple(texts.items()))(**atom.settings())  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        if self.curvature is Curvature.CONVEX and type(self).slope_range == base.Elementwise.slope_range:
            with np.errstate(all="ignore"):
                ends = [
                    (self.slope(np.float64(t)), self.slope(np.float64(t**3)), t * np.inf)
                    for t in (-_FAR, _FAR)
                ]
            self.slope_range = tuple(np.where(near == far, near, endless)[()] for near, far, endless in ends)

    def offers(self, method: str) -> bool:
        if method in ("conjugate", "inverse_slope"):
            return self.curvature is Curvature.CONVEX
        return _defines(type(self), method)

    def subgradients(self, t: Array) -> tuple[Array, Array]:
        aside = 0.0 if self.smooth else np.where(t == 0, 1e-300, 0.0)
        return self.slope(t - aside), self.slope(t + aside)

    def bend(self, t: Array) -> Array:
        step = 1e-6 * np.abs(t) + (1e-9 if self.smooth else 0.0)
        return (self.slope(t + step) - self.slope(t - step)) / np.maximum(2 * step, 1e-300)

    def inverse_slope(self, s: Array) -> Array:
        """The one nearest to zero, by bisection on the bits of its size."""
        s = np.asarray(s, dtype=float)
        left, right = self.subgradients(np.zeros_like(s))
        side = 1.0 * (s > right) - (s < left)
        low, high = np.zeros(side.shape, np.int64), np.full(side.shape, _FAR).view(np.int64)
        for _ in range(63 if side.any() else 0):
            middle = np.asarray(low + (high - low) // 2)
            is_short = side * self.slope(side * middle.view(float)) < side * s
            low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
        return side * high.view(float)

    def conjugate(self, s: Array) -> Array:
        t = self.inverse_slope(s)
        return s * t - self.value(t)


def _defines(kind: type, method: str) -> bool:
    return getattr(kind, method) not in (getattr(Elementwise, method), getattr(base.Elementwise, method))


@cache
def _with_kernels(kind: type[Elementwise], texts: tuple[tuple[str, str], ...]) -> type[Elementwise]:
    def carrying(method: Callable[..., Any], text: str) -> Callable[..., Any]:
        def formula(self: Any, *arguments: Any) -> Any:
            return method(self, *arguments)

        formula.kernel_text = text  # type: ignore[attr-defined]
        return formula

    methods = {name: carrying(getattr(kind, name), text) for name, text in texts}
    return type(kind.__name__, (kind,), {"smooth": kind.smooth, **methods})


def _check(atom: Elementwise) -> None:
    """A slope or a prox that does not belong to the value would have the wrong point certified."""
    for method in ("value", "slope", *["prox"] * (not atom.smooth)):
        if not _defines(type(atom), method):
            raise ModelError(f"{atom.name} has no {method}", "define value, slope and, for a kink, prox")
    t = np.sort(_PROBES[(atom.domain[0] < _PROBES) & (atom.domain[1] > _PROBES)])
    try:
        step, slopes = 1e-6 * np.abs(t), atom.slope(t) + 0 * t
        above, below = atom.value(t + step), atom.value(t - step)
        nearest = None if atom.smooth else atom.prox(t, 0.7)
    except (TypeError, ValueError) as error:
        hint = "write it with NumPy's functions, and np.where in place of if"
        raise ModelError(f"{atom.name} does not take an array: {error}", hint) from None
    measured = (above - below) / (2 * step)
    wrong = np.abs(measured - slopes) > 1e-4 * np.abs(slopes) + 1e-14 * (np.abs(above) + 1) / step
    if wrong.any():
        at = wrong.argmax()
        cause = f"the slope of {atom.name} at {t[at]:.4g} is {slopes[at]:.6g}, not {measured[at]:.6g}"
        raise ModelError(cause, "correct value or slope")
    if atom.curvature is Curvature.CONVEX and np.any(np.diff(slopes) < -1e-9 * np.abs(slopes[1:])):
        raise ModelError(f"{atom.name} is not convex", "say so with curvature = od.Curvature.UNKNOWN")
    if nearest is None:
        left, right = atom.slope(np.array([-1e-300, 1e-300])) + np.zeros(2)
        if atom.domain[0] < 0 < atom.domain[1] and right - left > 1e-3 * np.abs(slopes).max():
            raise ModelError(f"{atom.name} has a kink at zero", "define its prox(t, step) too")
    elif atom.curvature is Curvature.CONVEX:
        pull, nudge = (t - nearest) / 0.7, 1e-9 * np.abs(t)
        low, high = atom.slope(nearest - nudge), atom.slope(nearest + nudge)
        if (wrong := np.abs(pull - np.clip(pull, low, high)) > 1e-6 * np.abs(t)).any():
            cause = f"the prox of {atom.name} at {t[wrong][0]:.4g} is not the minimiser that its slope gives"
            raise ModelError(cause, "prox(t, step) minimises value(z) + (z - t)^2 / (2*step)")
