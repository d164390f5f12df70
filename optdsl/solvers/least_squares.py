"""Least squares and ridge, by LAPACK or LSMR.

Each method gives a Newton step from an exact gradient, so repeating it refines the answer (Björck,
"Numerical methods for least squares problems", 1996). LSMR is Fong and Saunders, 2011.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from optdsl.analysis import Composite, Point
from optdsl.analysis.hessian import Factorization, hessian
from optdsl.arrays import EPSILON, Array, norm, spread
from optdsl.certificates import GapCertifier
from optdsl.solvers.base import BLAS_RATE, OVERHEAD, SPARSE_RATE, Refusal, Request, Solver, Step

Newton = Callable[[Point], Array]

_WELL_CONDITIONED = 1e-8  # the least pivot at which refined normal equations are as accurate as QR
_LARGEST_DENSE = 2**27  # entries of a copy for QR
_LSMR_STEPS = 300


class LeastSquares(Solver):
    name = "lstsq"
    summary = "least squares by LAPACK or LSMR"
    choices = {"method": ("cholesky", "kernel", "qr", "lsmr")}
    patience = 4

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        self.require_composite()
        self.smooth, self.penalty = composite.smooth, composite.penalty
        for condition in composite.form.conditions:
            raise Refusal("is a constraint", condition.origin)
        for term in composite.form.objective.terms:
            if not term.atom.quadratic or not term.atom.degree:
                raise Refusal("is not a sum of squares", term.origin)
        self.design = design = self.smooth.design
        rows, columns = design.shape
        self.ridge = spread(self.penalty.ridge, columns)
        self.unridged = np.flatnonzero(self.ridge == 0)
        if (
            not self.penalty.is_smooth
            or np.any(spread(self.penalty.linear, columns)[self.unridged])
            or not rows
        ):
            raise Refusal("the objective is not a sum of squares of data")
        rate = 2 * BLAS_RATE if design.is_dense else SPARSE_RATE
        seconds = {"lsmr": _LSMR_STEPS * (2 * self.product_seconds() + OVERHEAD)}
        if design.explicit and columns <= rows + columns - len(self.unridged):
            seconds["cholesky"] = design.cost**2 / rows / rate + columns**3 / 3 / BLAS_RATE
        if design.explicit and rows < columns and len(self.unridged) <= 20:
            seconds["kernel"] = design.cost**2 / columns / rate + rows**3 / 3 / BLAS_RATE
        if design.explicit and design.is_dense and len(seconds) == 1:
            seconds["qr"] = 8 * rows * columns * min(rows, columns) / BLAS_RATE
        best = min(seconds, key=seconds.__getitem__)
        self.method = self.choose(
            "method", best, "the quickest for this shape; QR takes over if it loses digits"
        )
        self.seconds = min(seconds[best], 20 * self.product_seconds()) + OVERHEAD
        square = {"cholesky": columns**2, "kernel": rows**2, "qr": rows * columns}.get(self.method, 0)
        self.bytes = 8 * (3 * square + 10 * (rows + columns))

    def steps(self, x: Array) -> Iterator[Step]:
        certifier = GapCertifier(self.composite, self.request.tol)
        point = Point(self.smooth, x)
        self.curvatures = self.smooth.curvatures(point.u)
        self.roots = np.sqrt(spread(self.curvatures.diagonal, self.smooth.height))
        yield Step(0, x, certifier.glance(point))
        newton = {"cholesky": self._cholesky, "kernel": self._kernel, "qr": self._qr, "lsmr": self._lsmr}[
            self.method
        ]()
        for iteration in range(1, self.max_iter):
            for _ in range(1 if self.is_iterative else 3):
                step = newton(point)
                point = Point(self.smooth, point.x + step)
                if norm(step) <= 1e-9 * norm(point.x):
                    break
            yield Step(iteration, point.x, certifier.check(point, final=True))

    is_iterative = False

    def _gradient(self, point: Point) -> Array:
        return point.gradient + self.penalty.entry_slopes(point.x)[0]

    def _residuals(self, point: Point) -> Array:
        """The right side for the rows of the design, then for those of the ridge."""
        ridged = self.ridge > 0
        rows = np.divide(point.dual, self.roots, out=np.zeros(len(self.roots)), where=self.roots > 0)
        own = spread(self.penalty.entry_slopes(point.x)[0], len(ridged))
        return -np.concatenate([rows, own[ridged] / np.sqrt(self.ridge[ridged])])

    def _fallback(self) -> Newton:
        rows, columns = self.design.shape
        cells = (rows + columns - len(self.unridged)) * columns
        return self._qr() if cells <= (_LARGEST_DENSE if self.design.is_dense else 2**20) else self._lsmr()

    def _cholesky(self) -> Newton:
        factors = Factorization(hessian(self.design, None, self.curvatures) + np.diag(self.ridge))
        if factors.shift or factors.smallest_pivot < _WELL_CONDITIONED:
            return self._fallback()
        return lambda point: -factors.solve(self._gradient(point))

    def _kernel(self) -> Newton:
        """Woodbury's identity on the rows, with the few entries that have no ridge solved for first."""
        matrix, roots, free = self.design.matrix(), self.roots, self.unridged
        inverse = np.divide(1, self.ridge, out=np.zeros(len(self.ridge)), where=self.ridge > 0)
        factors = Factorization(roots * matrix.T.gram(inverse) * roots[:, None] + np.eye(len(roots)))
        loose = matrix.columns(free, roots).to_dense()
        solved = factors.solve(loose)
        inner = Factorization(loose.T @ solved)
        if factors.shift or factors.smallest_pivot < _WELL_CONDITIONED:
            return self._fallback()

        def newton(point: Point) -> Array:
            own = inverse * self.penalty.entry_slopes(point.x)[0]
            rows = self._residuals(point)[: len(roots)] + roots * matrix.apply(own)
            free_step = inner.solve(solved.T @ rows)
            step = inverse * matrix.adjoint(roots * factors.solve(rows - loose @ free_step)) - own
            step[free] = free_step
            return step

        return newton

    def _qr(self) -> Newton:
        """On columns of unit norm. Where they are dependent, the step is the shortest of those that fit."""
        from scipy.linalg import qr, solve_triangular

        matrix = self.design.matrix().scaled(self.roots).to_dense()
        matrix = np.vstack(
            [matrix, np.diag(np.sqrt(self.ridge))[self.ridge > 0]] if self.ridge.any() else [matrix]
        )
        norms = np.linalg.norm(matrix, axis=0)
        norms[norms == 0] = 1
        q, r, order = qr(matrix / norms, overwrite_a=True, mode="economic", pivoting=True, check_finite=False)
        rank = int(np.sum(np.abs(r.diagonal()) > 10 * EPSILON * np.sqrt(max(matrix.shape)) * abs(r[0, 0])))
        q, r = q[:, :rank], r[:rank] * norms[order]
        basis = None
        if rank < len(order):
            basis, r = qr(r.T, mode="economic", check_finite=False)

        def newton(point: Point) -> Array:
            step = np.empty(len(order))
            solved = solve_triangular(
                r, q.T @ self._residuals(point), "N" if basis is None else "T", check_finite=False
            )
            step[order] = solved if basis is None else basis @ solved
            return step

        return newton

    def _lsmr(self) -> Newton:
        from scipy.sparse.linalg import LinearOperator, lsmr

        self.is_iterative = True
        design, roots, ridged = self.design, self.roots, np.flatnonzero(self.ridge)
        ridge_roots, squares = np.sqrt(self.ridge[ridged]), design.column_squares(roots**2) + self.ridge
        # With more free unknowns than rows, scaling would change which of the many solutions is found.
        scales = design.shape[0] >= len(self.unridged)
        units = 1 / np.sqrt(np.where(squares > 0, squares, 1)) if scales else np.ones(len(squares))

        def forward(z: Array) -> Array:
            return np.concatenate([roots * design.apply(units * z), ridge_roots * (units * z)[ridged]])

        def backward(y: Array) -> Array:
            total = np.array(design.adjoint(roots * y[: len(roots)]))
            total[ridged] += ridge_roots * y[len(roots) :]
            return units * total

        system = LinearOperator((len(roots) + len(ridged), len(units)), forward, backward, dtype=float)
        accuracy, steps = min(self.request.tol, 1e-6) / 1e4, _LSMR_STEPS / 2

        def newton(point: Point) -> Array:
            nonlocal steps
            steps = min(
                2 * steps, 100 * _LSMR_STEPS
            )  # a restart loses the Krylov space, so each run is longer
            return units * lsmr(system, self._residuals(point), 0, accuracy, accuracy, 0, int(steps))[0]

        return newton
