"""Between the event loop, which talks to clients, and the threads that wait for the model."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

T = TypeVar("T")

EVENTS_AHEAD = 32  # of the reader; then the reply waits

# Admission bounds how many are in use.
_threads = ThreadPoolExecutor(max_workers=4096, thread_name_prefix="omni-cpp")


async def _outlast(futures: Collection[asyncio.Future[Any]]) -> None:
    """Waits for them, and drops their results. A cancellation of this task waits as well."""
    cancellation = None
    for future in futures:
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
        if not future.cancelled():
            future.exception()
    if cancellation:
        raise cancellation


async def cancel(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Returns once they have cleaned up."""
    for task in tasks:
        task.cancel()
    await _outlast(tasks)


async def first_of(*rivals: Awaitable[T]) -> T:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(rival) for rival in rivals]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel(tasks)


async def all_of(*jobs: Awaitable[T]) -> list[T]:
    """Their results, unless one fails, which cancels the others."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def within(seconds: float, job: Awaitable[T], late: Exception) -> T:
    """Unlike asyncio.wait_for before Python 3.12, this never swallows a cancellation."""

    async def expire() -> T:
        await asyncio.sleep(seconds)
        raise late

    return await first_of(job, expire())


async def in_thread(function: Callable[[], T], stop: Callable[[], object] | None = None) -> T:
    """If cancelled, this calls `stop` and waits for the thread to let go of what it uses."""
    future = asyncio.get_running_loop().run_in_executor(_threads, function)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if stop:
            stop()
        await _outlast([future])
        raise


async def from_thread(
    items: Generator[T, None, None], stop: Callable[[], object]
) -> AsyncGenerator[T, None]:
    """Runs a generator in a thread, at most EVENTS_AHEAD items ahead of its reader."""
    loop = asyncio.get_running_loop()
    made: asyncio.Queue[tuple[T] | None] = asyncio.Queue()
    room = threading.Semaphore(EVENTS_AHEAD)
    is_wanted = True

    def pump() -> None:
        with closing(items):
            for item in items:
                room.acquire()
                if not is_wanted:
                    return
                loop.call_soon_threadsafe(made.put_nowait, (item,))

    future = loop.run_in_executor(_threads, pump)
    future.add_done_callback(lambda _: made.put_nowait(None))
    try:
        while entry := await made.get():
            room.release()
            yield entry[0]
        future.result()
    finally:
        if not future.done():
            is_wanted = False
            stop()
            room.release()
        await _outlast([future])
