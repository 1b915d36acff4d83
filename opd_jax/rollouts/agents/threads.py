"""Threads for an environment's code, which may be async, and may have to be stopped."""

import asyncio
import ctypes
import functools
import inspect
import resource
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, TypeVar

from opd_jax.parallel.signals import interruptible
from opd_jax.parallel.threads import DaemonPool

Result = TypeVar("Result")


class Stopped(BaseException):
    """Raised inside a job whose time is up. Like KeyboardInterrupt, it passes through `except Exception`."""


class Worker:
    """Does one job after another on one thread, which has an event loop of its own once a job needs one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next: Future[Any] = Future()  # a chain of futures is a queue on which an event loop can wait too
        self._runner, self._has_loop = asyncio.Runner(), False
        self._running: Future[Any] | None = None
        self._task: asyncio.Task[Any] | None = None
        self.thread = threading.Thread(target=self._work, args=[self._next], daemon=True)
        self.thread.start()

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            link, self._next = self._next, Future()
            link.set_result((job, future, self._next))
        return future

    def close(self) -> None:
        """The thread ends after the jobs that it has."""
        with self._lock:
            self._next.set_result(None)

    def awaited(self, value: Any) -> Any:
        """Within a job: what an async method comes to, or a plain one's value."""
        if not inspect.isawaitable(value):
            return value
        _allow_many_files()
        loop, self._has_loop = self._runner.get_loop(), True
        self._task = asyncio.ensure_future(value, loop=loop)
        return loop.run_until_complete(self._task)

    def stop(self, future: Future[Any]) -> None:
        """Ends that job at its `await`, or at its next line of Python. A call that blocks must return first."""
        with self._lock:
            if self._running is not future:
                return
            if task := self._task:
                task.get_loop().call_soon_threadsafe(task.cancel)
            if not task or asyncio.current_task(task.get_loop()):
                thread = ctypes.c_ulong(self.thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Stopped))

    def _work(self, link: Future[Any]) -> None:
        with closing(self._runner):
            while item := self._wait_for(link):
                job, future, link = item
                try:
                    future.set_result(self._run(job, future))
                except BaseException as error:  # even sys.exit
                    future.set_exception(error)

    def _wait_for(self, link: Future[Any]) -> Any:
        if not self._has_loop:
            return link.result()
        loop = self._runner.get_loop()  # tasks that a job has started go on meanwhile
        return loop.run_until_complete(asyncio.wrap_future(link, loop=loop))

    def _run(self, job: Callable[[], Result], future: Future[Result]) -> Result:
        try:
            self._running, self._task = future, None
            return job()
        finally:
            with self._lock:
                self._running = None


@functools.cache
def _allow_many_files() -> None:
    """Each event loop opens three, and a process often starts with a limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


def in_background(job: Callable[[], Result]) -> Future[Result]:
    return DaemonPool(1).submit(job)


def results_of(futures: Sequence[Future[Result]]) -> list[Result]:
    with interruptible():
        return [future.result() for future in futures]
