"""Times the phases of a step, and labels them in a profiler's trace."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import jax

Item = TypeVar("Item")


class Clock:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._began: float | None = None

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        self._began = self._began or start
        with jax.profiler.TraceAnnotation(phase):
            yield
        self._seconds[f"{phase}_seconds"] += time.perf_counter() - start

    def timing_each(self, phase: str, items: Iterator[Item]) -> Iterator[Item]:
        """Counts the time that it takes to make each item."""
        while True:
            with self.timing(phase):
                item = next(items, None)
            if item is None:
                return
            yield item

    def read(self) -> dict[str, float]:
        """The seconds of each phase, and of all since the first began. Then it starts again."""
        seconds = self._seconds
        # While the host runs ahead, the two alternate on the devices. That time is split as the rest was.
        both, timed = seconds.pop("wait_seconds", 0), seconds["score_seconds"] + seconds["update_seconds"]
        for name in ("score_seconds", "update_seconds"):
            seconds[name] *= 1 + both / (timed or 1)
        seconds["update_seconds"] += seconds.pop("apply_seconds", 0)
        seconds["step_seconds"] = time.perf_counter() - (self._began or 0)
        self._seconds, self._began = defaultdict(float), None
        return dict(seconds)
