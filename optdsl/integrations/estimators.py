"""A model over X and y as a scikit-learn estimator."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self
from warnings import warn

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from optdsl import language
from optdsl.arrays import Array
from optdsl.atoms.logistic import Logistic, Sigmoid
from optdsl.atoms.logsumexp import LogSumExp
from optdsl.data import Table
from optdsl.errors import ModelError, did_you_mean
from optdsl.expressions import Call, Expression, Model, Values, walk
from optdsl.expressions.dimensions import dependents
from optdsl.expressions.prediction import Predictor, prediction_of
from optdsl.expressions.spelling import Rewriter, operand_of
from optdsl.problem import Problem, parse
from optdsl.status import Status

_ACCEPTED: dict[str, Any] = {"accept_sparse": ("csr", "csc"), "dtype": (np.float64, np.float32)}


class _Estimator(BaseEstimator):
    def __init__(
        self,
        text: str,
        *,
        solver: str = "auto",
        tol: float | None = None,
        time_limit: float | None = None,
        threads: int | None = None,
        **params: Any,
    ) -> None:
        self.text, self.solver, self.tol, self.time_limit, self.threads = (
            text,
            solver,
            tol,
            time_limit,
            threads,
        )
        self._params = params

    def _declared(self) -> list[str]:
        with suppress(ModelError):  # which `fit` reports
            found = language.inputs(self.text) if isinstance(self.text, str) else {}
            return [name for name, wanted in found.items() if wanted.keyword == "param"]
        return []

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """A param of the model that keeps its default is None."""
        return dict.fromkeys(self._declared()) | self._params | super().get_params(deep)

    def set_params(self, **params: Any) -> Self:
        own = self._get_param_names()
        super().set_params(**{name: value for name, value in params.items() if name in own})
        known = self.get_params()
        for name in params.keys() - known.keys():
            if name not in language.inputs(self.text):
                raise ModelError(f"the model has no param {name!r}", did_you_mean(name, known))
        self._params = self._params | {name: value for name, value in params.items() if name not in own}
        return self

    def __getattr__(self, name: str) -> Any:
        if name in (params := vars(self).get("_params", {})):
            return params[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_params", {}):
            self._params = self._params | {name: value}
        else:
            super().__setattr__(name, value)

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        given = "".join(f", {name}={value!r}" for name, value in self._params.items() if value is not None)
        return f"{type(self).__name__}({self.text!r}{given})"[:N_CHAR_MAX]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _named(self, X: Array) -> Any:
        has_names = hasattr(self, "feature_names_in_") and isinstance(X, np.ndarray)
        return Table(tuple(self.feature_names_in_), X.T, "X") if has_names else X

    def _problem(self, X: Array, y: Array, data: Mapping[str, Any]) -> Problem:
        given = {name: value for name, value in self._params.items() if value is not None}
        known = language.inputs(self.text)
        for name in (given.keys() | data.keys()) - known.keys():
            raise TypeError(
                f"the model does not use {name}; {did_you_mean(name, known) or 'write it into the text'}"
            )
        if not {"X", "y"} <= known.keys():
            raise ModelError(
                "an estimator's model is over the data X and y", "name the features X, and the response y"
            )
        return parse(self.text, **{**given, **data, "X": self._named(X), "y": y})

    def _fit(self, problems: list[Problem], as_score: bool = False) -> None:
        results, self._predictors = [], []
        for problem in problems:
            result = problem.solve(
                self.solver, tol=self.tol, time_limit=self.time_limit, threads=self.threads
            )
            if result.status is Status.INTERRUPTED:
                raise KeyboardInterrupt
            if result.status is Status.INFEASIBLE:
                raise ModelError(f"the model is infeasible: {result.message}")
            if not result.status.is_solved:
                warn(f"the solve ended {result.status}. {result.message}", ConvergenceWarning, stacklevel=3)
            model, features = result.model, result.model.names["X"]
            target = prediction_of(model, [features], model.names["y"])
            if as_score and (score := operand_of(Rewriter()(target), Sigmoid)) is not None:
                target = score
            self._predictors.append(Predictor(model, result.values(), target, {"X": features}))
            results.append(result)
        self.variables_ = {
            name: np.array([result[name] for result in results]) if results[1:] else results[0][name]
            for name in results[0].variables
        }
        self.status_ = next((r.status for r in results if not r.status.is_solved), results[0].status)
        self.objective_ = sum(result.objective for result in results)
        self._name_coefficients(results)

    def _name_coefficients(self, results: list[Any]) -> None:
        """As in linear_model, where one variable has a row a feature and at most one other adds to it."""
        for stale in ("coef_", "intercept_"):
            self.__dict__.pop(stale, None)
        shapes = {name: np.shape(value) for name, value in results[0].variables.items()}
        weights = [name for name, shape in shapes.items() if shape[:1] == (self.n_features_in_,)][:1]
        others = [name for name in shapes if name not in weights]
        if weights and len(others) <= 1 and all(shapes[n] in ((), shapes[weights[0]][1:]) for n in others):
            coefficients = self.variables_[weights[0]]
            self.coef_ = coefficients if results[1:] else coefficients.T
            self.intercept_ = self.variables_[others[0]] if others else 0.0

    def _scores(self, X: Array) -> Array:
        check_is_fitted(self)
        X = self._named(validate_data(self, X, reset=False, **_ACCEPTED))
        scores = [predictor({"X": X}) for predictor in self._predictors]
        return np.column_stack(scores) if scores[1:] else scores[0]


class Regressor(RegressorMixin, _Estimator):
    """Fits the model `text` over X and y. Keywords other than the solver's are the model's params.

    It predicts the model's `let prediction`, or else the affine argument of the loss without y.
    """

    def fit(self, X: Array, y: Array, **data: Any) -> Self:
        """`data` binds any further names of the model, such as weights."""
        wanted = language.inputs(self.text).get("y")
        is_matrix = wanted is not None and wanted.axes == 2
        X, y = validate_data(self, X, y, y_numeric=True, multi_output=is_matrix, **_ACCEPTED)
        self._fit([self._problem(X, y, data)])
        return self

    def predict(self, X: Array) -> Array:
        return self._scores(X)


def _gives_probabilities(estimator: Classifier) -> bool:
    if hasattr(estimator, "_is_logit"):
        return estimator._is_logit
    return bool(re.search(r"\b(logistic|sigmoid|logsumexp|exp)\(", str(estimator.text)))


class Classifier(ClassifierMixin, _Estimator):
    """As `Regressor`, for labels of any kind.

    A model that encodes y with `onehot` or `ids` gets every class at once, and predicts a column for each.
    Any other gets two at a time, one against the rest, and predicts by the sign.
    """

    def fit(self, X: Array, y: Array, **data: Any) -> Self:
        X, y = validate_data(self, X, y, **_ACCEPTED)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ModelError("y holds only one class", "a classifier needs rows of two classes or more")
        if re.search(r"\b(onehot|ids)\(\s*y\s*\)", self.text):
            problems = [self._problem(X, codes, data)]
        else:
            sides = [codes == k for k in range(len(self.classes_))][len(self.classes_) == 2 :]
            low = -1.0 if _wants_signs(self._problem(X, 1.0 * sides[0], data).model) else 0.0
            problems = [self._problem(X, np.where(side, 1.0, low), data) for side in sides]
        self._fit(problems, as_score=True)
        rewritten = walk([Rewriter()(problems[0].model.objective)])
        self._is_logit = any(isinstance(n, Call) and n.function in (Logistic, LogSumExp) for n in rewritten)
        if hasattr(self, "coef_"):
            self.coef_, self.intercept_ = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        return self

    def decision_function(self, X: Array) -> Array:
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) else scores

    def predict(self, X: Array) -> Array:
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(axis=1) if scores.ndim > 1 else (scores > 0).astype(int)]

    @available_if(_gives_probabilities)
    def predict_proba(self, X: Array) -> Array:
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return expit(np.column_stack([-scores, scores]))
        return softmax(-np.logaddexp(0, -scores) if self._predictors[1:] else scores, axis=1)


def _wants_signs(model: Model) -> bool:
    """Of a model built on y in {0, 1}: whether y stands inside a loss, and is not made ±1 there already.

    Outside any loss, as in y*(X@w) - logistic(X@w), y is a count.
    """
    answers, values = dependents(model.nodes, [model.names["y"]]), Values()
    losses = [n for n in model.nodes if isinstance(n, Call) and not n.function.is_linear_in(n.operands)]
    inner: list[Expression] = [
        o for loss in losses if not loss.is_constant for o in loss.operands if o.is_affine
    ]
    return any(
        node.is_constant and id(node) in answers and np.ptp(np.abs(values.numeric(node))) > 0
        for node in walk(inner, lambda node: not node.is_constant)
    )
