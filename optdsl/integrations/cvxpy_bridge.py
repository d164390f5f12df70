"""A CVXPY problem as a Problem, by a table of its atoms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import scipy.sparse as sp

from optdsl.errors import DataError, ModelError, UnsupportedError
from optdsl.expressions import FUNCTIONS, Constraint, Expression, Model, Parameter, Variable, as_expression
from optdsl.problem import Problem
from optdsl.result import Result
from optdsl.status import Status

Rule = Callable[..., Any]  # of the CVXPY atom and its converted arguments


def _call(name: str, *arguments: Any, **keywords: Any) -> Expression:
    return FUNCTIONS[name](*arguments, **keywords)


def _plain(name: str) -> Rule:
    return lambda atom, *arguments: _call(name, *arguments)


def _along(name: str) -> Rule:
    return lambda atom, x: _call(name, x, **_axis(atom))


def _axis(atom: Any) -> dict[str, Any]:
    return {} if getattr(atom, "axis", None) is None else {"axis": atom.axis}


def _number(setting: Any) -> float:
    if hasattr(setting, "parameters") and setting.parameters():
        raise ModelError("a Parameter cannot stand here")
    return float(getattr(setting, "value", setting))


def _reshape(atom: Any, x: Expression) -> Expression:
    if atom.order == "C":
        return _call("reshape", x, atom.shape)
    return _call("reshape", x.T, atom.shape[::-1]).T


def _moved(atom: Any, x: Expression) -> Expression:
    """For any atom that only picks entries: it is asked where each one goes."""
    positions = np.asarray(atom.numeric([np.arange(x.size).reshape(x.shape)]), dtype=np.intp)
    return _call("reshape", x, -1)[positions.reshape(atom.shape)]


def _folded(name: str) -> Rule:
    def rule(atom: Any, *sides: Expression) -> Expression:
        return reduce(FUNCTIONS[name], sides)

    return rule


def _relative_entropy(atom: Any, a: Expression, b: Expression) -> Expression:
    return _call("kl", a, b) + a - b


def _quad_over_lin(atom: Any, x: Expression, s: Expression) -> Expression:
    if not s.is_constant:
        return _call("quad_over_lin", x, s, **_axis(atom))
    return _call("sumsq", x, **_axis(atom)) / s


def _power(atom: Any, x: Expression) -> Expression:
    """CVXPY keeps x at or above zero for every power but the even ones."""
    p = _number(atom.p)
    if p > 1 and p % 2 == 1:
        raise ModelError(
            "an odd power also bounds its argument", "write power(abs(x), p) or power(pos(x), p)"
        )
    return _call("inv_pos", x) if p == -1 and "inv_pos" in FUNCTIONS else x**p


def _geo_mean(atom: Any, x: Expression) -> Expression:
    if len(set(atom.w)) > 1 or len(atom.w) != x.size:
        raise ModelError("its weights are not equal", "maximize a weighted sum of logs")
    return _call("geo_mean", x)


def _diagonal(atom: Any, x: Expression) -> Expression:
    if atom.k:
        raise ModelError("only the main diagonal is known")
    return _call("diag", x)


_SAME = ("abs", "exp", "log", "log1p", "logistic", "real", "imag", "conj", "lambda_max", "sin", "cos", "tanh")
_ELEMENTWISE: dict[str, Rule] = {
    "AddExpression": _folded("+"),
    "multiply": _plain("*"),
    "DivExpression": _plain("/"),
    "maximum": _folded("max"),
    "minimum": _folded("min"),
    "kl_div": _plain("kl"),
    "rel_entr": _relative_entropy,
}
_ATOMS: dict[str, Rule] = {
    **_ELEMENTWISE,
    **{name: _plain(name) for name in _SAME},
    "NegExpression": _plain("-()"),
    "MulExpression": lambda atom, a, b: a @ b if a.ndim and b.ndim else a * b,
    "Wrap": lambda atom, x: x,
    "Promote": lambda atom, x: x + np.zeros(atom.shape),
    "broadcast_to": lambda atom, x: x + np.zeros(atom.shape),
    "index": lambda atom, x: x[atom._orig_key],
    "special_index": _moved,
    "upper_tri": _moved,
    "transpose": lambda atom, x: x.T if atom.axes is None else _moved(atom, x),
    "reshape": _reshape,
    "Hstack": lambda atom, *parts: _call("hstack", list(parts)),
    "Vstack": lambda atom, *parts: _call("vstack", list(parts)),
    "diag_vec": _diagonal,
    "diag_mat": _diagonal,
    "Trace": _plain("trace"),
    "trace": _plain("trace"),
    "cumsum": _along("cumsum"),
    "Sum": _along("sum"),
    "max": _along("max"),
    "min": _along("min"),
    "norm1": _along("l1"),
    "norm_inf": _along("linf"),
    "log_sum_exp": _along("logsumexp"),
    "Pnorm": lambda atom, x: _call("norm", x, _number(atom.original_p), **_axis(atom)),
    "Power": _power,
    "power": _power,
    "huber": lambda atom, x: 2 * _call("huber", x, _number(atom.M)),
    "HuberAtom": lambda atom, x: 2 * _call("huber", x, _number(atom.M)),
    "entr": _plain("entropy"),
    "quad_over_lin": _quad_over_lin,
    "QuadForm": _plain("quad_form"),
    "MatrixFrac": _plain("matrix_frac"),
    "sum_largest": lambda atom, x: _call("sum_largest", x, atom.k, **_axis(atom)),
    "GeoMean": _geo_mean,
    "geo_mean": _geo_mean,
    "log_det": _plain("logdet"),
    "sigma_max": _plain("spectral"),
    "normNuc": _plain("nuclear"),
}
_RELATIONS: dict[str, Callable[..., Any]] = {
    "Equality": lambda left, right: left == right,
    "Inequality": lambda left, right: left <= right,
    "Zero": lambda x: x == 0,
    "NonNeg": lambda x: x >= 0,
    "NonPos": lambda x: x <= 0,
    "PSD": lambda x: (x + x.T) / 2 >> 0,
}
_ATTRIBUTES: dict[str, Callable[[Variable], Constraint]] = {
    **dict.fromkeys(("nonneg", "pos"), lambda x: x >= 0),
    **dict.fromkeys(("nonpos", "neg"), lambda x: x <= 0),
    "PSD": lambda x: x >> 0,
    "NSD": lambda x: x << 0,
}


class Converted(Problem):
    """Reads the CVXPY Parameters before each solve, and writes the values and duals back after it."""

    def __init__(self, source: Any) -> None:
        if not hasattr(source, "objective") or not hasattr(source, "constraints"):
            raise ModelError(f"from_cvxpy takes a cvxpy.Problem, not a {type(source).__name__}")
        self.source = source
        self._variables: list[tuple[Any, Variable]] = []
        self._parameters: list[tuple[Any, Parameter]] = []
        self._implied: list[Constraint] = []
        self._known: dict[int, Expression] = {}
        objective = self._converted(source.objective.args[0])
        constraints = [self._constraint(constraint) for constraint in source.constraints]
        names: dict[str, Expression] = {variable.name: variable for _, variable in self._variables}
        super().__init__(
            Model(objective, source.objective.NAME == "maximize", (*constraints, *self._implied), names)
        )
        self._known = {}

    def solve(self, *arguments: Any, **settings: Any) -> Result:
        for theirs, ours in self._parameters:
            ours.value = _value_of(theirs)
        result = super().solve(*arguments, **settings)
        has_point = result.status not in (Status.INFEASIBLE, Status.UNBOUNDED)
        for theirs, variable in self._variables:
            theirs.save_value(np.array(result[variable.name]) if has_point else None)
        for position, constraint in enumerate(self.source.constraints):
            dual = result.duals.get(position) if has_point else None
            constraint.dual_variables[0].save_value(
                None if dual is None else np.reshape(dual, constraint.shape)
            )
        return result

    def _constraint(self, constraint: Any) -> Constraint:
        kind = type(constraint).__name__
        if kind not in _RELATIONS:
            raise UnsupportedError(
                f"from_cvxpy cannot take a {kind} constraint", "write it with <=, == or >>"
            )
        return replace(_RELATIONS[kind](*self._arguments(constraint, broadcasts=True)), name=None)

    def _converted(self, root: Any) -> Expression:
        pending = [root]
        while pending:  # with its own stack, since a long sum may be deeper than Python's
            node = pending[-1]
            if waiting := [arg for arg in node.args if id(arg) not in self._known]:
                pending += waiting[::-1]
            elif id(pending.pop()) not in self._known:
                self._known[id(node)] = self._atom(node) if node.args else self._leaf(node)
        return self._known[id(root)]

    def _arguments(self, node: Any, broadcasts: bool) -> list[Expression]:
        """A promoted scalar stays one where it broadcasts, so that spellings such as max(x, 0) show."""
        bare = [arg.args[0] if type(arg).__name__ == "Promote" else arg for arg in node.args]
        fits = broadcasts and any(arg.shape == node.shape for arg in bare)
        return [self._converted(arg) for arg in (bare if fits else node.args)]

    def _atom(self, atom: Any) -> Expression:
        kind = type(atom).__name__
        base = next((base.__name__ for base in type(atom).__mro__ if base.__name__ in _ATOMS), None)
        if base is None or base != kind and base != "Wrap" and kind != f"{base}Approx":
            if atom.is_constant() and not atom.parameters():
                return as_expression(atom.value)
            raise UnsupportedError(
                f"from_cvxpy cannot take the atom {kind}", "docs/ecosystem.md lists the atoms"
            )
        arguments = self._arguments(atom, broadcasts=base in _ELEMENTWISE)
        try:
            result = _ATOMS[base](atom, *arguments)
        except ModelError as error:
            raise UnsupportedError(f"from_cvxpy cannot take this {kind}: {error.cause}", error.hint) from None
        return result if result.shape == atom.shape else _call("reshape", result, atom.shape)

    def _leaf(self, leaf: Any) -> Expression:
        if leaf.variables():
            return self._variable(leaf)
        if not leaf.parameters():
            return as_expression(_value_of(leaf))
        self._parameters.append((leaf, Parameter(_value_of(leaf), leaf.name())))
        return self._parameters[-1][1]

    def _variable(self, leaf: Any) -> Variable:
        marked = {name for name, value in leaf.attributes.items() if value is not None and value is not False}
        for name in marked - {*_ATTRIBUTES, "symmetric", "complex", "bounds"}:
            raise UnsupportedError(f"from_cvxpy cannot take the {name} variable {leaf.name()}")
        is_taken = any(variable.name == leaf.name() for _, variable in self._variables)
        name, symmetric = (
            f"{leaf.name()}_{leaf.id}" if is_taken else leaf.name(),
            marked & {"symmetric", "PSD", "NSD"},
        )
        variable = Variable(leaf.shape, name, symmetric=bool(symmetric), complex="complex" in marked)
        self._variables.append((leaf, variable))
        self._implied += [rule(variable) for name, rule in _ATTRIBUTES.items() if name in marked]
        if "bounds" in marked:
            lower, upper = (self._converted(end) if hasattr(end, "args") else end for end in leaf.bounds)
            self._implied += [variable >= lower, variable <= upper]
        return variable


def _value_of(leaf: Any) -> Any:
    value = leaf.value
    if value is None:
        raise DataError(f"the Parameter {leaf.name()} has no value", "set its value first")
    return value if sp.issparse(value) or np.ndim(value) else np.asarray(value).item()


def from_cvxpy(problem: Any) -> Problem:
    """The Problem that a `cvxpy.Problem` states. Solving it sets the values of the CVXPY variables."""
    return Converted(problem)
