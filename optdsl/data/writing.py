"""Writing a file so that a failure leaves the old one whole."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optdsl.errors import DataError


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same file name, which replaces `path` if the block succeeds."""
    given = Path(os.path.expanduser(path))
    try:
        if given.is_dir():
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        if given.exists() and not given.is_file():  # A pipe or a device is written to, never replaced.
            yield given
            return
        target = Path(os.path.realpath(given))
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        if not target.parent.is_dir():
            raise DataError(f"cannot write {path}: there is no folder {target.parent}", "create it first")
        with tempfile.TemporaryDirectory(prefix=".optdsl-", dir=target.parent) as folder:
            draft = Path(folder, given.name)
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror or error}", "choose another path") from error
