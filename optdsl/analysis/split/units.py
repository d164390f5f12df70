"""The natural size of each entry and of the objective, by equilibration (Ruiz, 2001).

No matrix is rescaled. Solvers state their penalties, regularisation and tests in these units instead.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from optdsl.arrays import Array
from optdsl.atoms import Elementwise

if TYPE_CHECKING:
    from optdsl.analysis.split.form import Split

_MOST_PASSES = 25
_SETTLED = 1.1  # the spread of the columns' changes in one pass


class Units(NamedTuple):
    entries: Array
    cost: float

    @property
    def stiffness(self) -> Array:
        """The curvature at which moving an entry by its unit costs one unit."""
        return self.cost / self.entries**2


def _equilibrated(split: Split) -> Array:
    """Units in which the rows and the columns have about equal norms."""
    stack, ties = split.stack, _ties(split)
    units = np.ones(sum(stack.shape))
    columns, rows = units[: split.width], units[split.width :]

    def balance_rows(counts: Array = 1.0) -> None:
        _update(rows, np.sqrt(stack.row_squares(columns**2) / counts))
        _tie(units, ties)

    def balance_columns(counts: Array = 1.0) -> bool:
        before, found = columns.copy(), (stack.column_squares(rows**-2.0) / counts) ** -0.5
        _update(columns, found)
        _tie(units, ties)
        changes = (columns / before)[found < np.inf]
        return bool(changes.max(initial=0) <= _SETTLED * changes.min(initial=np.inf))

    # Equal norms may be out of reach, and chasing them drives units apart. Equal mean squares never are.
    in_rows, in_columns = stack.counts()
    for _ in range(0 if stack.unformed else _MOST_PASSES):
        balance_rows(in_rows)
        if balance_columns(in_columns):
            break
    for _ in range(2 if stack.unformed else 1):
        balance_rows()
        balance_columns()
    balance_rows()
    return units


def find_units(split: Split) -> Units:
    width, units = split.width, _equilibrated(split)
    columns = units[:width]
    # Constants that keep x from zero tell its size. Other bounds may be only a far fence.
    nearest = np.clip(0.0, split.lower, split.upper)
    length = _typical(np.abs([nearest, split.knot, split.centre, split.offset]) / units)
    curvatures = split.ridge * units**2
    if split.quadratic:
        curvatures[:width] += np.sqrt(split.quadratic.row_squares(columns**2)) * columns
    slopes = [np.abs(split.linear) * columns, (split.high - split.low) * units]
    slopes += [
        part.term.weights * units[part.rows][:1] for part in split.terms if part.term.groups is not None
    ]
    slope, curvature = _typical(np.concatenate(slopes)), _typical(curvatures)
    fences = _typical(np.abs([split.lower, split.upper]) / units)
    guess = (curvature and slope / curvature) or fences
    length = (length if length > 1e-12 * min(guess, fences or guess) else guess) or 1.0
    others = [_typical(part.term.weights) for part in split.terms if not part.is_set]
    cost = max(slope * length, curvature * length**2) or _typical(np.array(others)) or 1.0
    return Units(units * length, cost)


def _update(units: Array, found: Array) -> None:
    """An empty row or column keeps the unit that it has."""
    np.copyto(units, found, where=(found > 0) & (found < np.inf))


def _typical(values: Array) -> float:
    """The geometric mean of those that are finite and not negligible, or 0."""
    values = np.ravel(values)
    values = values[(values > 0) & (values < np.inf)]
    values = values[values > 1e-6 * np.max(values, initial=0)]
    return float(np.exp(np.log(values).mean())) if len(values) else 0.0


def _ties(split: Split) -> list[tuple[Array, Array]]:
    """(entries, labels): those with one label must share a unit, as the members of a norm must."""
    ties, places = [], np.arange(len(split.lower))

    def tie_all(*rows: slice) -> None:
        index = np.concatenate([places[part] for part in rows])
        ties.append((index, np.zeros(len(index), dtype=np.intp)))

    for cones in split.cones:
        index = np.r_[places[cones.tails], places[cones.heads]]
        ties.append((index, np.r_[cones.groups.owner, np.arange(len(cones.groups))]))
    for epigraph in split.epigraphs:
        if epigraph.divisors is not None:  # a perspective scales with its argument, as a cone does
            lines = np.arange(len(places[epigraph.bounds]))
            index = np.r_[epigraph.rows, epigraph.bounds, epigraph.divisors]
            ties.append((index, np.r_[epigraph.owner, lines, lines]))
    for part in split.functions:
        if part.term.groups is not None:
            ties.append((places[part.rows], part.term.groups.owner))
        elif not isinstance(part.term.atom, Elementwise):
            tie_all(part.rows)
    if split.stack.unformed:  # a fast linear step needs one penalty a block
        for block in split.stack.blocks:
            tie_all(block.columns)
            tie_all(slice(split.width + block.row, split.width + block.rows.stop))
    return ties


def _tie(units: Array, ties: list[tuple[Array, Array]]) -> None:
    for index, labels in ties:
        if len(index):
            units[index] = np.sqrt(
                np.bincount(labels, units[index] ** 2) / np.maximum(np.bincount(labels), 1)
            )[labels]
