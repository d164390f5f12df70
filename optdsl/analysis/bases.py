"""Chooses the basis in which each variable's unknowns are held.

If a variable meets nonsmooth functions and constraints only through one orthogonal transform, its unknowns
are that transform's coefficients. So l1(dct(u)) is a plain l1 penalty, with its prox and its duality gap.
"""

from __future__ import annotations

from collections.abc import Sequence

from optdsl.atoms import Atom
from optdsl.expressions import Call, Expression, Variable, walk


def is_orthogonal(node: Expression) -> bool:
    return isinstance(node, Call) and getattr(node.function, "is_orthogonal", False)


def preferred_bases(summands: Sequence[Expression], conditions: Sequence[Expression]) -> dict[Variable, Call]:
    """The transform of each such variable, from the rewritten model."""
    kinked = [
        node
        for node in walk(summands)
        if isinstance(node, Call) and issubclass(node.function, Atom) and node.function.smooth is not True
    ]
    found: dict[Variable, list[Call | None]] = {}
    for node in walk([*kinked, *conditions], lambda node: not _transformed_variable(node)):
        if isinstance(node, Variable):
            found.setdefault(node, []).append(None)
        elif isinstance(node, Call) and _transformed_variable(node):
            found.setdefault(node.operands[0], []).append(node)  # type: ignore[arg-type]
    return {variable: call for variable, (call, *others) in found.items() if call is not None and not others}


def _transformed_variable(node: Expression) -> bool:
    if not is_orthogonal(node):
        return False
    (variable,) = node.args
    return (
        isinstance(variable, Variable)
        and not variable.symmetric
        and variable.is_complex == node.is_complex
        and variable.size > 1
    )
