"""Micro-batches that the host has handed to the devices without waiting for them."""

import time
from typing import Any

import jax

from opd_jax.models.feed import MicroBatch
from opd_jax.parallel import hosts
from opd_jax.parallel.signals import stop_if_signalled
from opd_jax.training.clock import Clock
from opd_jax.training.collect import Example
from opd_jax.training.update import Statistics, of_scored_tokens

SECONDS_BETWEEN_WAITS = 10.0  # so that a signal is heard well within a preemption's notice


class Queued:
    """The host waits for the first micro-batch, to time it, for the last, and in between only by the clock."""

    def __init__(self, clock: Clock, interruptible: bool):
        self.clock, self.interruptible = clock, interruptible
        self.pending: list[tuple[list[Example], MicroBatch, Statistics]] = []
        self.room, self.since, self.loss = 0, time.perf_counter(), 0.0

    def scoring(self, scores: Any) -> None:
        if len(self.pending) >= self.room:
            with self.clock.timing("wait"):
                jax.block_until_ready([statistics for *_, statistics in self.pending])
            with self.clock.timing("score"):
                jax.block_until_ready(scores)

    def updating(self, examples: list[Example], batch: MicroBatch, statistics: Statistics) -> None:
        self.pending.append((examples, batch._replace(on_devices=batch.on_host), statistics))  # frees its inputs
        if (count := len(self.pending)) > self.room:
            self._download("update")
            seconds = max(hosts.gather(time.perf_counter() - self.since))  # all hosts must choose alike
            self.room, self.since = int(count * SECONDS_BETWEEN_WAITS / seconds), time.perf_counter()

    def finish(self) -> float:
        """This host's part of the loss."""
        self._download("wait")
        return self.loss

    def _download(self, phase: str) -> None:
        with self.clock.timing(phase):
            jax.block_until_ready([statistics for *_, statistics in self.pending])
        for examples, batch, statistics in self.pending:
            for index, values in batch.unpack(statistics).items():
                self.loss += float(values.pop("loss").sum())
                examples[index].statistics.update(of_scored_tokens(values))
        self.pending = []
        if self.interruptible:
            stop_if_signalled()
