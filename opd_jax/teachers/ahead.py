"""A teacher's work on the host, done in threads while the devices are still sampling."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, Future, wait
from typing import Generic, TypeVar

from opd_jax.data.batch import Episode
from opd_jax.parallel.signals import interruptible

Result = TypeVar("Result")


class Ahead(Generic[Result]):
    """Keeps the results of one step."""

    def __init__(self, work: Callable[[Episode], Result], pool: Executor):
        self._work, self._pool = work, pool
        self._started: dict[tuple[bytes, ...], Future[Result]] = {}
        self._step = 0

    def start(self, episode: Episode, step: int) -> None:
        if step != self._step:
            self._forget()
            self._step = step
        if _key(episode) not in self._started:
            self._started[_key(episode)] = self._pool.submit(self._work, episode)

    def result(self, episode: Episode) -> Result:
        started = self._started.get(_key(episode))
        return started.result() if started else self._work(episode)

    def results(self, episodes: Sequence[Episode]) -> list[Result]:
        """Waits for all that was started, so that a failure comes before the step's first update."""
        asked = [self._started.get(_key(episode)) or self._pool.submit(self._work, episode) for episode in episodes]
        futures = [*self._started.values(), *asked]
        try:
            if not all(future.done() for future in futures):
                with interruptible():
                    wait(futures, return_when=FIRST_EXCEPTION)
            for future in futures:
                if future.done():
                    future.result()
        except BaseException:
            for future in asked:
                future.cancel()
            self._forget()
            raise
        return [future.result() for future in asked]

    def _forget(self) -> None:
        for future in self._started.values():
            future.cancel()
        self._started = {}


def _key(episode: Episode) -> tuple[bytes, ...]:
    arrays = (*episode.prompts, episode.completion, episode.mask)
    return tuple(b"" if array is None else array.tobytes() for array in arrays)
