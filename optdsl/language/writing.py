"""A model as `.opt` text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from optdsl.data import as_data
from optdsl.expressions import FUNCTIONS, Call, Data, Expression, Literal, Model, Parameter, Variable, walk
from optdsl.expressions.indexing import Key
from optdsl.expressions.printing import literal_text, to_text
from optdsl.language.layout import RESERVED
from optdsl.language.scope import CONSTANTS

_MAX_INLINE = 100  # entries of an array that is written out; a larger one is left to be bound
_MAX_DEPTH = 50  # a deeper formula is cut into lets


def model_text(model: Model) -> str:
    """Text that builds this model again, given the same bindings.

    For a model built in Python, those are `model_bindings(model)`.
    """
    return model.text.strip("\n") if model.text is not None else "\n".join(_Writer(model).lines())


def model_bindings(model: Model) -> dict[str, Any]:
    """The arrays that are too large for the text of a model built in Python, by their names there."""
    return _Writer(model).bindings


class _Writer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._names: dict[int, str] = {}
        self._declared: list[tuple[Expression, str]] = []
        self.bindings: dict[str, Any] = {}
        starts = [variable.start for variable in model.variables if variable.start is not None]
        roots = [model.objective, *(side for rule in model.constraints for side in (rule.left, rule.right))]
        nodes = list(walk([*starts, *model.variables, *roots, *model.names.values()]))
        called = {node.function.spelled or node.function.name for node in nodes if isinstance(node, Call)}
        self._taken = Counter({*RESERVED, *CONSTANTS, *(called & FUNCTIONS.keys())})
        given = {id(node): name for name, node in model.names.items() if not isinstance(node, Literal)}
        for node in nodes:  # the user's own names are served first
            if name := given.get(id(node)) or getattr(node, "name", None):
                self._names[id(node)] = self._fresh(name)
        uses = Counter(id(arg) for arg in (*roots, *(arg for node in nodes for arg in node.args)))
        self._name_the_rest(nodes, uses)

    def _fresh(self, wanted: str) -> str:
        name = stem = re.sub(r"\W|^(?=\d)", "_", wanted)
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken[name] = 1
        return name

    def _name_the_rest(self, nodes: list[Expression], uses: Counter[int]) -> None:
        depths: dict[int, int] = {}
        arrays: dict[Any, str] = {}
        for node in nodes:
            name = self._names.get(id(node))
            if isinstance(node, Data):
                same = (id(node.source), node.shape, node.psd)
                if name is None and same in arrays:
                    self._names[id(node)] = arrays[same]
                    continue
                name = arrays[same] = name or self._fresh(f"data{len(arrays) + 1}")
                if node.name is not None or _inline(node) is None:
                    self.bindings[name] = node.source
            elif isinstance(node, Call) and name is None:
                # A sum grows to the right without nesting.
                steps = [depths.get(id(arg), 0) + 1 for arg in node.args] or [0]
                steps[0] -= node.function.name == "+"
                if node.function is not Key and (uses[id(node)] > 1 or max(steps) > _MAX_DEPTH):
                    name = self._fresh("t")
                else:
                    depths[id(node)] = max(steps)
            if name is not None:
                self._names[id(node)] = name
                self._declared.append((node, name))

    def _text(self, root: Expression, spelled_out: bool = False) -> str:
        return to_text(root, lambda node: None if spelled_out and node is root else self._names.get(id(node)))

    def lines(self) -> Iterator[str]:
        for node, name in self._declared:
            yield self._declaration(node, name)
        model = self._model
        yield f"{'maximize' if model.maximize else 'minimize'} {self._text(model.objective)}"
        if model.constraints:
            yield "subject to"
        self._taken = Counter(RESERVED)  # constraints have names of their own
        for rule in model.constraints:
            label = f"{self._fresh(rule.name)}: " if rule.name else ""
            yield f"    {label}{self._text(rule.left)} {rule.relation} {self._text(rule.right)}"

    def _declaration(self, node: Expression, name: str) -> str:
        sized = f"{name}{list(node.shape) if node.shape else ''}"
        psd = " psd" * getattr(node, "psd", False)
        if isinstance(node, Variable):
            start = "" if node.start is None else f" = {self._text(node.start)}"
            return f"var {sized}{' symmetric' * node.symmetric}{' complex' * node.is_complex}{start}"
        if isinstance(node, Parameter):
            return f"param {name}{psd} = {self._text(node.args[0])}"
        if isinstance(node, Data):
            return f"data {sized}{psd}" + ("" if name in self.bindings else f" = {_inline(node)}")
        return f"let {name} = {self._text(node, spelled_out=True)}"


def _inline(data: Data) -> str | None:
    if not 0 < data.size <= _MAX_INLINE:
        return None
    value = as_data(data.source)
    if isinstance(value, list) and sum(map(len, value)) <= _MAX_INLINE:
        return literal_text([group.tolist() for group in value])
    return literal_text(value.tolist()) if isinstance(value, np.ndarray) else None
