"""A separable function's prox, compiled for the atoms that it holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np

from optdsl.analysis import Separable
from optdsl.arrays import Array, take
from optdsl.atoms import Elementwise, Norm
from optdsl.atoms.entries import (
    CONIC,
    GROUP_KIND,
    GROUP_SCALE,
    GROUP_WEIGHT,
    KIND,
    LOWER,
    RIDGE,
    SCALE,
    SETTINGS,
    SHIFT,
    SLOPE,
    UPPER,
    WEIGHT,
    entry_prox,
    unbounded_prox,
)
from optdsl.codegen import Source, kernel, slot, unbound


@slot
def atom_prox(table: Array, j: int, t: float, step: float) -> float:
    raise NotImplementedError


@slot
def atom_value(table: Array, j: int, t: float) -> float:
    raise NotImplementedError


@slot
def group_prox(table: Array, j: int, last: int, point: Array, steps: Array, out: Array) -> None:
    raise NotImplementedError


@slot
def group_size(table: Array, j: int, last: int, x: Array) -> float:
    raise NotImplementedError


@kernel
def composed_prox(table: Array, j: int, point: float, step: float) -> float:
    """A linear term shifts the point, and a ridge shrinks it and the step."""
    point -= step * table[j, SLOPE]
    if table[j, RIDGE] != 0:
        shrink = 1 / (1 + step * table[j, RIDGE])
        point, step = shrink * point, shrink * step
    if table[j, WEIGHT] != 0:
        scale, shift = table[j, SCALE], table[j, SHIFT]
        point = (
            shift + atom_prox(table, j, scale * (point - shift), step * table[j, WEIGHT] * scale**2) / scale
        )
    return point


@kernel
def clipped_prox(table: Array, j: int, point: float, step: float) -> float:
    return min(max(unbounded_prox(table, j, point, step), table[j, LOWER]), table[j, UPPER])


@kernel
def block_prox(table: Array, first: int, last: int, point: Array, steps: Array, out: Array) -> None:
    if table[first, GROUP_KIND] == 0:
        out[first] = entry_prox(table, first, point[first], steps[first])
    else:
        group_prox(table, first, last, point, steps, out)


def bindings(penalty: Separable) -> dict[Any, Any]:
    """What fills the prox's slots for this penalty."""
    atoms = tuple(type(cost.atom) for cost in penalty.entry_costs)
    return _bindings(atoms, tuple(cost.norm for cost in penalty.group_costs))  # type: ignore[arg-type]


@cache
def _bindings(atoms: tuple[type[Elementwise], ...], norms: tuple[type[Norm], ...]) -> dict[Any, Any]:
    def of_atoms(method: str, arguments: str, otherwise: str) -> Source:
        calls = []
        for atom in atoms:
            names = tuple(field.name for field in fields(atom))
            settings = "".join(f", table[j, SETTINGS + {k}]" for k in range(len(names)))
            calls.append((unbound(getattr(atom, method), names), arguments + settings))
        return _dispatch(f"atom_{method}", f"table, j, {arguments}", "KIND", calls, otherwise)

    def of_norms(name: str, arguments: str, otherwise: str) -> Source:
        return _dispatch(
            name, arguments, "GROUP_KIND", [(getattr(norm, name), arguments) for norm in norms], otherwise
        )

    return {
        entry_prox: clipped_prox,
        unbounded_prox: composed_prox,
        atom_prox: of_atoms("prox", "t, step", "t"),
        atom_value: of_atoms("value", "t", "0.0"),
        group_prox: of_norms("group_prox", "table, j, last, point, steps, out", "None"),
        group_size: of_norms("group_size", "table, j, last, x", "0.0"),
    }


def _dispatch(
    name: str, parameters: str, column: str, calls: Sequence[tuple[Any, str]], otherwise: str
) -> Source:
    """A function that hands row j to the kernel of its kind. The last kind needs no test."""
    names: dict[str, Any] = {"KIND": KIND, "GROUP_KIND": GROUP_KIND, "SETTINGS": SETTINGS}
    lines = [f"def {name}({parameters}):"]
    for kind, (function, arguments) in enumerate(calls, 1):
        names[f"{name}_{kind}"] = function
        test = f"if table[j, {column}] == {kind}:\n        " if kind < len(calls) else ""
        lines.append(f"    {test}return {name}_{kind}({arguments})")
    lines += [f"    return {otherwise}"] * (not calls)
    return Source("\n".join(lines) + "\n", names, identity=tuple(function for function, _ in calls))


def additive_columns(penalty: Separable) -> Array:
    """The columns from RIDGE to GROUP_WEIGHT, a row an entry."""
    columns = np.zeros((penalty.size, GROUP_WEIGHT + 1))
    columns[:, RIDGE], columns[:, SLOPE] = penalty.ridge, penalty.linear - penalty.ridge * penalty.centre
    columns[:, WEIGHT] = sum(cost.weights for cost in penalty.entry_costs)
    for cost in penalty.group_costs:
        columns[cost.groups.members, GROUP_WEIGHT] = cost.weights[cost.groups.owner]
    return columns


def table_of(penalty: Separable) -> Array:
    """The table of `atoms.entries`, a row an entry. Kernels need each group's rows to be neighbours."""
    settings = max((len(cost.atom.settings()) for cost in penalty.entry_costs), default=0)
    table = np.zeros((penalty.size, SETTINGS + settings))
    table[:, : GROUP_WEIGHT + 1] = additive_columns(penalty)
    table[:, LOWER], table[:, UPPER] = penalty.lower, penalty.upper
    for kind, cost in enumerate(penalty.entry_costs, 1):
        rows = slice(None) if kind == 1 else cost.weights > 0
        columns = {KIND: kind, SCALE: cost.scale, SHIFT: cost.shift}
        for column, value in (columns | dict(enumerate(cost.atom.settings().values(), SETTINGS))).items():
            table[rows, column] = take(value, rows)
    for kind, grouped in enumerate(penalty.group_costs, 1):
        groups = grouped.groups
        table[groups.members, GROUP_KIND], table[groups.members, GROUP_SCALE] = kind, grouped.scale
        rows = table[groups.members]
        first = rows[groups.starts[groups.owner]]
        conic = (rows[:, RIDGE] == first[:, RIDGE]) & (rows[:, GROUP_SCALE] == first[:, GROUP_SCALE])
        conic &= np.isin(rows[:, LOWER], (0, -math.inf)) & np.isin(rows[:, UPPER], (0, math.inf))
        table[groups.members, CONIC] = groups.reduce(np.minimum, conic)[groups.owner]
    return table
