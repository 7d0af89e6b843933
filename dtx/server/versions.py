"""Keeps the newest sound version of the model loaded, through new versions and lost workers."""

import asyncio
import contextlib
import functools
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from grpc import StatusCode

from dtx.errors import DtxError, InputError, WorkerLost
from dtx.runtime.cluster import Cluster
from dtx.runtime.session import device_incarnations
from dtx.server import folders
from dtx.server.folders import Stamp
from dtx.server.metrics import Metrics
from dtx.server.refusals import WORKER_IS_DOWN, Refusal, refusal_for
from dtx.server.scheduler import Scheduler, in_thread
from dtx.server.servable import Servable
from dtx.server.settings import Log, Settings

_FOLDER_POLL_SECONDS = 1.0
_WORKER_POLL_SECONDS = 0.25
_RETRY_SECONDS = 60  # after a load that failed for want of memory, or the like
_STATE_IS_LOST = (
    "a worker has restarted, and what calls had changed in variables or tables is lost. "
    "Add a new version, or restart the server to begin again from the stored values"
)


@dataclass(frozen=True)
class Version:
    """A version that takes requests."""

    number: int
    stamp: Stamp
    servable: Servable
    scheduler: Scheduler


class Status(NamedTuple):
    state: Literal["LOADING", "AVAILABLE", "UNLOADING", "END"]  # as TF Serving names them
    failure: Refusal | None = None


class _FailedLoad(NamedTuple):
    """A load is tried again once the folder has changed, or at the time `retry_at`."""

    stamp: Stamp
    retry_at: float
    # It has cost a worker, and with it the version before. So it waits while another is served.
    is_harmful: bool


class Versions:
    """Run `watch_folders`, and with a cluster `watch_workers`, for as long as it serves."""

    def __init__(
        self, settings: Settings, cluster: Cluster | None, metrics: Metrics, log: Log
    ) -> None:
        self._settings = settings
        self._cluster = cluster
        self._metrics = metrics
        self._log = log
        self._is_lone = folders.is_lone(settings.base)
        self._current: Version | None = None
        self._unloading: Version | None = None
        self._has_served = False
        self._statuses: dict[int, Status] = {}
        self._failed_loads: dict[int, _FailedLoad] = {}
        self._interrupted_load: tuple[int, Stamp] | None = None  # the last that lost a worker
        self._checked_stamp: Stamp | None = None  # at which the current version had not failed
        self._lost: set[int] = set()  # the versions whose changed state a worker took with it
        self._are_workers_up = cluster is None
        self._has_warned_of_outage = False
        metrics.version.set_function(lambda: self._current.number if self._current else -1)

    # For requests.

    @property
    def is_ready(self) -> bool:
        return self._current is not None and self._are_workers_up

    def serving(self, number: int | None) -> Version:
        """The version that is asked for, or by default the latest. Raises Refusal without one."""
        current = self._current
        if current and self._are_workers_up and number in (None, current.number):
            return current
        if number is not None:
            state = self.statuses().get(number, Status("END")).state
            if state != "LOADING" and number not in self._lost:
                raise Refusal(StatusCode.NOT_FOUND, f"version {number} is not being served")
        if not self._are_workers_up:
            raise Refusal(StatusCode.UNAVAILABLE, WORKER_IS_DOWN)
        cause = _STATE_IS_LOST if self._lost else "the model is not loaded yet. See its status."
        raise Refusal(StatusCode.UNAVAILABLE, cause)

    def statuses(self) -> dict[int, Status]:
        """The status of each version that the server has tried to load, the latest first."""
        statuses = dict(sorted(self._statuses.items(), reverse=True))
        if self._current and not self._are_workers_up:
            outage = Refusal(StatusCode.UNAVAILABLE, WORKER_IS_DOWN)
            statuses[self._current.number] = Status("LOADING", outage)
        return statuses

    # Versions.

    async def watch_folders(self, stopped: asyncio.Event) -> None:
        """Raises the error of a lone model that fails its first load."""
        while not stopped.is_set():
            if self._are_workers_up:
                await self._load_newest()
            with contextlib.suppress(TimeoutError):
                pause = _FOLDER_POLL_SECONDS if self._current else _WORKER_POLL_SECONDS
                await asyncio.wait_for(stopped.wait(), pause)

    async def close(self) -> None:
        """Free the model. Workers would otherwise keep its weights."""
        current, self._current = self._current, None
        if current:
            await _retire(current)

    async def _load_newest(self) -> None:
        # Workers must be given an absolute path, and messages to clients are cleared of it.
        base = self._settings.base.absolute()
        if self._is_lone:
            found = {folders.LONE_VERSION: base}
        else:
            found = await in_thread(lambda: folders.numbered_folders(base))
        self._forget_all_but(found)
        for number, path in sorted(found.items(), reverse=True):
            stamp = await in_thread(functools.partial(folders.stamp_of, path))
            if number in self._lost:  # An earlier version would have old values too.
                return
            await self._unload_if_invalid(number, path, stamp)
            if self._is_worth_loading(number, stamp):
                await self._load(number, path, stamp)
            if not self._are_workers_up or (self._current and self._current.number == number):
                return

    def _forget_all_but(self, found: dict[int, Path]) -> None:
        if not found:  # The folder may be out of reach for a moment.
            return
        current = {self._current.number} if self._current else set()
        for number in self._statuses.keys() - found.keys() - current:
            del self._statuses[number]
            self._failed_loads.pop(number, None)
            self._lost.discard(number)

    async def _unload_if_invalid(self, number: int, path: Path, stamp: Stamp) -> None:
        """The current version may fail a validation after it was loaded."""
        current = self._current
        if not current or current.number != number or stamp in (current.stamp, self._checked_stamp):
            return
        self._checked_stamp = stamp
        is_same_model = stamp.model == current.stamp.model
        if is_same_model and await in_thread(lambda: folders.has_failed_validation(path)):
            self._statuses[number] = Status("UNLOADING")
            await self.close()

    def _is_worth_loading(self, number: int, stamp: Stamp) -> bool:
        current = self._current
        failed = self._failed_loads.get(number)
        if failed and failed.stamp == stamp:
            is_held_back = failed.is_harmful and current is not None
            if is_held_back or time.monotonic() < failed.retry_at:
                return False
        if current is None or current.number != number:
            return True
        was_replaced = current.stamp.model != stamp.model
        return current.servable.needs_reloading or (was_replaced and current.servable.is_stateless)

    async def _load(self, number: int, path: Path, stamp: Stamp) -> None:
        is_reload = self._current is not None and self._current.number == number
        if not is_reload:
            self._statuses[number] = Status("LOADING")
        self._log.tell(f"Loading version {number}{' again' if is_reload else ''}.")
        try:
            folder = await in_thread(lambda: folders.open_version(path))
            allow_unsafe_ops = self._settings.allow_unsafe_ops
            servable = await in_thread(lambda: Servable(folder, self._cluster, allow_unsafe_ops))
        except Exception as error:
            if isinstance(error, WorkerLost):
                self.lose_workers(error)
                # Once may be chance. Twice, the load is to blame, as by the memory that it takes.
                if self._interrupted_load != (number, stamp):
                    self._interrupted_load = (number, stamp)
                    return
            elif self._is_lone and not self._has_served:
                raise
            failure = self._record_failure(number, stamp, error)
            is_still_served = self._current is not None and self._current.number == number
            self._statuses[number] = Status("AVAILABLE" if is_still_served else "END", failure)
            return
        if self._interrupted_load == (number, stamp):
            self._interrupted_load = None
        for warning in filter(None, [folder.validation_warning(), *servable.notes]):
            self._log.warn(warning)
        self._describe_batching(servable)
        scheduler = Scheduler(servable, self._settings, self._metrics)
        await self._take_over(Version(number, stamp, servable, scheduler))

    def _record_failure(self, number: int, stamp: Stamp, error: Exception) -> Refusal:
        wait = math.inf if isinstance(error, InputError) else _RETRY_SECONDS
        is_harmful = isinstance(error, WorkerLost)
        self._failed_loads[number] = _FailedLoad(stamp, time.monotonic() + wait, is_harmful)
        cause = error.as_one_line() if isinstance(error, DtxError) else repr(error)
        self._log.warn(f"version {number} cannot be loaded: {cause}")
        if is_harmful:
            return Refusal(StatusCode.ABORTED, "a worker was lost in two attempts to load it")
        refusal = refusal_for(error, self._settings.base)
        return refusal or Refusal(StatusCode.INTERNAL, "it cannot be loaded. See the server's log.")

    def _describe_batching(self, servable: Servable) -> None:
        if self._settings.max_batch_rows is None:
            return
        for name, signature in servable.signatures.items():
            reason = signature.rows_may_mix
            if reason is None:
                self._log.tell(f"Requests for {name} are batched.")
            else:
                cause = reason or "an earlier release wrote this folder. Expand the model again"
                self._log.warn(f"requests for {name} are not batched, since {cause}.")

    async def _take_over(self, version: Version) -> None:
        """New requests go to `version` at once. The earlier one finishes those that it has."""
        earlier, self._current = self._current, version
        self._has_served = True
        self._lost.clear()
        self._failed_loads.pop(version.number, None)
        self._statuses[version.number] = Status("AVAILABLE")
        self._log.tell(f"Serving version {version.number} on {version.servable.where}.")
        if earlier is None:
            return
        is_reload = earlier.number == version.number
        if not is_reload:
            self._statuses[earlier.number] = Status("UNLOADING")
        self._unloading = earlier
        await _retire(earlier)
        self._unloading = None
        if not is_reload:
            self._statuses[earlier.number] = Status("END")
        if earlier.servable.has_changed_state:
            self._log.warn(f"what calls had changed in version {earlier.number} has ended with it.")

    # Workers.

    async def watch_workers(self, cluster: Cluster) -> None:
        while True:
            try:
                await in_thread(cluster.check)
                if not self._are_workers_up:
                    await self._regain_workers(cluster)
            except WorkerLost as error:
                self.lose_workers(error)
                cluster.restart_exited()
            await asyncio.sleep(_WORKER_POLL_SECONDS)

    def lose_workers(self, error: WorkerLost) -> None:
        """Refuse requests until `watch_workers` finds that all workers answer."""
        if not self._has_warned_of_outage:
            self._log.warn(error.as_one_line())
        self._has_warned_of_outage = True
        self._are_workers_up = False
        for version in filter(None, [self._current, self._unloading]):
            version.scheduler.abandon()

    async def _regain_workers(self, cluster: Cluster) -> None:
        """A worker that was only frozen or cut off still has the model, and its state."""
        incarnations = await in_thread(lambda: device_incarnations(cluster))
        current = self._current
        if current and current.servable.incarnations != incarnations:
            self._statuses[current.number] = Status("LOADING")
            if current.servable.has_changed_state:
                self._lost.add(current.number)
                loss = Refusal(StatusCode.DATA_LOSS, _STATE_IS_LOST)
                self._statuses[current.number] = Status("END", loss)
                self._log.warn(f"version {current.number} has ended: {_STATE_IS_LOST}.")
            await self.close()
        self._log.tell("All workers answer.")
        self._has_warned_of_outage = False
        self._are_workers_up = True


async def _retire(version: Version) -> None:
    await version.scheduler.drain()
    await in_thread(version.servable.close)
