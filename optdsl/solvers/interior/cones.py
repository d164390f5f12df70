"""Second-order cones under the scaling of Nesterov and Todd (1997), all of a family at once.

The scaling matrix has two special eigenvectors and is a multiple of the identity elsewhere. So a cone adds
two rows, and one unknown that takes their direction out of its other rows, and no dense block.
"""

from __future__ import annotations

import numpy as np

from optdsl.analysis.split import ConeRows, Split
from optdsl.arrays import Array
from optdsl.solvers.interior.parts import Part, Rows

_HALF = 0.5**0.5


class Cones(Part):
    """Vectors list the heads and then the tails. s is the primal point and z the dual."""

    def __init__(self, split: Split, cones: ConeRows) -> None:
        self.groups, self.owner, self.count = cones.groups, cones.groups.owner, len(cones.groups)
        self.index = np.r_[cones.heads, cones.tails]
        self.offset, self.units = split.offset[self.index], split.units.entries[cones.heads]
        self.cost = split.units.cost
        self.pairs = self.unknowns = self.count
        self.family = np.r_[np.arange(self.count), self.owner]
        self.mirror = np.r_[np.ones(self.count), -np.ones(len(self.owner))]

    def _dot(self, a: Array, b: Array) -> Array:
        return np.bincount(self.family, a * b, self.count)

    def _tail_dot(self, a: Array, b: Array) -> Array:
        return np.bincount(self.owner, a * b, self.count)

    def _determinant(self, a: Array) -> Array:
        heads, sizes = a[: self.count], np.sqrt(self._tail_dot(a[self.count :], a[self.count :]))
        return (heads - sizes) * (heads + sizes)

    def violation(self, u: Array) -> float:
        t = u[self.index] + self.offset
        return float(
            np.max(
                (np.sqrt(self._tail_dot(t[self.count :], t[self.count :])) - t[: self.count]) / self.units,
                initial=0,
            )
        )

    def start(self, u: Array, distance: float, product: float) -> None:
        self.s = s = u[self.index] + self.offset
        sizes = np.sqrt(self._tail_dot(s[self.count :], s[self.count :]))
        s[: self.count] = np.maximum(s[: self.count], sizes + distance * self.units)
        self.z = product * self.mirror * s / self._determinant(s)[self.family]
        self.ds = self.dz = np.zeros_like(s)

    def linearise(self, u: Array, weights: Array, y: Array) -> float:
        count, family = self.count, self.family
        self.residual = u[self.index] + self.offset - self.s
        y[self.index] -= self.z
        self.primal_size, self.dual_size = (
            np.sqrt(self._determinant(self.s)),
            np.sqrt(self._determinant(self.z)),
        )
        s, z = self.s / self.primal_size[family], self.z / self.dual_size[family]
        w = (s + self.mirror * z) / np.sqrt(2 + 2 * self._dot(s, z))[family]
        length = np.sqrt(self._tail_dot(w[count:], w[count:]))
        self.axis = np.where(
            length[self.owner] > 0, w[count:] / length[self.owner], self.groups.sizes[self.owner] ** -0.5
        )
        self.scale, self.stretch = np.sqrt(self.primal_size / self.dual_size), np.sqrt(1 + length**2) + length
        self.point = self._scaled(self.z, 1)
        return float(self.s @ self.z)

    def _components(self, a: Array) -> tuple[Array, Array, Array]:
        """Along the two special eigenvectors, and the rest of the tail."""
        heads, tails = a[: self.count], a[self.count :]
        along = self._tail_dot(self.axis, tails)
        return _HALF * (heads + along), _HALF * (heads - along), tails - along[self.owner] * self.axis

    def _assembled(self, up: Array, down: Array, rest: Array) -> Array:
        along = _HALF * (up - down) - self._tail_dot(self.axis, rest)
        return np.concatenate([_HALF * (up + down), rest + along[self.owner] * self.axis])

    def _scaled(self, a: Array, power: int) -> Array:
        (up, down, rest), stretch = self._components(a), self.stretch**power
        return self._assembled(up * stretch, down / stretch, rest) * (self.scale**power)[self.family]

    def rows(self, first_unknown: int) -> Rows:
        count, tails = self.count, np.arange(len(self.owner))
        halves = _HALF * np.concatenate([np.ones(count), self.axis])
        values = np.concatenate([halves, halves * self.mirror, np.ones(len(tails)), -self.axis])
        rows = np.concatenate([self.family, count + self.family, 2 * count + tails, 2 * count + tails])
        columns = np.concatenate([self.index, self.index, self.index[count:], first_unknown + self.owner])
        plain = self.scale**-2
        weights = np.concatenate([plain / self.stretch**2, plain * self.stretch**2, plain[self.owner]])
        stiffness = self.cost / self.units**2
        natural = np.concatenate([stiffness, stiffness, stiffness[self.owner]])
        return Rows(values, rows, columns, weights, natural, np.minimum(plain, stiffness))

    def targets(self, target: float, second: float, pushes: Array) -> Array:
        count, point = self.count, self.point
        wanted = np.zeros_like(point)
        if second:
            a, b = self._scaled(self.ds, -1), self._scaled(self.dz, 1)
            tails = a[self.owner] * b[count:] + b[self.owner] * a[count:]
            wanted = -second * np.concatenate([self._dot(a, b), tails])
        wanted[:count] += target
        heads = self._dot(self.mirror * point, wanted) / (self.primal_size * self.dual_size)
        quotient = np.concatenate(
            [heads, (wanted[count:] - heads[self.owner] * point[count:]) / point[self.owner]]
        )
        return np.concatenate(self._components(self._scaled(quotient, 1) - self.s - self.residual))

    def complete_step(self, du: Array, values: Array, multipliers: Array) -> tuple[float, ...]:
        cuts = [self.count, 2 * self.count]
        self.ds = self._assembled(*np.split(values, cuts)) + self.residual
        self.dz = -self._assembled(*np.split(multipliers, cuts))
        rates = self._rate(self.s, self.ds, self.primal_size), self._rate(self.z, self.dz, self.dual_size)
        return *rates, float(self.ds @ self.z), float(self.s @ self.dz), float(self.ds @ self.dz)

    def _rate(self, a: Array, step: Array, size: Array) -> float:
        """The inverse of the longest step within the cones."""
        count, a, step = self.count, a / size[self.family], step / size[self.family]
        heads = self._dot(self.mirror * a, step)
        tails = step[count:] - ((heads + step[:count]) / (a[:count] + 1))[self.owner] * a[count:]
        return float(np.max(np.sqrt(self._tail_dot(tails, tails)) - heads, initial=0))

    def advance(self, primal: float, dual: float) -> None:
        self.s, self.z = self.s + primal * self.ds, self.z + dual * self.dz

    def minorant(self) -> float:
        return -float(self.z @ (self.s + self.residual))

    def mark_exact(self, exact: Array, z: Array) -> None:
        """A cone whose dual stays well inside is at its apex."""
        heads = self.s[: self.count]
        is_shrinking = self.ds[: self.count] < -0.5 * heads
        at_apex = is_shrinking & (self.dual_size > 1e-3 * self.z[: self.count])
        tails = self.index[self.count :][at_apex[self.owner]]
        exact[tails], z[tails] = True, -self.offset[self.count :][at_apex[self.owner]]
