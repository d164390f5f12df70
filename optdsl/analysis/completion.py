"""Completion: a matrix variable under a trace norm, of which smooth losses read only some entries.

Those entries then stand for the variable in x. The norm becomes the least trace norm of any matrix that
holds them, which is a norm of the entries, and the matrix that attains it is kept beside x as factors.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from optdsl import operators
from optdsl.analysis.affine import Affine, Layout
from optdsl.analysis.normal_form import LinearTerm, NormalForm, Term, Total
from optdsl.analysis.spectral import variable_under
from optdsl.arrays import Array, is_scalar, spread, take, times
from optdsl.atoms import Atom, Coupled, Elementwise
from optdsl.expressions import Variable
from optdsl.operators import Operator, Selection
from optdsl.operators.combinations import Product, Sum
from optdsl.operators.low_rank import LowRank, Pattern
from optdsl.operators.singular import Factors

SAMPLED_FROM = 2**21  # entries of a variable from which no stage holds it whole
FACTORED_FROM = 2**25  # and from which the result does not either


class Factored(np.ndarray):
    """x, with the factors of its low-rank variables by name."""

    factors: Mapping[str, Factors] = {}

    @staticmethod
    def of(x: Array, name: str, factors: Factors) -> Factored:
        view = x.view(Factored)
        view.factors = {name: factors}
        return view


class Completion(NamedTuple):
    variable: Variable
    term: Term  # the norm

    @property
    def weight(self) -> float:
        return float(np.sum(self.term.weights) * abs(self.term.argument.scale))


class LeastTraceNorm(Atom):
    """The least trace norm among the matrices with the given entries. It has no cheap value or prox."""

    nonnegative = True


def find_completion(form: NormalForm) -> Completion | None:
    if isinstance(form.layout, SampledLayout):
        return form.layout.completion
    total = form.objective
    term = next((term for term in total.terms if getattr(term.atom, "is_trace_norm", False)), None)
    if term is None or form.conditions or total.formulas or not np.isfinite(np.sum(term.weights)):
        return None
    variable = variable_under(term.argument, form.layout, term.shape)
    losses = [loss for loss in total.terms if loss is not term]
    if variable is None or variable.symmetric or not variable.size or not all(map(_is_smooth_loss, losses)):
        return None
    blocks = [part.argument.blocks.get(variable) for part in (*losses, *total.linear)]  # type: ignore[attr-defined]
    gathers = [gather for block in blocks if block is not None for gather in _gathers(block)]
    return Completion(variable, term) if gathers and None not in gathers else None


def entries_read(form: NormalForm, completion: Completion) -> int:
    """About how many entries the losses read."""
    counts = [0]
    for term in form.objective.terms:
        if term is not completion.term and completion.variable in term.argument.blocks:
            factors = (term.weights, term.argument.scale)
            counts.append(
                min(term.argument.size if is_scalar(f) else int(np.count_nonzero(f)) for f in factors)
            )
    return sum(counts)


def _is_smooth_loss(term: Term) -> bool:
    is_finite = np.isfinite(np.sum(term.weights) + np.sum(term.argument.scale))
    is_smooth = isinstance(term.atom, Elementwise | Coupled) and term.atom.smooth
    return is_smooth and term.atom.domain[0] == -np.inf and term.is_convex and is_finite


def _gathers(block: Operator) -> Iterator[Selection | None]:
    """The selections by which a map reads its argument; None for any other way."""
    if isinstance(block, Product | Sum):
        for part in block.parts if isinstance(block, Sum) else [block.inner]:
            yield from _gathers(part)
    else:
        yield block if isinstance(block, Selection) else None


class SampledLayout(Layout):
    """The completed variable's unknowns are its entries in `pattern`, and come last."""

    def __init__(self, whole: Layout, completion: Completion, pattern: Pattern) -> None:
        self.completion, self.pattern, variable = completion, pattern, completion.variable
        self.readers = {other: reader for other, reader in whole.readers.items() if other is not variable}
        self.slices, self.size = {}, 0
        for other, count in (*((v, r.shape[1]) for v, r in self.readers.items()), (variable, pattern.count)):
            self.slices[other] = slice(self.size, self.size + count)
            self.size += count
        self._names = [other.name for other in whole.slices]

    def unpack(self, x: Array) -> dict[str, Array]:
        variable = self.completion.variable
        factors = x.factors[variable.name]
        matrix = LowRank(factors) if variable.size >= FACTORED_FROM else factors.dense()
        values = super().unpack(x) | {variable.name: matrix}
        return {name: values[name] for name in self._names}

    def pack(self, values: Mapping[Variable, Array]) -> Array:
        variable = self.completion.variable
        x = super().pack({other: value for other, value in values.items() if other is not variable})
        factors = Factors.of(getattr(given := values.get(variable, 0.0), "factors", given), variable.shape)
        return Factored.of(x, variable.name, factors)


def sampled(form: NormalForm, completion: Completion) -> NormalForm:
    """The same model over a `SampledLayout`."""
    if isinstance(form.layout, SampledLayout):
        return form
    variable, given = completion.variable, form.objective
    total, sharing = Total(constant=given.constant), dict[Hashable, list[Any]]()
    for part in (*given.terms, *given.linear):
        if part is not completion.term:
            sharing.setdefault(part.argument.key, []).append(part)  # type: ignore[attr-defined]
    parts = [part for group in sharing.values() for part in _live_rows(group, variable, total)]
    blocks = {block.key: block for part in parts if (block := part.argument.blocks.get(variable)) is not None}
    positions = np.concatenate([gather.positions for b in blocks.values() for gather in _gathers(b)])  # type: ignore[union-attr]
    positions.sort()
    positions = positions[np.diff(positions, prepend=-1) > 0]
    # A product with the identity is no plain entry of x, so the losses stay losses and are not folded.
    blocks = {key: Product(_narrowed(b, positions), Selection(len(positions))) for key, b in blocks.items()}
    for part in parts:
        if (block := part.argument.blocks.get(variable)) is not None:
            part = _with(
                part, replace(part.argument, blocks={**part.argument.blocks, variable: blocks[block.key]})
            )
        (total.terms if isinstance(part, Term) else total.linear).append(part)
    entries = Affine({variable: Selection(len(positions))}, len(positions))
    total.terms.append(Term(LeastTraceNorm(), entries, completion.weight, completion.term.origin))
    narrow = copy(form)
    narrow.objective = total
    narrow.layout = SampledLayout(form.layout, completion, Pattern(variable.shape, positions))
    return narrow


def _with(part: Any, argument: Affine) -> Any:
    return replace(part, argument=argument) if isinstance(part, Term) else part._replace(argument=argument)


def _live_rows(parts: list[Any], variable: Variable, total: Total) -> list[Any]:
    """Parts of one map, on the rows that a mask leaves and in the matrix's order. The rest is constant."""
    first = parts[0].argument
    block = first.blocks.get(variable)
    if not isinstance(block, Selection) or any(isinstance(getattr(p, "atom", None), Coupled) for p in parts):
        return parts
    live = np.zeros(first.size, dtype=bool)
    for part in parts:
        live |= (part.weights != 0) & (part.argument.scale != 0)
    if len(first.blocks) == 1:
        live &= block.scale != 0
    rows = np.flatnonzero(live)
    rows = rows if block.index is None else rows[np.argsort(block.index[rows])]
    picker = Selection(first.size, rows)
    blocks = {other: operators.compose(picker, own) for other, own in first.blocks.items()}
    kept: list[Any] = []
    for part in parts:
        old, weights = part.argument, take(part.weights, rows)
        argument = Affine(blocks, len(rows), take(old.scale, rows), take(old.offset, rows))
        if isinstance(part, LinearTerm):
            kept.append(part._replace(weights=weights, argument=argument))
            continue
        if len(rows) < first.size:
            total.constant += float(
                spread(times(part.weights, part.atom.value(old.offset)), old.size)[~live].sum()
            )
        kept.append(Term(part.atom.restricted(rows), argument, weights, part.origin))
    return kept


def _narrowed(block: Operator, positions: Array) -> Operator:
    """The same map, of the entries at `positions`."""
    if isinstance(block, Product):
        return Product(block.outer, _narrowed(block.inner, positions))
    if isinstance(block, Sum):
        return Sum([_narrowed(part, positions) for part in block.parts], (block.shape[0], len(positions)))
    assert isinstance(block, Selection)
    index = (
        None if np.array_equal(block.positions, positions) else np.searchsorted(positions, block.positions)
    )
    return Selection(len(positions), index, block.scale)


def sampled_if_large(form: NormalForm) -> NormalForm:
    completion = find_completion(form) if form.layout.size >= SAMPLED_FROM else None
    if completion and 2 * entries_read(form, completion) <= completion.variable.size >= SAMPLED_FROM:
        return sampled(form, completion)
    return form
