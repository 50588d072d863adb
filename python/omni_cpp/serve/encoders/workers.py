"""Encoder workers over HTTP: the routes of `--role encoder`, and their client."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from typing import Protocol

import httpx
import numpy as np
from fastapi import APIRouter, Request, Response

from omni_cpp.serve.admission import Admission
from omni_cpp.serve.encoders.towers import Description, Identity, Job, Rows, Towers
from omni_cpp.serve.faults import Refusal
from omni_cpp.serve.http.responses import Produced
from omni_cpp.serve.protocols.schema import Fields, parse_object, read
from omni_cpp.serve.settings import Settings

ROUTE = "/v1/encoder"
BYTES = "application/octet-stream"


class Worker(Protocol):
    """Any exception from a method means that the worker failed."""

    name: str
    width: int  # how many of a request's jobs it takes at once
    attempts: int  # that it gets at one job before it counts as failed

    async def describe(self) -> Description: ...

    async def encode(self, job: Job, identity: Identity) -> Rows:
        """Fails unless the towers have this identity."""


def describe(towers: Towers) -> Description:
    if towers.sight is None or not towers.hears:
        raise Refusal("this model has no vision and audio towers; use MiniCPM-o 4.5")
    return Description(identity=towers.identity, sight=towers.sight)


async def encode_as(towers: Towers, job: Job, identity: Identity) -> Rows:
    if identity != towers.identity:
        raise Refusal("this worker holds another model or precision", 409, "model_mismatch")
    return await towers.encode(job)


class _Shape(Fields):
    """The query of a job: a view's size, or a sound's padding."""

    width: int = 0
    height: int = 0
    padded_frames: int = 0

    def job(self, body: bytes) -> Job:
        if self.width > 0 and self.height > 0 and len(body) == 3 * self.width * self.height:
            return Job(np.frombuffer(body, np.uint8).reshape(self.height, self.width, 3))
        if 0 < self.padded_frames < 2**31 and len(body) % 4 == 0:
            return Job(np.frombuffer(body, "<f4"), self.padded_frames)
        raise Refusal("give width, height and that much RGB, or padded_frames and float32 samples")


def routes(
    towers: Towers, admission: Admission, settings: Settings, is_closing: asyncio.Event
) -> APIRouter:
    router = APIRouter()
    description = describe(towers)

    @router.get(ROUTE)
    async def show() -> Description:
        return description

    @router.post(ROUTE)
    async def encode(request: Request) -> Response:
        query = dict(request.query_params)
        identity, job = read(Identity, query), read(_Shape, query).job(await request.body())

        async def rows() -> AsyncGenerator[bytes, None]:
            with admission.ticket("reply", 0) as ticket:
                await admission.seat(ticket)
                yield (await encode_as(towers, job, identity)).astype("<f4").tobytes()

        return Produced(rows(), BYTES, settings.idle_seconds, is_closing)

    return router


class HttpWorker:
    width = 2  # one to run, and one on its way
    attempts = 1

    def __init__(self, url: str, api_key: str | None) -> None:
        self.name = url
        self._client = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=None,  # the caller keeps the time
            # With a transport of its own, a client takes no proxy from the environment. An idle
            # connection is dropped sooner than the worker would drop it.
            transport=httpx.AsyncHTTPTransport(limits=httpx.Limits(keepalive_expiry=2)),
        )

    async def describe(self) -> Description:
        return read(Description, parse_object(_content(await self._client.get(ROUTE))))

    async def encode(self, job: Job, identity: Identity) -> Rows:
        query = identity.model_dump(exclude_none=True)
        if job.is_view:
            query |= {"height": job.values.shape[0], "width": job.values.shape[1]}
        else:
            query |= {"padded_frames": job.padded_frames}
        response = await self._client.post(ROUTE, params=query, content=job.values.tobytes())
        return np.frombuffer(_content(response), "<f4")


def _content(response: httpx.Response) -> bytes:
    if response.status_code != 200:
        causes = {
            401: "it wants another API key",
            403: "it does not answer to that name; give it --allow-host",
            404: "it is not an encoder; start it with --role encoder",
            409: "it holds another model or precision",
        }
        status = response.status_code
        raise Refusal(causes.get(status, f"it answered with status {status}"), status)
    return response.content
