"""Solves systems with any weights from 0 to infinity, by refining the answers of a regularised one."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array, norm
from optdsl.solvers.linear.base import System

NO_WEIGHT, RIGID = 1e-30, 1e30  # in units of stiffness
_SLACK = 1e-10
_PASSES = 8


class Refined:
    """`stiffness` is each weight's natural size. The regularisation is a small share of it."""

    def __init__(self, system: System, stiffness: Array, caution: float = 1.0) -> None:
        self.system, self.stiffness, self.caution = system, stiffness, caution
        self._roots = np.sqrt(stiffness)
        self.error = 0.0  # of the last refined solve, relative to its right side

    def factor(self, weights: Array) -> bool:
        width, stiffness = self.system.width, self.stiffness
        self.weights, self._trust = weights, None
        least = float(np.min(weights[:width] / stiffness[:width], initial=1.0))
        while self.caution < 1e7:
            # Elimination in any order is stable while the product of the two sides' least pivots is not tiny.
            slack = self.caution * _SLACK
            softness = slack * max(_SLACK / max(least, _SLACK), 1e-5)
            rows = weights[width:]
            regularised = [weights[:width] + slack * stiffness[:width], rows / (1 + softness * rows / stiffness[width:])]
            if self.system.factor(np.concatenate(regularised)):
                return True
            self.caution *= 10
        return False

    def solve(self, forces: Array, targets: Array, accuracy: float = 1e-10) -> tuple[Array, Array]:
        x, y = self.system.solve(forces, targets)
        if accuracy >= 1:
            return x, y
        misses = self._misses(forces, targets, x, y)
        error, size = self._size(*misses), self._size(forces, targets)
        for _ in range(_PASSES):
            if not error > accuracy * size:
                break
            dx, dy = self.system.solve(*misses)
            trial = x + dx, y + dy
            misses = self._misses(forces, targets, *trial)
            before, error = error, self._size(*misses)
            if error < before:
                x, y = trial
            if not error < 0.5 * before:
                error = min(error, before)
                break
        self.error = error / size if size else 0.0
        return x, y

    def _misses(self, forces: Array, targets: Array, x: Array, y: Array) -> tuple[Array, Array]:
        system, width = self.system, self.system.width
        unbalanced = forces - self.weights[:width] * x - system.stack.adjoint(y)
        if system.quadratic:
            unbalanced -= system.quadratic.apply(x)
        return unbalanced, targets - system.stack.apply(x) + y / self.weights[width:]

    def _size(self, forces: Array, targets: Array) -> float:
        """A force on a stiff unknown hardly moves it, and the target of a soft row hardly pulls."""
        width = self.system.width
        if self._trust is None:
            of_forces = self._roots[:width] / np.maximum(self.weights[:width], self.stiffness[:width])
            self._trust = of_forces, np.minimum(self.weights[width:], self.stiffness[width:]) / self._roots[width:]
        return norm(forces * self._trust[0]) + norm(targets * self._trust[1])
