"""What a client is told when its request cannot be served."""

from __future__ import annotations

import logging
import traceback
from typing import Any

from omni_cpp import (
    ContextFull,
    DeviceError,
    EncoderUnavailable,
    EngineClosed,
    Error,
    MediaError,
    ModelError,
    QueueFull,
)

_log = logging.getLogger("omni_cpp")


class Refusal(Error):
    """`status` is HTTP's, and `param` names the field at fault."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        """In OpenAI's form, which the Realtime API shares."""
        is_ours = self.status == 429 or self.status >= 500
        kind = "server_error" if is_ours else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def shutting_down() -> Refusal:
    return Refusal("the server is shutting down; try another", 503, "worker_busy")


def to_refusal(error: BaseException) -> Refusal:
    match error:
        case Refusal():
            return error
        case ContextFull():  # its cure names options of the library, which a client cannot set
            cause = str(error).partition(";")[0]
            return Refusal(f"{cause}; shorten the input", code="context_length_exceeded")
        case QueueFull():
            return Refusal("the server and its queue are full; try later", 429, "queue_full")
        case EngineClosed():
            return shutting_down()
        case EncoderUnavailable():
            return Refusal(str(error), 503, "no_encoder")
        case MediaError():
            return Refusal(str(error), code="invalid_media")
        case DeviceError() | MemoryError():
            _log.error("the device failed: %s", error)
            return Refusal("the server's device is short of memory or failing; try later", 503)
        case ModelError():  # its message has paths, which are the operator's business
            _log.error("the model failed: %s", error)
            return Refusal("the model cannot do this; the server's log says why", 500)
        case Error():
            return Refusal(str(error))
    # Without its message, which might quote a conversation.
    where = "".join(traceback.format_tb(error.__traceback__))
    _log.error("unexpected %s\n%s", type(error).__name__, where)
    return Refusal("the server failed; its log says where", 500)
