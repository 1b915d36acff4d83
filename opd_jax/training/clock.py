"""Times the phases of a step, and labels them in a profiler's trace."""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax


class Clock:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._began: float | None = None
        self._last_end = 0.0
        self._watcher = ThreadPoolExecutor(1)
        self._pending: dict[str, Future[None]] = {}

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """For a phase that the host waits for."""
        self.start()
        with jax.profiler.TraceAnnotation(phase):
            yield
        self._end(phase)

    def start(self) -> None:
        """Starts the next phase. The time since the last one ended is counted only in the step's total."""
        while self._pending:
            self._pending.popitem()[1].result()
        self._last_end = time.perf_counter()
        if self._began is None:
            self._began = self._last_end

    def ends_with(self, phase: str, arrays: Any) -> None:
        """For a phase that is queued on the devices: it lasts from the end of the one before until `arrays` are ready.

        A thread notes when that is. The host's own waits would not tell, since a call may block for earlier work.
        """
        if phase in self._pending:  # so that the thread never holds the arrays of many micro-batches
            self._pending.pop(phase).result()
        self._pending[phase] = self._watcher.submit(self._end, phase, arrays)

    def read(self) -> dict[str, float]:
        """The seconds of each phase, and of all since the first began. Then it starts again."""
        self.start()
        seconds = {"score_seconds": 0.0, **self._seconds, "step_seconds": self._last_end - (self._began or 0)}
        self._seconds, self._began = defaultdict(float), None
        return seconds

    def _end(self, phase: str, arrays: Any = None) -> None:
        with jax.profiler.TraceAnnotation(phase):
            jax.block_until_ready(arrays)
        start, self._last_end = self._last_end, time.perf_counter()
        self._seconds[f"{phase}_seconds"] += self._last_end - start
