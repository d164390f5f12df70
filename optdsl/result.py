"""What a solve returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np

from optdsl.arrays import Array
from optdsl.errors import ModelError, did_you_mean
from optdsl.expressions import Expression, Model, Values, as_expression
from optdsl.expressions.labels import Labels, axis_labels
from optdsl.expressions.prediction import Predictor, prediction_of
from optdsl.operators.low_rank import LowRank
from optdsl.operators.singular import Factors
from optdsl.report import report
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
        return sum(
            value.nonzeros if isinstance(value, LowRank) else int(np.count_nonzero(value)) for value in arrays
        )

    @property
    def solution(self) -> list[tuple[Expression, Array]]:
        return [(variable, self.variables[variable.name]) for variable in self.model.variables]

    def values(self) -> Values:
        """A reading of the data at the solution."""
        return Values([*self.given, *self.solution], self.seed)

    def __getitem__(self, key: str | Expression) -> Array:
        """A variable, or any named or given expression, at the solution."""
        if isinstance(key, str) and key in self.variables:
            return self.variables[key]
        return self.values().numeric(named_node(self.model, key))

    def frame(self, *names: str, nonzero: bool = False) -> Any:
        """A polars frame with a row for each entry of the named variables, or of all, beside its labels."""
        arrays = {name: self[name] for name in names} or self.variables
        frame = entries_frame(arrays, axis_labels(self.model, self.values()))
        return frame.filter(np.concatenate([np.ravel(a) != 0 for a in arrays.values()])) if nonzero else frame

    def predict(self, formula: str | Expression | None = None, /, **rows: Any) -> Array:
        """A let on new rows of the named data, with the training transforms. By default, the prediction."""
        inputs = {name: named_node(self.model, name) for name in rows}
        if not inputs or not all(node.is_constant and node.shape for node in inputs.values()):
            raise ModelError("predict takes new rows of data, by name", "write, for example, predict(X=new)")
        model, features = (
            self.model,
            [node for node in inputs.values() if node.ndim > 1] or [*inputs.values()],
        )
        target = prediction_of(model, features) if formula is None else named_node(model, formula)
        return Predictor(model, self.values(), target, inputs)(rows)

    def __str__(self) -> str:
        return report(self)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"


def named_node(model: Model, key: str | Expression) -> Expression:
    if not isinstance(key, str):
        return as_expression(key)
    names = {**{variable.name: variable for variable in model.variables}, **model.parameters, **model.names}
    table, _, column = key.partition(".")
    if column and table in names:
        return names[table][column]
    if key not in names:
        raise ModelError(
            f"the model has no name {key!r}", did_you_mean(key, names) or f"it has {', '.join(names)}"
        )
    return names[key]


def entries_frame(arrays: Mapping[str, Array], labels: Mapping[str, tuple[Labels | None, ...]]) -> Any:
    """Its columns are those of a saved CSV file."""
    import polars as pl

    frames = []
    for name, array in arrays.items():
        entries, shape = np.ravel(array), np.shape(array)
        columns: dict[str, Any] = {"variable": pl.repeat(name, len(entries), eager=True)}
        for axis, index in enumerate(np.indices(shape).reshape(len(shape), len(entries))):
            suffix = f"_{axis + 1}" * (axis > 0)
            columns[f"index{suffix}"] = index
            if along := labels.get(name, [None] * len(shape))[axis]:
                columns[f"label{suffix}"] = pl.Series(along).gather(index)
        parts = {"value": entries.real} | ({"imaginary": entries.imag} if np.iscomplexobj(entries) else {})
        frames.append(pl.DataFrame(columns | parts))
    frame = pl.concat(frames, how="diagonal")
    return frame.select(sorted(frame.columns, key=lambda column: column in ("value", "imaginary")))
