"""Catches labels of 0 and 1 where a margin loss needs -1 and +1."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from optdsl.analysis.normal_form import Origin, Term, Total
from optdsl.arrays import is_scalar, spread
from optdsl.atoms import Elementwise
from optdsl.errors import DataError
from optdsl.expressions import Sign


class Evidence(NamedTuple):
    """What some rows of one term show."""

    origin: Origin
    ignores_rows: bool
    labels: set[float]  # the least and the greatest that are not 0


def check_labels(objective: Total) -> None:
    """Such labels multiply the scores inside the loss, so one class costs the same whatever the model says.

    Weights of 0 and 1 stand outside the loss, or make it 0. Cross-entropy has two terms of the scores.
    """
    if any(not is_scalar(term.argument.scale) and not term.argument.scale.all() for term in objective.terms):
        judge_labels([label_evidence(objective)])


def label_evidence(objective: Total) -> dict[str, Evidence]:
    found = {}
    for term in objective.terms:
        if evidence := _evidence(term):
            others = [part.argument for part in objective.linear]
            others += [other.argument for other in objective.terms if other is not term]
            if all(other.key != term.argument.key for other in others):
                found[term.origin.words()] = evidence
    return found


def judge_labels(shards: list[dict[str, Evidence]]) -> None:
    """A shard may hold one class alone, so it takes all of them to tell."""
    for words in dict.fromkeys(words for shard in shards for words in shard):
        parts = [shard[words] for shard in shards if words in shard]
        if any(part.ignores_rows for part in parts) and len({x for part in parts for x in part.labels}) == 1:
            raise DataError(
                f"the labels in {words} are 0 and 1, so rows labelled 0 count for nothing",
                "a margin loss needs -1 and +1: write signs(y) for y",
                parts[0].origin.span,
            )


def _evidence(term: Term) -> Evidence | None:
    atom, argument = term.atom, term.argument
    if is_scalar(scale := argument.scale) or not isinstance(atom, Elementwise):
        return None
    if atom.monotone is Sign.UNKNOWN or not term.is_convex or np.isfinite(atom.domain).any():
        return None
    counted = spread(term.weights != 0, argument.size)
    labels = scale[counted & (scale != 0)]
    ignored = counted & (scale == 0) & (atom.value(spread(argument.offset, argument.size)) != 0)
    return Evidence(term.origin, bool(ignored.any()), {labels.min(), labels.max()} if len(labels) else set())
