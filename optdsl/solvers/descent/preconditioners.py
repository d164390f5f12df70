"""Approximate inverses of a loss's Hessian, most of them from a sample of its rows.

The low-rank one is that of Frangella, Tropp and Udell, "Randomized Nyström preconditioning", 2023.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from optdsl.analysis import Curvatures
from optdsl.analysis.hessian import Factorization, hessian
from optdsl.analysis.objective import positive
from optdsl.arrays import Array, is_scalar, spread
from optdsl.operators import Matrix, Operator, Selection
from optdsl.operators.combinations import SideBySide
from optdsl.operators.deflated import Deflated
from optdsl.operators.storage import gather_columns
from optdsl.solvers.descent.search import Site

Map = Callable[[Array], Array]

_CHUNK = 2**19  # entries


def important_rows(weights: Array, count: int, random: np.random.Generator) -> tuple[Array, Array]:
    """About `count` ascending rows, drawn in proportion to their weights, and weights that undo the bias."""
    if not 0 < (total := weights.sum()) < np.inf:
        return np.arange(count), weights[:count]
    chances = np.minimum(weights * (count / total), 1)
    # Even spacing would fall into step with a pattern in the rows, so each stretch has its own offset.
    reach = np.cumsum(chances)
    marks = np.arange(count := int(reach[-1]) + 1) + random.random(count)
    rows, repeats = np.unique(np.searchsorted(reach, marks[marks < reach[-1]]), return_counts=True)
    return rows, repeats * weights[rows] / chances[rows]


def gram(design: Operator, rows: Array | None, weights: Array, index: Array | None, single: bool) -> Array:
    """Σ weights * aaᵀ over some rows a of the design, or all. Single precision is twice as quick."""
    parts = (
        [part.matrix() for part in (design.parts if isinstance(design, SideBySide) else [design])]
        if single and index is None and _is_stored(design)
        else []
    )
    if not parts:
        return hessian(design if rows is None else design.rows(rows), index, Curvatures(weights, []))
    rows, width = np.arange(design.shape[0]) if rows is None else rows, design.shape[1]
    roots = np.sqrt(spread(weights, len(rows)))
    unit, total = roots.max() or 1.0, np.zeros((width, width))
    buffer = np.empty((min(len(rows), max(_CHUNK // width, 2 * width)), width), np.float32)
    for first in range(0, len(rows), len(buffer)):
        chunk, edge = slice(first, first + len(buffer)), 0
        scaled = buffer[: len(rows[chunk])]
        for part in parts:
            gather_columns(
                part.entries.T, rows[chunk], out=scaled[:, edge : (edge := edge + part.shape[1])].T
            )
        scaled *= (roots[chunk, None] / unit).astype(np.float32)
        total += scaled.T @ scaled
    return unit**2 * total


def _is_stored(design: Operator) -> bool:
    """Whether the design is dense arrays and intercepts, side by side."""
    return all(
        (isinstance(part, Matrix) and not part.is_sparse and not part.rank)
        or (isinstance(part, Selection) and part.shape[1] == 1)
        for part in (design.parts if isinstance(design, SideBySide) else [design])
    )


class Factorised:
    """The inverse of a dense Hessian on the site's free entries."""

    def __init__(self, site: Site, matrix: Array, fallback: Callable[[], Array]) -> None:
        """`fallback` gives a diagonal for the entries that the matrix knows nothing of."""
        self.index, unseen = site.index, np.flatnonzero(matrix.diagonal() <= 0)
        matrix = site.add_penalty_hessian(matrix)
        if len(unseen):
            matrix[unseen, unseen] = fallback()[self.index[unseen]]
        self.factors = Factorization(matrix)
        self.is_sound = not self.factors.shift and bool(
            1e-15 < self.factors.units.min() <= self.factors.units.max() < 1e15
        )

    def __call__(self, vector: Array) -> Array:
        solution = np.zeros(len(vector))
        solution[self.index] = self.factors.solve(vector[self.index])
        return solution


def low_rank(product: Map, units: Array, rank: int, random: np.random.Generator) -> Map:
    """The diagonal's inverse, with the Hessian's `rank` strongest directions brought down to the rest."""
    scale = units**-0.5
    probes = np.linalg.qr(random.standard_normal((len(units), rank)))[0]
    images = np.column_stack([scale * product(scale * probe) for probe in probes.T])
    strengths, axes = np.linalg.eigh(probes.T @ images)
    kept = strengths > 1e-12 * strengths[-1]
    if not kept.any():
        return lambda vector: vector / units
    basis, roots, _ = np.linalg.svd(images @ (axes[:, kept] / np.sqrt(strengths[kept])), full_matrices=False)
    shrink = np.minimum(max(roots[-1] ** 2, 1) / roots**2, 1) - 1
    return lambda vector: scale * (scale * vector + basis @ (shrink * ((scale * vector) @ basis)))


def class_curvatures(curvatures: Curvatures, rows: int, classes: int) -> tuple[Array, Array] | None:
    """Each row's block of the Hessian as its trace times one matrix, if the Hessian has such blocks."""
    diagonal = spread(curvatures.diagonal, rows * classes).reshape(rows, classes)
    block = np.diag(diagonal.mean(axis=0))
    for factor, operator, reader in curvatures.coupled:
        is_plain = reader.index is None and is_scalar(reader.scale)
        if not (is_plain and isinstance(operator, Deflated) and operator.block_size == classes):
            return None
        block = block + factor * reader.scale**2 * operator.mean_block()
        diagonal = diagonal + factor * reader.scale**2 * operator.diagonal.reshape(rows, classes)
    trace = np.trace(block)
    return (diagonal @ np.ones(classes), block / trace) if 0 < trace < np.inf else None


class Kronecker:
    """The inverse of features ⊗ classes + ridge ⊗ I, by diagonalising both. `features` may be a diagonal."""

    def __init__(self, places: Array, features: Array, classes: Array, ridge: Array) -> None:
        self.places, ridge = places, spread(ridge, places.size)[places].mean(axis=1)
        strengths, self.class_axes = np.linalg.eigh(classes)
        strengths = np.maximum(strengths, 1e-7 * strengths[-1])
        self.axes = None
        if features.ndim == 2:
            units = positive(strengths[-1] * features.diagonal() + ridge) ** -0.5
            whole = (strengths[-1] * features + np.diag(ridge)) * units * units[:, None]
            sizes, axes = np.linalg.eigh(whole)
            self.axes = units[:, None] * axes / np.sqrt(np.maximum(sizes, 1e-12 * sizes[-1]))
            ridge, axes = np.linalg.eigh(self.axes.T @ (ridge[:, None] * self.axes))
            self.axes, ridge = self.axes @ axes, ridge.clip(0, 1)
            features = (1 - ridge) / strengths[-1]
        self.diagonal = positive(np.outer(features, strengths) + ridge[:, None])

    def __call__(self, vector: Array) -> Array:
        rotated = vector[self.places] @ self.class_axes
        if self.axes is None:
            solved = rotated / self.diagonal
        else:
            solved = self.axes @ (self.axes.T @ rotated / self.diagonal)
        solution = np.empty(len(vector))
        solution[self.places] = solved @ self.class_axes.T
        return solution
