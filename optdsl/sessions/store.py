"""What one process keeps of its shards between rounds. Losing any of it costs only time."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optdsl import memory
from optdsl.errors import ModelError
from optdsl.threads import cached_property

_KEPT_SHARE = 0.4  # of the free memory. The rest is for the shard in hand, and for products with it.
_NUMBA_BYTES = 2**28  # of address space, which the first prox will map


class Piece(NamedTuple):
    """One shard's rows of one source. They are `pick(load(origin))`; pieces of one file share a key."""

    key: Hashable  # None for what is never kept
    name: str
    size: int  # in bytes, once loaded
    origin: Any
    load: Callable[[Any], Any] | None = None
    pick: Callable[[Any], Any] | None = None


class Job(NamedTuple):
    """`build` makes a shard's state from its rows. Jobs with equal keys share that state; None keeps none."""

    key: Hashable
    build: Callable[[list[Any]], Any]
    pieces: Sequence[Sequence[Piece]]  # by shard


def size_of(pieces: Sequence[Piece]) -> int:
    return sum({piece.key: piece.size for piece in pieces}.values())


def memory_for_rows(limit: float | None = None) -> float:
    """The bytes of rows that this process may keep, within `limit` and those of the system."""
    limits, resident = [limit or np.inf, memory.capacity()], 0
    with suppress(AttributeError, ImportError, OSError, ValueError):  # each system has only some of these
        import resource

        page = os.sysconf("SC_PAGE_SIZE")
        mapped, resident, *_, data, _ = (page * int(n) for n in Path("/proc/self/statm").read_text().split())
        mapped += _NUMBA_BYTES * ("numba" not in sys.modules)
        for kind, used in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
            if (soft := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(soft - used + resident)
    return _KEPT_SHARE * max(min(limits) - resident, 0)


class Shard:
    """What a task gets. `state` reads the rows if they were not kept, and `notes` outlive them."""

    def __init__(self, store: Store, key: Hashable, build: Callable[..., Any], pieces: Sequence[Piece]):
        self._store, self.key, self._build, self.pieces = store, key, build, pieces
        self.notes: dict[str, Any] = {}
        self.size = 0  # of the notes and the state's own copies, as counted against the store's room

    @cached_property
    def state(self) -> Any:
        loaded = {}
        for piece in self.pieces:
            if piece.key not in loaded:
                loaded[piece.key] = self._store.rows(piece)
        return self._build([p.pick(loaded[p.key]) if p.pick else loaded[p.key] for p in self.pieces])

    def may_keep(self, name: str, size: int) -> bool:
        """Whether there is room for `size` more bytes, which are asked for once under each name."""
        if (name := f"room for {name}") not in self.notes:
            self.notes[name] = self._store.reserve(size)
            self.size += size * self.notes[name]
        return bool(self.notes[name])


class Store:
    """It keeps the first rows that fit and streams the rest, since evicting would lose all in a cycle."""

    def __init__(self, room: float) -> None:
        self.room, self._lock = room, threading.Lock()
        self._rows: dict[Hashable, Any] = {}
        self._shards: dict[int, Shard] = {}  # of the last job with a key
        self._one_at_a_time = threading.Lock()

    def reserve(self, size: int) -> bool:
        with self._lock:
            fits = size <= self.room
            self.room -= size * fits
        return fits

    def rows(self, piece: Piece) -> Any:
        if piece.load is None:
            return piece.origin
        if piece.key in self._rows:
            return self._rows[piece.key]
        rows = piece.load(piece.origin)
        if piece.key is not None and self.reserve(2 * piece.size):  # standardize, say, holds a copy
            self._rows[piece.key] = rows
        return rows

    def knows(self, key: Hashable, index: int) -> bool:
        return key is not None and index in self._shards and self._shards[index].key == key

    def run(self, key: Hashable, index: int, recipe: Any, task: Callable[..., Any], arguments: Any) -> Any:
        """`recipe` is (build, pieces), and is needed unless the store `knows` the shard."""
        if self.knows(key, index):
            shard = self._shards[index]
        else:
            shard = Shard(self, key, *recipe)
            if key is not None:
                self.reserve(-self._shards[index].size if index in self._shards else 0)
                self._shards[index] = shard
        call = partial(self._call, shard, task, arguments)
        if 2 * size_of([p for p in shard.pieces if not self._holds(p)]) <= max(self.room, 0):
            return call()
        with self._one_at_a_time:
            return call()

    def _holds(self, piece: Piece) -> bool:
        return piece.load is None or piece.key in self._rows

    def _call(self, shard: Shard, task: Callable[..., Any], arguments: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return task(shard, *arguments)
        except ModelError as error:
            name = next((piece.name for piece in shard.pieces if piece.name), "")
            if name not in error.cause:
                error.cause += f" (in {name})"
            raise
        finally:
            if not all(map(self._holds, shard.pieces)):
                vars(shard).pop("state", None)
