"""Differentiates expressions on the graph: forward for tangents, in reverse for gradients, and both for
Hessian products (Pearlmutter, "Fast exact multiplication by the Hessian", 1994).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from optdsl.analysis.chain_rules import Link, Mapping, filled, kind_of_link, linker
from optdsl.analysis.normal_form import NormalForm
from optdsl.arrays import Array, norm, times
from optdsl.atoms import Atom
from optdsl.expressions import Call, Expression, Variable, walk

Noise = Callable[[Array], Array]


def varying(roots: Iterable[Expression]) -> list[Expression]:
    """The nodes that hold variables, operands first."""
    return [node for node in walk(roots, lambda node: not node.is_constant) if not node.is_constant]


def without_derivative(roots: Iterable[Expression]) -> Call | None:
    """A call that a tape cannot hold."""
    return next((node for node in varying(roots) if isinstance(node, Call) and not kind_of_link(node)), None)


def with_kink(form: NormalForm, roots: Iterable[Expression]) -> Call | None:
    """A call for which a tape gives only a subgradient in places."""
    calls = (node for node in varying(roots) if isinstance(node, Call) and issubclass(node.function, Atom))
    return next((call for call in calls if not form.values.function(call).smooth), None)


class Tape:
    """The map from the flat unknowns x to the values of some rewritten expressions."""

    def __init__(self, form: NormalForm, roots: Sequence[Expression]) -> None:
        self.layout, self.nodes = form.layout, varying(roots)
        place = {id(node): k for k, node in enumerate(self.nodes)}
        self.roots = [place[id(root)] for root in roots]
        self.variables = [(k, node) for k, node in enumerate(self.nodes) if isinstance(node, Variable)]
        # For each call: its place, its maker of links, its operands' places, and the constant operands.
        self.calls: list[tuple[int, Callable[[Sequence[Array]], Link], list[int | None], list[Array]]] = []
        for k, node in enumerate(self.nodes):
            if isinstance(node, Call):
                reads = kind_of_link(node) is not Mapping
                constants = [
                    form.values.numeric(o) if o.is_constant and reads else None for o in node.operands
                ]
                sources = [place.get(id(operand)) for operand in node.operands]
                self.calls.append((k, linker(node, form.values), sources, constants))

    def unpacked(self, x: Array) -> list[Array]:
        """An entry for each node, of which the variables' are filled."""
        entries: list[Array] = [None] * len(self.nodes)
        for k, variable in self.variables:
            entries[k] = self.layout.readers[variable].apply(x[self.layout.slices[variable]])
            entries[k] = entries[k].reshape(variable.shape)
        return entries

    def packed(self, cotangents: Sequence[Array]) -> Array:
        x = np.zeros(self.layout.size)
        for k, variable in self.variables:
            if cotangents[k] is not None:
                x[self.layout.slices[variable]] = self.layout.readers[variable].adjoint(
                    np.ravel(cotangents[k])
                )
        return x

    def at(self, x: Array) -> Trace:
        return Trace(self, x)


class Trace:
    """A tape at one point. Lists of tangents and cotangents have an entry for each node, or None for zero."""

    def __init__(self, tape: Tape, x: Array) -> None:
        self.tape, self.values = tape, tape.unpacked(x)
        self.links: list[tuple[int, Link, list[int | None]]] = []
        for k, make, sources, constants in tape.calls:
            link = make([c if s is None else self.values[s] for s, c in zip(sources, constants, strict=True)])
            self.values[k] = np.asarray(link.value)
            self.links.append((k, link, sources))
        self.outputs = self.of_roots(self.values)

    def of_roots(self, entries: Sequence[Array]) -> list[Array]:
        """The roots' entries, flat."""
        nodes = self.tape.nodes
        return [
            np.zeros(nodes[k].size) if entries[k] is None else np.ravel(entries[k]) for k in self.tape.roots
        ]

    def forward(self, direction: Array, noise: Noise | None = None) -> list[Array]:
        """How each node changes as x moves. With `noise`, each node also errs by noise(its value)."""
        tangents = [t if t is not None and t.any() else None for t in self.tape.unpacked(direction)]
        for k, link, sources in self.links:
            for slot, source in enumerate(sources):
                if source is not None and tangents[source] is not None:
                    _add(tangents, k, link.push(slot, tangents[source]))
            if noise is not None:
                _add(tangents, k, noise(self.values[k]))
        return tangents

    def backward(
        self,
        weights: Sequence[Array],
        second_order: tuple[list[Array], list[Array]] | None = None,
        noise: Noise | None = None,
    ) -> list[Array]:
        """The derivative of Σ weights[r] @ root r in each node; `tape.packed` gives that in x.

        `second_order` holds the results of a `backward` and a `forward`. It adds the change of the first
        along the second, which makes a Hessian product.
        """
        nodes = self.tape.nodes
        pulled: list[Array] = [None] * len(nodes)
        for k, weight in zip(self.tape.roots, weights, strict=True):
            if weight is not None:
                shape = nodes[k].shape
                _add(pulled, k, weight.reshape(shape) if np.ndim(weight) else filled(weight, shape))
        cotangents, tangents = second_order or ([None] * len(nodes), [])
        for k, link, sources in reversed(self.links):
            moves = [] if cotangents[k] is None else [None if s is None else tangents[s] for s in sources]
            if moves and noise is not None:
                _add(pulled, k, noise(cotangents[k]))
            for slot, source in enumerate(sources):
                if source is not None and pulled[k] is not None:
                    _add(pulled, source, link.pull(slot, pulled[k]))
                if source is not None and any(move is not None for move in moves):
                    _add(pulled, source, link.bend(slot, cotangents[k], moves))
        return pulled

    def sensitivity(self, cotangents: list[Array]) -> float:
        """How far the weighted sum moves if every node errs by its own size, with random signs."""
        pairs = zip(cotangents, self.values, strict=True)
        return sum(norm(times(cotangent, value)) for cotangent, value in pairs if cotangent is not None)


def _add(entries: list[Array], k: int, part: Array) -> None:
    if part is not None:
        entries[k] = part if entries[k] is None else entries[k] + part
