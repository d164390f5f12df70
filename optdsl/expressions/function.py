"""The base of everything that a model can call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cache, reduce
from typing import Any, ClassVar, TypeVar, dataclass_transform

from optdsl.arrays import Array, Shape, spread, times
from optdsl.errors import ModelError, ShapeError, did_you_mean
from optdsl.expressions.graph import FUNCTIONS, MAX_ENTRIES, Call, Expression, Literal, as_expression
from optdsl.expressions.traits import Curvature, Sign
from optdsl.expressions.values import Deferred, Values, whole_numbers
from optdsl.operators import Operator, Selection

Builder = TypeVar("Builder", bound=Callable[..., Expression])


@dataclass_transform(eq_default=False)
@dataclass(eq=False)
class Function:
    """A subclass with a `name` becomes callable from models; its docstring is its manual entry.

    Its fields are its settings: constant arguments that follow the operands in a call. The graph holds
    the class, and an instance is made from the settings' values whenever the data is read.
    """

    name: ClassVar[str]
    spelled: ClassVar[str | None] = None  # the name to print, where a builder shares one among functions
    arity: ClassVar[int | None] = 1  # how many operands; None for any number
    structural: ClassVar[tuple[str, ...]] = ()  # settings that are whole numbers, fixed when the call is made
    raw: ClassVar[bool] = False  # takes values as stored (sparse, tables, text), not as float arrays
    keeps_zeros: ClassVar[bool] = False  # elementwise and 0 at 0, so sparse data stays sparse
    data_only: ClassVar[bool] = False
    takes_complex: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False)
        if "name" in vars(cls):
            FUNCTIONS[cls.name] = cls.call

    @classmethod
    def call(cls, *arguments: Any, **keywords: Any) -> Expression:
        count = len(arguments) if cls.arity is None else cls.arity
        operands = tuple(map(as_expression, arguments[:count]))
        settings = cls._settings(len(operands), arguments[count:], keywords)
        for operand in operands:
            if cls.data_only and not operand.is_constant:
                raise ModelError(f"{cls.name} works on data only, and {operand.words()} holds a variable")
            is_word = isinstance(operand, Literal) and (
                operand.value is None or isinstance(operand.value, str)
            )
            if is_word and not cls.data_only:
                raise ModelError(f"{operand} is not a number", "only labels, columns and paths take quotes")
            if operand.is_complex and not cls.takes_complex:
                raise ModelError(
                    f"{cls.name} takes real numbers", "use real(...), imag(...) or abs(...) first"
                )
        shape = cls.shape(*operands, **settings)
        if math.prod(shape) > MAX_ENTRIES and not cls.raw:
            raise ShapeError(f"a result of shape {shape} is past the limit of {MAX_ENTRIES:,} entries")
        return Call(cls, operands, settings, shape)

    @classmethod
    def _settings(cls, operands: int, rest: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Expression]:
        required = _required_by_name(cls)  # type: ignore[arg-type]
        given = dict(zip(required, rest, strict=False))
        for name in keywords:
            if name not in required or name in given:
                hint = None if name in given else did_you_mean(name, required)
                raise ModelError(f"{cls.name} cannot take {name}= here", hint or f"write {cls.usage()}")
        given |= keywords
        missing = operands < (1 if cls.arity is None else cls.arity) or any(
            must and name not in given for name, must in required.items()
        )
        if missing or len(rest) > len(required):
            raise ModelError(
                f"too {'few' if missing else 'many'} arguments for {cls.name}", f"write {cls.usage()}"
            )
        settings = {}
        for name, value in given.items():
            setting = as_expression(value)
            if not setting.is_constant:
                raise ModelError(
                    f"the {name} of {cls.name} cannot depend on a variable", "use data or a param"
                )
            if setting.is_complex and not (cls.takes_complex or cls.raw):
                raise ModelError(f"the {name} of {cls.name} must be real", "use real(...) or abs(...) first")
            if name in cls.structural:
                setting = Literal(whole_numbers(setting, f"the {name} of {cls.name}"))
            settings[name] = setting
        return settings

    @classmethod
    def usage(cls) -> str:
        operands = {1: ["x"], 2: ["a", "b"], 0: []}.get(cls.arity, ["a", "b", "..."])  # type: ignore[arg-type]
        settings = [f.name if f.default is MISSING else f"{f.name}={f.default}" for f in fields(cls)]
        return f"{cls.name}({', '.join(operands + settings)})"

    @classmethod
    def shape(cls, *operands: Any, **settings: Any) -> Shape:
        """The result's shape, from the argument expressions. This default finds it by evaluating."""
        return Values().shape(Call(cls, operands, settings, ()))

    @classmethod
    def is_linear_in(cls, operands: Sequence[Expression]) -> bool:
        """Whether the call is affine in those operands that hold variables."""
        return False

    @classmethod
    def gives_complex(cls, args: Sequence[Expression]) -> bool:
        return any(arg.is_complex for arg in args)

    @classmethod
    def bound(cls, call: Call, values: Values) -> Function:
        """The instance for a call, with its settings read from the data."""
        read = values.stored if cls.raw else values.numeric
        return cls(**{
            name: setting.value if name in cls.structural and isinstance(setting, Literal) else read(setting)
            for name, setting in call.settings.items()
        })  # fmt: skip

    def value(self, *operands: Any) -> Array:
        raise NotImplementedError

    # What the composition rules of disciplined convex programming need.

    def curvature_given(self, *signs: Sign) -> Curvature:
        """The function's own curvature, for operands of these signs."""
        return Curvature.UNKNOWN

    def sign(self, *signs: Sign) -> Sign:
        return Sign.UNKNOWN

    def direction(self, slot: int, *signs: Sign) -> Sign:
        """The sign of the derivative in operand `slot`, given the operands' signs."""
        return Sign.UNKNOWN


class Linear(Function):
    """A function that is affine in its variable operands, and so becomes operators."""

    takes_complex = True
    adds_operands: ClassVar[bool] = False  # a constant operand is an offset, not a factor
    on_pairs: ClassVar[bool] = False  # its operator reads complex numbers as (real, imaginary) pairs

    @classmethod
    def is_linear_in(cls, operands: Sequence[Expression]) -> bool:
        return True

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        """The map from the flat operand in `slot` to the flat result."""
        raise NotImplementedError

    def weights_on(self, slot: int, call: Call, values: Values, weights: Array) -> Array:
        """The operator's adjoint on weights for the result. Equal weights stay one scalar where they can."""
        operator = self.operator(slot, call, values)
        if isinstance(operator, Selection) and operator.index is None:
            return times(operator.scale, weights)
        return operator.adjoint(spread(weights, call.size))

    def curvature_given(self, *signs: Sign) -> Curvature:
        return Curvature.AFFINE


class Rearranging(Linear):
    """A linear function that only moves and adds entries, and so keeps signs and order."""

    adds_operands = True

    def sign(self, *signs: Sign) -> Sign:
        return reduce(Sign.__and__, signs)

    def direction(self, slot: int, *signs: Sign) -> Sign:
        return Sign.NONNEGATIVE


class Learning(Function):
    """A function of data that first learns something from rows: their means, or their distinct labels.

    It learns from `like`, or else from its operand. Where the `Values` have `training` values, it keeps
    what it learned there, so held-out and new rows get the training transform.
    """

    raw = data_only = True
    like: Any = None

    @classmethod
    def bound(cls, call: Call, values: Values) -> Function:
        if values.training is not None:
            return values.training.function(call)
        return cls(values.stored(call.settings.get("like", call.operands[0])))

    def __post_init__(self) -> None:
        rows = self.like
        self.learned = rows.learned_by(self) if isinstance(rows, Deferred) else self.learn(rows)

    def learn(self, rows: Any) -> Any:
        return self.merged([self.summary(rows)])

    @staticmethod
    def summary(rows: Any) -> Any:
        """What one shard of the rows tells."""
        raise NotImplementedError

    def merged(self, summaries: list[Any]) -> Any:
        """What all the rows teach."""
        raise NotImplementedError


def builder(name: str) -> Callable[[Builder], Builder]:
    """Make a plain function of expressions callable from models, for a name that picks among Functions."""

    def register(build: Builder) -> Builder:
        FUNCTIONS[name] = build
        return build

    return register


def subclasses(base: type[Function] = Function) -> Iterator[type[Function]]:
    for child in base.__subclasses__():
        yield child
        yield from subclasses(child)


@cache
def _required_by_name(function: type[Function]) -> dict[str, bool]:
    return {field.name: field.default is MISSING for field in fields(function)}
