"""Minimises the penalty plus the second-order model of −logdet, over the entries that are free to move.

The Hessian is W ⊗ W for W = X⁻¹. Coordinate descent finds which entries rest at a kink or a bound. Conjugate
gradients solve for the others, and X ⊗ X, the whole Hessian's inverse, is their preconditioner.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np

from optdsl.analysis import Face, Separable
from optdsl.analysis.conjugate_gradients import conjugate_gradients
from optdsl.analysis.determinant import BlockPoint
from optdsl.arrays import Array, norm
from optdsl.atoms.entries import entry_prox
from optdsl.codegen import Program, kernel, vector_kernel
from optdsl.solvers.prox import bindings, table_of

_ROUNDS, _RELEASES, _CG_STEPS = 20, 4, 60
_SWEEP_WORK = 2**28  # multiply-adds between two chances to stop


@vector_kernel
def dot(first: Array, second: Array) -> float:
    total = 0.0
    for k in range(len(first)):
        total += first[k] * second[k]
    return total


@vector_kernel
def add_entry(product: Array, M: Array, i: int, j: int, value: float) -> None:
    """Keep product = D @ M as D[i, j] and D[j, i] grow by `value`."""
    for k in range(len(M)):
        product[i, k] += value * M[j, k]
    if i != j:
        for k in range(len(M)):
            product[j, k] += value * M[i, k]


@kernel
def multiply(product: Array, M: Array, rows: Array, columns: Array, values: Array) -> None:
    for e in range(len(rows)):
        if values[e] != 0:
            add_entry(product, M, rows[e], columns[e], values[e])


@kernel
def sample(out: Array, product: Array, M: Array, rows: Array, columns: Array, line: Array) -> None:
    """Entries of M @ product, which is symmetric. `line` holds one column, for all the entries of a row."""
    for e in range(len(rows)):
        if e == 0 or rows[e] != rows[e - 1]:
            for k in range(len(M)):
                line[k] = product[k, rows[e]]
        out[e] = dot(M[columns[e]], line)


@kernel
def sweep(
    z: Array, product: Array, W: Array, rows: Array, columns: Array, line: Array, table: Array, pull: Array,
    factors: Array, steps: Array,
) -> None:  # fmt: skip
    for e in range(len(rows)):
        i, j = rows[e], columns[e]
        if e == 0 or i != rows[e - 1]:
            for k in range(len(W)):
                line[k] = product[k, i]
        new = entry_prox(table, e, z[e] + steps[e] * (pull[e] - factors[e] * dot(W[j], line)), steps[e])
        if new != z[e]:
            add_entry(product, W, i, j, new - z[e])
            z[e], line[i], line[j] = new, product[i, i], product[j, i]


def program_for(penalty: Separable) -> Program:
    return Program.of([multiply, sample, sweep], bindings(penalty))


class NewtonModel:
    """`z` holds the free entries of the model's minimiser so far."""

    def __init__(self, point: BlockPoint) -> None:
        block, (low, high) = point.block, point.slopes
        self.free = free = np.flatnonzero((low == high) | (point.held != point.pull))
        self.penalty = block.penalty.restricted(free)
        self.program = program_for(block.penalty)
        self.rows, self.columns, self.counts = block.rows[free], block.columns[free], block.counts[free]
        self.x, self.pull, self.factors = point.x[free], point.pull[free], block.weight * self.counts
        self.W, self.X, self.z = point.inverse, block.matrix(point.x), point.x[free]
        self._line, self._product = np.empty(block.order), np.empty_like(self.W)
        diagonal, across = self.W.diagonal(), self.W[self.rows, self.columns]
        bends = diagonal[self.rows] * diagonal[self.columns] + (self.counts - 1) * across**2
        self.steps = 1 / (self.factors * bends)
        self.error = self._error(self.pull)

    def _error(self, pull: Array) -> float:
        return norm(np.sqrt(self.steps) * self.penalty.violations(self.z, pull))

    def _is_dense(self, count: int) -> bool:
        return 8 * count > self.W.size

    def _times(self, M: Array, values: Array, index: Array) -> Array:
        """D @ M, for the symmetric D with `values` at the free entries `index`."""
        rows, columns, product = self.rows[index], self.columns[index], self._product
        product.fill(0)
        if not self._is_dense(len(rows)):
            self.program[multiply](product, M, rows, columns, values)
            return product
        product[rows, columns] = product[columns, rows] = values
        return product @ M

    def _sampled(self, M: Array, product: Array, index: Array) -> Array:
        rows, columns = self.rows[index], self.columns[index]
        if self._is_dense(len(rows)):
            return (M @ product)[rows, columns]
        out = np.empty(len(rows))
        self.program[sample](out, product, M, rows, columns, self._line)
        return out

    def _sandwich(self, M: Array, values: Array, index: Array = slice(None)) -> Array:
        return self._sampled(M, self._times(M, values, index), index)

    def _pull_at(self, z: Array) -> Array:
        return self.pull - self.factors * self._sandwich(self.W, z - self.x)

    def minimise(self, accuracy: float) -> Iterator[None]:
        """Until the error has shrunk by the factor `accuracy`. Each yield is a chance to stop."""
        table, target, error = table_of(self.penalty), accuracy * self.error, self.error
        chunk = max(_SWEEP_WORK // len(self.W), 1)
        product = self._times(self.W, self.z - self.x, slice(None))
        for _ in range(_ROUNDS):
            for first in range(0, len(self.z), chunk):
                z, rows, columns, *rest = (
                    part[first : first + chunk]
                    for part in (self.z, self.rows, self.columns, table, self.pull, self.factors, self.steps)
                )
                self.program[sweep](z, product, self.W, rows, columns, self._line, *rest)
                yield
            pull = self.pull - self.factors * self._sampled(self.W, product, slice(None))
            before, error = error, self._error(pull)
            if error <= target:
                return
            if error > 0.3 * before:
                pull = yield from self._on_face(pull, max(0.5 * target / error, 0.01))
                if (error := self._error(pull)) <= target:
                    return
                product = self._times(self.W, self.z - self.x, slice(None))

    def _on_face(self, start_pull: Array, accuracy: float) -> Array:
        """Entries that would leave the face stop at its edge, and the rest are solved for again."""
        face, start = Face(self.penalty, self.z), self.z
        z, pull, movable, first = start, start_pull, face.movable, None
        bends = face.bend(np.ones((len(z), 1)))[:, 0]

        def gain(z: Array, pull: Array) -> float:
            return float((start_pull + pull) @ (z - start) / 2 - self.penalty.change(start, z))

        for _ in range(_RELEASES):
            index, wanted = np.flatnonzero(movable), z.copy()
            residual = (pull - face.slopes - bends * (z - start))[index]
            for iterate in islice(self._solutions(index, bends[index], residual), _CG_STEPS):
                wanted[index] = z[index] + iterate.step
                if iterate.remaining <= accuracy**2:
                    break
                yield
            first = wanted if first is None else first
            z = np.clip(wanted, face.lower, face.upper)
            pull, movable = self._pull_at(z), movable & (z == wanted)
            if gain(z, pull) > 0:
                self.z = z
                return pull
        for length in 0.3 ** np.arange(1, 8):
            z = np.clip(start + length * (first - start), face.lower, face.upper)
            if gain(z, pull := self._pull_at(z)) > 0:
                self.z = z
                return pull
        return start_pull

    def _solutions(self, index: Array, bends: Array, residual: Array) -> Iterator[Array]:
        factors = self.factors[index]
        # Where a ridge outweighs the Hessian, the diagonal is the better preconditioner.
        steps = self.steps[index]
        is_stiff = bends * steps > 1

        def product(step: Array) -> Array:
            return factors * self._sandwich(self.W, step, index) + bends * step

        def precondition(pull: Array) -> Array:
            whole = self._sandwich(self.X, np.where(is_stiff, 0, pull / factors), index)
            return np.where(is_stiff, pull * steps / (1 + bends * steps), whole)

        return conjugate_gradients(product, precondition, residual)
