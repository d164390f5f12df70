"""Rounds on a Dask cluster. A shard stays with one worker, and is dealt again if that worker goes."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import cloudpickle
import dask
import distributed

from optdsl import threads
from optdsl.errors import ModelError
from optdsl.sessions.session import Session
from optdsl.sessions.store import Job, Piece, Store, memory_for_rows, size_of

CONNECT_SECONDS = 5
WORKER_SECONDS = 30  # how long a cluster may be without workers

_stores: dict[tuple[str, str], Store] = {}  # on a worker, by session and address


class ClusterSession(Session):
    is_remote = True
    latency, bandwidth = 0.015, 1e8

    def __init__(self, cluster: Any) -> None:
        self._owns_client = not isinstance(cluster, distributed.Client)
        self.client = _connect(cluster) if self._owns_client else cluster
        if self.client.status != "running":
            raise ModelError(f"the cluster's Client is {self.client.status}", "make a new Client")
        self._address, self._name = self.client.scheduler.address, uuid.uuid4().hex
        self._homes: dict[int, tuple[str, int]] = {}  # each shard's worker and thread
        self._sent: dict[int, Any] = {}  # the key of the job that each shard's worker has
        try:
            super().__init__(len(self._threads()))
        except BaseException:
            self.close()
            raise

    def streams(self, job: Job) -> bool:
        return False  # each worker decides for itself

    def _threads(self) -> list[tuple[str, int]]:
        deadline = time.monotonic() + WORKER_SECONDS
        while not (workers := self._asked(self.client.nthreads)):
            if time.monotonic() > deadline:
                cause = f"the scheduler at {self._address} has had no worker for {WORKER_SECONDS} s"
                raise ModelError(cause, f"start one with: dask worker {self._address}")
            time.sleep(0.1)
        return sorted(
            ((address, k) for address, count in workers.items() for k in range(count)), key=lambda t: t[::-1]
        )

    def _asked(self, question: Callable[[], Any]) -> Any:
        try:
            if self.client.status == "running":
                return question()
        except (OSError, asyncio.CancelledError, distributed.client.FutureCancelledError):
            pass
        except distributed.KilledWorker as error:
            cause = f"one task killed several workers, the last at {error.last_worker.address}"
            raise ModelError(cause, "use smaller shards, or give the workers more memory") from None
        raise ModelError(f"lost the scheduler at {self._address}", "restart it, and resume from a checkpoint")

    def _deal(self, job: Job) -> None:
        """The largest shard without a living worker goes to the least loaded thread, and so on."""
        loads = dict.fromkeys(self._threads(), 0)
        sizes = [size_of(pieces) + 1 for pieces in job.pieces]
        for k in sorted(range(len(sizes)), key=lambda k: (self._homes.get(k) not in loads, -sizes[k])):
            if self._homes.get(k) not in loads:
                self._homes[k], self._sent[k] = min(loads, key=loads.__getitem__), None
            loads[self._homes[k]] += sizes[k]

    def _round(self, job: Job, task: Callable[..., Any], common: Any, each: Sequence[Any]) -> list[Any]:
        answers: dict[int, Any] = {}
        while lacking := [k for k in range(len(each)) if k not in answers]:
            if any(self._sent.get(k) is None for k in lacking):
                self._deal(job)
            batches: dict[tuple[str, int], list[Any]] = {}
            for k in lacking:
                is_there = job.key is not None and self._sent[k] == job.key
                batches.setdefault(self._homes[k], []).append(
                    (k, each[k], None if is_there else job.pieces[k])
                )
            with _large_graphs():
                futures = [self._submit(home[0], job, task, common, own) for home, own in batches.items()]
            for found in self.gather(futures):
                answers |= found
            self._sent |= {k: job.key if k in answers else None for k in lacking}
        return [answers[k] for k in range(len(each))]

    def _submit(self, worker: str, job: Job, task: Callable[..., Any], common: Any, batch: list[Any]) -> Any:
        near = {"workers": [worker], "allow_other_workers": True}
        blocks: dict[Any, Any] = {}

        def shipped(piece: Piece) -> Piece:
            """Dask computes its own arrays' blocks, so that they move between workers, if at all."""
            if not dask.is_dask_collection(piece.origin):
                return piece
            blocks[piece.key] = self.client.compute(piece.origin, **near)
            return piece._replace(origin=None, load=None)

        batch = [(k, own, pieces and [*map(shipped, pieces)]) for k, own, pieces in batch]
        build = job.build if any(pieces for *_, pieces in batch) else None
        order = _Order(self._name, job.key, build, task, common, batch, list(blocks))
        key = f"optdsl-{task.__name__}-{uuid.uuid4().hex}"
        return self.client.submit(order, *blocks.values(), key=key, **near)

    def each(self, function: Callable[[Any, Any], Any], shared: Any, items: Sequence[Any]) -> list[Any]:
        """[function(shared, item)], on any workers. The scheduler holds `shared`, so no death loses it."""
        with _large_graphs():
            held = self.client.submit(
                bytes, cloudpickle.dumps(shared), key=f"optdsl-model-{uuid.uuid4().hex}"
            )
            return self.gather(
                [self.client.submit(partial(_alone, function, i), held, pure=False) for i in items]
            )

    def gather(self, futures: list[Any]) -> list[Any]:
        """Their results. A task waits for a new worker if its own dies, but not for ever."""

        def results() -> list[Any]:
            for future in futures:
                while not future.done():
                    try:
                        future.exception(timeout=1)
                    except TimeoutError:
                        self._threads()
            return self.client.gather(futures)

        return self._asked(results)

    def close(self) -> None:
        if self.client.status == "running" and self._homes:
            with suppress(OSError):
                self.client.run(_forget, self._name, on_error="ignore")
        if self._owns_client:
            self.client.close()


def _connect(cluster: Any) -> distributed.Client:
    address = getattr(cluster, "scheduler_address", cluster)
    if not isinstance(address, str) or not address:
        raise ModelError(
            f"cluster is {cluster!r}", "give a Dask Client, or an address such as tcp://host:8786"
        )
    try:
        return distributed.Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        hint = "start one with dask scheduler, and give its address, such as tcp://host:8786"
        raise ModelError(f"cannot reach a Dask scheduler at {address}: {error}", hint) from None


class _Order:
    """One thread's share of a round. It is an object so that Dask does not search its arguments for keys."""

    def __init__(self, *fields: Any) -> None:
        self.fields = fields

    def __call__(self, *blocks: Any) -> dict[int, Any]:
        """The answers by shard, less those of shards that this worker was never sent."""
        session, key, build, task, common, batch, block_keys = self.fields
        worker, arrived, answers = distributed.get_worker(), dict(zip(block_keys, blocks, strict=True)), {}
        if (store := _stores.get((session, worker.address))) is None:
            room = memory_for_rows(worker.memory_manager.memory_limit)
            store = _stores.setdefault((session, worker.address), Store(room))
        with threads.limited(1):
            for k, own, pieces in batch:
                if pieces or store.knows(key, k):
                    pieces = [p._replace(origin=arrived.get(p.key, p.origin)) for p in pieces or ()]
                    answers[k] = store.run(key, k, (build, pieces), task, (*common, *own))
        return answers


def _alone(function: Callable[[Any, Any], Any], item: Any, shared: bytes) -> Any:
    with threads.limited(1):
        return function(cloudpickle.loads(shared), item)


@contextmanager
def _large_graphs() -> Iterator[None]:
    """Data in the client's memory has to be sent once, so Dask's advice against that is of no use."""
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": 2**62}):
        yield


def _forget(session: str) -> None:
    for key in [key for key in _stores if key[0] == session]:
        _stores.pop(key, None)
