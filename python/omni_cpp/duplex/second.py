"""The record of one second of a call."""

from __future__ import annotations

from dataclasses import dataclass, field

from omni_cpp.events import SAMPLE_RATE, Event, Forgot, Listen, Speech, Stats, Text, TurnEnd, Usage


@dataclass
class Second:
    """What the model did in one second of a call. It fills as that second's events are read.

    `reason` is why a turn ended in it, `forgot` how many tokens left the context, and
    `dropped_frames` how many found no remote encoder. `latency` is the time from the sound's
    arrival to the first speech, or to the end of a silent second, and `lateness` how far that was
    past its deadline.
    """

    listen: bool = False
    text: str = ""
    reason: str | None = None
    forgot: int = 0
    speech_seconds: float = 0
    tokens: list[int] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    stats: Stats | None = None
    dropped_frames: int = 0
    latency: float = 0
    lateness: float = 0

    @property
    def leaves_turn_open(self) -> bool:
        """Whether the model goes on speaking in the next second."""
        return not (self.listen or self.reason)

    def _add(self, event: Event) -> None:
        match event:
            case Text(text=text):
                self.text += text
            case Speech(samples=samples):
                self.speech_seconds += len(samples) / SAMPLE_RATE
            case Listen():
                self.listen = True
            case TurnEnd(reason=reason):
                self.reason = reason
            case Forgot(tokens=tokens):
                self.forgot += tokens
