"""Queues the calls of one servable, gathers them into batches, and runs a few at a time."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from dtx.errors import WorkerLost
from dtx.runtime.arrays import Arrays
from dtx.runtime.steps import in_background
from dtx.server.calls import Call
from dtx.server.metrics import Metrics
from dtx.server.servable import Servable
from dtx.server.settings import Settings

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """Cancelling this leaves the thread running, so a call is never cut off among its writes."""
    return await asyncio.wrap_future(in_background(work))


@dataclass(eq=False)
class _Batch:
    kind: Hashable | None  # None for a call that runs alone
    calls: dict[asyncio.Future[Arrays], Call] = field(default_factory=dict)
    rows: int = 0
    has_started: bool = False
    is_full: asyncio.Event = field(default_factory=asyncio.Event)


class Scheduler:
    def __init__(self, servable: Servable, settings: Settings, metrics: Metrics) -> None:
        self._servable = servable
        self._max_rows = settings.max_batch_rows or 0
        self._wait_seconds = settings.batch_wait_seconds
        self._metrics = metrics
        self._free_slots = asyncio.Semaphore(settings.concurrent_calls)
        self._open_batches: dict[Hashable, _Batch] = {}
        self._tasks: dict[_Batch, asyncio.Task[None]] = {}

    def submit(self, call: Call) -> asyncio.Future[Arrays]:
        """Queue a call. If the future is cancelled before its turn, the call does not run."""
        rows = call.rows or 0
        kind = call.kind if 0 < rows < self._max_rows else None
        batch = self._open_batches.get(kind)
        if batch and batch.rows + rows > self._max_rows:
            self._close(batch)
            batch = None
        batch = batch or self._start_batch(kind)
        outputs: asyncio.Future[Arrays] = asyncio.get_running_loop().create_future()
        batch.calls[outputs] = call
        batch.rows += rows
        outputs.add_done_callback(functools.partial(self._withdraw, batch))
        if kind is None or batch.rows == self._max_rows:
            self._close(batch)
        return outputs

    async def drain(self) -> None:
        """Wait until all calls that were submitted have ended."""
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    def abandon(self) -> None:
        """Fail all calls with WorkerLost. Those that wait for a frozen worker might never end."""
        for task in self._tasks.values():
            task.cancel()

    def _start_batch(self, kind: Hashable | None) -> _Batch:
        batch = self._open_batches[kind] = _Batch(kind)
        task = self._tasks[batch] = asyncio.create_task(self._run(batch))
        task.add_done_callback(functools.partial(self._finish, batch))
        return batch

    def _close(self, batch: _Batch) -> None:
        batch.is_full.set()
        if self._open_batches.get(batch.kind) is batch:
            del self._open_batches[batch.kind]

    def _withdraw(self, batch: _Batch, future: asyncio.Future[Arrays]) -> None:
        """Let go of a call that is no longer awaited, since no limit counts its memory any more."""
        if batch.has_started or batch not in self._tasks:
            return
        batch.rows -= batch.calls.pop(future).rows or 0
        if not batch.calls:
            self._close(batch)
            self._tasks[batch].cancel()

    async def _run(self, batch: _Batch) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._wait_seconds):
                await batch.is_full.wait()
        # The batch goes on growing while it waits for a slot.
        async with self._free_slots:
            self._close(batch)
            batch.has_started = True
            awaited = {future: call for future, call in batch.calls.items() if not future.done()}
            if not awaited:
                return
            with self._metrics.counting_call(len(awaited)):
                outcomes = await in_thread(lambda: self._servable.answer([*awaited.values()]))
        for future, outcome in zip(awaited, outcomes, strict=True):
            _resolve(future, outcome)

    def _finish(self, batch: _Batch, task: asyncio.Task[None]) -> None:
        del self._tasks[batch]
        self._close(batch)
        failure = WorkerLost("a call was abandoned") if task.cancelled() else task.exception()
        if failure:
            for future in batch.calls:
                _resolve(future, failure)


def _resolve(future: asyncio.Future[Arrays], outcome: Arrays | BaseException) -> None:
    if future.done():
        return
    if isinstance(outcome, BaseException):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
