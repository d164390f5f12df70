"""From a path to its bytes or its text, and the optional libraries that some formats need."""

from __future__ import annotations

import importlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from optdsl.errors import DataError, did_you_mean

_COMPRESSIONS = {"gzip": rb"\x1f\x8b\x08", "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)", "lzma": rb"\xfd7zXZ\x00"}
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz)$")


@contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, str]]:
    """The file's uncompressed bytes as a seekable stream, and the lower-case suffix of what it holds."""
    with _open(path) as file:
        stream: BinaryIO = file if file.seekable() else io.BytesIO(file.read())
        name = path.name.lower()
        if name.endswith(".zip"):
            stream, name = _only_member(stream, path)
        start = peek(stream, 10)
        for module, signature in _COMPRESSIONS.items():
            if re.match(signature, start):
                stream = io.BytesIO(importlib.import_module(module).decompress(stream.read()))
        if not peek(stream, 1):
            raise DataError(f"{path} is empty", "save or export it again")
        yield stream, Path(_COMPRESSED_SUFFIX.sub("", name)).suffix


def peek(stream: BinaryIO, size: int) -> bytes:
    start = stream.read(size)
    stream.seek(0)
    return start


def read_text(stream: BinaryIO, source: str) -> bytes:
    """The stream's UTF-8 text, with no byte-order mark and with Unix line ends."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    text = stream.read(size)  # With the size given, a large file is not copied on the way.
    try:
        text = text if text.isascii() else text.decode("utf-8-sig").encode()
    except UnicodeDecodeError as error:
        raise _not_text(source, error.object, error.start) from None
    if b"\0" in text:
        raise _not_text(source, text, text.index(b"\0"))
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def require(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DataError(
            f"{purpose} needs {module.partition('.')[0]}, which is not installed",
            f'pip install "optdsl[{extra}]"',
        ) from None


def _not_text(source: str, content: bytes, offset: int) -> DataError:
    line = content.count(b"\n", 0, offset) + 1
    return DataError(
        f"{source}, line {line}: the file is not UTF-8 text",
        'save it as UTF-8 (in Excel, "CSV UTF-8"); a binary file needs its extension, such as .npy or .mat',
    )


def _open(path: Path) -> BinaryIO:
    if os.path.isdir(path):
        raise DataError(f"{path} is a folder", "name a file inside it")
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise DataError(f"there is no file {path}", _near_name(path)) from None
    except OSError as error:
        raise DataError(f"cannot open {path}: {error.strerror}", "check its path and permissions") from None


def _near_name(path: Path) -> str:
    try:
        names = os.listdir(path.parent)
    except OSError:
        return f"there is no folder {path.parent.absolute()}"
    extended = sorted(name for name in names if name.startswith(f"{path.name}."))
    if extended:
        return f"did you mean {min(extended, key=len)!r}?"
    return did_you_mean(path.name, names) or f"it was looked for in {path.parent.absolute()}"


def _only_member(stream: BinaryIO, path: Path) -> tuple[BinaryIO, str]:
    import zipfile

    with zipfile.ZipFile(stream) as archive:
        # macOS adds hidden files to every archive that it makes.
        names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.[^./]|^__MACOSX/", name)]
        if len(names) != 1:
            raise DataError(
                f"{path} holds {len(names)} files, not one", "unpack it and name the file to read"
            )
        return io.BytesIO(archive.read(names[0])), names[0].lower()
