"""What the sharded solvers share: the centre's prox, a metric, the certificate, and the cost of a round."""

from __future__ import annotations

from typing import Any

import numpy as np

from optdsl import sessions
from optdsl.analysis import Composite
from optdsl.analysis.shards import Split, Spot
from optdsl.analysis.wholes import read_wholes
from optdsl.arrays import Array
from optdsl.certificates import Verdict
from optdsl.certificates.sharded_gap import ShardedCertifier
from optdsl.certificates.support import Support
from optdsl.codegen import Program
from optdsl.sessions.store import size_of
from optdsl.solvers.base import BLAS_RATE, OVERHEAD, SPARSE_RATE, STREAM_RATE, Refusal, Request, Solver
from optdsl.solvers.budget_prox import Prox

_READ_RATE = 5e8  # bytes a second, from files


class ShardedSolver(Solver):
    width = 1.0  # of the envelopes of kinked losses

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        if not isinstance(composite, Split):
            raise Refusal("it is for sharded rows; ask for it by name to have data in memory split")
        self.split, self.sums, self.penalty = composite, composite.sums, composite.penalty
        self.wholes, rest = read_wholes(composite.centre)
        self.require_composite(rest)
        for term in composite.unfit:
            raise Refusal("is not finite everywhere", term.origin)
        self.prox, self.certifier = (
            Prox(composite.centre, self.wholes),
            ShardedCertifier(composite, request.tol),
        )
        self.size = composite.layout.size
        with sessions.current() as session:
            self.session = session

    def programs(self) -> list[Program]:
        return [self.prox.program]

    def estimate(self, rounds: int, passes: float, vectors: float = 2, grams: float = 0) -> None:
        """Set `seconds`, for that many passes and Gram matrices in all, and vectors a shard in a round."""
        session, facts, pieces = self.session, self.sums.facts, self.sums.job.pieces
        work = sum(
            OVERHEAD * passes
            + (passes * (f.cost + 20 * f.rows)) / (STREAM_RATE if f.is_dense else SPARSE_RATE)
            + grams * f.cost**2 / max(f.rows, 1) / (BLAS_RATE if f.is_dense else SPARSE_RATE / 4)
            for f in facts
        )
        moved = 8 * vectors * self.size * len(pieces)
        waiting = session.latency + moved / session.bandwidth
        if session.streams(self.sums.job):
            self.seconds = work + rounds * (waiting + sum(map(size_of, pieces)) / _READ_RATE)
            place = "streamed one at a time, since they do not fit in memory"
        else:
            self.seconds = work / min(session.slots, len(pieces)) + rounds * waiting
            place = f"on {session.slots} {'threads of the cluster' if session.is_remote else 'local threads'}"
        self.explain("shards", len(pieces), place)
        self.explain("rounds", rounds, f"an estimate; each moves about {moved:,.0f} bytes")

    def metric(self) -> Array:
        """The diagonal of the losses' Hessian, evened wherever the prox needs one step for many entries."""
        diagonal = sum(facts.curvature for facts in self.sums.facts) + np.zeros(self.size)
        usable = np.isfinite(diagonal) & (diagonal > 0)
        diagonal = np.where(usable, diagonal, diagonal[usable].mean() if usable.any() else 1.0)
        return self.prox.evened(diagonal)

    def feasible(self, x: Array, metric: Array) -> Array:
        x = self.penalty.clip(x)
        if self.split.budgets or any(whole.rates is not None for whole in self.wholes):
            x = self.prox(x, 1e-9 / metric)
            self.prox.forget()
        return x

    def value(self, spot: Spot) -> float:
        """The smoothed objective, without its constant."""
        return float(spot.smoothed + self.centre_value(spot.x))

    def centre_value(self, x: Array) -> float:
        return self.penalty.value(x) + sum(whole.value(x) for whole in self.wholes)

    def check(self, spot: Any, final: bool = False) -> Verdict:
        """Of a point that came from the last call of the prox, or from the start."""
        prices = None if self.prox.prices is None else self.prox.prices.copy()
        support = Support.of_wholes(self.wholes, spot.x, self.prox.push.copy()) if self.wholes else None
        return self.certifier.check(spot, prices, final, support)

    def allowed_blur(self, spot: Spot) -> float:
        own = spot.loss + self.centre_value(spot.x)
        return 0.3 * self.request.tol * min(abs(own), abs(own + self.split.constant))

    def memory(self) -> dict[str, Array]:
        return {"width": np.array(self.width)}

    def recall(self, memory: dict[str, Array]) -> None:
        self.width = float(memory.get("width", self.width))
