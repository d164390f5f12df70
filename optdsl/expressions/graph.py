"""The immutable expression graph that both the text language and the Python API build."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, Shape
from optdsl.data import Sharded, Table, as_data
from optdsl.errors import ModelError, ShapeError, Span
from optdsl.expressions.deferring import defer_to

if TYPE_CHECKING:
    from optdsl.expressions.function import Function

MAX_ENTRIES = 2**34
MAX_GENERATED = 2**28  # entries of a dense array that a model makes from smaller data
_MAX_WORDS, _MAX_PRINTED = 100, 100_000  # characters

# Every function that a model can call, and the operators under names that no model can spell.
FUNCTIONS: dict[str, Callable[..., Expression]] = {}

_serial = count(1)


def _operator(symbol: str, reflected: bool = False) -> Callable[[Expression, Any], Expression]:
    if reflected:
        return lambda self, other: FUNCTIONS[symbol](other, self)
    return lambda self, other: FUNCTIONS[symbol](self, other)


class Expression:
    """A node of the graph. Nodes compare by building constraints, so key them by `id`."""

    shape: Shape = ()
    args: tuple[Expression, ...] = ()
    is_constant = True
    is_affine = True
    is_complex = False
    is_sharded = False  # of data whose rows are spread over files or a Dask array's blocks
    span: Span | None = None

    # NumPy and pandas hand their operators over to ours.
    __array_ufunc__ = None
    __pandas_priority__ = 5000

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __matmul__, __rmatmul__ = _operator("@"), _operator("@", reflected=True)
    __pow__, __rpow__ = _operator("^"), _operator("^", reflected=True)
    __getitem__ = _operator("[]")
    __hash__ = object.__hash__

    def __neg__(self) -> Expression:
        return FUNCTIONS["-()"](self)

    def __pos__(self) -> Expression:
        return self

    def __abs__(self) -> Expression:
        return FUNCTIONS["abs"](self)

    @property
    def T(self) -> Expression:
        return FUNCTIONS[".T"](self)

    def __le__(self, other: Any) -> Constraint:
        return Constraint.between(self, "<=", other)

    def __ge__(self, other: Any) -> Constraint:
        return Constraint.between(self, ">=", other)

    def __eq__(self, other: Any) -> Constraint:  # type: ignore[override]
        return Constraint.between(self, "==", other)

    def __rshift__(self, other: Any) -> Constraint:
        return Constraint.between(self, ">>", other)

    def __lshift__(self, other: Any) -> Constraint:
        return Constraint.between(self, "<<", other)

    __rrshift__, __rlshift__ = __lshift__, __rshift__

    def __lt__(self, other: Any) -> Constraint:
        raise ModelError("a constraint cannot be strict (<, > or !=)", "write <=, >= or ==")

    __gt__ = __ne__ = __lt__  # type: ignore[assignment]

    def __iter__(self) -> Iterator[Expression]:
        if not self.shape:
            raise TypeError("a scalar expression has no entries to iterate over")
        return (self[row] for row in range(self.shape[0]))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def sign(self) -> str:
        """'nonnegative', 'nonpositive', 'zero' or 'unknown', for the data as it is now."""
        from optdsl.expressions.convexity import infer

        return str(infer(self).sign.name).lower()

    @property
    def curvature(self) -> str:
        """'constant', 'affine', 'convex', 'concave' or 'unknown', for the data as it is now."""
        from optdsl.expressions.convexity import infer

        return "constant" if self.is_constant else str(infer(self).curvature.name).lower()

    def __str__(self) -> str:
        from optdsl.expressions.printing import to_text

        return to_text(self, width=_MAX_PRINTED)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}, shape {self.shape}>"

    def words(self) -> str:
        """The expression as its user wrote it, cut to fit in a message."""
        from optdsl.expressions.printing import to_text

        return _shortened(self.span.text if self.span else to_text(self, width=2 * _MAX_WORDS))


class Literal(Expression):
    """A Python value written in the model: a number, a string, None, a slice or a tuple of sizes."""

    def __init__(self, value: Any) -> None:
        if value != value:
            raise ModelError("a number in the model is NaN", "replace it with a real value")
        self.value = value
        self.is_complex = isinstance(value, complex)


class Data(Expression):
    """The user's array, frame or operator, held as it was given and read afresh by each solve.

    A `shape` other than its own views a single row or column as a vector. `psd` vouches for a matrix.
    """

    def __init__(self, source: Any, name: str | None = None, shape: Shape | None = None, psd: bool = False):
        self.source, self.name, self.psd = source, name, psd
        value = source if sp.issparse(source) else as_data(source)  # a solve checks the indices
        self.columns = value.names if isinstance(value, Table | Sharded) else None
        self.is_sharded = isinstance(value, Sharded)
        self.is_uneven = isinstance(value, list)  # groups of indices
        self.stored_shape: Shape = shape_of(value)
        self.shape = self.stored_shape if shape is None else shape
        self.is_complex = getattr(getattr(value, "dtype", None), "kind", "") == "c"


class Parameter(Expression):
    """A named value that may change between solves. It may be a formula of data and other parameters."""

    def __init__(self, value: Any, name: str | None = None) -> None:
        defer_to(Expression)
        self.name = name or f"param{next(_serial)}"
        self.fixes_shape = False
        self.shape = as_expression(value).shape
        self.value = value

    @property
    def value(self) -> Array:
        from optdsl.expressions.values import Values

        value = Values().numeric(self)
        return value if self.shape else value.item()

    @value.setter
    def value(self, value: Any) -> None:
        definition = as_expression(value)
        if self.fixes_shape:
            raise ModelError(f"{self.name} sets a size in the model", "build the model again to change it")
        if not definition.is_constant:
            raise ModelError(f"the param {self.name} depends on a variable", "use let for such a formula")
        if definition.shape != self.shape:
            raise ShapeError(f"{self.name} has shape {self.shape}, and its new value {definition.shape}")
        self.args, self.is_complex = (definition,), definition.is_complex


class Variable(Expression):
    """An unknown array. `start` is where solvers begin."""

    is_constant = False

    def __init__(
        self,
        shape: Any = (),
        name: str | None = None,
        *,
        symmetric: bool = False,
        complex: bool = False,
        start: Any = None,
    ) -> None:
        from optdsl.expressions.values import dimensions

        defer_to(Expression)
        self.serial = next(_serial)
        self.name = name or f"var{self.serial}"
        self.shape = dimensions(shape)
        self.symmetric, self.is_complex = symmetric, complex
        self.start = None if start is None else as_expression(start)
        if symmetric and (self.ndim < 2 or self.shape[-1] != self.shape[-2]):
            raise ShapeError(f"{self.name} is symmetric, but its shape {self.shape} is not square")
        if self.start is not None and not self.start.is_constant:
            raise ModelError(f"the start of {self.name} depends on a variable", "use numbers, data or params")
        if self.start is not None and broadcast(self, self.start) != self.shape:
            raise ShapeError(f"{self.name} has shape {self.shape}, and its start {self.start.shape}")


class Call(Expression):
    """A function of `operands`, which may hold variables, and of constant `settings`."""

    def __init__(
        self,
        function: type[Function],
        operands: tuple[Expression, ...],
        settings: Mapping[str, Expression],
        shape: Shape,
    ) -> None:
        self.function, self.operands, self.settings, self.shape = function, operands, settings, shape
        self.args = (*operands, *settings.values())
        self.is_constant = all(operand.is_constant for operand in operands)
        self.is_affine = self.is_constant or (
            function.is_linear_in(operands) and all(operand.is_affine for operand in operands)
        )
        self.is_complex = function.gives_complex(self.args)


@dataclass(frozen=True, eq=False)
class Constraint:
    left: Expression
    relation: str  # ==, <=, >=, >> or <<
    right: Expression
    shape: Shape
    name: str | None = None
    span: Span | None = None

    @staticmethod
    def between(left: Any, relation: str, right: Any) -> Constraint:
        left, right = as_expression(left), as_expression(right)
        shape = broadcast(left, right)
        if relation in ("<=", ">=") and (left.is_complex or right.is_complex):
            raise ModelError("complex numbers have no order", "compare real(...), imag(...) or abs(...)")
        if relation in (">>", "<<") and (len(shape) != 2 or shape[0] != shape[1]):
            raise ShapeError(
                f"{relation} compares square matrices, not shape {shape}", "entries take >= or <="
            )
        return Constraint(left, relation, right, shape)

    def __bool__(self) -> bool:
        raise ModelError(
            f"the constraint {self.words()} was used as a truth value",
            "Python cannot chain comparisons: write [0 <= x, x <= 1]",
        )

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"

    def words(self) -> str:
        return _shortened(self.span.text if self.span else str(self))


def _shortened(text: str, width: int = _MAX_WORDS) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def shape_of(value: Any) -> Shape:
    return (len(value),) if isinstance(value, list) else tuple(getattr(value, "shape", ()))


def as_expression(value: Any) -> Expression:
    if isinstance(value, Expression):
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, Number | str | slice | type(...)):
        return Literal(value)
    if isinstance(value, Constraint):
        raise ModelError(f"the constraint {value.words()} is used as a value", "list it under subject_to")
    if _holds_expression(value):
        return FUNCTIONS["[,]"](*value)
    return Data(value)


def _holds_expression(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, Expression) or _holds_expression(item) for item in value
    )


def both_shapes(first: Expression, second: Expression) -> str:
    return f"{first.words()} has shape {first.shape}, and {second.words()} has shape {second.shape}"


def broadcast(first: Expression, second: Expression) -> Shape:
    """The shape of an elementwise result, by NumPy's rule less its one trap."""
    a, b = first.shape, second.shape
    if a == b or not b or not a:
        return a or b
    for column, vector in ((a, b), (b, a)):
        if len(vector) == 1 and vector != (1,) and column == (*vector, 1):
            raise ShapeError(
                f"a column meets a vector: {both_shapes(first, second)}",
                "flatten the column with [:, 0]; for a table of all pairs, write the vector as v[None, :]",
            )
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        hint = "elementwise operands need equal sizes, or 1, along each axis from the last"
        if len(a) == 2 and len(b) == 1 or len(a) == 1 and len(b) == 2:
            hint = "a matrix product is written @; to meet each row, write the vector as v[:, None]"
        raise ShapeError(f"shapes do not match: {both_shapes(first, second)}", hint) from None


def walk(
    roots: Iterable[Expression], descend: Callable[[Expression], bool] = lambda node: True
) -> Iterator[Expression]:
    """Each node once, arguments first, not looking beneath nodes that `descend` turns down.

    It keeps its own stack, since a long sum is deeper than Python's.
    """
    seen: set[int] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            stack.append((node, True))
            if descend(node):
                stack.extend([(arg, False) for arg in reversed(node.args)])
