"""Lets `frame @ x`, `series - x` and `operator @ x` reach the expression on their right.

NumPy, SciPy's sparse types and pandas' arithmetic hand over by protocols of their own. The methods below
have none: they raise on an operand that they do not know, where Python expects NotImplemented. Each is
wrapped to return that for an expression, and is otherwise untouched. No library is imported for this.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

_ARITHMETIC = ("add", "sub", "mul", "truediv", "matmul", "pow", "le", "ge", "eq")
_pending = {
    ("scipy.sparse.linalg", "LinearOperator"): ("matmul", "mul", "truediv"),
    ("pandas", "DataFrame"): ("matmul",),
    ("pandas", "Series"): ("matmul",),
    ("polars", "DataFrame"): _ARITHMETIC,
    ("polars", "Series"): _ARITHMETIC,
}


def defer_to(kind: type) -> None:
    """Wrap the methods of those libraries that are loaded by now, once each."""
    for key in list(_pending):
        if (owner := getattr(sys.modules.get(key[0]), key[1], None)) is not None:
            for name in _pending.pop(key, ()):
                if method := vars(owner).get(f"__{name}__"):
                    setattr(owner, f"__{name}__", _deferring(method, kind))


def _deferring(method: Callable[[Any, Any], Any], kind: type) -> Callable[[Any, Any], Any]:
    @wraps(method)
    def deferring(self: Any, other: Any) -> Any:
        return NotImplemented if isinstance(other, kind) else method(self, other)

    return deferring
