"""What these methods share."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

from optdsl.analysis import Composite
from optdsl.analysis.normal_form import Term
from optdsl.solvers.base import Refusal, Step


def spectral_term(composite: Composite, trait: str, words: str) -> Term:
    """The first loose term whose atom has the trait."""
    for part in composite.loose:
        if isinstance(part, Term) and getattr(part.atom, trait, False):
            return part
    raise Refusal(f"it needs a {words} term")


def refuse_loose(composite: Composite, taken: Sequence[Any]) -> None:
    """Refuse a model that is not convex, or has a loose part or a budget other than those `taken`."""
    shares = composite.budgets.shares if composite.budgets else []
    for part in [*composite.loose, *(share.condition for share in shares)]:
        if not any(part is other for other in taken):
            raise Refusal("does not split over entries", part.origin)
    for term in composite.form.objective.terms:
        if not term.is_convex:
            raise Refusal("is not convex", term.origin)


def pausing(work: Generator[None, None, Any], iterations: int) -> Generator[Step, None, Any]:
    """The work's result, with each of its pauses as a chance for the driver to stop."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value
        yield Step(iterations)
