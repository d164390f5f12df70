"""Results as JSON, NPZ and CSV files, and back. docs/cli.md describes the formats."""

from __future__ import annotations

import csv
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from optdsl.arrays import Array
from optdsl.data import write_atomically
from optdsl.data.contents import require
from optdsl.data.images import IMAGE_SUFFIXES, write_image
from optdsl.errors import DataError
from optdsl.expressions import Model, Values
from optdsl.expressions.labels import Labels, axis_labels, class_labels
from optdsl.operators.low_rank import LowRank
from optdsl.operators.singular import Factors
from optdsl.result import Result

FORMAT, VERSION = "optdsl-result", 1

_SUMMARY = "optdsl.json"  # in an NPZ file, beside the variables
_DUAL = "duals/"
_FORMULA = re.compile(r"\s*[=+\-@'＝＋－＠]|[\t\r\n]")
_NUMBER = re.compile(r"[+-]?[0-9.]+([eE][+-]?[0-9]+)?")

FilePath = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Saved:
    """A result as read from a file. `variables` can start another solve."""

    variables: dict[str, Array]
    labels: dict[str, tuple[Labels | None, ...]]
    duals: dict[str, Array]
    summary: dict[str, Any]  # the status, and whatever else the format holds


def summary(result: Result) -> dict[str, Any]:
    """All of a result but its arrays."""
    model, values = result.model, Values(result.given, result.seed)
    labels = axis_labels(model, values)
    fields = (
        "objective",
        "solver",
        "gap",
        "residual",
        "certificate",
        "tol",
        "iterations",
        "seconds",
        "message",
    )
    return {
        "status": str(result.status),
        **{name: getattr(result, name) for name in fields},
        "params": {name: values.stored(node) for name, node in model.parameters.items() if not node.shape},
        "labels": {name: axes for name, axes in labels.items() if any(axes)},
        "classes": class_labels(model, values),
        "format": FORMAT,
        "version": VERSION,
    }


def to_json(value: Any) -> str:
    """Strict JSON: what is not finite is null, and a complex number is [real, imaginary]."""
    return json.dumps(_plain(value), allow_nan=False)


def result_json(result: Result) -> str:
    arrays: dict[str, Any] = {"variables": _arrays(result), "duals": _duals(result)}
    complex_names = {
        kind: [str(name) for name, value in named.items() if np.iscomplexobj(value)]
        for kind, named in arrays.items()
    }
    return to_json(summary(result) | arrays | {"complex": complex_names})


def _arrays(result: Result) -> dict[str, Array]:
    """The variables. One that is held as factors is saved as name.U, name.s and name.Vt."""
    arrays: dict[str, Array] = {}
    for name, value in result.variables.items():
        if isinstance(value, LowRank):
            arrays |= {f"{name}.{part}": array for part, array in value.factors._asdict().items()}
        else:
            arrays[name] = value
    return arrays


def _with_factors_joined(saved: Saved) -> Saved:
    arrays = saved.variables
    for name in [key.removesuffix(".Vt") for key in arrays if key.endswith(".Vt")]:
        if len(arrays[f"{name}.s"]):
            arrays[name] = LowRank(Factors(*(arrays.pop(f"{name}.{part}") for part in Factors._fields)))
        else:  # of rank 0, whose shape not every format keeps
            arrays[name] = np.float64(0)
            for part in Factors._fields:
                del arrays[f"{name}.{part}"]
    return saved


def _duals(result: Result) -> dict[str, Array]:
    """One array a name. Those of a family whose members differ in shape are name/0, name/1, ..."""
    arrays: dict[str, Array] = {}
    for name, dual in result.duals.items():
        arrays |= (
            {f"{name}/{k}": part for k, part in enumerate(dual)}
            if isinstance(dual, list)
            else {str(name): dual}
        )
    return arrays


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if not isinstance(value, np.ndarray | np.generic | float | complex):
        return value
    array = np.asarray(value)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        array = np.where(np.isfinite(array), array.astype(object), np.array(None))
    return array.tolist()


def _write_json(result: Result, path: Path) -> None:
    path.write_text(result_json(result) + "\n", encoding="utf-8")


def _read_json(path: Path) -> Saved:
    record = _checked(json.loads(path.read_text(encoding="utf-8-sig")))
    complex_names = record.pop("complex")
    arrays = {}
    for kind in ("variables", "duals"):
        named = {name: np.array(value, dtype=float) for name, value in record.pop(kind).items()}
        arrays[kind] = named | {name: named[name] @ [1, 1j] for name in complex_names[kind]}
    return Saved(arrays["variables"], _labels_of(record), arrays["duals"], record)


def _write_npz(result: Result, path: Path) -> None:
    duals = {f"{_DUAL}{name}": value for name, value in _duals(result).items()}
    write_archive(_arrays(result) | duals, summary(result), path)


def write_archive(arrays: dict[str, Array], record: dict[str, Any], path: Path) -> None:
    # Not numpy.savez, whose own arguments would clash with a variable named `file`.
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in (arrays | {_SUMMARY: to_json(record)}).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(value), allow_pickle=False)


def _read_npz(path: Path) -> Saved:
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    record = _checked(json.loads(arrays.pop(_SUMMARY).item()))
    duals = {name.removeprefix(_DUAL): arrays.pop(name) for name in list(arrays) if name.startswith(_DUAL)}
    return Saved(arrays, _labels_of(record), duals, record)


def _axis_columns(stem: str, axes: int) -> list[str]:
    return [stem, *(f"{stem}_{axis}" for axis in range(2, axes + 1))]


def as_text(cell: str) -> str:
    """A spreadsheet shows a cell that starts with an apostrophe, and never computes it."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _write_csv(result: Result, path: Path) -> None:
    labels = axis_labels(result.model, Values(result.given, result.seed))
    variables = _arrays(result)
    for name in result.variables.keys() - variables.keys():
        rows, columns = labels[name]
        labels |= {f"{name}.U": (rows, None), f"{name}.s": (None,), f"{name}.Vt": (None, columns)}
    axes = max(1, *map(np.ndim, variables.values()))
    parts = ["value", "imaginary"][: 1 + any(map(np.iscomplexobj, variables.values()))]
    ending = [str(result.status), f"{FORMAT} {VERSION}"]
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        places = [*_axis_columns("index", axes), *_axis_columns("label", axes)]
        table.writerow(["variable", *places, *parts, "status", "format"])
        for name, value in variables.items():
            shown, blank = as_text(name), [""] * (axes - np.ndim(value))
            texts = [along and [as_text(label) for label in along] for along in labels[name]]
            for index, entry in zip(np.ndindex(np.shape(value)), np.ravel(value).tolist(), strict=True):
                named = [along[k] if along else "" for along, k in zip(texts, index, strict=True)]
                numbers = [entry.real, entry.imag][: len(parts)]
                table.writerow([shown, *index, *blank, *named, *blank, *numbers, *ending])


def _read_csv(path: Path) -> Saved:
    by_variable: dict[str, list[dict[str, str]]] = {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            by_variable.setdefault(row["variable"].removeprefix("'"), []).append(row)
    first = next(iter(by_variable.values()), [{}])[0]
    kind, version = first["format"].split()
    record = _checked({"status": first["status"], "format": kind, "version": int(version)})
    variables, labels = {}, {}
    for name, rows in by_variable.items():
        columns = [column for column in first if column.startswith("index") and rows[0][column]]
        index = [[int(row[column]) for row in rows] for column in columns]
        shape = tuple(max(along) + 1 for along in index)
        if np.prod(shape, dtype=float) != len(set(zip(*index, strict=True)) or [()]):
            raise ValueError(f"some entries of {name} are missing")
        entries = np.array([complex(float(row["value"]), float(row.get("imaginary", 0))) for row in rows])
        entries = entries if entries.imag.any() else entries.real
        variables[name] = np.zeros(shape, entries.dtype)
        variables[name][tuple(index)] = entries if shape else entries[0]
        along_axes = []
        for column, along in zip(columns, index, strict=True):
            texts = {k: row[column.replace("index", "label")] for k, row in zip(along, rows, strict=True)}
            found = tuple(texts[k].removeprefix("'") for k in sorted(texts))
            along_axes.append(found if any(found) else None)
        if any(along_axes):
            labels[name] = tuple(along_axes)
    return Saved(variables, labels, {}, record)


def _checked(record: dict[str, Any]) -> dict[str, Any]:
    if record["format"] != FORMAT:
        raise ValueError(f"its format is {record['format']}")
    if record["version"] > VERSION:
        raise DataError(f"the result was saved in format version {record['version']}", "upgrade optdsl")
    return record


def _labels_of(record: dict[str, Any]) -> dict[str, tuple[Labels | None, ...]]:
    return {
        name: tuple(along and tuple(along) for along in axes) for name, axes in record.pop("labels").items()
    }


_FORMATS: dict[str, tuple[Callable[[Result, Path], None], Callable[[Path], Saved]]] = {
    ".json": (_write_json, _read_json),
    ".npz": (_write_npz, _read_npz),
    ".csv": (_write_csv, _read_csv),
}


def result_suffix(path: FilePath) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise DataError(f"{path} does not end in a result's suffix", f"use one of {', '.join(_FORMATS)}")
    return suffix


class _Rehearsed(Exception):
    pass


def check_destination(path: FilePath, inputs: Iterable[FilePath] = (), suffixes: Sequence[str] = ()) -> None:
    """Raise now what `save` would raise after the solve, and refuse to replace one of its `inputs`."""
    if suffixes and Path(path).suffix.lower() not in suffixes:
        raise DataError(
            f"cannot write {path} in that format", f"end its name in one of {', '.join(suffixes)}"
        )
    if not suffixes and not _is_image(path):
        result_suffix(path)
    for source in inputs:
        with suppress(OSError):
            if os.path.samefile(os.path.expanduser(path), os.path.expanduser(source)):
                raise DataError(f"{path} is an input, and the result would replace it", "choose another path")
    with suppress(_Rehearsed), write_atomically(path):
        raise _Rehearsed


def _is_image(path: FilePath) -> bool:
    return Path(path).suffix.lower() in IMAGE_SUFFIXES


def check_content(path: FilePath, model: Model) -> None:
    """Raise before the solve if the file is an image, and the model has not just one to fill it."""
    if _is_image(path):
        require("PIL.Image", "images", f"writing {path}")
        _picture_of(model)


def _picture_of(model: Model) -> str:
    names = [v.name for v in model.variables if v.ndim >= 2 and v.shape[2:] in ((), (1,), (3,))]
    if len(names) != 1:
        cause = f"an image file holds one variable shaped as an image, and the model has {len(names)}"
        raise DataError(cause, "save the result as .npz")
    return names[0]


def save(result: Result, path: FilePath) -> None:
    """An image file gets the one variable that is shaped as an image; a complex one by its modulus."""
    if _is_image(path):
        pixels = np.asarray(result[_picture_of(result.model)])
        write_image(path, np.abs(pixels) if np.iscomplexobj(pixels) else pixels)
        return
    write = _FORMATS[result_suffix(path)][0]
    with write_atomically(path) as draft:
        write(result, draft)


def load_result(path: FilePath) -> Saved:
    read = _FORMATS[result_suffix(path)][1]
    try:
        return _with_factors_joined(read(Path(os.path.expanduser(path))))
    except DataError:
        raise
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}", "check its path") from None
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        EOFError,
        csv.Error,
        zipfile.BadZipFile,
    ) as error:
        raise DataError(f"{path} is not a saved result, or is damaged ({error})", "save it again") from None
