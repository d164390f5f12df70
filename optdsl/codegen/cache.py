"""Keeps generated modules on disk, named by their source, so that Numba can cache their machine code."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
import tempfile
import threading
from pathlib import Path
from types import ModuleType

_loading = threading.Lock()


def directory() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("OPTDSL_CACHE_DIR") or user_cache_path("optdsl"))


def load(source: str) -> ModuleType:
    name = f"optdsl_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    with _loading:
        if name not in sys.modules:
            path = directory() / f"{name}.py"
            try:
                _store(path, source)
            except OSError:  # nowhere to write: compile for this process alone
                source = source.replace("cache=True", "cache=False")
            module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
            module.__file__ = str(path)
            # What runs is the text in hand, never the file. Numba needs the module in sys.modules.
            exec(compile(source, path, "exec"), vars(module))
            sys.modules[name] = module
    return sys.modules[name]


def _store(path: Path, source: str) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(path.parent)
    if not path.exists() or path.read_bytes() != source.encode():
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".tmp", delete=False) as file:
            file.write(source.encode())
        os.replace(file.name, path)
