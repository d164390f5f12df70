"""A working set whose Hessian, and its factor on the entries in play, are kept along the path."""

from __future__ import annotations

from functools import reduce

import numpy as np

from optdsl import threads
from optdsl.analysis import Composite, Curvatures, Point, Separable
from optdsl.analysis.hessian import Factorization, hessian
from optdsl.arrays import Array, spread, take
from optdsl.solvers.base import BLAS_RATE, CACHED_RATE, OVERHEAD, SPARSE_RATE
from optdsl.solvers.cd.columns import Columns
from optdsl.solvers.path import pivoting
from optdsl.solvers.path.pivoting import KINK, LEFT, LOWER, RIGHT, UPPER
from optdsl.solvers.path.working import WorkingSet

_LARGEST = 3500  # entries
_ALWAYS_PAYS = 700
_THREAD_SHARE = 2e7  # multiply-adds


class Pivoted(WorkingSet):
    """Exact for a quadratic loss. For another, an old Hessian serves until it costs more than a new one."""

    only_grows = True

    @staticmethod
    def takes(composite: Composite) -> bool:
        penalty = composite.penalty
        return (
            not penalty.group_costs
            and all(cost.atom.degree == 1 for cost in penalty.entry_costs)
            and not any(loss.is_coupled for loss in composite.smooth.losses)
        )

    def __init__(self, composite: Composite, columns: Columns, start: Point) -> None:
        super().__init__(composite, columns)
        self._bends = self.smooth.curvatures(start.u).diagonal
        self._ridge = np.empty(0)  # the part of the Hessian's diagonal that came from the penalty
        self._hessian = np.empty((0, 0))
        self._factor = (self._hessian, self.index, self.index, np.zeros(2, np.intp))
        self._anchor = start  # where a quadratic loss's gradient is known
        self._known = np.empty((2, 2, 0))  # x and that gradient on the working set, at the last two solutions
        self._wasted, self._scale = 0.0, 1.0
        self._last: tuple[Array, Array, Array] | None = None

    def hold(self, wanted: Array, penalty: Separable) -> bool:
        new, old = np.flatnonzero(wanted & ~self.held), len(self.index)
        if not len(new):
            return True
        index, columns = np.concatenate([self.index, new]), self.columns
        if len(index) > _LARGEST:
            return False
        columns.select(index)
        if not columns.has_factor and len(index) < columns.width:
            # Columns too many to copy are read where they lie, which pays only if it is done once.
            return columns.width <= _LARGEST and self.hold(np.ones_like(wanted), penalty)
        if len(index) > _ALWAYS_PAYS and len(index) ** 2 > 4 * columns.stored:
            return False
        self._make_room(len(index))
        self.index, self.held, self._last = index, self.held | wanted, None
        self._ridge = np.concatenate([self._ridge, spread(take(penalty.ridge, new), len(new))])
        self._fill(old)
        if self.smooth.is_quadratic:
            moves, added = self._known[:, 0] - self._anchor.x[index[:old]], np.empty((2, 2, len(new)))
            added[:, 0] = self._anchor.x[new]
            added[:, 1] = self._anchor.gradient[new] + moves @ self._hessian[old : len(index), :old].T
            self._known = np.concatenate([self._known, added], axis=2)
        return True

    def _make_room(self, size: int) -> None:
        if size <= (old := len(self._hessian)):
            return
        room = (
            min(max(2 * size, min(2 * self.columns.height, 2000)), max(self.columns.width, size), _LARGEST)
            // 16
            * 16
            + 24
        )
        r, order, place, counts = self._factor
        used, count = len(self.index), counts[0]
        larger, wider = np.empty((room, room)), np.empty((room, room))
        larger[:used, :used], wider[:count, :count] = self._hessian[:used, :used], r[:count, :count]
        order, place = (np.concatenate([part, np.full(room - old, -1)]) for part in (order, place))
        self._hessian, self._factor, self._work = (
            larger,
            (wider, order, place, counts),
            pivoting.workspace(room),
        )

    def _fill(self, first: int) -> None:
        """The Hessian's rows and columns from `first` on."""
        columns, size, kept = self.columns, len(self.index), self._hessian
        if 2 * first < size or not columns.has_factor:
            work = 0 if columns.is_sparse else columns.stored * size
            parts = threads.shares(columns.height, work, _THREAD_SHARE)
            rows = reduce(np.add, threads.in_parallel(self._hessian_on, parts))[first:]
        else:
            added = columns.source.matrix().columns(columns.slots[first:], self._bends)
            if added.is_sparse:
                rows = added.T.times(columns.source.matrix()).to_dense()[:, columns.slots]
            else:
                rows = columns.source.adjoints(added.to_dense().T)[:, columns.slots]
        kept[first:size, :size], kept[:first, first:size] = rows, rows[:, :first].T
        diagonal = np.arange(first, size)
        kept[diagonal, diagonal] += self._ridge[first:]

    def _hessian_on(self, first: int, last: int) -> Array:
        """Of some of the rows."""
        columns, rows = self.columns, slice(first, last)
        source = columns.source if last - first == columns.height else columns.source.rows(rows)
        return hessian(source, columns.slots, Curvatures(take(self._bends, rows), []))

    def _refresh(self, ridge: Array, point: Point | None) -> None:
        """Take the present ridge, and the loss's curvature at `point` if there is one."""
        size = len(self.index)
        diagonal, ridge = np.arange(size), spread(ridge, size)
        if point is None:
            self._hessian[diagonal, diagonal] += ridge - self._ridge
        self._ridge, self._wasted, self._scale = ridge, 0.0, 1.0
        if point is not None:
            self._bends = self.smooth.curvatures(point.u, 1e-3).diagonal
            self._fill(0)
        r, order, place, counts = self._factor
        active = order[: counts[0]][order[: counts[0]] >= 0]
        counts[:], order[: len(active)], place[active] = (len(active), 0), active, np.arange(len(active))
        if len(active):
            fresh = Factorization(self._hessian[np.ix_(active, active)])
            np.divide(fresh.factor.T, fresh.units, out=r[: len(active), : len(active)])

    def _step_seconds(self) -> float:
        passes = 2 * self.columns.stored / (SPARSE_RATE if self.columns.is_sparse else CACHED_RATE / 2)
        return passes + 4 * len(self.index) ** 2 / CACHED_RATE + 2 * OVERHEAD

    def _refresh_seconds(self) -> float:
        size = len(self.index)
        forming = (
            0 if self.smooth.is_quadratic else self.columns.stored * (size / 2 / BLAS_RATE + 8 / CACHED_RATE)
        )
        return forming + size**3 / 6 / BLAS_RATE + 5e-9 * size**2 + OVERHEAD

    def solve(self, penalty: Separable, x: Array, tol: float) -> Point:
        self._last = None
        if not self.smooth.is_quadratic or not len(self.index):
            return super().solve(penalty, x, tol)
        local = penalty.restricted(self.index)
        if np.any(local.ridge != self._ridge):
            if self._refresh_seconds() > 5 * self._step_seconds():
                return super().solve(penalty, x, tol)
            self._refresh(local.ridge, None)
        older, last = self._known
        z, slopes = last + self.stretch * (last - older)
        new, bent = self._minimise(local, z, slopes, x[self.index], 1.0)
        self._known = np.array([last, (new, slopes + bent - self._ridge * (new - z))])
        return self.point_at(x, new)

    def propose(self, local: Separable, point: Point, slopes: Array, progress: float, needed: float) -> Array:
        z, is_quadratic = point.x[self.index], self.smooth.is_quadratic
        gradient = slopes + local.ridge * z
        if self._last is not None:
            # The old Hessian is scaled to the curvature that the last step met.
            step, modelled = z - self._last[0], self._last[2]
            self._scale = min(max(step @ (gradient - self._last[1]) / (modelled or np.inf), 0.3), 3.0)
            self._wasted += self._step_seconds() * min(np.sqrt(progress), 1.0) * 2
        if self._wasted > self._refresh_seconds():
            self._refresh(local.ridge, None if is_quadratic else point)
        new, bent = self._minimise(local, z, slopes, z, self._scale)
        self._last = z, gradient, (new - z) @ bent
        return new

    def _minimise(self, local: Separable, z: Array, slopes: Array, guess: Array, scale: float) -> Array:
        """The minimiser under `scale` times the kept Hessian, and that Hessian times the step."""
        costs = np.zeros((5, len(z)))
        costs[LOWER], costs[UPPER] = local.lower, local.upper
        for cost in local.entry_costs:
            left, right = cost.in_units_of_x(*cost.atom.slope_range)
            costs[LEFT] += left / scale
            costs[RIGHT] += right / scale
            costs[KINK] += cost.shift * (cost.weights > 0)
        opening = (slopes + local.linear + local.ridge * (z - local.centre)) / scale
        new, gradient = z.copy(), opening.copy()
        self.iterations += pivoting.minimise(
            self._hessian, self._factor, costs, guess, new, gradient, self._work
        )
        return new, gradient - opening
