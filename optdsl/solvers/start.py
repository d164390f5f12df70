"""Where solvers begin: inside the objective's domain, and off the saddle that symmetry puts at zero."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from optdsl.analysis import Composite
from optdsl.analysis.objective import Local, Objective, positive
from optdsl.analysis.tape import Tape, varying, without_derivative
from optdsl.arrays import Array, spread
from optdsl.atoms import Elementwise
from optdsl.expressions import Call, Expression

_MARGINS = (1.0, 1e-1, 1e-2, 1e-4, 1e-6, 1e-9)  # as shares of the worst violation
_STEPS = 300


def inside_domain(composite: Composite, x: Array) -> Array:
    """x if every operand is strictly inside its function's domain; or else such a point, if one is found.

    It minimises the squared shortfalls from a margin, within the bounds, for ever smaller margins.
    """
    if not (floors := _floors(composite)):
        return x
    from_start = Shortfalls(composite, floors)
    point = composite.penalty.clip(x)
    with np.errstate(all="ignore"):
        if from_start.is_inside(point):
            return x
        for margin in _MARGINS:
            if from_start.is_inside(point := from_start.reduced(point, margin)):
                return _shrunk(composite, point, from_start.is_inside)
    return x


def _shrunk(composite: Composite, x: Array, is_inside: Callable[[Array], bool]) -> Array:
    """The margin's size is arbitrary, so x is drawn towards zero for as long as that helps."""
    if composite.loose or composite.budgets:
        return x
    objective = Objective(composite)
    local = objective.at(x)
    for _ in range(40):
        nearer = objective.at(composite.penalty.clip(local.x / 4))
        if not (nearer.value < local.value and is_inside(nearer.x)):
            break
        local = nearer
    return local.x


def _floors(composite: Composite) -> list[tuple[Expression, Array]]:
    """Each operand that must stay above a floor. An entry of weight 0 has none."""
    form, floors = composite.form, []
    for term in form.objective.terms:
        if isinstance(term.atom, Elementwise) and term.atom.domain[0] > -math.inf and term.source:
            floors.append(
                (term.source[0].operands[0], np.where(term.weights != 0, term.atom.domain[0], -math.inf))
            )
    roots = [formula.expression for formula in form.objective.formulas]
    for node in varying([*roots, *(c.expression for c in form.conditions if not c.expression.is_affine)]):
        if isinstance(node, Call) and issubclass(node.function, Elementwise):
            floor = form.values.function(node).domain[0]
            floors += [
                (operand, floor) for operand in node.operands if floor > -math.inf and not operand.is_constant
            ]
    return [(operand, floor) for operand, floor in floors if without_derivative([operand]) is None]


class Shortfalls:
    """How far operands are from their floors. Budgets count too, lest projecting on them undo the work."""

    def __init__(self, composite: Composite, floors: list[tuple[Expression, Array]]) -> None:
        self.penalty, self.count = composite.penalty, len(floors)
        shares = composite.budgets.shares if composite.budgets else []
        budgets = [share.condition for share in shares if share.condition.expression.is_affine]
        sides = [-c.expression for c in budgets] + [c.expression for c in budgets if c.relation == "=="]
        self.tape = Tape(composite.form, [*(operand for operand, _ in floors), *sides])
        self.floors = [floor if np.size(floor) == o.size else np.max(floor) for o, floor in floors] + [
            0.0
        ] * len(sides)

    def is_inside(self, x: Array) -> bool:
        pairs = list(zip(self.tape.at(x).outputs, self.floors, strict=True))
        return all(np.all(t > floor) for t, floor in pairs[: self.count])

    def reduced(self, x: Array, margin: float) -> Array:
        from scipy.optimize import Bounds, minimize

        columns, rows = self._scales(x)
        outputs = zip(self.tape.at(x).outputs, self.floors, rows, strict=True)
        worst = max(np.nanmax((floor - t) / row, initial=0) for t, floor, row in outputs)
        self.depth = depth = getattr(self, "depth", worst if 0 < worst < math.inf else 1.0)
        units = depth / columns

        def squares(scaled: Array) -> tuple[float, Array]:
            trace = self.tape.at(units * scaled)
            lacks = [
                np.fmax((floor - t) / (depth * row) + margin * (k < self.count), 0).clip(max=1e100) / margin
                for k, (t, floor, row) in enumerate(zip(trace.outputs, self.floors, rows, strict=True))
            ]
            pulls = trace.backward(
                [-lack / (margin * depth * row) for lack, row in zip(lacks, rows, strict=True)]
            )
            return sum(lack @ lack for lack in lacks) / 2, np.nan_to_num(units * self.tape.packed(pulls))

        bounds = Bounds(self.penalty.lower / units, self.penalty.upper / units)
        options = {"maxiter": _STEPS, "ftol": 1e-10, "gtol": 0.0}
        found = minimize(squares, x / units, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return self.penalty.clip(units * found.x)

    def _scales(self, x: Array) -> tuple[Array, list[Array]]:
        """The norms of the Jacobian's columns, and then of its rows, so that units do not matter."""
        trace, normal = self.tape.at(x), np.random.default_rng(0).standard_normal

        def size(probe: Callable[[], Array]) -> Array:
            return positive(np.sqrt(sum(probe() ** 2 for _ in range(8)) / 8))

        columns = size(lambda: self.tape.packed(trace.backward([normal(len(t)) for t in trace.outputs])))
        rows = size(lambda: np.concatenate(trace.of_roots(trace.forward(normal(len(x)) / columns))))
        return columns, np.split(rows, np.cumsum([len(t) for t in trace.outputs])[:-1])


def off_the_saddle(objective: Objective, x: Array, seed: int, always: bool = False) -> Array:
    """x, unless variables that were left at zero feel no pull there, or make a formula undefined.

    Those variables then get the best of a few seeded random values. With `always` they do in any case.
    """
    layout, penalty = objective.composite.layout, objective.penalty
    blank = {v: place for v, place in layout.slices.items() if v.start is None and not x[place].any()}
    if not blank:
        return x
    local = objective.at(x)
    if not always and _is_usable(local) and all(local.gradient[place].any() for place in blank.values()):
        return x
    random, best, least = np.random.default_rng(seed), x, math.inf
    for scale in (1.0, 0.3, 0.1, 1.0, 0.1, 0.01, 10.0, 1e-3):
        trial = x.copy()
        for variable, place in blank.items():
            draw = (
                scale
                * random.standard_normal(place.stop - place.start)
                / math.sqrt(min(variable.shape or [1]))
            )
            is_floored = spread(penalty.lower, len(x))[place] >= 0
            trial[place] = np.where(is_floored | (variable.size == 1), np.abs(draw), draw)
        local = objective.at(inside_domain(objective.composite, penalty.clip(trial)))
        if local.value < least and _is_usable(local):
            best, least = local.x, local.value
        if scale == 0.1 and least < math.inf:
            break
    return best


def _is_usable(local: Local) -> bool:
    return math.isfinite(local.value) and math.isfinite(local.gradient.sum())
