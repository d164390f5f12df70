"""Saves whatever a job gives: a Result, or a Path or Study as a table with a row a value."""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path as File
from typing import Any

import numpy as np

from optdsl.data import write_atomically
from optdsl.errors import ModelError
from optdsl.expressions.labels import axis_labels, entry_names
from optdsl.result import Result
from optdsl.workflow import saving
from optdsl.workflow.paths import Path
from optdsl.workflow.validation import Study

FORMAT, VERSION = "optdsl-path", 1
SUFFIXES = (".json", ".npz", ".csv")


def save(subject: Result | Path | Study, file: saving.FilePath) -> None:
    """As .json, .npz or .csv, by the suffix. A failed write leaves the old file whole."""
    if isinstance(subject, Result):
        saving.save(subject, file)
        return
    if not isinstance(subject, Path | Study):
        raise ModelError(f"cannot save a {type(subject).__name__}", "give a Result, a Path or a Study")
    suffix = saving.result_suffix(file)
    with write_atomically(file) as draft:
        if suffix == ".csv":
            write_columns([*subject.columns().items(), *_coefficients(_path(subject))], draft)
        elif suffix == ".npz":
            saving.write_archive(stacked(subject), summary(subject), draft)
        else:
            draft.write_text(
                saving.to_json(summary(subject) | {"variables": stacked(subject)}) + "\n", "utf-8"
            )


def _path(subject: Path | Study) -> Path:
    return subject.path if isinstance(subject, Study) else subject


def stacked(subject: Path | Study) -> dict[str, Any]:
    return {name: _path(subject)[name] for name in _path(subject)[0].variables}


def summary(subject: Path | Study) -> dict[str, Any]:
    (param, values), *columns = subject.columns().items()
    record = {"param": param, "values": values, **dict(columns)}
    if isinstance(subject, Study):
        record |= {
            "best": subject.best,
            "one_standard_error": subject.one_standard_error,
            "scores": subject.scores,
        }
    return record | {
        "labels": saving.summary(_path(subject)[0])["labels"],
        "format": FORMAT,
        "version": VERSION,
    }


def _coefficients(path: Path) -> list[tuple[str, Any]]:
    """A column for each entry that is nonzero anywhere."""
    labels, columns = axis_labels(path[0].model, path[0].values()), []
    for name, table in stacked(path).items():
        rows = table.reshape(len(path), -1)
        used = np.flatnonzero(rows.any(axis=0))
        columns += list(
            zip(entry_names(name, table.shape[1:], labels[name], used), rows.T[used].tolist(), strict=True)
        )
    return columns


def write_columns(columns: Sequence[tuple[str, Any]] | Mapping[str, Any], draft: File) -> None:
    named = list(columns.items() if isinstance(columns, Mapping) else columns)
    listed = (cells.tolist() if isinstance(cells, np.ndarray) else cells for _, cells in named)
    rows = [[name for name, _ in named], *zip(*listed, strict=True)]
    with draft.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [saving.as_text(c) if isinstance(c, str) else c for c in row] for row in rows
        )
