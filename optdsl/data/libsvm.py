"""LIBSVM (SVMlight) text: a label, then index:value for each feature that is not zero."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from optdsl.errors import DataError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_CHUNK_BYTES = 1 << 21
_LABEL, _QUERY = -1, -2
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_PAIR = rf"(?:[0-9]{{1,18}}|qid):{_NUMBER}"
_BLANKS_TO_LINE_ENDS = bytes.maketrans(b" \t", b"\n\n")


class Labelled(NamedTuple):
    features: csr_array
    labels: np.ndarray


def looks_like_libsvm(text: bytes) -> bool:
    lines = [line.partition(b"#")[0].split(maxsplit=4) for line in text[:100_000].split(b"\n")[:200]]
    words = [word.decode(errors="replace") for line in lines for word in line[1:4]]
    pairs = [word for word in words if re.match(r"([0-9]+|qid):", word)]
    are_times = all(re.fullmatch(r"[0-9]{1,2}(:[0-9][0-9]){1,2}", word) for word in pairs)
    return 2 * len(pairs) > len(words) and (len(pairs) == len(words) or not are_times)


def read_libsvm(text: bytes, source: str, width: int | None) -> Labelled:
    """Indices count from 1, unless some index is 0."""
    from scipy.sparse import csr_array

    capacity = text.count(b":")
    indices: np.ndarray = np.empty(capacity, np.int32)
    values = np.empty(capacity)
    rows, start, count = [], 0, 0
    while start < len(text):
        stop = text.find(b"\n", start + _CHUNK_BYTES) + 1 or len(text)
        parsed = _parse(text[start:stop])
        if parsed is None:
            raise _first_fault(text, start, source)
        labels, lengths, new_indices, new_values = parsed
        if new_indices.max(initial=0) >= 2**31:
            indices = indices.astype(np.int64, copy=False)
        filling = slice(count, count + len(new_values))
        indices[filling], values[filling] = new_indices, new_values
        rows.append((labels, lengths))
        start, count = stop, filling.stop
    labels, lengths = map(np.concatenate, zip(*rows, strict=True))
    indices, values = indices[:count], values[:count]
    if not labels.size:
        raise DataError(f"{source} has no rows", "save or export it again")
    indices -= min(int(indices.min(initial=1)), 1)
    needed = int(indices.max(initial=-1)) + 1
    if width is not None and needed > width:
        raise DataError(f"{source} has {needed} features, not {width}", f"state a width of {needed} or more")
    shape = len(labels), needed if width is None else width
    index_type = np.int32 if max(*shape, len(indices)) < 2**31 else np.int64
    offsets = np.concatenate(([0], np.cumsum(lengths))).astype(index_type)
    features = csr_array((values, indices.astype(index_type, copy=False), offsets), shape=shape)
    features.sum_duplicates()
    if features.nnz < len(indices):
        raise _first_fault(text, 0, source)
    features.eliminate_zeros()
    return Labelled(features, labels)


def _parse(chunk: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None:
    """Labels, row lengths, indices and values; None if any line is malformed.

    Each word goes on a line of its own, with a negative index in front of labels, which makes the text
    a two-column table for polars' parser.
    """
    import polars as pl

    if b"#" in chunk:
        chunk = re.sub(rb"#[^\n]*", b"", chunk)
    lines = list(filter(None, map(bytes.strip, chunk.split(b"\n"))))
    words = (b"\n%d:" % _LABEL).join([b"index:value", *lines]).translate(_BLANKS_TO_LINE_ENDS)
    queries = words.count(b"\nqid:") if b"q" in words else 0
    if queries:
        words = words.replace(b"\nqid:", b"\n%d:" % _QUERY)
    schema = {"index": pl.Int64, "value": pl.Float64}
    try:
        pairs = pl.read_csv(words, separator=":", quote_char=None, schema=schema)
    except pl.exceptions.PolarsError:
        return None
    if pairs["index"].has_nulls():  # Runs of blanks leave empty lines, and any other gap is a fault.
        pairs = pairs.drop_nulls("index")
        if len(pairs) != words.count(b":") - 1 or len(pairs) != len(words.split()) - 1:
            return None
    indices, values = pairs["index"].to_numpy(), pairs["value"].to_numpy()
    is_feature = indices >= 0
    marks = np.flatnonzero(~is_feature)
    if not np.isfinite(values).all() or len(marks) != len(lines) + queries:
        return None
    starts_row = indices[marks] == _LABEL
    features_before = (marks - np.arange(len(marks)))[starts_row]
    lengths = np.diff(features_before, append=len(indices) - len(marks))
    return values[marks[starts_row]], lengths, indices[is_feature], values[is_feature]


def _first_fault(text: bytes, start: int, source: str) -> DataError:
    form = "write each row as a numeric label and then index:value pairs, such as -1 3:0.5 7:1"
    first_line = text.count(b"\n", 0, start) + 1
    for line, content in enumerate(text[start:].split(b"\n"), first_line):
        seen: set[str] = set()
        for word in map(bytes.decode, content.partition(b"#")[0].split()):
            index, _, value = word.rpartition(":")
            if not re.fullmatch(_PAIR if seen else _NUMBER, word) or not np.isfinite(float(value)):
                expected = "an index:value pair" if seen else "a label"
                return DataError(f"{source}, line {line}: cannot read {word[:40]!r} as {expected}", form)
            if index.lstrip("0") in seen:
                return DataError(
                    f"{source}, line {line}: index {index} comes twice", "keep one of its values"
                )
            seen.add(index.lstrip("0") if seen else "label")
    return DataError(f"{source} is not in the LIBSVM format", form)
