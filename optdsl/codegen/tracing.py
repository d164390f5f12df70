"""Turns a NumPy formula into a kernel's text by running it on symbols.

It needs no source, so it works in a REPL, and it sees through helpers, closures and global constants.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class Symbol(NDArrayOperatorsMixin):
    """One number in a formula. Each operation on it adds a line to `lines`."""

    def __init__(self, text: str, lines: list[str]) -> None:
        self.text, self.lines = text, lines

    def _result(self, template: str, *operands: Any) -> Symbol:
        self.lines.append(f"v{len(self.lines)} = {template.format(*map(_spelled, operands))}")
        return Symbol(f"v{len(self.lines) - 1}", self.lines)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None) -> Symbol:
        if method != "__call__" or getattr(np, ufunc.__name__, None) is not ufunc:
            raise TypeError(f"{ufunc.__name__} is not one of NumPy's elementwise functions")
        return self._result(f"np.{ufunc.__name__}({', '.join(['{}'] * len(operands))})", *operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is np.where:
            return self._result("{1} if {0} else {2}", *arguments)
        if function is np.clip:
            t, low, high = arguments
            t = t if low is None else np.maximum(t, low)
            return t if high is None else np.minimum(t, high)
        if function in (np.zeros_like, np.ones_like):
            return float(function is np.ones_like)
        raise TypeError(f"np.{function.__name__} is not elementwise")

    def __bool__(self) -> bool:
        raise TypeError("it branches on a value, where np.where is needed")


def _spelled(operand: Any) -> str:
    if isinstance(operand, Symbol):
        return operand.text
    if not isinstance(operand, Real | np.bool_):
        raise TypeError(f"it uses a {type(operand).__name__}, where a number or a setting is needed")
    number = float(operand)
    return repr(number) if np.isfinite(number) else f"{'-' * (number < 0)}np.{abs(number)}"


def traced(
    method: Callable[..., Any], owner: type, fields: tuple[str, ...], arguments: tuple[str, ...]
) -> str:
    """The text of a method of `owner`, whose attributes `fields` are numbers. Or a TypeError."""
    lines: list[str] = []
    instance: Any = object.__new__(owner)
    vars(instance).update({name: Symbol(f"self.{name}", lines) for name in fields})
    result = _spelled(method(instance, *(Symbol(name, lines) for name in arguments)))
    return "\n    ".join([f"def traced(self, {', '.join(arguments)}):", *lines, f"return 1.0 * {result}\n"])
