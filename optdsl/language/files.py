"""The files that a model loads, each read once."""

from __future__ import annotations

from glob import glob
from pathlib import Path
from typing import Any

import numpy as np

from optdsl.data import Labelled, read
from optdsl.errors import DataError, ModelError, did_you_mean
from optdsl.expressions import Values, as_expression
from optdsl.expressions.values import whole_numbers

_USAGE = 'write load("file.csv"), or load("file.svm", width=100)'


class Files:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder or Path()
        self._contents: dict[tuple[Path, int | None], Any] = {}

    def paths(self) -> tuple[Path, ...]:
        matches = (match for path, _ in self._contents if not path.exists() for match in glob(str(path)))
        return (*(path for path, _ in self._contents), *map(Path, matches))

    def load(self, /, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(("path", "width"), arguments, strict=False)) | keywords
        if len(given) < len(arguments) + len(keywords) or not {"path"} <= set(given) <= {"path", "width"}:
            raise ModelError("wrong arguments for load", _USAGE)
        name = Values().stored(as_expression(given["path"]))
        if np.ndim(name) or np.asarray(name).dtype.kind != "U":
            raise ModelError("load takes a path in quotes", _USAGE)
        path = Path(str(name))
        key = (
            path if str(path).startswith("~") else self._folder / path,
            whole_numbers(given.get("width"), "the width"),
        )
        if key not in self._contents:
            self._contents[key] = read(*key)
        return self._contents[key]


def one_value(contents: Any, member: str | None = None, declared: str | None = None) -> Any:
    """The array or table that a formula takes from a file: its `member`, or else the only candidate."""
    if isinstance(contents, Labelled):
        raise DataError("a LIBSVM file holds features and labels", "name both: data X, y = load(...)")
    if not isinstance(contents, dict):
        if member is not None and not getattr(contents, "names", None):
            raise DataError(f"the file holds one array, with no part named {member}", "use load(...) alone")
        return contents if member is None else contents.column(member)
    if member is None and len(contents) == 1:
        return next(iter(contents.values()))
    name = member or declared
    if name not in contents:
        hint = did_you_mean(name or "", contents) or 'choose one, as in load("file.npz").A'
        wanted = f", and none is named {name}" if name else ""
        raise DataError(f"the file holds the arrays {', '.join(contents)}{wanted}", hint)
    return contents[name]
