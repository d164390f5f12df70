"""A guess at a sparse inverse, from a few rounds of regressing each column on the others.

It spares Newton's method its damped steps. The penalty counts only by its slopes at zero, so any will do.
Friedman, Hastie and Tibshirani, "Sparse inverse covariance estimation with the graphical lasso", 2008.
"""

from __future__ import annotations

from collections.abc import Generator

import numpy as np

from optdsl.analysis.determinant import Block
from optdsl.arrays import Array
from optdsl.codegen import vector_kernel

_ROUNDS, _PASSES = 8, 4
_SETTLED = 1e-3  # the largest change of a correlation in one round
_WORK = 2**28  # multiply-adds between two chances to stop


@vector_kernel
def regress(W: Array, B: Array, low: Array, high: Array, fit: Array, first: int, last: int) -> float:
    """Row j of W becomes W @ B[j], within low and high, and at an end wherever B[j] is not zero."""
    n, change = len(W), 0.0
    for j in range(first, last):
        for k in range(n):
            fit[k] = 0.0
        for turn in range(_PASSES + 1):
            for i in range(n):
                move = B[j, i]
                if turn and i != j and (move != 0 or fit[i] < low[j, i] or fit[i] > high[j, i]):
                    rest = fit[i] - move
                    B[j, i] = min(max(rest, low[j, i]), high[j, i]) - rest
                    move = B[j, i] - move
                if move != 0:
                    for k in range(n):
                        fit[k] += move * W[i, k]
        for k in range(n):
            if k != j:
                change = max(change, abs(fit[k] - W[j, k]))
                W[j, k] = W[k, j] = fit[k]
    return change


def regressed(block: Block, diagonal: Array) -> Generator[None, None, Array]:
    """The block's unknowns, given the best `diagonal` matrix. They may fail to be positive definite."""
    roots = np.sqrt(diagonal)
    units = roots[block.rows] * roots[block.columns]  # in which the inverse has a unit diagonal
    factors = units / (block.weight * block.counts)
    low, high, W = (block.matrix(factors * part) for part in (*block.slopes_at_zero, block.penalty.linear))
    np.fill_diagonal(W, 1)
    B, fit, chunk = np.zeros_like(W), np.empty(block.order), max(_WORK // W.size, 1)
    for _ in range(_ROUNDS):
        change = 0.0
        for first in range(0, block.order, chunk):
            change = max(change, regress(W, B, low, high, fit, first, min(first + chunk, block.order)))
            yield
        if not _SETTLED < change < 10:
            break
    np.fill_diagonal(B, -1)
    B /= np.einsum("ij,ij->i", W, B)[:, None]
    return units * (B + B.T).ravel()[block.places] / 2
