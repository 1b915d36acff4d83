"""Rollouts that wait at a stop token, while the others decode, to be given more tokens or be ended."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

import jax
import numpy as np

from opd_jax.data.batch import Ids
from opd_jax.parallel import hosts
from opd_jax.rollouts.rollout import Rollout

Reply = Sequence[int] | Ids | None  # None ends the rollout
OnStop = Callable[[int, Ids], Future[Reply]]  # of the rollout's index, and its completion so far
_PATIENCE = 0.02  # seconds, after which a host looks for the other hosts' replies and for signals


def owns(index: int) -> bool:
    """Whether this host is the one that answers for a rollout, at every stop."""
    return index % jax.process_count() == jax.process_index()


class Pauses:
    def __init__(self, on_stop: OnStop):
        self._on_stop = on_stop
        self._paused: dict[int, Rollout] = {}
        self._futures: dict[int, Future[Reply]] = {}

    def add(self, rollout: Rollout) -> None:
        self._paused[rollout.index] = rollout
        if owns(rollout.index):
            self._futures[rollout.index] = self._on_stop(rollout.index, np.array(rollout.completion, np.int32))

    def replies(self, idle: bool) -> list[tuple[Rollout, list[int] | None]]:
        """Those that are ready on any host. All hosts call this together; when `idle`, it waits a moment first."""
        if not self._paused:
            return []
        done, _ = wait(self._futures.values(), _PATIENCE if idle else 0, FIRST_COMPLETED)
        ready = []
        for index in [index for index, future in self._futures.items() if future in done]:
            reply = self._futures.pop(index).result()
            ready.append((index, None if reply is None else [int(token) for token in reply]))
        return [(self._paused.pop(index), reply) for host in hosts.gather(ready) for index, reply in host]
