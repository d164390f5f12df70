"""A session runs rounds: one task on every shard. This one uses local threads."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from optdsl import threads
from optdsl.errors import ModelError
from optdsl.sessions.store import Job, Store, memory_for_rows, size_of

_current: ContextVar[Session | None] = ContextVar("session", default=None)


class Session:
    is_remote = False
    latency, bandwidth = 2e-4, float("inf")  # seconds a round, and bytes a second

    def __init__(self, slots: int) -> None:
        self.slots, self.rounds = slots, 0
        self.memory = 0.0 if self.is_remote else memory_for_rows()

    @cached_property
    def _store(self) -> Store:
        return Store(self.memory)

    def streams(self, job: Job) -> bool:
        """Whether some rows must be read again in every round."""
        return 2 * sum(size_of([p for p in pieces if p.load]) for pieces in job.pieces) > self.memory

    def map(
        self, job: Job, task: Callable[..., Any], *common: Any, each: Sequence[tuple[Any, ...]] | None = None
    ) -> list[Any]:
        """[task(shard k, *common, *each[k])]. An answer may rest on no earlier round."""
        self.rounds += 1
        return self._round(job, task, common, each or [()] * len(job.pieces))

    def _round(self, job: Job, task: Callable[..., Any], common: Any, each: Sequence[Any]) -> list[Any]:
        answers, pending, store = [None] * len(each), list(range(len(each)))[::-1], self._store

        def work() -> None:
            try:
                while (k := _next(pending)) is not None:
                    answers[k] = store.run(job.key, k, (job.build, job.pieces[k]), task, (*common, *each[k]))
            finally:
                pending.clear()  # after a fault or Ctrl-C, the other threads stop too

        # On small shards, threads would only queue for the interpreter.
        is_serial = self.streams(job) or size_of(job.pieces[0]) < 2**19
        threads.in_parallel(work, [()] * (1 if is_serial else min(self.slots, len(each))))
        return answers

    def close(self) -> None:
        vars(self).pop("_store", None)


def _next(pending: list[int]) -> int | None:
    with suppress(IndexError):
        return pending.pop()
    return None


def is_remote() -> bool:
    return (session := _current.get()) is not None and session.is_remote


@contextmanager
def placed(cluster: Any, slots: int | None = None) -> Iterator[Session]:
    """The session of a solve: on `cluster`, or else the one already open, or else on local threads."""
    if cluster is None and (session := _current.get()) is not None:
        yield session
        return
    session = Session(slots or threads.available()) if cluster is None else on_cluster(cluster)
    token = _current.set(session)
    try:
        with threads.limited(slots or threads.available(), blas=1):
            yield session
    finally:
        _current.reset(token)
        session.close()


@contextmanager
def set_aside() -> Iterator[Any]:
    """The open session, for whole tasks. Solves inside the block do not see it, and so split no rows."""
    session, token = _current.get(), _current.set(None)
    try:
        yield session
    finally:
        _current.reset(token)


def current() -> Any:
    """The open session. Outside a solve, as for a file's shape, Dask's default Client serves, if any."""
    client = None
    if _current.get() is None and "distributed" in sys.modules:
        with suppress(ValueError):
            client = sys.modules["distributed"].default_client()
    return placed(client)


def on_cluster(cluster: Any) -> Session:
    try:
        from optdsl.sessions.cluster import ClusterSession
    except ImportError:
        raise ModelError("a cluster needs Dask", "install it with: pip install 'optdsl[dask]'") from None
    return ClusterSession(cluster)
