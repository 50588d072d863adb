"""Between an event loop and the threads that wait for the model."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_threads: ThreadPoolExecutor
_decoders: ThreadPoolExecutor


def _make_pools() -> None:
    global _threads, _decoders
    # Admission bounds how many are in use.
    _threads = ThreadPoolExecutor(max_workers=4096, thread_name_prefix="omni-cpp")
    # Decoding files takes memory, and cores that the executor does not own.
    _decoders = ThreadPoolExecutor(max(2, (os.cpu_count() or 0) // 8), "omni-cpp-media")


_make_pools()
if hasattr(os, "register_at_fork"):  # a child would hand its work to threads that it does not have
    os.register_at_fork(after_in_child=_make_pools)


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
    """The outcome of whichever ends first. The others are cancelled, and have cleaned up."""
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
    """The outcome of `job`, unless it takes over `seconds`, which cancels it and raises `late`.

    Unlike `asyncio.wait_for` before Python 3.12, this never swallows a cancellation.
    """

    async def expire() -> T:
        await asyncio.sleep(seconds)
        raise late

    return await first_of(job, expire())


async def to_the_end(function: Callable[[], object]) -> None:
    """Cleans up in a thread, which no cancellation stops."""
    future = asyncio.wrap_future(_threads.submit(function))
    await _outlast([future])
    future.result()


async def in_thread(
    function: Callable[[], T], stop: Callable[[], object] | None = None, *, is_heavy: bool = False
) -> T:
    """Runs `function` in a thread. If cancelled, this calls `stop` and waits for the thread's end.

    So a request's work never outlasts its ticket. Only a few functions that decode or resize
    media, which `is_heavy` marks, run at once.
    """
    work = (_decoders if is_heavy else _threads).submit(function)
    future = asyncio.wrap_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if not work.cancel() and stop:
            stop()
        await _outlast([future])
        raise
