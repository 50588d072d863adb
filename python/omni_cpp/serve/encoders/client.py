"""A server with `--role encoder`, as a remote encoder of an engine."""

from __future__ import annotations

from dataclasses import asdict

import httpx
import numpy as np
from pydantic import TypeAdapter, ValidationError

from omni_cpp import Error
from omni_cpp.engine import Embeddings, EncoderJob, TowerDescription, TowerIdentity

ROUTE = "/v1/encoder"

_CAUSES = {
    401: "it wants another API key",
    403: "it does not answer to that name; give it --allow-host",
    404: "it is not an encoder; start it with --role encoder",
    409: "it holds another model or precision",
}


class HttpEncoder:
    concurrency = 2  # one to run, and one on its way
    attempts = 1

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.name = url
        self._client = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=None,  # the engine keeps the time
            # With a transport of its own, a client takes no proxy from the environment. An idle
            # connection is dropped sooner than the worker would drop it.
            transport=httpx.AsyncHTTPTransport(limits=httpx.Limits(keepalive_expiry=2)),
        )

    async def describe(self) -> TowerDescription:
        answer = _content(await self._client.get(ROUTE))
        try:
            return TypeAdapter(TowerDescription).validate_json(answer)
        except ValidationError:
            raise Error(_CAUSES[404]) from None

    async def encode(self, job: EncoderJob, identity: TowerIdentity) -> Embeddings:
        query = {name: value for name, value in asdict(identity).items() if value}
        if job.is_view:
            query |= {"height": job.values.shape[0], "width": job.values.shape[1]}
        else:
            query |= {"padded_frames": job.padded_frames}
        response = await self._client.post(ROUTE, params=query, content=job.values.tobytes())
        return np.frombuffer(_content(response), "<f4")


def _content(response: httpx.Response) -> bytes:
    if (status := response.status_code) != 200:
        kind = Error if status < 429 else ConnectionError  # which may pass
        raise kind(_CAUSES.get(status, f"it answered with status {status}"))
    return response.content
