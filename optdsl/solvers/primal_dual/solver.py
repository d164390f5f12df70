"""The primal-dual method, for an image with costs of its pixels and of the differences between them.

Chambolle and Pock, "A first-order primal-dual algorithm for convex problems with applications to imaging",
2011, over-relaxed as in Condat, 2013. As in their accelerated form, τ shrinks while σ grows; here the two
parts of the duality gap set the pace, which needs no strong convexity. A smooth loss of any other operator
is met by accelerated gradient steps whose prox is that method, warm started (Beck and Teboulle, "Fast
gradient-based algorithms for constrained total variation image denoising and deblurring problems", 2009).
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from optdsl.analysis import Composite, Point
from optdsl.analysis.fusion import Fused
from optdsl.analysis.picture import NotAPicture, Picture
from optdsl.arrays import Array, compact, is_scalar, norm
from optdsl.certificates import Verdict
from optdsl.certificates.picture_gap import PictureCertifier, gap_program
from optdsl.codegen import Program
from optdsl.solvers.base import OVERHEAD, SPARSE_RATE, Refusal, Request, Solver, Step
from optdsl.solvers.primal_dual.descent import Descent
from optdsl.solvers.primal_dual.sweeps import DEPTH, Iterate, program

_OVER_RELAXATION = 0.9
_SINGLE_FROM = 2**15  # pixels from which single precision is worth a second compilation
_SINGLE_EPSILON = float(np.finfo(np.float32).eps)
_PIXEL_RATE = 2e9  # pixels stepped in a second
# The edges' part of the gap over the pixels' at which the method was measured to be quickest.
_BALANCE, _BALANCE_IF_STRONG, _BALANCE_IF_INNER = 0.1, 30.0, 0.01
_MOST_PASSES = 4  # for one prox


class PrimalDual(Solver):
    name = "pdhg"
    summary = "the primal-dual method, fused into one pass over the image"
    choices = {"precision": ("mixed", "double")}
    patience = 25

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        try:
            self.picture = picture = Picture(composite)
        except NotAPicture as reason:
            raise Refusal(*reason.args) from None
        if picture.may_run_away:
            raise Refusal("nothing shows that the objective has a least value; bound the pixels")
        size, design = composite.layout.size, picture.smooth.design
        is_large = size >= _SINGLE_FROM and not picture.smooth.losses
        why = "single while its rounding is far below the gap" if is_large else "single would gain little"
        self.precision = self.choose("precision", "mixed" if is_large else "double", why)
        if picture.smooth.losses:
            self.explain("outer steps", "accelerated gradient", f"for the loss of: {design}")
            self.seconds = 100 * (2 * design.cost / SPARSE_RATE + 2e-8 * size + OVERHEAD)
        else:
            self.seconds = (500 if picture.modulus else 3000) * size / _PIXEL_RATE + 20 * OVERHEAD
        self.bytes = 8 * size * (16 if picture.smooth.losses else 7)

    @cached_property
    def fused(self) -> Fused:
        return Fused(self.picture.pixels, self.picture.edges, self.picture.to_lines)

    @cached_property
    def stepped(self) -> Fused:
        """What the sweeps minimise. A smooth rest adds a ridge about a centre, which `_descend` fills in."""
        if not self.picture.smooth.losses:
            return self.fused
        changing = np.arange(self.picture.pixels.size, dtype=float)
        return Fused(replace(self.picture.pixels, centre=changing), self.picture.edges, self.picture.to_lines)

    def programs(self) -> list[Program]:
        return [program(self.picture, self.stepped), gap_program(self.picture, self.fused)]

    def steps(self, x: Array) -> Iterator[Step]:
        picture = self.picture
        self.certifier = PictureCertifier(picture, self.fused, self.request.tol)
        self.sweeps = program(picture, self.stepped)
        x = picture.pixels.clip(x if x.any() else picture.guess())
        return self._descend(x) if picture.smooth.losses else self._iterate(x)

    def _advance(self, iterate: Iterate, fields: tuple[Array, ...], count: int, is_last: bool) -> None:
        """The last iterations before x is used are not over-relaxed, so that zeros and bounds are exact."""
        schedule = np.tile([1 / self.tau, 1 / (8 * self.tau), 1, _OVER_RELAXATION], (count, 1))
        if is_last:
            schedule[-2:, 3] = 0
        iterate.advance(self.sweeps, fields, schedule)

    def _rebalance(self, wanted: float) -> None:
        """A longer primal step closes the pixels' part of the gap, and a shorter one the edges'."""
        edges, pixels = self.certifier.parts
        if edges > 0 or pixels > 0:
            self.tau *= min(max((wanted * pixels / edges) ** 0.25, 0.5), 2) if edges > 0 else 2

    def _next_check(self, done: int, least: int) -> int:
        due = done + least * max(1, done // (7 * least))
        limit = self.request.max_iter
        return limit if limit is not None and done < limit < due else due

    def _iterate(self, x: Array) -> Iterator[Step]:
        picture, certifier = self.picture, self.certifier
        low, high = (x.min(), x.max()) if picture.modulus else picture.enclosure
        reach = (high - low or max(abs(low), 1.0)) / picture.edges.strength(high - low)
        self.tau = min(0.01 * reach, 0.1 / picture.modulus) if picture.modulus else 0.01 * reach
        dtype = np.float32 if self.precision == "mixed" and self._fits_single(high - low) else np.float64
        iterate, fields = Iterate(picture, picture.to_lines(x).astype(dtype)), self.fused.fields(dtype)
        done, best, idle, firmness = 0, math.inf, 0, 1e-3 / reach
        while True:
            check = partial(certifier.check, duals=iterate.duals, step=1 / (8 * self.tau), firmness=firmness)
            x, verdict = self._checked(x, check, high - low)
            del check  # it holds the duals, which a change of precision replaces
            yield Step(done, x, verdict)
            if done:
                self._rebalance(_BALANCE_IF_STRONG if picture.modulus else _BALANCE)
                # τ shrinks no faster than 1 / k, as in the accelerated form.
                self.tau = max(self.tau, (1 / picture.modulus if picture.modulus else reach) / done)
            best, idle = (verdict.gap, 0) if verdict.gap < 0.9 * best else (best, idle + 1)
            if iterate.x.dtype != float:
                noise = certifier.noise(_SINGLE_EPSILON * max(abs(low), abs(high)))
                if idle > 2 or sum(certifier.parts) < 3 * noise:
                    fields = certifier.fields
                    iterate.use_doubles()
            due = self._next_check(done, DEPTH)
            while done < due:
                count = min(DEPTH, due - done)
                done += count
                self._advance(iterate, fields, count, done == due)
                yield Step(done)
            x = picture.from_lines(iterate.x).astype(float)
            x = (
                np.clip(x, picture.pixels.lower, picture.pixels.upper, out=x)
                if picture.pixels.is_bounded
                else x
            )

    def _checked(self, x: Array, check: Callable[[Array], Verdict], contrast: float) -> tuple[Array, Verdict]:
        """x, or a flat image if that is better: a very strong penalty magnifies what ripples are left."""
        verdict, parts = check(x), self.certifier.parts
        pixels = x.reshape(-1, self.picture.channels)
        if np.ptp(pixels[:: 1 + len(pixels) // 500], axis=0).max() < 0.02 * contrast:
            flat = self.picture.pixels.clip(np.tile(np.median(pixels, axis=0), len(pixels)))
            if (other := check(flat)).gap < verdict.gap:
                if self.picture.modulus:  # its edges cost nothing, and τ would grow past its best
                    self.certifier.parts = 0.0, 0.0
                return flat, other
            self.certifier.parts = parts
        return x, verdict

    def _fits_single(self, contrast: float) -> bool:
        """Squares must stay in range, and bounds exact."""
        pixels = self.picture.pixels
        return all(1e-8 < size < 1e8 for size in (contrast, *self.fused.magnitudes())) and all(
            np.all(np.float32(bound).astype(float) == bound)
            for bound in map(compact, (pixels.lower, pixels.upper))
        )

    def _descend(self, x: Array) -> Iterator[Step]:
        picture, pixels, certifier = self.picture, self.picture.pixels, self.certifier
        descent = Descent(picture.smooth, pixels.clip, x)
        iterate, others = Iterate(picture, np.empty(len(x))), self.stepped.fields(np.float64)[2:]
        ridge, passes = compact(pixels.ridge), 1
        self.tau = 0.2 / descent.curvature

        def prox(start: Array, gradient: Array, curvature: float) -> Array:
            total = ridge + curvature
            centre = start - gradient / total
            if pixels.has_ridge:
                centre += ridge / total * (pixels.centre - start)
            fields = (
                np.float64(total) if is_scalar(total) else picture.to_lines(total),
                picture.to_lines(centre),
            )
            iterate.x = np.array(picture.to_lines(start))
            for left in reversed(range(passes)):
                self._advance(iterate, (*fields, *others), DEPTH, not left)
            return picture.from_lines(iterate.x)

        done, earlier = 0, deque([(0, descent.x)])
        while True:
            while len(earlier) > 1 and 3 * earlier[1][0] <= 2 * done:
                earlier.popleft()
            point = Point(picture.smooth, descent.x)
            moved = norm(point.x - earlier[0][1]) if done else math.inf
            step = 1 / (8 * self.tau)
            yield Step(
                done, point.x, certifier.check(point.x, iterate.duals, step, descent.curvature, point, moved)
            )
            if not math.isfinite(point.loss):
                return
            if done >= 1.25 * earlier[-1][0]:
                earlier.append((done, point.x))
            if done:
                self._rebalance(_BALANCE_IF_INNER)
            share = min(max(self.tau * descent.curvature, 1e-4), 1)  # of the prox that an iteration makes
            self.tau, passes = share / descent.curvature, min(math.ceil(1 / (DEPTH * share)), _MOST_PASSES)
            for done in range(done + 1, self._next_check(done, 8) + 1):  # noqa: B020
                descent.advance(prox)
                yield Step(done)
