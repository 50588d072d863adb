"""The checks that every request and every WebSocket passes first."""

from __future__ import annotations

import base64
import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_cpp.engine import within
from omni_cpp.serve.faults import Refusal
from omni_cpp.serve.http.responses import refuse
from omni_cpp.serve.metrics import Metrics
from omni_cpp.serve.settings import Settings

# A browser cannot set a WebSocket's headers, so it offers this, and the key in base64url.
KEY_PROTOCOL = "omni.key."


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics
        names = ("localhost", settings.host, socket.gethostname(), *settings.allow_host)
        self._hosts = {name.lower() for name in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(message["status"]).inc()
            await send(message)

        try:
            self._check(scope)
        except Refusal as refusal:
            if scope["type"] == "http":
                return await refuse(refusal)(scope, receive, counting)
            await receive()
            return await send({"type": "websocket.close", "code": 1008})
        await self._app(
            scope, self._limited(receive) if scope["type"] == "http" else receive, counting
        )

    def _check(self, scope: Scope) -> None:
        headers, settings = Headers(scope=scope), self._settings
        host = headers.get("host", "").lower()
        if not self._is_ours(host):
            raise Refusal("this server does not answer to that name; see --allow-host", 403)
        allowed = {f"http://{host}", f"https://{host}", *settings.origins}
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in allowed and "*" not in allowed:
            raise Refusal("pages of that origin may not use this server; see --allow-origin", 403)
        is_public = scope["path"] in ("/", "/health") or scope["path"].startswith("/page/")
        if settings.api_key and not is_public and not _has_key(scope, settings.api_key):
            raise Refusal("the API key is missing or wrong", 401, "invalid_api_key")
        length = headers.get("content-length", "")
        if length.isdecimal() and int(length) > settings.max_message_bytes:
            raise self._too_large()

    def _is_ours(self, host: str) -> bool:
        """A foreign page can point a name of its own at this server, but not an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if not {name, "*"} & self._hosts:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True

    def _limited(self, receive: Receive) -> Receive:
        size, has_more = 0, True

        async def limited() -> Message:
            nonlocal size, has_more
            if not has_more:
                return await receive()
            late = Refusal("the request's body stopped coming", 408)
            message = await within(self._settings.idle_seconds, receive(), late)
            size += len(message.get("body", b""))
            has_more = message.get("more_body", False)
            if size > self._settings.max_message_bytes:
                raise self._too_large()
            return message

        return limited

    def _too_large(self) -> Refusal:
        limit = self._settings.max_message_mb
        return Refusal(f"the request is over the limit of {limit:g} MiB; send less", 413)


def _has_key(scope: Scope, key: str) -> bool:
    scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
    protocol = KEY_PROTOCOL + base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")
    pairs = [(offered, protocol) for offered in scope.get("subprotocols") or ()]
    if scheme.lower() == "bearer":
        pairs.append((token.strip(), key))
    return any(hmac.compare_digest(given.encode(), wanted.encode()) for given, wanted in pairs)
