"""From `--data` and `--set` to a model's bindings."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from optdsl.data import Labelled, Sharded, read
from optdsl.errors import DataError, ModelError, did_you_mean
from optdsl.expressions import Data
from optdsl.language import Input, constant
from optdsl.language.files import one_value

_USUAL_PAIRS = (("X", "y"), ("A", "y"), ("A", "b"))


def split_data(flag: str) -> tuple[list[str], str]:
    """The names before the =, if any, and the path."""
    named = re.fullmatch(r"([^\W\d][^\s,=/\\.]*(?:\s*,\s*[^\s,=/\\.]+)*)=(.*)", flag, re.DOTALL)
    if named is None or os.path.exists(flag):
        return [], flag
    if not named[2]:
        raise DataError(f"--data {flag} names no file", f"write --data {flag}FILE")
    return re.split(r"\s*,\s*", named[1]), named[2]


def gather(
    data: Sequence[str], settings: Sequence[tuple[str, str]], inputs: Mapping[str, Input]
) -> dict[str, Any]:
    """A name given on the command line outranks an array of that name in an archive."""
    files = [split_data(flag) for flag in data]
    named = [*(name for names, _ in files for name in names), *(name for name, _ in settings)]
    for name in named:
        if name not in inputs:
            hint = did_you_mean(name, inputs) or f"it takes {', '.join(inputs) or 'none'}"
            raise ModelError(f"the model has no data or param named {name}", hint)
        if named.count(name) > 1:
            raise ModelError(f"{name} is given twice on the command line", "give it once")
    bound = {name: _setting(name, text) for name, text in settings}
    origins: dict[str, str] = {}

    def bind(values: Mapping[str, Any], path: str) -> None:
        for name, value in values.items():
            if name in origins and name in inputs:
                hint = f"choose one with --data {name}=FILE"
                raise DataError(f"both {origins[name]} and {path} hold {name}", hint)
            bound[name], origins[name] = _as_meant(value, inputs.get(name), path), path

    for names, path in files:
        if names:
            bind(_by_given_names(names, read(path), path), path)
    loose = [(read(path), path) for names, path in files if not names]
    for contents, path in sorted(loose, key=lambda file: not isinstance(file[0], dict)):
        if isinstance(contents, dict):
            if not contents.keys() & inputs.keys():
                cause = f"{path} holds {', '.join(contents) or 'no arrays'}, and the model uses none"
                raise DataError(
                    cause, f"rename its data, or bind a file of one array with --data NAME={path}"
                )
            bind({name: value for name, value in contents.items() if name not in named}, path)
        else:
            bind(_by_what_is_lacking(contents, path, inputs, bound), path)
    return bound


def _setting(name: str, text: str) -> Any:
    try:
        return constant(text)
    except ModelError as error:
        hint = f"give a number, a list such as [1, 2], or quoted text; a file takes --data {name}=FILE"
        raise ModelError(f"cannot read --set {name}={text}: {error.cause}", hint) from None


def _as_meant(value: Any, target: Input | None, path: str) -> Any:
    """Only NumPy's files can tell a vector from a matrix of one row or column."""
    if isinstance(value, Sharded) and value.shape[1:] == (1,) and value.names is None:
        return value if not target or target.axes else Data(value, shape=value.shape[:1])
    is_line = isinstance(value, np.ndarray) and value.ndim == 2 and 1 in value.shape
    if is_line and target and target.axes is None and not {".npy", ".npz"} & set(Path(path.lower()).suffixes):
        return value.reshape(-1)
    return value


def _by_given_names(names: list[str], contents: Any, path: str) -> dict[str, Any]:
    if isinstance(contents, Labelled):
        if len(names) != 2:
            raise DataError(f"{path} is a LIBSVM file, with features and labels", f"write --data X,y={path}")
        return dict(zip(names, contents, strict=True))
    try:
        if len(names) == 1:
            return {names[0]: one_value(contents, declared=names[0])}
        return {name: one_value(contents, name) for name in names}
    except DataError as error:
        raise DataError(
            f"{path}: {error.cause}", "use the names that the file has, in the model too"
        ) from None


def _by_what_is_lacking(
    contents: Any, path: str, inputs: Mapping[str, Input], bound: Mapping[str, Any]
) -> dict[str, Any]:
    """Names for a file that carries none, where the model leaves no doubt."""
    lacking = [
        name
        for name, wanted in inputs.items()
        if name not in bound and not wanted.is_optional and wanted.keyword != "param"
    ]
    declared = [name for name in lacking if inputs[name].keyword]
    if isinstance(contents, Labelled):
        axes = [inputs[name].axes for name in declared]
        pairs = [pair for pair in _USUAL_PAIRS if set(pair) <= set(lacking)]
        if axes in ([2, 1], [2, None], [None, 1], [1, 2], [None, 2], [1, None]):
            pairs = [
                (declared[0], declared[1]) if axes[0] == 2 or axes[1] == 1 else (declared[1], declared[0])
            ]
        if len(pairs) == 1:
            return dict(zip(pairs[0], contents, strict=True))
        raise DataError(f"which names take the features and labels of {path}?", f"write --data X,y={path}")
    stem = Path(path).name.partition(".")[0]
    columns = [name for name in lacking if name in (getattr(contents, "names", None) or ())]
    if columns and all(inputs[name].axes != 2 for name in columns):
        return {name: one_value(contents, name) for name in columns}
    if stem in lacking:
        return {stem: contents}
    if len(declared or lacking) == 1:
        return {(declared or lacking)[0]: contents}
    among = f", where NAME is one of {', '.join(lacking or inputs)}" if inputs else ""
    raise DataError(f"which name takes {path}?", f"write --data NAME={path}{among}")
