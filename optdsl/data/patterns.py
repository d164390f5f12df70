"""The files that match a pattern, as one data set split by rows."""

from __future__ import annotations

import glob
import hashlib
import math
import os
import pickle
import re
import zipfile
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from optdsl import sessions
from optdsl.arrays import Shape
from optdsl.data.contents import opened, read_text
from optdsl.data.libsvm import Labelled
from optdsl.data.reading import read
from optdsl.data.sharded import Sharded, bytes_of
from optdsl.errors import DataError
from optdsl.sessions import Job, Piece

_WHOLE, _FEATURES, _LABELS = " whole", " features", " labels"  # members of files that name none
_SAME_COLUMNS = "every shard needs the same arrays, with the same columns in the same order"


class Member(NamedTuple):
    """What is known of one array of one file, without its rows."""

    shape: Shape
    dtype: np.dtype
    size: int
    names: tuple[str, ...] | None = None
    digest: Any = None  # equal for equal contents
    counts_from_zero: bool = False  # of LIBSVM features


def read_pattern(pattern: str, width: int | None) -> Any:
    """As `read`, with Sharded values. An array that is the same in every file and has no rows is itself."""
    paths = sorted(
        filter(os.path.isfile, glob.glob(os.path.expanduser(pattern), recursive=True)), key=_natural
    )
    if not paths:
        raise DataError(
            f"no file matches {pattern}", f"check the pattern; the working folder is {os.getcwd()}"
        )
    paths = [os.path.abspath(path) for path in paths]
    surveys: list[Any] = [_from_headers(path) if width is None else None for path in paths]
    if unread := [k for k, survey in enumerate(surveys) if survey is None]:
        with sessions.current() as session:
            pieces = [[Piece(None, paths[k], 8 * os.path.getsize(paths[k]), paths[k], str)] for k in unread]
            for k, survey in zip(unread, session.map(Job(None, list, pieces), _survey, width), strict=True):
                surveys[k] = survey
    files = {path: survey for path, survey in zip(paths, surveys, strict=True) if _height(survey)}
    if not files:
        raise DataError(f"the files that match {pattern} hold no rows", "check the pattern")
    odd, usual = _odd_one({path: frozenset(survey) for path, survey in files.items()})
    if odd:
        raise DataError(
            f"{odd} holds {_listed(files[odd])}, and {usual} {_listed(files[usual])}", _SAME_COLUMNS
        )
    found = {name: _member(name, files, width) for name in files[usual]}
    return Labelled(found[_FEATURES], found[_LABELS]) if _FEATURES in found else found.get(_WHOLE, found)


def _natural(path: str) -> list[Any]:
    """So that part-2 comes before part-10."""
    return [int(word) if k % 2 else word for k, word in enumerate(re.split(r"([0-9]+)", path))]


def _listed(survey: dict[str, Member]) -> str:
    return "one array or table" if _WHOLE in survey else ", ".join(name.strip() for name in survey)


def _height(survey: dict[str, Member]) -> int:
    """The rows of the widest array."""
    shapes = [member.shape for member in survey.values() if member.shape]
    return max(shapes, key=lambda shape: (math.prod(shape[1:]), shape[0]), default=(0,))[0]


def _odd_one(traits: dict[str, Any]) -> tuple[str | None, str]:
    """The first file that differs from most, if any, and one that does not."""
    usual = Counter(traits.values()).most_common(1)[0][0]
    odd = next((path for path, trait in traits.items() if trait != usual), None)
    return odd, next(path for path, trait in traits.items() if trait == usual)


def _member(name: str, files: dict[str, dict[str, Member]], width: int | None) -> Any:
    """Where the files disagree on an array's rows, the value is the fault, raised if it is ever bound."""
    members = {path: survey[name] for path, survey in files.items()}
    first = next(iter(members.values()))
    fits = {path: member.shape[:1] == (_height(files[path]),) for path, member in members.items()}
    if not all(fits.values()) and len({(member.shape, member.digest) for member in members.values()}) == 1:
        return read(next(iter(files)))[name]
    if not all(member.shape for member in members.values()):
        return DataError(
            f"the number {name} differs between {next(iter(files))} and other shards",
            "write that shard again",
        )
    if any(fits.values()) and (path := next((path for path, fit in fits.items() if not fit), None)):
        cause = f"{name} has {members[path].shape[0]:,} rows in {path}, not {_height(files[path]):,}"
        return DataError(cause, "write that shard again")
    tail, shifts = first.shape[1:], dict.fromkeys(members, 0)
    if name == _FEATURES:  # both the width and the first index are those of all the files
        from_zero = any(member.counts_from_zero for member in members.values())
        shifts = {path: int(from_zero and not member.counts_from_zero) for path, member in members.items()}
        tail = (max(member.shape[1] + shifts[path] * (width is None) for path, member in members.items()),)
    else:
        odd, usual = _odd_one({path: (member.shape[1:], member.names) for path, member in members.items()})
        if odd:
            raise DataError(_other_columns(name, odd, members[odd], usual, members[usual]), _SAME_COLUMNS)
    pieces = [
        Piece(
            (path, width),
            path,
            sum(other.size for other in files[path].values()),
            path,
            partial(read, width=width),
            partial(_picked, path, name, member.shape, tail, shifts[path]),
        )
        for path, member in members.items()
    ]
    edges = tuple(accumulate((member.shape[0] for member in members.values()), initial=0))
    is_complex = any(member.dtype.kind == "c" for member in members.values())
    return Sharded(
        (edges[-1], *tail), np.dtype(complex) if is_complex else first.dtype, edges, pieces, first.names
    )


def _other_columns(name: str, odd: str, own: Member, usual: str, theirs: Member) -> str:
    for mine, other in zip(own.names or (), theirs.names or (), strict=False):
        if mine != other:
            return f"{odd} has the column {mine!r} where {usual} has {other!r}"
    what = "the data" if name == _WHOLE else name
    header = "" if bool(own.names) == bool(theirs.names) else "; only one has a header"
    return (
        f"{odd} has other columns: {what} has shape {own.shape} there, and {theirs.shape} in {usual}{header}"
    )


def _members(contents: Any) -> dict[str, Any]:
    if isinstance(contents, Labelled):
        return {_FEATURES: contents.features, _LABELS: contents.labels}
    return contents if isinstance(contents, dict) else {_WHOLE: contents}


def _picked(path: str, name: str, shape: Shape, tail: Shape, shift: int, contents: Any) -> Any:
    value: Any = _members(contents).get(name)
    if getattr(value, "shape", None) != shape:
        raise DataError(f"{path} has changed its shape since the model was built", "build the model again")
    if name != _FEATURES:
        return value
    indices = value.indices + shift if shift else value.indices
    if shift and indices.max(initial=0) >= tail[0]:
        raise DataError(f"{path} has more than {tail[0]} features", "state a larger width")
    return sp.csr_array((value.data, indices, value.indptr), shape=(shape[0], *tail))


def _survey(shard: Any, width: int | None) -> dict[str, Member]:
    (path,) = shard.state
    survey = {}
    for name, value in _members(read(path, width)).items():
        if hasattr(value, "shape"):
            size, dtype = bytes_of(value), getattr(value, "dtype", np.dtype(float))
            digest = hashlib.sha256(pickle.dumps(value)).digest() if size < 2**24 else path
            survey[name] = Member(value.shape, dtype, size, getattr(value, "names", None), digest)
    if _FEATURES in survey:
        with opened(Path(path)) as (stream, _):
            has_zero = re.search(rb"(?m)^[^#\n]*?[ \t]0+:", read_text(stream, path)) is not None
        survey[_FEATURES] = survey[_FEATURES]._replace(counts_from_zero=has_zero)
    return survey


def _from_headers(path: str) -> dict[str, Member] | None:
    """NumPy's files state their shapes. None for any that does not, which `read` then reads or refuses."""

    def member(stream: Any, digest: Any) -> Member:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        header = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = header(stream)
        if dtype.kind not in "biufcU":
            raise ValueError(dtype)
        return Member(shape, dtype, math.prod(shape) * dtype.itemsize, digest=digest)

    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        if path.endswith(".npy"):
            with open(path, "rb") as stream:
                return {_WHOLE: member(stream, path)}
        if path.endswith(".npz"):
            with zipfile.ZipFile(path) as archive:
                found = {
                    i.filename.removesuffix(".npy"): member(archive.open(i), i.CRC)
                    for i in archive.infolist()
                }
            return None if {"format", "shape", "data"} <= found.keys() else found
    return None
