"""The vision and audio towers as a service: its jobs, and the towers of this process."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from omni_cpp._native import media, runtime
from omni_cpp.media import Image
from omni_cpp.model import Model
from omni_cpp.models import PART_FILES
from omni_cpp.serve.protocols.schema import Fields
from omni_cpp.serve.tasks import in_thread

Rows = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Job:
    """One view of a picture, uint8 [height, width, 3], or up to 30 s of float32 sound.

    A sound's rows depend on `padded_frames`, the length of its request's longest piece.
    """

    values: NDArray[Any]
    padded_frames: int = 0

    @property
    def is_view(self) -> bool:
        return self.values.ndim == 3

    @cached_property
    def key(self) -> bytes:
        digest = hashlib.sha256(repr((self.values.shape, self.padded_frames)).encode())
        digest.update(self.values.data)
        return digest.digest()


class Sight(Fields):
    """What laying out a picture needs to know of the vision tower."""

    side: PositiveInt
    patch: PositiveInt
    max_slices: PositiveInt
    rows_per_view: PositiveInt
    image_ids: bool

    def plan(self, image: Image, max_slices: int) -> media.SlicePlan:
        height, width, _ = image.pixels.shape
        return media.plan_slices((width, height), max_slices, self.side, self.patch)


class Identity(Fields):
    """Towers with the same identity give the same rows. The digests are of their files."""

    vision: str | None = None  # unknown to a process that does not have the file
    audio: str | None = None
    precision: str


class Description(Fields):
    identity: Identity
    sight: Sight


class Towers:
    def __init__(self, model: Model, scheduler: runtime.Scheduler, precision: str) -> None:
        self._model = model
        self._scheduler = scheduler
        self._precision = precision
        rule = runtime.describe_sight(model._native)
        self.sight = Sight.model_validate(rule) if rule else None
        self.hears = model._native.has_audio

    @cached_property
    def identity(self) -> Identity:
        return Identity(
            vision=self._digest("vision"), audio=self._digest("audio"), precision=self._precision
        )

    def can_run(self, job: Job) -> bool:
        return self.sight is not None if job.is_view else self.hears

    async def encode(self, job: Job) -> Rows:
        caller = runtime.Caller(self._scheduler)

        def run() -> Rows:
            if job.is_view:
                return caller.encode_view(runtime.ImagePart(job.values, None))
            rows = caller.encode_piece(job.values, job.padded_frames)
            return rows[: media.audio_row_count(len(job.values))]

        return await in_thread(run, caller.leave)

    def _digest(self, part: str) -> str | None:
        path = self._model._location.folder / PART_FILES[part][0]
        if not path.is_file():
            return None
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()
