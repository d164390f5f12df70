"""One shard's losses. Each is smooth, or has kinks that its Moreau envelope rounds off.

An envelope's slope is a point of the conjugate's domain, so x and a width name a whole dual point, and no
multiplier of a row is ever stored.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from optdsl.analysis.affine import Layout
from optdsl.analysis.margins import Evidence, label_evidence
from optdsl.analysis.normal_form import NormalForm, Term, Total
from optdsl.analysis.smooth import Loss, Point, Smooth
from optdsl.arrays import Array
from optdsl.atoms import Coupled, Elementwise
from optdsl.expressions import Call, Expression, Literal, Model, Variable
from optdsl.expressions.shipping import Local, Unsplittable


class PlainForm(NormalForm):
    """The centre and the shards must agree on x, so it holds the variables' own entries."""

    def _bases(self) -> dict[Variable, Call]:
        return {}


def fits_a_block(term: Term) -> bool:
    atom = term.atom
    if not term.is_convex or not isinstance(atom, Elementwise | Coupled):
        return False
    if isinstance(atom, Elementwise) and np.isfinite(atom.domain).any():
        return False
    return bool(atom.smooth or atom.offers("prox") and atom.offers("conjugate"))


class Envelope:
    """A kinked atom, smoothed over `width`. With `pinned`, only its slopes are, and they are taken there."""

    quadratic = strictly_convex = False

    def __init__(self, atom: Elementwise, width: float, pinned: Array = None) -> None:
        self.atom, self.width, self.pinned = atom, width, pinned
        self.slope_range, self.conjugate = atom.slope_range, atom.conjugate

    def offers(self, method: str) -> bool:
        return method in ("conjugate", "envelope")

    def _near(self, t: Array) -> tuple[Array, Array]:
        t = t if self.pinned is None else self.pinned
        return t, self.atom.prox(t, self.width)

    def value(self, t: Array) -> Array:
        if self.pinned is not None:
            return self.atom.value(t)
        near = self.atom.prox(t, self.width)
        return self.atom.value(near) + (t - near) ** 2 / (2 * self.width)

    def slope(self, t: Array) -> Array:
        t, near = self._near(t)
        return np.clip((t - near) / self.width, *self.atom.subgradients(near))

    def bend(self, t: Array) -> Array:
        _, near = self._near(t)
        (left, right), own = self.atom.subgradients(near), self.atom.bend(near)
        return np.where(left < right, 1 / self.width, own / (1 + self.width * own))

    def envelope(self, t: Array) -> Array:
        return 1 / np.maximum(np.abs(t), self.width)


class Block:
    """Σ losses + linear @ x + constant. Widths are relative to the size of each loss's own offsets."""

    def __init__(self, layout: Layout, total: Total) -> None:
        self.smooth, self.constant = Smooth(layout, total.terms), total.constant
        self.linear = sum(self.smooth.absorb(part) for part in total.linear)
        self.evidence: dict[str, Evidence] = label_evidence(total)
        self.is_kinked = not all(loss.atom.smooth for loss in self.smooth.losses)
        self._units = [np.sqrt(np.mean(np.square(loss.offset))) or 1.0 for loss in self.smooth.losses]
        self._recent: deque[tuple[float, Point]] = deque(maxlen=3)
        self.kept: dict[str, Any] = {}  # by solvers, for as long as the rows are

    def _enveloped(self, width: float, pinned: Array = None) -> Smooth:
        def own(loss: Loss, unit: float) -> Loss:
            t = None if pinned is None else loss.argument(pinned)
            return loss if loss.atom.smooth else replace(loss, atom=Envelope(loss.atom, width * unit, t))

        smooth = copy(self.smooth)
        smooth.losses = list(map(own, smooth.losses, self._units))
        return smooth

    def smoothed(self, x: Array, width: float, u: Array = None) -> Point:
        """The last few points are remembered, since rounds return to them."""
        for known_width, known in self._recent:
            if np.array_equal(known.x, x):
                if known_width == width or not self.is_kinked:
                    return known
                u = known.u
        self._recent.append((width, Point(self._enveloped(width), x, u)))
        return self._recent[-1][1]

    def exact(self, x: Array, width: float, anchor: Array = None) -> Point:
        """The true losses at x, with the kinked ones' slopes from their envelopes at `anchor`, or at x."""
        point = self.smoothed(x, width)
        if not self.is_kinked:
            return point
        pinned = point.u if anchor is None else self.smoothed(anchor, width).u
        return Point(self._enveloped(width, pinned), x, point.u)


def build_block(
    localize: Callable[[list[Any]], Local],
    variables: Sequence[Variable],
    parts: Sequence[tuple[Array, Expression]],
    rows: list[Any],
) -> Block:
    """`parts` holds the weights and the origin of each formula."""
    roots, values = localize(rows)
    form = PlainForm(Model(Literal(0), names={variable.name: variable for variable in variables}), values)
    total = Total()
    for root, (weights, origin) in zip(roots, parts, strict=True):
        form.expand(total, root, weights, origin)
    unfit: list[Any] = [*total.formulas, *(term for term in total.terms if not fits_a_block(term))]
    for part in unfit:
        cause = f"{part.origin.words()} is not a convex loss, finite everywhere, of an affine function"
        raise Unsplittable(cause, span=part.origin.span)
    return Block(form.layout, total)
