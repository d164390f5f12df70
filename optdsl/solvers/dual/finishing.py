"""Proximal steps on all multipliers at once. Each rounds the kinks, and Newton's method solves that."""

from __future__ import annotations

from collections.abc import Generator, Iterator

import numpy as np

from optdsl.analysis import Curvatures
from optdsl.analysis.conjugate_gradients import solve_definite
from optdsl.analysis.hessian import Factorization, hessian
from optdsl.analysis.row_dual import BEND, CENTRE, HIGH, KINK, LOW
from optdsl.arrays import Array, norm, spread
from optdsl.operators import Operator
from optdsl.solvers.base import BLAS_RATE, OVERHEAD, SPARSE_RATE, STREAM_RATE
from optdsl.solvers.dual import kernels
from optdsl.solvers.dual.kernels import ALPHA, NORM
from optdsl.solvers.dual.sweeps import Sweeper

_LARGEST_ORDER = 6000  # of a matrix to factorise
_MOST_STEPS = 25  # for one rounding of the kinks


def newton_seconds(design: Operator, moving: int) -> float:
    """About the time of a whole finish, if `moving` rows sit at or near their kinks."""
    height, width = design.shape
    order, per_row = min(moving, width), design.cost / max(height, 1)
    if order > _LARGEST_ORDER:
        return np.inf
    if design.is_dense:
        passes, gram = design.cost / STREAM_RATE, moving * width * order / BLAS_RATE
    else:
        passes, gram = (
            design.cost / SPARSE_RATE,
            3 * moving * per_row**2 * max(order / width, 0.3) / SPARSE_RATE,
        )
    return 30 * (passes + gram + order**3 / 3 / BLAS_RATE + 5e-9 * (order**2 + height) + 3 * OVERHEAD)


class Newton:
    """Goes on from a sweeper's state. A row's kink is rounded over softness * NORM for a unit of alpha."""

    def __init__(self, sweeper: Sweeper, u: Array) -> None:
        self.design, self.table, self.x, self.u = sweeper.design, sweeper.table, sweeper.x, u
        self.penalty, self.free, self.inverse = sweeper.dual.penalty, sweeper.dual.free, sweeper.inverse
        norms = self.table[:, NORM]
        np.maximum(norms, 1e-3 * norms.mean() or 1.0, out=norms)
        held = self.table[:, ALPHA] != 0
        reach = np.abs(self.table[held, ALPHA]) @ norms[held]
        self.softness = (
            min(0.3 * np.abs(u - self.table[:, CENTRE])[held].sum() / reach, 0.1) if reach else 0.1
        )
        self.softness = max(self.softness, 1e-9)
        self.margin = np.inf

    def advance(self) -> Iterator[None]:
        """One proximal step, on the rows that are near enough to their kinks."""
        room = np.empty(len(self.u))
        kernels.slacks(self.table, self.u, room)
        near = np.flatnonzero(room <= self.margin)
        design, table, u, pull = self.design, self.table, self.u, 0.0
        if shrinks := 0 < 3 * len(near) < len(u):
            design, table, u = design.rows(near), table[near], u[near]
            pull = self.design.adjoint(np.where(room <= self.margin, 0.0, self.table[:, ALPHA]))
        steps = yield from self._minimise(design, table, u, pull + self.penalty.linear)
        if shrinks:
            self.table[near] = table
        before, self.u = self.u, self.design.apply(self.x)
        self.margin = max(3 * norm(self.u - before) / len(before) ** 0.5, self.margin / 10 if shrinks else 0)
        self.softness = max(self.softness / (6 if steps <= 3 else 3 if steps <= 8 else 1.5), 1e-13)

    def _minimise(self, design: Operator, table: Array, u: Array, pull: Array) -> Generator[None, None, int]:
        inverse, centre = self.inverse.copy(), np.array(spread(self.penalty.centre, len(self.x)))
        inverse[self.free] /= max(self.softness, 1e-4)
        centre[self.free] = self.x[self.free]
        stiffness, alpha = self.softness * table[:, NORM], self._responses(table, u)
        for steps in range(1, _MOST_STEPS + 1):  # noqa: B007
            gradient = (self.x - centre) / inverse + pull + design.adjoint(alpha)
            inside = (alpha > table[:, LOW]) & (alpha < table[:, HIGH])
            bent = np.flatnonzero(inside & ((alpha != 0) | (table[:, KINK] == 0)))
            move = -_solve(design.rows(bent), stiffness[bent] + table[bent, BEND], inverse, gradient)
            if not (decrease := -float(gradient @ move)) > 0:
                break
            shift = design.apply(move)
            length, alpha = self._search(table, u, shift, alpha, decrease, float(move**2 @ (1 / inverse)))
            self.x, u = self.x + length * move, u + length * shift
            enough = 0.3 * float(stiffness @ (alpha - table[:, ALPHA]) ** 2)
            if decrease <= enough or norm(length * shift) <= 1e-15 * norm(u):
                break
            yield None
        table[:, ALPHA] = alpha
        return steps

    def _responses(self, table: Array, u: Array) -> Array:
        alpha = np.empty(len(u))
        kernels.responses(table, u, self.softness, alpha)
        return alpha

    def _search(
        self, table: Array, u: Array, shift: Array, alpha: Array, decrease: float, bend: float
    ) -> tuple[float, Array]:
        """The best step up to 1, and the multipliers there. Only rows that change are read."""
        from scipy.optimize import brentq

        new = self._responses(table, u + shift)
        changed = np.flatnonzero(new != alpha)
        table, u, shift, old = table.take(changed, axis=0), u[changed], shift[changed], alpha[changed]

        def slope(length: float) -> float:
            return (
                length * bend - decrease + float(shift @ (self._responses(table, u + length * shift) - old))
            )

        if not slope(1.0) > 1e-6 * decrease or not slope(0.0) < 0:
            return 1.0, new
        length = brentq(slope, 0, 1, xtol=1e-300, rtol=1e-3, disp=False)
        new[changed] = self._responses(table, u + length * shift)
        return length, new


def _solve(rows: Operator, give: Array, inverse: Array, right: Array) -> Array:
    """With diag(1/inverse) + rowsᵀ diag(1/give) rows, through the smaller of its two sides."""
    height, width = rows.shape
    if not height:
        return inverse * right
    if min(height, width) > 1.5 * _LARGEST_ORDER:
        return solve_definite(lambda z: z / inverse + rows.adjoint(rows.apply(z) / give), right, 1e-3, 200)
    if width <= height:
        matrix = hessian(rows, None, Curvatures(1 / give, []))
        matrix.flat[:: width + 1] += 1 / inverse
        return Factorization(matrix).solve(right)
    matrix = rows.matrix().T.gram(inverse)
    matrix.flat[:: height + 1] += give
    return inverse * (right - rows.adjoint(Factorization(matrix).solve(rows.apply(inverse * right))))
