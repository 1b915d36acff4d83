"""Threads for work that may never return. Unlike a ThreadPoolExecutor's, they do not keep the process from ending."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any


class DaemonPool(Executor):
    """Runs jobs in the order given, on up to so many threads. A thread ends when no job is left."""

    def __init__(self, threads: int):
        self._spare = threads
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._jobs.append((partial(function, *arguments, **keywords), future))
            if self._spare:
                self._spare -= 1
                threading.Thread(target=self._work, daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._spare += 1
                    return
                job, future = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
