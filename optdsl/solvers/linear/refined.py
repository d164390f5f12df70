"""Solves systems with any weights from 0 to infinity, by refining the answers of a regularised one.

The refinement is the generalised conjugate residual method (Eisenstat, Elman and Schultz, 1983). It removes
the few directions that the regularisation distorts in as many steps, where plain refinement would crawl.
"""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array, norm
from optdsl.codegen import vector_kernel
from optdsl.solvers.linear.base import System

NO_WEIGHT, RIGID = 1e-30, 1e30  # in units of stiffness
_SLACK = 1e-8
_PASSES = 10


@vector_kernel
def regularise(
    weights: Array, stiffness: Array, balance: float, width: int, slack: float, out: Array
) -> None:
    """Elimination in any order is stable while the product of the two sides' least pivots is not tiny."""
    least = 1.0
    for j in range(width):
        least = min(least, weights[j] / (balance * stiffness[j]))
    added = slack * balance if least < 1e4 * slack else 0.0
    for j in range(width):
        out[j] = weights[j] + added * stiffness[j]
    softness = slack * max(_SLACK / max(least, _SLACK), 1e-7) / balance
    rows, natural, softened = weights[width:], stiffness[width:], out[width:]
    for j in range(len(rows)):
        softened[j] = rows[j] * (natural[j] / (natural[j] + softness * rows[j]))


class Refined:
    """`stiffness` is each weight's natural size. The regularisation is a small share of it."""

    def __init__(self, system: System, stiffness: Array, caution: float = 1.0) -> None:
        self.system, self.stiffness, self.caution = system, stiffness, caution
        self.error = 1.0  # relative, before refinement, of the last solve that was checked

    def factor(self, weights: Array, balance: float = 1.0) -> bool:
        """`balance` is how many times stiffer than its units the model has turned out to be."""
        self.weights, self._balance, self._trust = weights, balance, None
        regularised = np.empty_like(weights)
        while self.caution < 1e7:
            regularise(
                weights, self.stiffness, balance, self.system.width, self.caution * _SLACK, regularised
            )
            if self.system.factor(regularised):
                return True
            self.caution *= 10
        return False

    def solve(self, forces: Array, targets: Array, accuracy: float = 1e-10) -> tuple[Array, Array]:
        x, y = self.system.solve(forces, targets)
        if accuracy >= 1:
            return x, y
        width, trust = self.system.width, self._trusts()
        wanted = trust * np.concatenate([forces, targets])
        miss = wanted - trust * self._product(x, y)
        error, size = norm(miss), norm(wanted)
        self.error = error / size if size else 0.0
        found: list[tuple[Array, Array]] = []
        while error > accuracy * size and len(found) < _PASSES:
            right_side = miss / trust
            dx, dy = self.system.solve(right_side[:width], right_side[width:])
            move, effect = np.concatenate([dx, dy]), trust * self._product(dx, dy)
            for earlier_move, earlier_effect in found:
                overlap = effect @ earlier_effect
                move, effect = move - overlap * earlier_move, effect - overlap * earlier_effect
            if not 0 < (length := norm(effect)) < np.inf:
                break
            move, effect = move / length, effect / length
            found.append((move, effect))
            share = miss @ effect
            if len(found) > 1 and abs(share) < 0.1 * error:  # what is left has no solution, or is rounding
                break
            x, y, miss = x + share * move[:width], y + share * move[width:], miss - share * effect
            error = norm(miss)
        return x, y

    def _product(self, x: Array, y: Array) -> Array:
        system, width = self.system, self.system.width
        forces = self.weights[:width] * x + system.stack.adjoint(y)
        if system.quadratic:
            forces += system.quadratic.apply(x)
        return np.concatenate([forces, system.stack.apply(x) - y / self.weights[width:]])

    def _trusts(self) -> Array:
        """A force on a stiff unknown hardly moves it, and the target of a soft row hardly pulls."""
        if self._trust is None:
            width, stiffness = self.system.width, self._balance * self.stiffness
            self._trust = np.sqrt(stiffness) / np.maximum(self.weights, stiffness)
            self._trust[width:] *= self.weights[width:]
        return self._trust
