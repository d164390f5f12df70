"""Marks plain typed functions as source for generated Numba modules."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, update_wrapper
from typing import Any, TypeVar, cast

from optdsl.codegen import cache
from optdsl.codegen.interpreting import interpreted, is_interpreting

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Source:
    """The text of one function, and what the global names in it stand for. Equal texts are one function."""

    text: str
    names: Mapping[str, Any] = field(compare=False, default_factory=dict)
    fastmath: bool = False
    identity: Any = None  # whatever else tells it from a function of the same text


class Kernel:
    """A loop or formula in the subset of Python that Numba compiles.

    It may use `np`, `math`, numeric constants and other kernels by their global names. Called from
    Python, it is compiled on first use. A slot is a kernel with no body, which a `Program` fills.
    """

    __name__: str

    def __init__(self, function: Callable[..., Any], fastmath: bool = False, is_slot: bool = False) -> None:
        self.function, self.fastmath, self.is_slot = function, fastmath, is_slot
        update_wrapper(self, function)

    @cached_property
    def source(self) -> Source:
        return Source(text_of(self.function), self.function.__globals__, self.fastmath)

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return Program.of([self])[self]

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)


def text_of(function: Callable[..., Any]) -> str:
    """A function's source from its `def` on, or the text that tracing found for it."""
    if (traced := getattr(function, "kernel_text", None)) is not None:
        if not traced:
            raise OSError("the function could not be traced")
        return str(traced)
    text = textwrap.dedent(inspect.getsource(function))
    return text[text.index("def ") :]


def kernel(function: Function) -> Function:
    return cast(Function, Kernel(function))


def vector_kernel(function: Function) -> Function:
    """A kernel whose sums may be reordered, so that its loops use vector instructions."""
    return cast(Function, Kernel(function, fastmath=True))


def slot(function: Function) -> Function:
    return cast(Function, Kernel(function, is_slot=True))


class Program:
    """Kernels to call from Python, with their slots filled: one generated module."""

    _made: dict[Any, Program] = {}
    is_plain = False  # it means the same as plain Python, so `interpreting` may apply

    def __init__(self, entry_points: tuple[Kernel, ...], bindings: Mapping[Kernel, Kernel | Source]) -> None:
        self._entry_points, self._bindings = entry_points, bindings

    @classmethod
    def of(cls, entry_points: list[Any], bindings: Mapping[Any, Any] | None = None) -> Program:
        """`bindings` maps each slot that is reached to a kernel or a `Source`."""
        key = (tuple(entry_points), frozenset((bindings or {}).items()))
        if key not in cls._made:
            cls._made[key] = cls(key[0], dict(bindings or {}))
        return cls._made[key]

    @cached_property
    def source(self) -> str:
        from optdsl.codegen.assembly import assemble

        return assemble(self._entry_points, self._bindings)

    @cached_property
    def _module(self) -> Any:
        return cache.load(self.source)

    def __getitem__(self, entry_point: Function) -> Function:
        if self.is_plain and is_interpreting():
            return cast(Function, interpreted(self.source)[entry_point.__name__])
        return cast(Function, getattr(self._module, entry_point.__name__))
