"""Anderson acceleration of a nonexpansive map, with a safeguard (Zhang, O'Donoghue and Boyd, 2020)."""

from __future__ import annotations

import numpy as np

from optdsl.arrays import Array

_MOST_ENTRIES = 2**25  # in each history


class Anderson:
    """Residuals are measured after scaling by `metric`, in which the plain iteration never lengthens them."""

    def __init__(self, metric: Array, memory: int) -> None:
        self.metric, self.memory = metric, min(memory, _MOST_ENTRIES // max(len(metric), 1))
        self.images, self.residuals = np.empty((2, self.memory, len(metric)))
        self.gram = np.zeros((self.memory, self.memory))
        self.count = 0
        self._last: tuple[Array, Array, float] | None = None

    def next(self, point: Array, step: Array) -> Array:
        """The point to try after `point`, whose image under the map is point + step."""
        from scipy.linalg import lapack

        image = point + step
        if not self.memory:
            return image
        residual = self.metric * step
        length, last = float(residual @ residual), self._last
        if last is not None and self.count and not length <= 2 * last[2]:
            self._last, self.count = None, 0
            return last[0]
        self._last = image, residual, length
        if last is None:
            return image
        slot, self.count = self.count % self.memory, self.count + 1
        used = min(self.count, self.memory)
        np.subtract(image, last[0], out=self.images[slot])
        np.subtract(residual, last[1], out=self.residuals[slot])
        self.gram[slot, :used] = self.gram[:used, slot] = self.residuals[:used] @ self.residuals[slot]
        # The second term keeps the weights modest where the residual hardly changes, as along a ray.
        self.gram[slot, slot] = self.gram[slot, slot] * (1 + 1e-8) + 1e-7 * length
        _, weights, failed = lapack.dposv(self.gram[:used, :used], self.residuals[:used] @ residual)
        return image if failed else image - weights @ self.images[:used]
