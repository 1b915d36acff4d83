"""Micro-batches that the host has handed to the devices, and whose statistics it has yet to read."""

from opd_jax.models.feed import MicroBatch
from opd_jax.parallel.signals import Poll, stop_if_signalled
from opd_jax.training.examples import Example
from opd_jax.training.gradient import Statistics, where_measured


class Queued:
    """The host reads each micro-batch while the next runs, so the devices run out of work only after the last.

    Any further ahead, it would hold more scores on the devices, and a signal would wait for all that was queued.
    """

    def __init__(self, interruptible: bool):
        self.interruptible = interruptible
        self.newest: tuple[list[Example], MicroBatch, Statistics] | None = None
        self.poll: Poll | None = None
        self.loss, self.padding, self.columns = 0.0, 0, 0

    def before_update(self) -> None:
        if self.interruptible:
            self.poll = Poll()  # queued ahead of the update, so that its result does not wait for that

    def add(self, examples: list[Example], batch: MicroBatch, statistics: Statistics) -> None:
        previous, self.newest = self.newest, (examples, batch, statistics)
        if previous:
            self._read(*previous)
        if self.poll:
            self.poll.stop_if_signalled()

    def finish(self) -> tuple[float, int, int]:
        """This host's part of the loss, of the padding, and of all columns."""
        if self.newest:
            self._read(*self.newest)
        if self.interruptible:
            stop_if_signalled()
        return self.loss, self.padding, self.columns

    def _read(self, examples: list[Example], batch: MicroBatch, statistics: Statistics) -> None:
        segments = batch.on_host.inputs.segments
        self.padding += int((segments < 0).sum())
        self.columns += segments.size
        for index, values in batch.unpack(statistics).items():
            self.loss += float(values.pop("loss").sum())
            examples[index].statistics.update(where_measured(values))
