"""Models of the form penalty(X) − weight * logdet(X), and the diagonal blocks into which they fall apart.

Mazumder and Hastie, "Exact covariance thresholding into connected components", 2012.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from optdsl.analysis.separable import Separable
from optdsl.arrays import Array, spread

_SHARED_ORDER = 48  # smaller components share a block, since each block costs a few dozen NumPy calls


@dataclass(eq=False)
class Block:
    """A principal submatrix. Its unknowns x[index] are its upper triangle, row by row."""

    order: int
    index: Array
    penalty: Separable
    weight: float

    def __post_init__(self) -> None:
        self.rows, self.columns = np.triu_indices(self.order)
        self.places = self.rows * self.order + self.columns
        self.counts = 2.0 - (self.rows == self.columns)  # how often the matrix holds each unknown

    @cached_property
    def slopes_at_zero(self) -> list[Array]:
        return [spread(end, len(self.index)) for end in self.penalty.entry_slopes(np.zeros(len(self.index)))]

    def matrix(self, x: Array) -> Array:
        matrix = np.empty((self.order, self.order))
        matrix.ravel()[self.places] = matrix[self.columns, self.rows] = x
        return matrix

    def factorise(self, x: Array) -> tuple[Array, float]:
        """The Cholesky factor, as LAPACK holds it, and logdet, which is −∞ unless x is positive definite."""
        from scipy.linalg.lapack import dpotrf

        upper = np.zeros((self.order, self.order))
        upper.ravel()[self.places] = x
        factor, failure = dpotrf(upper.T, lower=True, overwrite_a=True, clean=False)
        logdet = -math.inf if failure else 2 * float(np.log(factor.diagonal()).sum())
        return factor, logdet if math.isfinite(logdet) else -math.inf


class BlockPoint:
    """A block's unknowns, with what follows from them. Past `logdet`, they must be positive definite."""

    def __init__(self, block: Block, x: Array) -> None:
        self.block, self.x = block, x
        self._factor, self.logdet = block.factorise(x)

    @cached_property
    def support(self) -> Array:
        return np.flatnonzero(self.x != 0)

    @cached_property
    def _own_penalty(self) -> Separable:
        return self.block.penalty.restricted(self.support)

    @cached_property
    def objective(self) -> float:
        return self.block.penalty.value(self.x) - self.block.weight * self.logdet

    @cached_property
    def inverse(self) -> Array:
        from scipy.linalg.lapack import dpotri

        half = dpotri(self._factor, lower=True, overwrite_c=True)[0]
        inverse = np.add(half, half.T, order="C")
        np.fill_diagonal(inverse, half.diagonal())
        return inverse

    @cached_property
    def pull(self) -> Array:
        """The gradient of weight * logdet."""
        return self.block.weight * self.block.counts * self.inverse.ravel()[self.block.places]

    @cached_property
    def slopes(self) -> tuple[Array, Array]:
        low, high = (end.copy() for end in self.block.slopes_at_zero)
        low[self.support], high[self.support] = self._own_penalty.entry_slopes(self.x[self.support])
        return low, high

    @cached_property
    def held(self) -> Array:
        """The penalty's subgradient that is nearest to the pull."""
        return np.minimum(np.maximum(self.pull, self.slopes[0]), self.slopes[1])


def diagonal_blocks(penalty: Separable, order: int, weight: float) -> list[Block]:
    """Outside these blocks the penalty is least at zero, and so the optimum is zero there."""
    from scipy.sparse.csgraph import connected_components

    starts = np.r_[0, np.cumsum(np.arange(order, 0, -1))]
    low, high = penalty.entry_slopes(np.zeros(penalty.size))
    links = np.flatnonzero(
        spread((low > 0) | (high < 0) | (penalty.lower > 0) | (penalty.upper < 0), penalty.size)
    )
    rows = np.searchsorted(starts, links, side="right") - 1
    graph = sp.coo_array((np.ones(len(links)), (rows, links - starts[rows] + rows)), shape=(order, order))
    labels = connected_components(graph, directed=False)[1]
    sizes = np.bincount(labels)
    if len(sizes) == 1:
        return [Block(order, np.arange(penalty.size), replace(penalty, constant=0.0), weight)]
    is_small = sizes < _SHARED_ORDER
    owners = np.where(is_small, np.cumsum(sizes * is_small) // _SHARED_ORDER, -1 - np.arange(len(sizes)))[
        labels
    ]
    blocks = []
    for owner in np.unique(owners):
        members = np.flatnonzero(owners == owner)
        first, second = (members[side] for side in np.triu_indices(len(members)))
        index = starts[first] + second - first
        blocks.append(Block(len(members), index, penalty.restricted(index), weight))
    return blocks
