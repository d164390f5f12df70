"""A solve that saves its progress to a file, and goes on from that file if it is there."""

from __future__ import annotations

import json
import os
import time
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from optdsl.analysis.completion import SampledLayout
from optdsl.arrays import Array
from optdsl.certificates import Verdict
from optdsl.data import write_atomically
from optdsl.errors import DataError, ModelError
from optdsl.solvers import Driver, Solver
from optdsl.solvers.base import Step
from optdsl.status import Status

FORMAT, VERSION = "optdsl checkpoint", 1
_LEAST_SECONDS = 1.0  # between two writes
_WRITING_SHARE = 0.02  # of the solve's time, at most
_MEMORY = "solver."  # begins the names of a solver's own arrays


class CheckpointedDriver(Driver):
    """A checkpoint is only a start: the answer is certified on the model and the data as they are now."""

    def __init__(self, path: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not isinstance(path, str | os.PathLike):
            raise ModelError(f"checkpoint is {path!r}", "give the path of a file")
        self.path, self._due = os.path.expanduser(path), 0.0

    def run(self, solvers: Sequence[Solver], x: Array) -> Status:
        composite = solvers[0].composite
        if isinstance(composite.layout, SampledLayout):
            raise ModelError("a matrix that is held as factors has no checkpoint", "save the result instead")
        self._shapes = {variable.name: list(variable.shape) for variable in composite.form.model.variables}
        if os.path.exists(self.path):
            x = self._resumed(solvers[0])
        status = super().run(solvers, x)
        self._write()
        return status

    def _record(self, step: Step, verdict: Verdict) -> bool:
        try:
            return super()._record(step, verdict)
        finally:
            if (now := time.perf_counter()) >= self._due:
                self._write()
                self._due = now + max(_LEAST_SECONDS, (time.perf_counter() - now) / _WRITING_SHARE)

    def _write(self) -> None:
        header = {"format": FORMAT, "version": VERSION, "solver": self.solver.name, "variables": self._shapes}
        arrays = {f"x.{name}": value for name, value in self.solver.composite.layout.unpack(self.x).items()}
        arrays |= {_MEMORY + name: value for name, value in self.solver.memory().items()}
        if all(np.isfinite(value).all() for value in arrays.values()):
            with write_atomically(self.path) as draft, draft.open("wb") as stream:
                np.savez(stream, header=json.dumps(header), **arrays)

    def _resumed(self, solver: Solver) -> Array:
        remedy = "name another file, or delete this one to start afresh"
        try:
            with np.load(self.path, allow_pickle=False) as stored:
                header = json.loads(str(stored["header"]))
                if header["format"] != FORMAT:
                    raise KeyError(FORMAT)
                version, arrays = header["version"], dict(stored)
        except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile):
            raise DataError(f"{self.path} is there, and is not a checkpoint", remedy) from None
        if version != VERSION:
            raise DataError(f"{self.path} is a checkpoint of version {version}, not {VERSION}", remedy)
        layout = solver.composite.layout
        values = {variable: arrays.get(f"x.{variable.name}") for variable in layout.slices}
        if header.get("variables") != self._shapes or any(value is None for value in values.values()):
            raise DataError(f"{self.path} is the checkpoint of a model with other variables", remedy)
        if header.get("solver") == solver.name:
            solver.recall({k.removeprefix(_MEMORY): v for k, v in arrays.items() if k.startswith(_MEMORY)})
        self.notes.append(f"resumed from {self.path}")
        return layout.pack(values)
