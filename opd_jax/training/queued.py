"""Micro-batches that the host has handed to the devices, and whose statistics it has yet to read."""

from typing import Any

import jax

from opd_jax.models.feed import MicroBatch
from opd_jax.parallel.signals import Poll, stop_if_signalled
from opd_jax.training.clock import Clock
from opd_jax.training.collect import Example
from opd_jax.training.update import Statistics, of_scored_tokens


class Queued:
    """The devices run out of work only at the first micro-batch, which is timed, and after the last.

    In between the host reads each one while the next runs. Any further ahead, it would hold more scores on the
    devices, and a signal would have to wait for all that was queued.
    """

    def __init__(self, clock: Clock, interruptible: bool):
        self.clock, self.interruptible = clock, interruptible
        self.newest: tuple[list[Example], MicroBatch, Statistics] | None = None
        self.poll: Poll | None = None
        self.loss = 0.0

    def scoring(self, scores: Any) -> None:
        if self.newest is None:
            with self.clock.timing("score"):
                jax.block_until_ready(scores)
        if self.interruptible:
            self.poll = Poll()  # ahead of the update, so that its result does not wait for that

    def updating(self, examples: list[Example], batch: MicroBatch, statistics: Statistics) -> None:
        previous, self.newest = self.newest, (examples, batch, statistics)
        with self.clock.timing("wait" if previous else "update"):
            if previous:
                self._read(*previous)
            else:
                jax.block_until_ready(statistics)
            if self.poll:
                self.poll.stop_if_signalled()

    def finish(self) -> float:
        """This host's part of the loss."""
        if self.newest:
            with self.clock.timing("wait"):
                self._read(*self.newest)
        if self.interruptible:
            stop_if_signalled()
        return self.loss

    def _read(self, examples: list[Example], batch: MicroBatch, statistics: Statistics) -> None:
        for index, values in batch.unpack(statistics).items():
            self.loss += float(values.pop("loss").sum())
            examples[index].statistics.update(of_scored_tokens(values))
