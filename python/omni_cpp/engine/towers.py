"""The vision and audio towers as a service: its jobs, and the towers of this process."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_cpp._native import media, runtime
from omni_cpp.engine.tasks import in_thread
from omni_cpp.errors import Error
from omni_cpp.media import Image
from omni_cpp.model import Model
from omni_cpp.models import PART_FILES

Embeddings = NDArray[np.float32]  # [tokens, hidden]

MISMATCH = "it holds another model or precision; start both with the same"


@dataclass(frozen=True, eq=False)
class EncoderJob:
    """One view of a picture, uint8 `[height, width, 3]`, or up to 30 s of float32 sound.

    A sound's embeddings depend on `padded_frames`, the length of its prompt's longest piece.
    """

    values: NDArray[Any]
    padded_frames: int = 0

    @property
    def is_view(self) -> bool:
        """Whether it is for the vision tower."""
        return self.values.ndim == 3

    @cached_property
    def key(self) -> bytes:
        """A digest of the job. Its first reading hashes the values, so do that in a thread."""
        digest = hashlib.sha256(repr((self.values.shape, self.padded_frames)).encode())
        digest.update(self.values.data)
        return digest.digest()


@dataclass(frozen=True)
class Sight:
    """What laying out a picture needs to know of the vision tower."""

    side: int
    patch: int
    max_slices: int
    rows_per_view: int
    image_ids: bool

    def plan(self, image: Image, max_slices: int) -> media.SlicePlan:
        height, width, _ = image.pixels.shape
        most = image.max_slices or max_slices
        return media.plan_slices((width, height), most, self.side, self.patch)


@dataclass(frozen=True, kw_only=True)
class TowerIdentity:
    """Towers with the same identity give the same embeddings. The digests are of their files."""

    vision: str | None = None  # unknown to a process that does not have the file
    audio: str | None = None
    precision: str


@dataclass(frozen=True)
class TowerDescription:
    """What an engine must know of a remote encoder. Carry it whole, as `dataclasses.asdict` has it.

    `sight` holds the vision tower's sizes, by which an engine without one lays out pictures.
    """

    identity: TowerIdentity
    sight: Sight


class Towers:
    """A model's own, as `Engine.towers`. An encoder worker serves `describe` and `encode`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        rule: dict[str, Any] | None = runtime.describe_sight(model._native)
        self.sight = Sight(**rule) if rule else None
        self.hears = model._native.has_audio

    @cached_property
    def identity(self) -> TowerIdentity:
        """A `TowerIdentity`. Its first reading hashes both towers' files."""
        vision, audio = self._digest("vision"), self._digest("audio")
        return TowerIdentity(vision=vision, audio=audio, precision=self._model._precision)

    def describe(self) -> TowerDescription:
        """Gives a `TowerDescription`. The first call reads both towers' files."""
        if self.sight is None or not self.hears:
            raise Error("this model has no vision and audio towers; use MiniCPM-o 4.5")
        return TowerDescription(self.identity, self.sight)

    def can_run(self, job: EncoderJob) -> bool:
        """Whether this process has the tower for it."""
        return self.sight is not None if job.is_view else self.hears

    async def encode(self, job: EncoderJob, identity: TowerIdentity | None = None) -> Embeddings:
        """Gives the job's `Embeddings`. Refuses one meant for towers of another `identity`."""
        if identity and identity != self.identity:
            raise Error(MISMATCH)
        client = runtime.Client(self._model._native)

        def run() -> Embeddings:
            if job.is_view:
                return client.encode_view(runtime.ImagePart(job.values, None))
            padded = client.encode_piece(job.values, job.padded_frames)
            return padded[: media.audio_row_count(len(job.values))]

        return await in_thread(run, client.cancel)

    def _digest(self, part: str) -> str | None:
        path = self._model._location.folder / PART_FILES[part][0]
        if not path.is_file():
            return None
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()
