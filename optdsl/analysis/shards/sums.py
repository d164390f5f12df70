"""The losses of all the shards as one function of x. Each question about them is one round."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optdsl import sessions
from optdsl.analysis.margins import Evidence
from optdsl.analysis.shards.blocks import Block
from optdsl.analysis.smooth import Point
from optdsl.arrays import Array
from optdsl.sessions import Job


class Facts(NamedTuple):
    """What the centre needs to know of a block."""

    rows: int
    cost: float  # multiply-adds in a product
    is_dense: bool
    is_quadratic: bool
    is_kinked: bool
    is_curved: bool  # it has a strictly convex loss
    attains: bool  # each loss reaches its least value
    curvature: Array  # the diagonal of a cautious Hessian at zero
    linear: Array
    constant: float
    evidence: dict[str, Evidence]


class _Resident:
    """The centre's own losses, as a shard that stays here."""

    def __init__(self, block: Block) -> None:
        self.state, self.notes = block, dict[str, Any]()

    def may_keep(self, name: str, size: int) -> bool:
        return True


class Sums:
    def __init__(self, job: Job, centre: Block | None) -> None:
        self.job, self._centre = job, centre and _Resident(centre)
        self.facts: list[Facts] = self.map(_facts)
        self.is_kinked = any(facts.is_kinked for facts in self.facts)
        self.is_quadratic = all(facts.is_quadratic for facts in self.facts)

    def map(self, task: Callable[..., Any], *common: Any, each: Sequence[Any] | None = None) -> list[Any]:
        """The answers of the shards, and then the centre's."""
        with sessions.current() as session:
            answers = session.map(self.job, task, *common, each=each and each[: len(self.job.pieces)])
        if self._centre:
            answers.append(task(self._centre, *common, *(each[-1] if each else ())))
        return answers


def _facts(shard: Any) -> Facts:
    block: Block = shard.state
    design, losses = block.smooth.design, block.smooth.losses
    origin = block.smoothed(np.zeros(design.shape[1]), 1.0)
    return Facts(
        design.shape[0],
        design.cost,
        design.is_dense,
        block.smooth.is_quadratic,
        block.is_kinked,
        any(loss.atom.strictly_convex for loss in losses),
        all((loss.atom.even or loss.atom.quadratic) and not np.any(loss.tilt) for loss in losses),
        design.column_squares(origin.smooth.curvatures(origin.u, caution=1.0).rough_diagonal()),
        block.linear,
        block.constant,
        block.evidence,
    )


class Spot:
    """x with the losses' value there, and a dual point: see `Block.exact`. `anchors` has one for each block.

    `smoothed` is the envelopes' value, and `blur` the part of the gap that is owed to their width.
    """

    def __init__(
        self,
        sums: Sums,
        x: Array,
        width: float,
        anchors: Array = None,
        also: Callable[..., Any] | None = None,
    ) -> None:
        """`also(shard, point)` is summed into `extra` in the same pass over the rows."""
        self.sums, self.x, self.width = sums, x, width
        self._each = [(None,)] * len(sums.facts) if anchors is None else [(anchor,) for anchor in anchors]
        answers = sums.map(_measured, x, width, also, each=self._each)
        self.loss, self.smoothed, self.blur, self.gradient, self.extra = map(sum, zip(*answers, strict=True))

    def ask(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """function(point, *arguments) for each block's Point."""
        return self.sums.map(_asked, self.x, self.width, function, arguments, each=self._each)


def _measured(shard: Any, x: Array, width: float, also: Any, anchor: Array) -> tuple[Any, ...]:
    block: Block = shard.state
    point, smoothed = block.exact(x, width, anchor), block.smoothed(x, width)
    blur = _blur(point if anchor is None else block.exact(anchor, width)) if block.is_kinked else 0.0
    return point.loss, smoothed.loss, blur, point.gradient, also(shard, smoothed) if also else 0.0


def _blur(point: Point) -> float:
    total = 0.0
    for loss, slope in zip(point.smooth.losses, point.slopes, strict=True):
        if hasattr(loss.atom, "width"):
            t = loss.argument(point.u)
            total += loss.weighted(loss.atom.value(t) + loss.atom.conjugate(slope) - slope * t)
    return total


def _asked(shard: Any, x: Array, width: float, function: Any, arguments: Any, anchor: Array) -> Any:
    return function(shard.state.exact(x, width, anchor), *arguments)
