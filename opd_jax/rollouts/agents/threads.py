"""Threads for code that may never return. Unlike an executor's, they do not keep the process from ending."""

import asyncio
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from opd_jax.parallel.signals import interruptible

Result = TypeVar("Result")


class Worker:
    """Does one job after another."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        """The thread ends after the jobs that it has."""
        self._jobs.put(None)

    def _work(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except BaseException as error:  # even sys.exit
                future.set_exception(error)


def in_background(job: Callable[[], Result]) -> Future[Result]:
    worker = Worker()
    future = worker.submit(job)
    worker.close()
    return future


def results_of(futures: Sequence[Future[Result]]) -> list[Result]:
    with interruptible():
        return [future.result() for future in futures]


def awaited(value: Any, seconds: float | None = None) -> Any:
    """What an async method comes to, or a plain one's value. All share a loop, as a client of theirs may require."""
    if not inspect.isawaitable(value):
        return value
    with _LOOP_LOCK:
        loop = _loop()
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(_without_exit(value), seconds), loop).result()


async def _without_exit(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except SystemExit as error:  # it would stop the loop
        raise RuntimeError(repr(error)) from error


_LOOP_LOCK = threading.Lock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
