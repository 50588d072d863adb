"""Who may use the model now, by memory and by measured time, and who waits."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from omni_cpp.serve.faults import Refusal
from omni_cpp.serve.settings import Settings
from omni_cpp.serve.tasks import first_of

Kind = Literal["call", "reply"]
KINDS: tuple[Kind, ...] = ("call", "reply")  # in the order of their claim on memory
UPDATE_SECONDS = 3
WEIGHT = 0.05  # of the latest measurement in a running mean


def _blend(mean: float, latest: float) -> float:
    return mean + WEIGHT * (latest - mean) if mean else latest


@dataclass
class UnitCosts:
    """Running means of the model's seconds for one second of a call. A shared pass is split."""

    listening: float = 0
    view: float = 0  # more, for each frame or slice
    speaking: float = 0  # more again

    def observe(self, stages: Mapping[str, float], views: int, spoke: bool) -> None:
        taking_in = stages["vision"] + stages["audio"] + stages["prefill"]
        if views:
            self.view = _blend(self.view, max(0, taking_in - self.listening) / views)
        else:
            self.listening = _blend(self.listening, taking_in)
        if spoke:
            self.speaking = _blend(self.speaking, sum(stages.values()) - taking_in)

    def of(self, views: int) -> float:
        """Any call may speak at any moment, so each is counted as if it did."""
        return self.listening + views * self.view + self.speaking


@dataclass(eq=False)
class Ticket:
    kind: Kind
    memory: int  # bytes
    views: int  # in each second of a call
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    seated_at: float | None = None
    called: asyncio.Event = field(default_factory=asyncio.Event)


class Admission:
    """For the event loop only."""

    def __init__(self, settings: Settings, memory: int) -> None:
        self.costs = UnitCosts()
        self.is_draining = False
        self.seated: dict[Kind, list[Ticket]] = {kind: [] for kind in KINDS}
        self.waiting: dict[Kind, list[Ticket]] = {kind: [] for kind in KINDS}
        self._settings = settings
        self._memory = memory
        self._tickets = dict.fromkeys(KINDS, 0)  # also of replies whose media is not ready
        self._stay_seconds: dict[Kind, float] = {"call": 60, "reply": 5}

    @property
    def load(self) -> float:
        """The share of the model's time that the calls have been promised."""
        return sum(self.costs.of(ticket.views) for ticket in self.seated["call"])

    @property
    def spare_memory(self) -> int:
        return self._memory - sum(each.memory for kind in KINDS for each in self.seated[kind])

    @property
    def is_empty(self) -> bool:
        return not any(self._tickets.values())

    @contextmanager
    def ticket(self, kind: Kind, memory: int, views: int = 0) -> Iterator[Ticket]:
        """A place in the server, or a refusal at once. Leaving gives up any seat."""
        self.check_open()
        settings = self._settings
        if kind == "reply" and self._tickets[kind] >= settings.max_replies + settings.max_queue:
            raise _full()
        ticket = Ticket(kind, memory, views)
        self._tickets[kind] += 1
        try:
            yield ticket
        finally:
            self._tickets[kind] -= 1
            if ticket in self.waiting[kind]:
                self.waiting[kind].remove(ticket)
            if ticket.seated_at is not None:
                self.seated[kind].remove(ticket)
                stay = time.monotonic() - ticket.seated_at
                self._stay_seconds[kind] = _blend(self._stay_seconds[kind], stay)
            self.admit()

    async def seat(
        self,
        ticket: Ticket,
        tell: Callable[[dict[str, Any]], Awaitable[None]] | None = None,
        may_wait: bool = True,
    ) -> None:
        """Waits for the ticket's turn. `tell` gets the Realtime API's queue events."""
        queue = self.waiting[ticket.kind]
        queue.append(ticket)
        self.admit()
        if ticket.seated_at is None and not may_wait:
            raise Refusal("the server has no room for another call; try later", 429, "worker_busy")
        if len(queue) > self._settings.max_queue:
            queue.remove(ticket)
            raise _full()
        event = {"type": "session.queued", "ticket_id": ticket.id}
        while ticket.seated_at is None:
            self.check_open()
            if tell:
                await tell(event | self._standing(ticket))
            event = {"type": "session.queue_update"}
            await first_of(ticket.called.wait(), asyncio.sleep(UPDATE_SECONDS))

    def admit(self) -> None:
        """Seats whoever now fits, in their order."""
        for kind in KINDS:
            while self.waiting[kind] and self._fits(self.waiting[kind][0]):
                ticket = self.waiting[kind].pop(0)
                ticket.seated_at = time.monotonic()
                self.seated[kind].append(ticket)
                ticket.called.set()

    def widen(self, ticket: Ticket, views: int) -> bool:
        """Promises a call time for more views in each second, if that harms no other."""
        more = (views - ticket.views) * self.costs.view
        if more > 0 and len(self.seated["call"]) > 1 and self.load + more > self._settings.max_load:
            return False
        ticket.views = max(ticket.views, views)
        return True

    def check_open(self) -> None:
        if self.is_draining:
            raise Refusal("the server is shutting down; try another", 503, "worker_busy")

    def drain(self) -> None:
        """Turns away newcomers and those who wait."""
        self.is_draining = True
        for kind in KINDS:
            for ticket in self.waiting[kind]:
                ticket.called.set()

    def _fits(self, ticket: Ticket) -> bool:
        settings, others = self._settings, len(self.seated[ticket.kind])
        # Whoever is alone may try: a slow call, or the runtime's own refusal, beats waiting.
        if ticket.memory > self.spare_memory and any(self.seated.values()):
            return False
        if ticket.kind == "reply":
            return others < settings.max_replies
        has_time = others == 0 or self.load + self.costs.of(ticket.views) <= settings.max_load
        return has_time and others < settings.max_calls and not self.is_draining

    def _standing(self, ticket: Ticket) -> dict[str, Any]:
        queue = self.waiting[ticket.kind]
        position = queue.index(ticket) + 1
        wait = position * self._stay_seconds[ticket.kind] / max(1, len(self.seated[ticket.kind]))
        return {
            "position": position,
            "estimated_wait_s": round(wait, 1),
            "queue_length": len(queue),
        }


def _full() -> Refusal:
    return Refusal("the server and its queue are full; try later", 429, "queue_full")
