"""`optdsl predict`: a fitted model on new rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optdsl.arrays import Array
from optdsl.cli.bindings import gather
from optdsl.errors import DataError, ModelError
from optdsl.expressions import Call, Expression, Model, Parameter, Values, walk
from optdsl.expressions.labels import class_labels
from optdsl.expressions.prediction import Predictor, prediction_of
from optdsl.language import Input
from optdsl.result import named_node
from optdsl.workflow.saving import Saved


def fitted_values(model: Model, saved: Saved, file: str, seed: int) -> Values:
    """The transforms are learned again from the training data, so those must be what was fitted."""
    for variable in model.variables:
        if variable.name not in saved.variables or np.shape(saved.variables[variable.name]) != variable.shape:
            cause = f"{file} holds no variable {variable.name} of shape {variable.shape}"
            raise DataError(cause, "give the model and the training data that it was fitted with")
    values = Values([(variable, saved.variables[variable.name]) for variable in model.variables], seed)
    if (recorded := saved.summary.get("objective")) is not None:
        objective = float(np.sum(values.numeric(model.objective)))
        if not np.isclose(objective, recorded, rtol=1e-5, atol=1e-9 * _size(model, values)):
            cause = (
                f"{file} records the objective {recorded:.8g}, and this model and data give {objective:.8g}"
            )
            raise DataError(cause, "give the training rows with --data, and the new rows with --new")
    return values


def _size(model: Model, values: Values) -> float:
    """Of the objective with every variable at zero, against which an exact fit's is rounding."""
    zeros = values.varied((variable, np.zeros(variable.shape)) for variable in model.variables)
    return float(np.nan_to_num(np.abs(zeros.numeric(model.objective)).sum(), posinf=0))


def new_rows(flags: Sequence[str], model: Model) -> dict[str, Any]:
    """Any data of the model may be replaced, even if its text gives it a value."""
    data = {
        name: Input("data", node.ndim if node.ndim == 1 else None, isinstance(node, Call))
        for name, node in model.names.items()
        if node.is_constant and node.shape and not isinstance(node, Parameter)
    }
    matrices = [name for name, wanted in data.items() if wanted.axes is None and not wanted.is_optional]
    if len(matrices) == 1 and not any("," in flag.partition("=")[0] for flag in flags):
        data |= {name: wanted._replace(is_optional=name not in matrices) for name, wanted in data.items()}
    return {name: value for name, value in gather(flags, [], data).items() if name in data}


def predictions(
    model: Model, fitted: Values, rows: Mapping[str, Any], let: str | None, unknown: Sequence[str]
) -> dict[str, Array]:
    """Columns by name. `unknown` lists the params whose fitted values were not given."""
    inputs = {name: model.names[name] for name in rows}
    target = prediction_of(model, list(inputs.values())) if let is None else named_node(model, let)
    for node in walk([target]):
        if isinstance(node, Parameter) and node.name in unknown:
            hint = f"add --set {node.name}=VALUE, or save the fit as .json or .npz"
            raise ModelError(f"the prediction uses {node.name}, and a saved CSV holds no params", hint)
    scores, name = np.atleast_1d(Predictor(model, fitted, target, inputs)(rows)), let or "prediction"
    scores = scores.reshape(len(scores), -1) if scores.ndim > 2 else scores
    classes = _classes(model, fitted, target) if let is None else ()
    if scores.ndim == 1:
        return {name: scores} | ({"class": np.take(classes, scores > 0)} if len(classes) == 2 else {})
    is_by_class = len(classes) == scores.shape[1]
    columns = {
        f"{name}[{label}]": scores[:, k]
        for k, label in enumerate(classes if is_by_class else range(scores.shape[1]))
    }
    return columns | ({"class": np.take(classes, scores.argmax(axis=1))} if is_by_class else {})


def _classes(model: Model, fitted: Values, target: Expression) -> Sequence[str]:
    """The labels of the one encoding that is not among the features, if a score decides between them."""
    features = {node.words() for node in walk([target])}
    found = class_labels(model, fitted, "signs" if target.ndim == 1 else "onehot")
    answers = [labels for words, labels in found.items() if words not in features]
    return answers[0] if len(answers) == 1 and (target.is_affine or target.ndim > 1) else ()
