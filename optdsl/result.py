"""What a solve returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optdsl.arrays import Array
from optdsl.errors import ModelError, did_you_mean
from optdsl.expressions import Expression, Model, Values
from optdsl.operators.low_rank import LowRank
from optdsl.operators.singular import Factors
from optdsl.status import Progress, Status


@dataclass(frozen=True, eq=False)
class Result:
    status: Status
    objective: float  # the model's value at the returned point
    variables: dict[str, Array]
    solver: str
    iterations: int
    seconds: float
    tol: float
    certificate: str  # what the status rests on, such as "duality gap" or "residuals"
    gap: float  # how far the objective may be from the optimum, relative to its size
    residual: float  # the largest violation of a constraint, relative to the size of its terms
    duals: dict[str | int, Array]  # by the constraint's name, or by its position if it has none
    history: list[Progress] = field(repr=False)
    message: str  # why the model is infeasible or unbounded, or what else there is to know
    model: Model = field(repr=False)
    given: tuple[tuple[Expression, Any], ...] = field(repr=False)  # the params' values in this solve
    seed: int = 0
    factors: dict[str, Factors] = field(default_factory=dict, repr=False)  # of low-rank variables

    @property
    def nonzeros(self) -> int:
        """Among the variables that are arrays, which leaves out an intercept."""
        arrays = (value for value in self.variables.values() if np.ndim(value))
        return sum(value.nonzeros if isinstance(value, LowRank) else int(np.count_nonzero(value)) for value in arrays)

    def __getitem__(self, key: str | Expression) -> Array:
        """A variable, or any named or given expression, at the solution."""
        if isinstance(key, str):
            if key in self.variables:
                value = self.variables[key]
                return value.to_dense() if isinstance(value, LowRank) else value
            if key not in self.model.names:
                names = list({**self.variables, **self.model.names})
                hint = did_you_mean(key, names) or f"it has {', '.join(names)}"
                raise ModelError(f"the model has no name {key!r}", hint)
            key = self.model.names[key]
        solution = [(variable, self.variables[variable.name]) for variable in self.model.variables]
        return Values([*self.given, *solution], self.seed).numeric(key)
