"""Many rows a step, on NumPy and BLAS, with the whole prox. Networks step by Adam (Kingma and Ba, 2015)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from optdsl.analysis.objective import positive
from optdsl.analysis.rows import Family, Kind, Op, Output, Rows
from optdsl.arrays import Array, equals, times
from optdsl.codegen import vector_kernel
from optdsl.operators.storage import row_chunks
from optdsl.solvers.budget_prox import Prox
from optdsl.solvers.stochastic.chain import Chain
from optdsl.solvers.stochastic.engine import Engine, Level
from optdsl.solvers.stochastic.starts import natural_size

_MOMENTUM, _MEMORY = 0.9, 0.99
_REHEARSED_STEPS = 24
_SLICE_WORK = 1e9


@vector_kernel
def adam(
    x: Array, gradient: Array, means: Array, squares: Array, units: Array, rates: Array, steps: Array
) -> None:
    """`rates` holds the rate, the weights of new means and squares, and a floor that keeps 0/0 away."""
    rate, for_mean, for_square, floor = rates[0], rates[1], rates[2], rates[3]
    for j in range(len(x)):
        means[j] += for_mean * (gradient[j] + floor - means[j])  # the floor also keeps off slow subnormals
        squares[j] = max(squares[j] + for_square * (gradient[j] * gradient[j] - squares[j]), floor)
        steps[j] = rate * units[j] / np.sqrt(squares[j])
        x[j] -= steps[j] * means[j]


class Batch(Chain):
    """Some rows of a family. Each value has a line for each row, or one line for all."""

    def __init__(
        self, engine: Minibatch, family: Family, rows: Array | slice, x: Array, remembers: bool = False
    ):
        super().__init__(family, remembers)
        self.engine, self.rows, self.x, self.senses = engine, rows, x, False
        self.height = len(range(family.count)[rows]) if isinstance(rows, slice) else len(rows)
        self._blocks: dict[Op, Array] = {}
        self.forward()

    def unknowns(self, op: Op, x: Array) -> Array:
        """The site's variable within x, as a matrix whose columns are the op's entries."""
        own = x[self.engine.rows.form.layout.slices[op.variable]]  # type: ignore[index]
        if op.kind is Kind.READ and not op.by_row:
            return own[None, op.first : op.first + op.width]
        return own.reshape(op.width, -1).T if op.transposed else own.reshape(-1, op.width)

    def _matrix(self, op: Op) -> Array:
        return op.array.astype(self.x.dtype, copy=False) if op.variable is None else self.unknowns(op, self.x)

    def _picked(self, op: Op) -> Array | slice:
        return op.gather.positions[self.rows] if op.gather else self.rows if op.by_row else slice(None)

    def full(self, value: Array, width: int) -> Array:
        return (
            value if np.shape(value) == (self.height, width) else np.broadcast_to(value, (self.height, width))
        )

    def source(self, op: Op) -> Array:
        if op.kind is Kind.LAYER:
            return self.values[op.inputs[0]] @ self._matrix(op)
        if op.kind is Kind.FOLD:
            return op.atom.value(self.values[op.inputs[0]])[:, None]
        if op.kind is Kind.READ:
            return self.unknowns(op, self.x)[self._picked(op)]
        self._blocks[op] = block = op.array[self._picked(op)].astype(self.x.dtype, copy=False)
        return block @ self._matrix(op) if op.kind is Kind.SPARSE else block

    def behind_layer(self, op: Op, adjoint: Array) -> Array:
        return self.full(adjoint, op.width) @ self._matrix(op).T

    def call(self, op: Op, method: str, *operands: Array) -> Array:
        atom, settings = op.atom, op.inputs[op.atom.arity :]
        if any(setting.by_row for setting in settings):
            atom = replace(atom, **dict(zip(atom.settings(), map(self.values.get, settings), strict=True)))
        result = getattr(atom, method)(*operands)
        return result if method == "partials" else result.astype(self.x.dtype, copy=False)

    def total(self, value: Array, width: int) -> Array:
        return value if width == 1 else self.full(value, width).sum(axis=1, keepdims=True)

    def weighted(self, weights: Op, value: Array) -> Array:
        return times(self.values[weights], value) if weights.by_row else self.values[weights] * value

    def unless_sensing(self, value: Array, weights: Op, factor: float) -> Array:
        return factor * np.sqrt(np.abs(self.values[weights])) if self.senses else value

    def recalled(self, key: Op | Output, width: int) -> Array:
        if key not in self.engine.memory:
            self.engine.memory[key] = np.zeros(self.family.count * width)
        return self.engine.memory[key].reshape(-1, width)[self.rows]

    def change(self, key: Op | Output, width: int, new: Array) -> Array:
        difference = new - self.recalled(key, width)
        self.engine.memory[key].reshape(-1, width)[self.rows] = new
        return difference

    def dual_step(self, output: Output) -> Array:
        return self.engine.dual_steps[output].reshape(-1, output.op.width)[self.rows]

    def loss(self) -> float:
        return sum(float(self.full(loss, 1).sum(dtype=float)) for loss in self.losses())

    def add_gradient(self, out: Array, senses: bool = False) -> None:
        """When sensing, the rows' squared gradients are added instead."""
        self.senses = senses
        for op, adjoint in self.backward().items():
            adjoint, target = self.full(adjoint**2 if senses else adjoint, op.width), self.unknowns(op, out)
            if op.kind is not Kind.READ:
                left = self._blocks[op] if op.kind is Kind.SPARSE else self.values[op.inputs[0]]
                left = left if op.kind is Kind.SPARSE else self.full(left, op.inputs[0].width)
                target += (left * left if senses else left).T @ adjoint
            elif op.gather:
                np.add.at(target, op.gather.positions[self.rows], adjoint)
            else:
                target[self._picked(op)] += (
                    adjoint if op.by_row else np.ones(self.height, out.dtype) @ adjoint
                )


class Minibatch(Engine):
    def __init__(
        self, rows: Rows, random: np.random.Generator, real: Any, batch: int, uses_adam: bool
    ) -> None:
        super().__init__(rows, random)
        self.real, self.uses_adam = real, uses_adam
        self.steps = math.ceil(self.count / batch)  # in a pass
        self.batch = math.ceil(self.count / self.steps)
        self.x, self._paces = np.zeros(self.penalty.size, real), np.ones(self.penalty.size, real)
        self.drift: Array = None
        self._moments: Array = None  # Adam's, once it is calibrated
        self._taken, self._scale = 0, 1.0
        self.sampled = min(max(8 * self.batch, 2000) / self.count, 1.0)
        self.first_rate = 0.05 if uses_adam else 0.25 / self.batch
        if uses_adam:  # its rate is a share of each variable's size, and a large one kills hidden units
            self.highest_rate = 0.1
        self.first_cycle = math.ceil((200 if uses_adam else 20) / self.steps)

    def take_over(self, rows: Rows) -> None:
        """Go on with the same unknowns on other rows."""
        self.rows, self.penalty, self.count = (
            rows,
            rows.penalty,
            sum(family.count for family in rows.families),
        )
        self.steps = math.ceil(self.count / self.batch)
        self.resample(min(max(8 * self.batch, 2000) / self.count, 1.0))
        vars(self).pop("prox", None)

    @cached_property
    def prox(self) -> Prox:
        return Prox(self.rows.composite)

    @cached_property
    def _samples(self) -> list[tuple[Family, Array]]:
        sizes = (
            (family, min(math.ceil(self.sampled * family.count), family.count))
            for family in self.rows.families
        )
        return [(family, self.random.choice(family.count, size, replace=False)) for family, size in sizes]

    def load(self, x: Array) -> None:
        self.x, self._taken = x.astype(self.real), 0
        if self._moments is not None:
            self._moments[:] = 0

    def point(self) -> Array:
        x = self.x.astype(float)
        if self.rows.composite.budgets and not self._taken:
            x = self.prox(x, 1e-9 * self.paces())
        return self.penalty.clip(x)

    def paces(self) -> Array:
        if self._moments is not None and self._taken:
            return (self._paces / np.sqrt(self._moments[1])).astype(float)
        return self._paces.astype(float)

    def touches(self) -> Array:
        return np.full(len(self.x), float(self.count))

    def calibrate(self) -> None:
        squares = np.zeros(len(self.x))
        for family, rows in self._samples:
            Batch(self, family, rows, self.x.astype(float)).add_gradient(squares, senses=not self.uses_adam)
        if self.uses_adam:
            # Gradients are brought near 1, so that their squares fit single precision in any units.
            self._scale, self._moments = (
                1 / (np.abs(squares).max() or 1.0),
                np.zeros((2, len(self.x)), self.real),
            )
            self._follow_sizes()
            return
        curvatures = positive(squares / (self.sampled * self.count))
        for cost in self.penalty.group_costs:  # a group's prox is quickest with equal steps
            groups = cost.groups
            curvatures[groups.members] = (groups.sums(curvatures[groups.members]) / groups.sizes)[
                groups.owner
            ]
        self._paces = (1 / curvatures).astype(self.real)

    def _follow_sizes(self) -> None:
        """Adam's steps are in the units of x, so they follow each variable's size."""
        for variable, place in self.rows.form.layout.slices.items():
            size = math.sqrt(np.mean(np.square(self.x[place], dtype=float)))
            self._paces[place] = max(size, self._natural_sizes[variable.name])

    @cached_property
    def _natural_sizes(self) -> dict[str, float]:
        return {variable.name: natural_size(self.rows, variable) for variable in self.rows.form.layout.slices}

    def score(self) -> float:
        loss = sum(Batch(self, family, rows, self.x).loss() for family, rows in self._samples)
        return loss + self.sampled * self.penalty.value(self.x.astype(float))

    def rehearse(self, rate: float) -> None:
        steps = max(round(self.sampled * self.steps), 1)
        for k in range(max(_REHEARSED_STEPS * self.uses_adam, steps)):
            self._step([(family, rows[k % steps :: steps]) for family, rows in self._samples], rate)

    def sweep(self, level: Level, slices: int = 1) -> Iterator[float]:
        orders = [(family, self.random.permutation(family.count)) for family in self.rows.families]
        slices = max(slices, sum(family.work for family, _ in orders) / _SLICE_WORK, self.steps / 200)  # type: ignore[assignment]
        pause = max(int(self.steps / slices), 1)
        for k, rate in enumerate(level((np.arange(self.steps) + 0.5) / self.steps)):
            self._step([(family, order[k :: self.steps]) for family, order in orders], float(rate))
            if (k + 1) % pause == 0 or k + 1 == self.steps:
                yield (k + 1) / self.steps
        if self._moments is not None:
            self._follow_sizes()

    def _step(self, parts: list[tuple[Family, Array]], rate: float) -> None:
        remembers, steps = self.drift is not None, rate * self._paces
        if remembers:
            self.x = self.settled(rate)
        gradient = np.zeros_like(self.x)
        for family, rows in parts:
            if len(rows):
                Batch(self, family, rows, self.x, remembers).add_gradient(gradient)
        self._taken += 1
        if remembers:
            self.x, self.drift = self.x - steps * gradient, self.drift + gradient
            return
        penalty, has_prox = self.penalty, bool(self.rows.composite.budgets) or not self.penalty.is_smooth
        if not equals(penalty.linear, 0):
            gradient += penalty.linear / self.steps
        if self._moments is None:
            self.x -= steps * gradient
        else:
            if penalty.has_ridge and not has_prox:
                gradient += penalty.ridge * (self.x - penalty.centre) / self.steps
            weights = ((1 - decay) / (1 - decay**self._taken) for decay in (_MOMENTUM, _MEMORY))
            gradient *= self._scale
            rates = np.array([rate, *weights, 1e-24], self.real)
            adam(self.x, gradient, self._moments[0], self._moments[1], self._paces, rates, steps)
            steps = steps.astype(float) * self._scale if has_prox else steps
        if has_prox or (penalty.has_ridge and self._moments is None):
            self.x[:] = self.prox(self.x.astype(float), steps.astype(float) / self.steps)

    def reduce_variance(self) -> None:
        self.drift, self.memory = np.zeros(len(self.x)), {}

    def settled(self, rate: float) -> Array:
        steps = max(rate, 1e-300) * self._paces / self.steps
        return self.prox(self.x - steps * (self.drift + self.penalty.linear), steps) if rate else self.x

    def survey(self, x: Array, gradient: Array = None) -> float:
        loss = 0.0
        for family in self.rows.families:
            for rows in row_chunks(family.count, 4 * sum(op.width for op in family.ops)):
                batch = Batch(self, family, rows, x)
                loss += batch.loss()
                if gradient is not None:
                    batch.add_gradient(gradient)
        return loss
