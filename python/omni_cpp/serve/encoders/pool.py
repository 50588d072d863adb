"""Where a job is encoded: nowhere if the cache has it, else here or on a worker."""

from __future__ import annotations

import functools
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from omni_cpp._native import media
from omni_cpp.errors import Error
from omni_cpp.serve.cache_scopes import Scope
from omni_cpp.serve.encoders.towers import Job, Rows, Sight, Towers
from omni_cpp.serve.encoders.workers import Worker
from omni_cpp.serve.faults import Refusal
from omni_cpp.serve.metrics import Metrics
from omni_cpp.serve.settings import Settings
from omni_cpp.serve.tasks import all_of, within

REST_SECONDS = 5  # after a failure, a worker is the last resort for this long
LIVE_SECONDS = 3  # that a worker may take for a live call, which skips those that rest
_ENTRY_BYTES = 256  # what an entry takes beside its rows

T = TypeVar("T")
_log = logging.getLogger("omni_cpp")


class NoEncoder(Refusal):
    def __init__(self) -> None:
        super().__init__("no encoder worker could take the pictures; try later", 503, "no_encoder")


class RowCache:
    """By scope and content. The least recently used leave first."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._size = 0
        self._rows: OrderedDict[bytes, Rows] = OrderedDict()

    def get(self, key: bytes) -> Rows | None:
        if key in self._rows:
            self._rows.move_to_end(key)
        return self._rows.get(key)

    def put(self, key: bytes, rows: Rows) -> None:
        if key not in self._rows:
            self._rows[key] = rows
            self._size += rows.nbytes + _ENTRY_BYTES
        while self._size > self._limit:
            self._size -= self._rows.popitem(last=False)[1].nbytes + _ENTRY_BYTES


@dataclass(eq=False)
class _Remote:
    worker: Worker
    jobs: int = 0
    used_at: float = 0
    rests_until: float = 0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self.rests_until


class Encoders:
    """For the event loop only."""

    def __init__(
        self,
        towers: Towers,
        workers: Sequence[Worker],
        width: int,
        settings: Settings,
        metrics: Metrics,
    ) -> None:
        self.towers = towers
        self.can_see = bool(towers.sight or workers)
        self._remotes = [_Remote(worker) for worker in workers]
        self._width = width
        self._settings = settings
        self._metrics = metrics
        self._cache = RowCache(settings.media_cache_mb * 2**20)
        self._sight = towers.sight
        self._identity = towers.identity if workers else None

    async def check_workers(self) -> None:
        """A worker that is wrong stops the start. One that is absent may come later."""
        for remote in self._remotes:
            try:
                await self._meet(remote.worker)
            except Exception as error:
                if _is_final(error):
                    raise Error(f"the encoder {remote.worker.name}: {error}") from None
                self._note_failure(remote, error)

    async def sight(self, is_live: bool = False) -> Sight:
        for remote in self._remotes:
            if self._sight is None and not (is_live and remote.is_resting):
                try:
                    await self._meet(remote.worker, is_live)
                except Exception as error:
                    self._note_failure(remote, error)
        if self._sight is None:
            raise NoEncoder() if self._remotes else Refusal("this server takes no pictures")
        return self._sight

    async def encode(
        self, jobs: Sequence[Job], scope: Scope | None, is_live: bool = False
    ) -> list[Rows]:
        """The rows of each. Without a `scope`, the cache is neither read nor written."""
        found: dict[bytes, Rows] = {}
        for job in jobs:
            if scope and (rows := self._cache.get(scope + job.key)) is not None:
                found[job.key] = rows
        missing = list({job.key: job for job in jobs if job.key not in found}.values())
        self._metrics.encodings.labels("cache").inc(len(jobs) - len(missing))
        is_large = len(missing) >= self._settings.remote_from
        queue = iter(missing)

        async def work_through() -> None:
            for job in queue:
                found[job.key] = await self._encode(job, is_large, is_live)
                if scope:
                    self._cache.put(scope + job.key, found[job.key])

        # Only a few of a request's jobs are out at once, so a small request never waits long.
        at_once = max(1, sum(remote.worker.width for remote in self._remotes))
        await all_of(*(work_through() for _ in missing[:at_once]))
        return [found[job.key] for job in jobs]

    async def _encode(self, job: Job, is_large: bool, is_live: bool) -> Rows:
        is_possible_here = self.towers.can_run(job)
        untried = list(self._remotes) if is_large or not is_possible_here else []
        while untried:
            remote = min(untried, key=lambda each: (each.is_resting, each.jobs, each.used_at))
            untried.remove(remote)
            if remote.is_resting and (is_possible_here or is_live):
                break
            try:
                return await self._send(remote, job, is_live)
            except Exception as error:
                self._note_failure(remote, error)
        if self._remotes and not is_possible_here:
            raise NoEncoder()
        rows = await self.towers.encode(job)
        self._metrics.encodings.labels("local").inc()
        return rows

    async def _send(self, remote: _Remote, job: Job, is_live: bool) -> Rows:
        remote.jobs += 1
        remote.used_at = time.monotonic()
        try:
            view_rows = (await self.sight()).rows_per_view
            assert self._identity
            encode = functools.partial(remote.worker.encode, job, self._identity)
            rows = await self._ask(remote.worker, encode, is_live)
        finally:
            remote.jobs -= 1
        count = view_rows if job.is_view else media.audio_row_count(len(job.values))
        if rows.size != count * self._width or not np.isfinite(rows).all():
            raise Refusal("its rows do not fit this model", 502)
        self._metrics.encodings.labels("remote").inc()
        return rows.reshape(count, self._width)

    async def _meet(self, worker: Worker, is_live: bool = False) -> None:
        theirs = await self._ask(worker, worker.describe, is_live)
        assert self._identity
        # Without the vision file, this process takes the first worker's word for it.
        vision = self._identity.vision or theirs.identity.vision
        ours = self._identity.model_copy(update={"vision": vision})
        if theirs.identity != ours:
            raise Refusal("it holds another model or precision; start both with the same", 409)
        self._identity, self._sight = ours, theirs.sight

    async def _ask(self, worker: Worker, call: Callable[[], Awaitable[T]], is_live: bool) -> T:
        seconds = self._settings.encoder_seconds

        async def attempts() -> T:
            for _ in range(worker.attempts - 1):
                try:
                    return await within(seconds, call(), _too_slow())
                except Exception as error:
                    if _is_final(error):
                        raise
                    self._metrics.encoder_failures.inc()
            return await within(seconds, call(), _too_slow())

        return await (within(LIVE_SECONDS, attempts(), _too_slow()) if is_live else attempts())

    def _note_failure(self, remote: _Remote, error: Exception) -> None:
        self._metrics.encoder_failures.inc()
        if not remote.is_resting:
            cause = error if isinstance(error, Refusal) else type(error).__name__
            _log.warning("the encoder %s failed: %s", remote.worker.name, cause)
        remote.rests_until = time.monotonic() + REST_SECONDS


def _too_slow() -> Refusal:
    return Refusal("it took too long", 504)


def _is_final(error: Exception) -> bool:
    return isinstance(error, Refusal) and error.status < 429
