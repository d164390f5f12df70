"""One step of a bracketing root finder, for kernels whose prox needs a multiplier."""

from __future__ import annotations

from optdsl.codegen import kernel

ROOT_STEPS = 200


@kernel
def false_position(low: float, at_low: float, high: float, at_high: float) -> float:
    """The next trial strictly inside a bracket, or an end of it when rounding leaves no room."""
    trial = low - at_low * (high - low) / (at_high - at_low)
    return trial if low < trial < high else 0.5 * (low + high)


@kernel
def discount(new: float, replaced: float) -> float:
    """The factor for the value at the end that stayed, so that it cannot stay for ever (Anderson-Björck)."""
    return max(1 - new / replaced, 0.5)
