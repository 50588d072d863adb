"""The MiniCPM-o Realtime API, at /v1/realtime and in its /backend form."""

from __future__ import annotations

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any, NoReturn

from fastapi import APIRouter, Request, WebSocket

from omni_cpp import QueueFull, Speech, Text, Usage
from omni_cpp.engine import QueuePosition, Ticket, first_of
from omni_cpp.serve.faults import Refusal, shutting_down, to_refusal
from omni_cpp.serve.http.channel import Channel, Ending, Gone
from omni_cpp.serve.protocols.openbmb.call import RealtimeCall, session_for
from omni_cpp.serve.protocols.openbmb.messages import (
    REASONS,
    CallAppend,
    ChatAppend,
    Init,
    Payload,
    new_id,
    write_audio,
    write_metrics,
    write_usage,
)
from omni_cpp.serve.protocols.schema import Asked, parse_object, read
from omni_cpp.serve.service import Service

PROTOCOL = "map.realtime"
DELTA = "response.output.delta"
MAX_IGNORED_FIELDS = 32  # that one event lists

_log = logging.getLogger("omni_cpp")


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    connections: dict[str, Connection] = {}

    async def hold(socket: WebSocket, mode: str | None) -> None:
        await socket.accept(PROTOCOL if PROTOCOL in socket.scope["subprotocols"] else None)
        connection = Connection(service, Channel(socket, service.settings.idle_seconds), mode)
        known = {"model", "mode"} if mode else {"model"}
        connection.ignore(f"?{name[:60]}" for name in socket.query_params if name not in known)
        connections[connection.id] = connection
        try:
            await connection.run()
        finally:
            del connections[connection.id]

    @router.websocket("/v1/realtime")
    async def realtime(socket: WebSocket, mode: str = "video") -> None:
        if mode in ("chat", "audio", "video"):
            await hold(socket, mode)
        else:
            await socket.close(1008)

    @router.websocket("/backend")
    async def backend(socket: WebSocket) -> None:
        await hold(socket, None)

    @router.post("/sessions/{session_id}/close")
    async def close(session_id: str, request: Request) -> dict[str, Any]:
        reason = parse_object(await request.body() or "{}").get("reason")
        connection = connections.get(session_id)
        if connection is None or connection.is_free.is_set():
            raise Refusal("there is no such session, or it is closed", 404)
        connection.end(Ending("client_closed", reason))
        await connection.is_free.wait()
        return {"ok": True, "session_id": session_id, "closed": True}

    return router


class Connection:
    """One connection. Without a `mode` it is on /backend, where the first message names one."""

    def __init__(self, service: Service, channel: Channel, mode: str | None) -> None:
        self.id = new_id("sess")
        self.is_free = asyncio.Event()
        self._service, self._channel, self._mode = service, channel, mode
        self._is_backend = mode is None
        self._ended: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        self._usage = Usage()
        self._steps = 0
        self._ignored: list[str] = []  # unknown fields, until the next event names them

    def ignore(self, fields: Iterable[str]) -> None:
        """This protocol has a server skip unknown fields, and any error would end the call."""
        self._ignored = list(dict.fromkeys([*self._ignored, *fields]))[:MAX_IGNORED_FIELDS]

    def end(self, ending: Ending) -> None:
        if not self._ended.done():
            self._ended.set_exception(ending)

    async def run(self) -> None:
        start = time.monotonic()
        try:
            await first_of(self._converse(), self._channel.listen(), self._ended, self._shutdown())
        except Exception as error:
            self.is_free.set()
            outcome = error if isinstance(error, Ending) else to_refusal(error)
            reason = outcome.reason if isinstance(outcome, Ending) else outcome.code or "fault"
            self._service.metrics.endings.labels(reason).inc()
            _log.info(
                "%s (%s) ended after %.1f s and %d steps: %s",
                *(self.id[:13], self._mode, time.monotonic() - start, self._steps, reason),
            )
            if not isinstance(outcome, Gone):
                with suppress(Gone):
                    await self._take_leave(outcome)
        finally:
            self.is_free.set()

    async def _shutdown(self) -> NoReturn:
        await self._service.is_closing.wait()
        raise Ending("server_shutdown")

    async def _time_limit(self) -> NoReturn:
        await asyncio.sleep(self._service.settings.max_call_seconds or math.inf)
        raise Ending("timeout")

    async def _take_leave(self, outcome: Ending | Refusal) -> None:
        closed = {
            "type": "session.closed",
            "session_id": self.id,
            "usage": write_usage(self._usage),
        }
        if isinstance(outcome, Ending):
            event, code = closed | {"reason": outcome.stated}, 1000
        elif outcome.code in ("queue_full", "worker_busy"):
            event, code = {"type": "error", **outcome.body}, 1013
        else:
            event = closed | {"reason": "backend_error", "diagnostic": {"message": str(outcome)}}
            code = 1011 if self._is_backend else 1000
        await self._channel.send(event)
        await self._channel.close(code)

    async def _converse(self) -> NoReturn:
        if self._service.is_draining:
            raise shutting_down()
        payload = None
        if self._is_backend:
            payload = await self._initialization()
            self._mode = "chat" if payload.mode == "turn_based" else "audio"
        async with AsyncExitStack() as stack:
            ticket = None if self._mode == "chat" else await self._take_slot(stack)
            if payload is None:
                await self._channel.send({"type": "session.queue_done"})
                payload = await self._initialization()
            payload.check_mode(is_chat=ticket is None)
            if ticket is None:
                await self._chat(payload)
            await first_of(self._call(stack, ticket, payload), self._time_limit())

    async def _initialization(self) -> Payload:
        return self._read(Init, (await self._channel.expect("session.init")).message).payload

    def _read(self, shape: type[Asked], message: dict[str, Any]) -> Asked:
        asked = read(shape, message)
        self.ignore(asked.unknown_fields())
        return asked

    async def _take_slot(self, stack: AsyncExitStack) -> Ticket:
        views = int(self._mode == "video")
        ticket = stack.enter_context(self._service.engine.ticket("call", views=views))
        heading = {"type": "session.queued", "ticket_id": secrets.token_hex(8)}

        async def tell(place: QueuePosition) -> None:
            nonlocal heading
            if self._is_backend:  # whose gateway has the queue
                raise QueueFull
            standing = {"position": place.position, "queue_length": place.length}
            await self._channel.send(
                heading | standing | {"estimated_wait_s": round(place.seconds, 1)}
            )
            heading = {"type": "session.queue_update"}

        try:
            await ticket.wait(tell)
        except QueueFull:
            if not self._is_backend:
                raise
            raise Refusal(
                "the server has no room for another call; try later", 429, "worker_busy"
            ) from None
        return ticket

    async def _announce(self, mode: str) -> None:
        await self._send(
            "session.created",
            mode=mode,
            metrics={"backend": "omni-cpp"},
            usage=write_usage(self._usage),
        )

    async def _send(self, event_type: str, **fields: Any) -> None:
        fields["ignored_fields"], self._ignored = self._ignored or None, []
        await self._channel.send({"type": event_type, "session_id": self.id, **fields})

    async def _call(self, stack: AsyncExitStack, ticket: Ticket, payload: Payload) -> NoReturn:
        session = await stack.enter_async_context(await session_for(self._service, ticket, payload))
        call = RealtimeCall(session, payload, self._service.metrics)
        await self._announce("full_duplex")
        active_at = time.monotonic()  # a trickle that makes no whole second does not hold a slot
        while True:
            received = await self._channel.expect("input.append", time.monotonic() - active_at)
            append = self._read(CallAppend, received.message)
            async with aclosing(call.answer(append, received.arrival)) as deltas:
                async for delta in deltas:
                    self._usage, self._steps = call.usage, call.seconds
                    await self._send(DELTA, **delta, input_id=append.input.input_id)
                    active_at = time.monotonic()

    async def _chat(self, payload: Payload) -> NoReturn:
        await self._announce("turn_based")
        while True:
            received = await self._channel.expect("input.append")
            await self._reply(self._read(ChatAppend, received.message), payload, received.arrival)
            self._steps += 1

    async def _reply(self, append: ChatAppend, payload: Payload, arrival: float) -> None:
        request, streams = append.to_request(payload), append.input.streaming
        ids = {"response_id": new_id("resp"), "input_id": append.input.input_id}
        async with self._service.replies.answer(request) as stream:
            async for event in stream:
                match event:
                    case Text(text) if streams and text:
                        await self._send(DELTA, kind="text", text=text, **ids)
                    case Speech(samples) if streams:
                        await self._send(DELTA, kind="audio", audio=write_audio(samples), **ids)
        reply, seconds = stream.reply, time.monotonic() - arrival
        self._usage += reply.usage
        await self._send(
            "response.done",
            text=reply.text,
            reasoning=reply.reasoning or None,
            audio=None if streams or reply.audio is None else write_audio(reply.audio) or None,
            reason=REASONS[reply.reason],
            metrics=write_metrics(reply.stats, reply.usage, stream.context_length, seconds),
            **ids,
        )
