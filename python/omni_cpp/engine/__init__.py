"""Many requests and calls on one model: admission, continuous batching and the caches."""

from omni_cpp.engine.admission import QueuePosition, Ticket
from omni_cpp.engine.encoders import RemoteEncoder
from omni_cpp.engine.engine import Engine, EngineStatus
from omni_cpp.engine.limits import Limits
from omni_cpp.engine.reply import ReplyStream
from omni_cpp.engine.session import AsyncSession
from omni_cpp.engine.tasks import first_of, in_thread, within
from omni_cpp.engine.towers import Embeddings, EncoderJob, TowerDescription, TowerIdentity, Towers
from omni_cpp.engine.transcription import Segment
from omni_cpp.engine.voices import VoiceRecording

__all__ = [
    "AsyncSession", "Embeddings", "EncoderJob", "Engine", "EngineStatus", "Limits", "QueuePosition",
    "RemoteEncoder", "ReplyStream", "Segment", "Ticket", "TowerDescription", "TowerIdentity",
    "Towers", "VoiceRecording", "first_of", "in_thread", "within",
]  # fmt: skip
