"""Where a job is encoded: nowhere if the encoder cache has it, else here or on a remote encoder."""

from __future__ import annotations

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np

from omni_cpp._native import media, runtime
from omni_cpp.encoded import EncodedImage
from omni_cpp.engine.caches import LruCache
from omni_cpp.engine.limits import Limits
from omni_cpp.engine.scopes import Scope
from omni_cpp.engine.tasks import all_of, in_thread, within
from omni_cpp.engine.towers import (
    MISMATCH,
    Embeddings,
    EncoderJob,
    Sight,
    TowerDescription,
    TowerIdentity,
    Towers,
)
from omni_cpp.errors import EncoderUnavailable, Error
from omni_cpp.media import Image

REST_SECONDS = 5  # after a failure, an encoder is the last resort for this long
LIVE_SECONDS = 3  # that an encoder may take for a live call, which skips those that rest
_ENTRY_BYTES = 256  # what an entry of the cache takes beside its embeddings

T = TypeVar("T")
_log = logging.getLogger("omni_cpp")


class RemoteEncoder(Protocol):
    """The way to another engine's `towers`.

    A method raises `Error` if trying again cannot help, as with a wrong key. Any other exception
    is a passing failure. It has a `name` for the log, takes `concurrency` of a request's jobs at
    once, and gets `attempts` tries at one job before it counts as failed.
    """

    name: str
    concurrency: int
    attempts: int

    async def describe(self) -> TowerDescription:
        """The answer of `Towers.describe` there."""

    async def encode(self, job: EncoderJob, identity: TowerIdentity) -> Embeddings:
        """The answer of `Towers.encode` there."""


@dataclass(eq=False)
class _Remote:
    encoder: RemoteEncoder
    jobs: int = 0
    used_at: float = 0
    rests_until: float = 0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self.rests_until


class EncoderPool:
    def __init__(
        self, towers: Towers, remotes: Sequence[RemoteEncoder], width: int, limits: Limits
    ) -> None:
        self.encodings = {"cache": 0, "local": 0, "remote": 0}
        self.failures = 0
        self.cache: LruCache[Embeddings] = LruCache(limits.media_cache_mb * 2**20)
        self._towers = towers
        self._remotes = [_Remote(encoder) for encoder in remotes]
        self._width = width
        self._limits = limits
        self._sight = towers.sight
        self._identity = towers.identity if remotes else None

    async def check(self) -> None:
        for remote in self._remotes:
            try:
                await self._meet(remote.encoder)
            except Error as error:
                raise Error(f"the encoder {remote.encoder.name}: {error}") from None
            except Exception as error:
                self._note_failure(remote, error)

    async def sight(self, is_live: bool = False) -> Sight | None:
        """None if there is neither a vision tower nor a remote encoder."""
        for remote in self._remotes:
            if self._sight is None and not (is_live and remote.is_resting):
                try:
                    await self._meet(remote.encoder, is_live)
                except Exception as error:
                    self._note_failure(remote, error)
        if self._sight is None and self._remotes:
            raise _unavailable()
        return self._sight

    async def encode(
        self, jobs: Sequence[EncoderJob], scope: Scope | None, is_live: bool = False
    ) -> list[Embeddings]:
        """Without a `scope`, the cache is neither read nor written."""
        # A job keeps its key, whose first reading hashes all its values: too long for the loop.
        keys = await in_thread(lambda: [job.key for job in jobs])
        found: dict[bytes, Embeddings] = {}
        for job in jobs:
            if scope and (cached := self.cache.get(scope + job.key)) is not None:
                found[job.key] = cached
        missing = list({job.key: job for job in jobs if job.key not in found}.values())
        self.encodings["cache"] += len(jobs) - len(missing)
        is_large = len(missing) >= self._limits.remote_from
        queue = iter(missing)

        async def work_through() -> None:
            for job in queue:
                found[job.key] = made = await self._encode(job, is_large, is_live)
                if scope:
                    self.cache.put(scope + job.key, made, made.nbytes + _ENTRY_BYTES)

        # Only a few of a request's jobs are out at once, so a small request never waits long.
        at_once = max(1, sum(remote.encoder.concurrency for remote in self._remotes))
        await all_of(*(work_through() for _ in missing[:at_once]))
        return [found[key] for key in keys]

    def count_covered(self, covered: Sequence[runtime.PromptMedia]) -> None:
        """Media that lies within a cached prefix counts as found in the cache."""
        for each in covered:
            self.encodings["cache"] += (
                each.tokens // self._sight.rows_per_view if self._sight and each.is_picture else 1
            )

    async def encode_frame(self, image: Image, plan: media.SlicePlan) -> EncodedImage:
        """For a live session, whose frames are never cached."""
        views = await in_thread(lambda: media.cut_views(image.pixels, plan))
        encoded = await self.encode([EncoderJob(view) for view in views], None, is_live=True)
        return EncodedImage(np.stack(encoded), plan.columns)

    async def _encode(self, job: EncoderJob, is_large: bool, is_live: bool) -> Embeddings:
        is_possible_here = self._towers.can_run(job)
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
            raise _unavailable()
        made = await self._towers.encode(job)
        self.encodings["local"] += 1
        return made

    async def _send(self, remote: _Remote, job: EncoderJob, is_live: bool) -> Embeddings:
        remote.jobs += 1
        remote.used_at = time.monotonic()
        try:
            sight, encoder, identity = await self.sight(), remote.encoder, self._identity
            assert sight and identity
            made = await self._ask(encoder, lambda: encoder.encode(job, identity), is_live)
        finally:
            remote.jobs -= 1
        tokens = sight.rows_per_view if job.is_view else media.audio_row_count(len(job.values))
        if made.size != tokens * self._width or not np.isfinite(made).all():
            raise Error("its embeddings do not fit this model")
        self.encodings["remote"] += 1
        return made.reshape(tokens, self._width)

    async def _meet(self, encoder: RemoteEncoder, is_live: bool = False) -> None:
        theirs = await self._ask(encoder, encoder.describe, is_live)
        assert self._identity
        # Without the vision file, this process takes the first encoder's word for it.
        ours = replace(self._identity, vision=self._identity.vision or theirs.identity.vision)
        if theirs.identity != ours:
            raise Error(MISMATCH)
        self._identity, self._sight = ours, theirs.sight

    async def _ask(
        self, encoder: RemoteEncoder, call: Callable[[], Awaitable[T]], is_live: bool
    ) -> T:
        seconds = self._limits.encoder_seconds

        async def attempts() -> T:
            for _ in range(encoder.attempts - 1):
                try:
                    return await within(seconds, call(), TimeoutError())
                except Error:
                    raise
                except Exception:
                    self.failures += 1
            return await within(seconds, call(), TimeoutError())

        return await (within(LIVE_SECONDS, attempts(), TimeoutError()) if is_live else attempts())

    def _note_failure(self, remote: _Remote, error: Exception) -> None:
        self.failures += 1
        if not remote.is_resting:
            # Another library's message might quote the job.
            cause = error if isinstance(error, Error | ConnectionError) else type(error).__name__
            _log.warning("the encoder %s failed: %s", remote.encoder.name, cause)
        remote.rests_until = time.monotonic() + REST_SECONDS


def _unavailable() -> EncoderUnavailable:
    return EncoderUnavailable("no encoder worker could take the pictures; try later")
