"""A whole model: an objective, constraints, and the names that its user gave."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from optdsl.errors import ModelError, ShapeError
from optdsl.expressions.graph import Constraint, Expression, Parameter, Variable, walk


@dataclass(frozen=True, eq=False)
class Model:
    objective: Expression
    maximize: bool = False
    # The links of a chain, and the members of a family, share a name and a span.
    constraints: tuple[Constraint, ...] = ()
    # Data, params, variables and lets of a model text, in the order of their statements.
    names: Mapping[str, Expression] = field(default_factory=dict)
    text: str | None = field(default=None, repr=False)  # what the model was built from, if not from Python
    files: tuple[Path, ...] = ()  # those that its text loaded

    def __post_init__(self) -> None:
        objective = self.objective
        if objective.size != 1:
            cause = f"the objective has shape {objective.shape}, and must be one number"
            raise ShapeError(cause, "add up its entries with sum(...)", objective.span)
        if objective.is_complex:
            raise ModelError("the objective is complex", "take real(...) of it", objective.span)
        if not self.variables:
            raise ModelError("the model has no variable", "declare one, such as var x[n]", objective.span)
        names = [variable.name for variable in self.variables]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ModelError(f"two variables are named {twice}", "give each its own name")

    @cached_property
    def nodes(self) -> list[Expression]:
        """Every node, arguments first."""
        sides = (side for constraint in self.constraints for side in (constraint.left, constraint.right))
        return list(walk([self.objective, *sides, *self.names.values()]))

    @cached_property
    def largest_size(self) -> int:
        return max(node.size for node in self.nodes)

    @cached_property
    def is_sharded(self) -> bool:
        return any(node.is_sharded for node in self.nodes)

    def __getstate__(self) -> dict[str, object]:
        """Arguments go first, so that pickling a long sum does not recurse."""
        return {"nodes": self.nodes} | vars(self)

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        """In the order in which they were made."""
        found = (node for node in self.nodes if isinstance(node, Variable))
        return tuple(sorted(found, key=lambda variable: variable.serial))

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {node.name: node for node in self.nodes if isinstance(node, Parameter)}
