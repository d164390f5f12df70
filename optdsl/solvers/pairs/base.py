"""What the models that are solved by pairs share: the matrix, and the rounds between checks."""

from __future__ import annotations

from collections.abc import Generator
from itertools import count
from typing import Any

import numpy as np

from optdsl.analysis.smooth import Loss
from optdsl.arrays import Array
from optdsl.codegen import Program
from optdsl.operators import Matrix, Operator
from optdsl.operators.radial import RadialKernel
from optdsl.solvers.base import BLAS_RATE, OVERHEAD, STREAM_RATE, Refusal, Solver, Step
from optdsl.solvers.pairs import kernels
from optdsl.solvers.pairs.descent import ROUND_WORK, Coordinates, Descent
from optdsl.solvers.pairs.lines import CachedLines, Lines, StoredLines

_CACHE_MEGABYTES = 1024


def matrix_of(loss: Loss) -> Operator:
    """The matrix of a quadratic form, if its rows can be read quickly."""
    matrix: Any = loss.atom.matrix if loss.is_coupled and loss.atom.quadratic else None
    is_stored = isinstance(matrix, Matrix) and not (matrix.is_sparse or matrix.rank)
    is_kernel = isinstance(matrix, RadialKernel) and matrix.definiteness > 0
    if not (is_kernel or (is_stored and matrix.entries.dtype.char in "fd")):
        raise Refusal("is not a quadratic form of a dense or kernel matrix", loss.origin)
    return matrix


class ByPairs(Solver):
    name = "cd"
    choices = {"shrinking": (True, False), "cache_mb": float}
    patience = 30

    def take_matrix(self, matrix: Operator) -> None:
        self.matrix, self.rounds, self.shrinks = matrix, 0, False
        size, self.crawled = matrix.shape[0], 0.0
        self.seconds = 15 * matrix.cost / STREAM_RATE + 15 * OVERHEAD
        if isinstance(matrix, RadialKernel):
            self.shrinks = self.choose("shrinking", True, "columns are cut to the rows that may still move")
            megabytes = self.choose("cache_mb", _CACHE_MEGABYTES, "the most that kernel columns may take")
            self.cached = int(min(megabytes * 2**17, size**2))
            self.seconds /= 4  # most columns are never computed

    def programs(self) -> list[Program]:
        return [kernels.PROGRAM]

    def lines(self) -> Lines:
        if not isinstance(self.matrix, RadialKernel):
            return StoredLines(self.matrix.matrix().entries)
        return CachedLines(self.matrix, np.empty(self.cached))

    def product(self, lines: Lines, t: Array) -> Generator[Step, None, Array]:
        """Q @ t afresh."""
        product, used = np.zeros(len(t)), np.flatnonzero(t)
        for _ in lines.add(used, t[used], product):
            yield Step(self.rounds)
        return product

    def descend(self, descent: Descent, objective: float) -> Generator[Step, None, Lines]:
        """Run until the gap looks small enough, or a check is due. Returns the lines of all rows."""
        whole, wanted, due = descent, 0.0, max(self.rounds, min(len(descent.right) // 300, 16))
        index, constant = np.arange(len(whole.right)), self.composite.constant
        for done in count(1):
            for _ in descent.round(wanted):
                yield Step(self.rounds)
            self.rounds, objective = self.rounds + 1, objective - descent.fall
            self.crawled += descent.is_crawling * 3 * ROUND_WORK / STREAM_RATE
            whole.coordinates.z[index] = descent.coordinates.z
            if step := self.glance(whole.coordinates, objective):
                due = max(due, len(whole.right) // 100)  # a stop loses nothing, and a check is dear
            target = 0.9 * self.request.tol * min(abs(objective), abs(objective - constant))
            is_due = done >= due or self.rounds == self.request.max_iter
            if not descent.fall or is_due or not (gap := descent.gap()) > target:
                break
            wanted = target / gap
            yield step or Step(self.rounds)
            if done % 4 == 0 and self.shrinks and (fewer := descent.shrunk()):
                index, descent = index[fewer[0]], fewer[1]
        return whole.lines if descent is whole else self.lines()

    @property
    def gives_up(self) -> bool:
        """On a badly conditioned matrix pairs crawl, and a solver that factorises it is quicker."""
        may_hand_over = self.request.solver == "auto" and self.matrix.explicit
        return may_hand_over and self.crawled > 10 * self.matrix.shape[0] ** 3 / BLAS_RATE

    def glance(self, coordinates: Coordinates, objective: float) -> Step | None:
        """The iterate with its objective, where that is known without a check."""
        return None
