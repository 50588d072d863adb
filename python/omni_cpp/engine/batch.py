"""`Engine.map`: many requests from plain code, on an event loop in a thread of its own."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from omni_cpp.engine.tasks import cancel

# Both count in slots. With more started than can run, a slot that comes free is refilled at once.
# With many more taken, a long reply at the head leaves no slot idle behind it.
STARTED_AHEAD = 2
TAKEN_AHEAD = 8
_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not end a wait

T = TypeVar("T")
Job = Coroutine[Any, Any, T]


def in_order(jobs: Iterator[Job[T]], slots: int) -> Generator[T, None, None]:
    """The jobs' results. `jobs` is read in the caller's thread, and its own error comes in turn."""
    taken: deque[Future[T]] = deque()
    is_exhausted = False
    with _background_loop() as start:
        while True:
            started = {each for each in taken if not each.done()}
            has_room = len(started) < STARTED_AHEAD * slots and len(taken) < TAKEN_AHEAD * slots
            if has_room and not is_exhausted:
                try:
                    taken.append(start(next(jobs)))
                except Exception as error:
                    is_exhausted = True
                    if not isinstance(error, StopIteration):
                        taken.append(Future())
                        taken[-1].set_exception(error)
            elif not taken:
                return
            elif taken[0].done():
                yield taken.popleft().result()
            else:
                wait(started, _POLL_SECONDS, FIRST_COMPLETED)


@contextmanager
def _background_loop() -> Iterator[Callable[[Job[T]], Future[T]]]:
    """Leaving cancels the jobs, and waits until they have freed what they hold."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        loop.run_forever()
        loop.run_until_complete(cancel(asyncio.all_tasks(loop)))
        loop.close()

    thread = threading.Thread(target=run, name="omni-cpp-map", daemon=True)
    thread.start()
    try:
        yield lambda job: asyncio.run_coroutine_threadsafe(job, loop)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        if not (sys.is_finalizing() or thread is threading.current_thread()):
            thread.join()
