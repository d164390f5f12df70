"""Decides whether a model's rows are split into shards, or joined from them."""

from __future__ import annotations

from optdsl import sessions
from optdsl.analysis import Composite, NormalForm
from optdsl.analysis.shards import Split, split, split_in_memory
from optdsl.errors import ModelError, UnsupportedError
from optdsl.expressions import Model, Values
from optdsl.expressions.shipping import Unsplittable
from optdsl.expressions.spelling import Rewriter
from optdsl.expressions.spread import can_gather, gathered
from optdsl.solvers import Consensus, Request


def analyse_shards(model: Model, values: Values, rewrite: Rewriter | None) -> Composite:
    try:
        return split(model, values, rewrite)
    except Unsplittable as error:
        return joined(model, values, error)


def joined(model: Model, values: Values, otherwise: UnsupportedError) -> Composite:
    """The model on all its rows in this process, if no cluster is named and they fit."""
    if not (
        model.is_sharded and can_gather([values.stored(node) for node in model.nodes if node.is_sharded])
    ):
        raise otherwise from None
    return Composite(NormalForm(model, gathered(model.nodes, values)))


def as_asked(composite: Composite, request: Request) -> Composite:
    """Rows in memory are split for a cluster, or for a solver that works on shards alone."""
    if isinstance(composite, Split) or composite.conflict:
        return composite
    if composite.form.model.is_sharded and request.solver != Consensus.name:
        return composite
    with sessions.current() as session:
        shards = request.options.get("shards", max(session.slots, 2))
    if not isinstance(shards, int) or shards < 1:
        raise ModelError(f"the option shards is {shards!r}", "give a positive int")
    try:
        return split_in_memory(composite.form, shards)
    except Unsplittable as error:
        who = "a cluster" if session.is_remote else request.solver
        raise UnsupportedError(
            f"{who} cannot take this model: {error.cause}", error.hint, error.span
        ) from None
