"""Reads a model of one image as: costs of pixels + costs of the edges between neighbours + a smooth rest."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from optdsl.analysis.composite import Composite
from optdsl.analysis.normal_form import Origin, Term
from optdsl.analysis.separable import EntryCost, Separable
from optdsl.analysis.smooth import Smooth
from optdsl.arrays import Array, compact, equals, is_scalar, spread, take, times
from optdsl.atoms import Elementwise
from optdsl.atoms.euclidean import Euclidean
from optdsl.atoms.groups import Lines
from optdsl.operators import Selection
from optdsl.operators.grid import Differences

_SEARCH_STEPS = 60


class NotAPicture(Exception):
    """Its arguments are the reason, and the part of the model that is in the way, if one is."""


@dataclass(eq=False)
class Edges:
    """The cost of each pixel's differences d down and across, with weights that follow the flat image.

    With an atom it is down * atom(scale * d₀) + across * atom(scale * d₁). With none it is down * ‖d‖,
    where the norm spans the channels if they are `coupled`.
    """

    down: Array
    across: Array
    atom: Elementwise | None = None
    scale: float = 1.0
    coupled: bool = False

    def cost_of(self, difference: float) -> float:
        """Of a typical pixel whose two differences both have that size."""
        each = difference if self.atom is None else float(self.atom.value(self.scale * difference))
        return each * float(np.mean(self.down) + np.mean(self.across))

    def strength(self, contrast: float) -> float:
        """The typical slope of an edge's cost, in an image whose pixels span `contrast`."""
        difference = 0.1 * contrast or 1.0
        return self.cost_of(difference) / (2 * difference) or 1.0


class Picture:
    """Σ pixels(x) + Σ edges(∇x) + smooth(x) + constant, for x shaped (height, width, channels)."""

    def __init__(self, composite: Composite) -> None:
        (variable, *others), form = composite.layout.readers, composite.form
        if others or variable.ndim not in (2, 3) or variable.symmetric or not variable.size:
            raise NotAPicture("the unknown is not one image", None)
        self.composite, self.constant = composite, composite.constant
        self.height, self.width = variable.shape[:2]
        self.channels = composite.layout.size // (self.height * self.width)
        self.pixels, rest = composite.penalty, list(composite.smooth.terms)
        for condition, *_ in composite.budgets.shares if composite.budgets else ():
            raise NotAPicture("is a constraint on more than single pixels", condition.origin)
        for term in form.objective.terms:
            if not term.is_convex:
                raise NotAPicture("is not convex", term.origin)
        edge_terms = list(composite.loose) or [term for term in rest if self._differences(term)]
        if not edge_terms:
            raise NotAPicture("no term is a cost of neighbouring pixels' differences", None)
        self.edges = self._read_edges(edge_terms)
        if self.pixels.group_costs or len(self.pixels.entry_costs) > 1:
            raise NotAPicture("the pixels have group norms, or nonsmooth costs of several kinds", None)
        rest = [term for term in rest if all(term is not edge for edge in edge_terms)]
        self.smooth = Smooth(composite.layout, [term for term in rest if not self._give_to_pixels(term)])
        self.pixels = replace(self.pixels, linear=sum(map(self.smooth.absorb, form.objective.linear), 0.0))

    def _differences(self, term: Term) -> Differences | None:
        (block,) = term.argument.blocks.values()
        fits = isinstance(block, Differences) and block.grid[:2] == (self.height, self.width)
        return block if fits and block.axes[0] < 2 and equals(term.argument.offset, 0) else None  # type: ignore

    def _read_edges(self, terms: list) -> Edges:
        total = None
        for term in terms:
            edges = self._edges_of(term) if isinstance(term, Term) else None
            if edges is None:
                raise NotAPicture(
                    "is no cost of pixels or of their differences that can be fused", term.origin
                )
            if not np.isfinite(np.sum(edges.down) + np.sum(edges.across)):
                raise NotAPicture("has an infinite weight", term.origin)
            total = edges if total is None else _together(total, edges, term.origin)
        assert total is not None
        return total

    def _edges_of(self, term: Term) -> Edges | None:
        block, atom, scale, groups = self._differences(term), term.atom, term.argument.scale, term.groups
        if block is None:
            return None
        if isinstance(atom, Euclidean):
            if not (block.padded and isinstance(groups, Lines) and groups.shape == block.result):
                return None
            coupled = groups.axes == (0, *range(3, len(groups.shape))) and self.channels > 1
            if not (coupled or groups.axes == (0,)) or not is_scalar(scale):
                return None
            weights = times(term.weights, abs(scale))
            weights = np.repeat(weights, self.channels) if coupled and not is_scalar(weights) else weights
            return Edges(weights, weights, coupled=coupled)
        if not (isinstance(atom, Elementwise) and atom.even and atom.offers("prox")):
            return None
        weights = term.weights
        if atom.degree is not None:
            weights, scale = times(weights, np.abs(scale) ** atom.degree), 1.0
        if not all(map(is_scalar, (scale, *atom.settings().values()))) or atom.value(0.0) or not scale:
            return None
        sides: list[Array] = [0.0, 0.0]
        for position, axis in enumerate(block.axes):
            sides[axis] = weights if is_scalar(weights) else _padded(weights, block, position)
        return Edges(sides[0], sides[1], atom, abs(float(scale)))

    def _give_to_pixels(self, term: Term) -> bool:
        """A smooth loss of single pixels needs no gradient steps if it has a prox."""
        (block,), atom, offset = term.argument.blocks.values(), term.atom, term.argument.offset
        if self.pixels.entry_costs or not (isinstance(atom, Elementwise) and atom.offers("prox")):
            return False
        if not isinstance(block, Selection) or block.index is not None:
            return False
        scale, weights = times(term.argument.scale, block.scale), term.weights
        if not np.all(scale):
            idle = np.where(scale == 0, times(weights, atom.value(offset)), 0)
            self.constant += float(np.sum(np.broadcast_to(idle, self.pixels.size)))
            weights, scale = weights * (scale != 0), np.where(scale == 0, 1.0, scale)
        shift = np.where(weights > 0, -offset / scale, 0.0) if np.any(offset) else 0.0
        self.pixels = replace(self.pixels, entry_costs=(EntryCost(atom, weights, scale, shift),))
        return True

    def to_lines(self, flat: Array) -> Array:
        """Kernels hold each row of the image as one line a channel."""
        if self.channels == 1:
            return flat
        return flat.reshape(self.height, self.width, self.channels).swapaxes(1, 2).reshape(-1)

    def from_lines(self, lines: Array) -> Array:
        if self.channels == 1:
            return lines
        return lines.reshape(self.height, self.channels, self.width).swapaxes(1, 2).reshape(-1)

    @cached_property
    def modulus(self) -> float:
        """Of the pixels' strong convexity."""
        return float(np.min(compact(self.pixels.ridge)))

    @property
    def may_run_away(self) -> bool:
        """Unless the pixels are held in, or each term is least somewhere."""
        pixels, losses = self.pixels, self.smooth.losses
        if self.modulus or (np.all(np.isfinite(pixels.lower)) and np.all(np.isfinite(pixels.upper))):
            return False
        if not losses:
            return not all(map(math.isfinite, self.enclosure))
        atoms = [part.atom for part in (*pixels.entry_costs, *losses)]  # type: ignore[attr-defined]
        if all(atom.even for atom in atoms) and not any(
            map(np.any, (pixels.linear, *(t.tilt for t in losses)))
        ):
            return False
        return not np.all(np.isfinite(pixels.lower)) or bool(
            np.min(pixels.linear) < -1e-12 * np.max(pixels.linear)
        )

    def guess(self) -> Array:
        """The data where a pixel has a cost about it, and their mean elsewhere."""
        pixels = self.pixels
        if self.modulus:
            return spread(pixels.centre, pixels.size)
        marks = [(pixels.centre, pixels.ridge), *((cost.shift, cost.weights) for cost in pixels.entry_costs)]
        for mark, weights in marks:
            if np.any(mark) and np.any(weights):
                return spread(np.where(weights > 0, mark, np.mean(take(mark, weights > 0)))[()], pixels.size)
        middle = sum(self.enclosure) / 2
        return np.full(pixels.size, middle if math.isfinite(middle) else 0.0)

    @cached_property
    def enclosure(self) -> tuple[float, float]:
        """An interval that holds every pixel of some solution; infinite where none is known.

        Clipping an image to an interval enlarges no difference, and if each pixel's own cost
        is least somewhere in that interval, it raises none of those. A smooth rest voids the argument.
        """
        if self.smooth.losses:
            return -math.inf, math.inf
        pixels = self.pixels
        marks = [(pixels.centre, pixels.ridge), *((cost.shift, cost.weights) for cost in pixels.entry_costs)]
        marks += [(bound, np.isfinite(bound)) for bound in (pixels.lower, pixels.upper)]
        used = [take(mark, weights > 0) for mark, weights in marks if np.any(weights)] or [0.0]
        least, most = min(map(np.min, used)), max(map(np.max, used))
        return _outward(pixels, float(least), -1), _outward(pixels, float(most), 1)


def _outward(pixels: Separable, start: float, side: int) -> float:
    """A level at or beyond `start`, on that side, past which no pixel's cost falls."""

    def holds(distance: float) -> bool:
        level = np.float64(start + side * distance)
        with np.errstate(all="ignore"):
            slopes = pixels.entry_slopes(level)[side > 0]
        for cost in pixels.entry_costs:  # outside its domain, a cost falls towards it
            t, (low, high) = cost.argument(level), cost.atom.domain
            if np.any(inward := (cost.weights > 0) * cost.scale * (1.0 * (t <= low) - (t >= high))):
                slopes = np.where(inward == 0, slopes, -inward)
        return not np.any(side * slopes < 0)

    if holds(0.0):
        return start
    distance = abs(start) or 1.0
    factor = 0.25 if holds(distance) else 4.0
    for _ in range(_SEARCH_STEPS // 2):
        if holds(factor * distance) == (factor > 1):
            return start + side * max(distance, factor * distance)
        distance *= factor
    return start + side * distance if factor < 1 else side * math.inf


def _padded(weights: Array, block: Differences, position: int) -> Array:
    part, whole = weights.reshape(block.result)[position], np.zeros(block.grid)
    whole[tuple(map(slice, part.shape))] = part
    return whole.reshape(-1)


def _together(first: Edges, second: Edges, origin: Origin) -> Edges:
    kinds = [
        (type(edges.atom), edges.atom and edges.atom.settings(), edges.scale, edges.coupled)
        for edges in (first, second)
    ]
    if kinds[0] != kinds[1]:
        raise NotAPicture("is a second kind of cost of the differences", origin)
    return replace(first, down=first.down + second.down, across=first.across + second.across)
