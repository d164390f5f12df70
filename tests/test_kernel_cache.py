"""The disk cache of compiled kernels, as separate processes meet it."""

import json
import os
import subprocess
import sys

import pytest

from optdsl.codegen import cache

SCRIPT = """
import sys
import numpy as np
from optdsl.operators.loops import row_dots

out = np.empty(2)
row_dots(np.arange(4).reshape(2, 2).astype(sys.argv[1]), np.ones(2), out)
print(*out, sum(row_dots._compiled.stats.cache_hits.values()))
"""


def start(folder, dtype="float64"):
    environment = os.environ | {"OPTDSL_CACHE_DIR": str(folder)}
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT, dtype], env=environment, stdout=subprocess.PIPE, text=True
    )


def hits(process):
    """How many kernels came from the disk. The product must be right either way."""
    *product, count = process.communicate()[0].split()
    assert product == ["1.0", "5.0"]
    return int(count)


def test_processes_fill_the_cache_at_once_and_it_heals_when_truncated(tmp_path):
    kinds = ("float64", "int16")
    assert [hits(process) for process in [start(tmp_path, kind) for kind in kinds]] == [0, 0]
    assert [hits(process) for process in [start(tmp_path, kind) for kind in kinds]] == [1, 1]
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:100])
    assert hits(start(tmp_path)) == 0
    assert hits(start(tmp_path)) == 1


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert hits(start(tmp_path / "file" / "cache")) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_a_folder_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTDSL_CACHE_DIR", str(tmp_path))
    folder = cache.directory()
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert cache.directory() is None


def test_the_longest_unused_modules_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    folder = cache.directory()
    for age in range(1, 5):
        (folder / f"optdsl_{age}.py").write_text("#" * 1000)
        os.utime(folder / f"optdsl_{age}.py", (1e9 - age, 1e9 - age))
    assert cache.load(f"answer = 42  # {tmp_path}").answer == 42
    assert sorted(path.stem for path in folder.glob("optdsl_?.py")) == ["optdsl_1", "optdsl_2"]


def test_the_command_solves_a_tiny_model_without_the_compiler(tmp_path):
    (tmp_path / "tiny.opt").write_text(
        "data b = [3, -0.5]\nvar x[2]\nminimize 0.5*sumsq(eye(2)@x - b) + l1(x)"
    )
    script = """
import sys
from optdsl.cli import commands, main
commands._INTERPRETED_SECONDS = 600
main(["solve", "tiny.opt", "--json", "--solver", "cd"])
assert "numba" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(done.stdout)["variables"]["x"] == [2, 0]
