"""Carries out the scheduler's decisions on the devices."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from opd_jax.errors import DivergedError
from opd_jax.kernels.paged import chunk_table
from opd_jax.models.model import Model
from opd_jax.parallel.mesh import sharding
from opd_jax.rollouts.decode import Chunk, Slots, decode, empty_cache, fork, prefill
from opd_jax.rollouts.draw import Drawing
from opd_jax.rollouts.rollout import Rollout
from opd_jax.rollouts.scheduler import Copy, Fork, Prefill
from opd_jax.rollouts.shape import SamplerShape

Tree = TypeVar("Tree")


@dataclass
class Counters:
    drawn: list[int]  # tokens, by copy
    ticks: int = 0
    rows: int = 0  # decoded by each copy over all ticks, idle ones too
    chunks: int = 0  # turns of prefill, which all copies take together
    prefilled: int = 0  # tokens
    cache_read: int = 0  # tokens' worth of pages, by each attention layer
    most_running: int = 0  # rollouts at once
    evictions: int = 0

    @property
    def busy_share(self) -> float:
        """Of the rows that were decoded, those that drew a token. It is 1 if there were none."""
        return sum(self.drawn) / (self.rows * len(self.drawn)) if self.rows else 1.0


def blank_chunks(shape: SamplerShape, table: int) -> Chunk:
    """They change nothing."""

    def full(value: int, *size: int) -> np.ndarray:
        return np.full((shape.copies, *size), value, np.int32)

    return Chunk._make([full(0, shape.chunk), full(-1, shape.chunk), full(0, table), full(0)])


def idle_slots(shape: SamplerShape, rows: int) -> Slots:
    size = (shape.copies, rows)
    return Slots._make([*np.zeros((len(Slots._fields) - 1, *size), np.int32), np.zeros((*size, shape.table), np.int32)])


class Engine:
    """Holds the cache of a sampling copy. All hosts make the same calls, with every copy's inputs."""

    def __init__(self, model: Model, shape: SamplerShape, drawing: Drawing, seed: int):
        self.model, self.shape, self.drawing = model, shape, drawing
        self.counters = Counters([0] * shape.copies)
        self._seed = np.int32(seed)
        self._cache = empty_cache(model, shape, drawing.vocabulary)

    def close(self) -> None:
        """Frees the devices' memory, even if a traceback still holds this engine."""
        del self._cache, self.model

    def run_jobs(self, copies: Sequence[Copy]) -> None:
        """The first job of every copy, then the second, and so on."""
        for jobs in itertools.zip_longest(*(copy.jobs for copy in copies)):
            if prefills := {index: job for index, job in enumerate(jobs) if isinstance(job, Prefill)}:
                self._prefill(prefills)
            if forks := {index: job for index, job in enumerate(jobs) if isinstance(job, Fork)}:
                self._fork(forks)
        for copy in copies:
            copy.jobs.clear()

    def decode(self, copies: Sequence[Copy], patience: int) -> list[Rollout]:
        """Extends the running rollouts that are not paused, and returns them."""
        going = [[rollout for rollout in copy.running if not rollout.stopped] for copy in copies]
        if not any(going):
            return []
        few = max(map(len, going)) <= self.shape.tail
        active = {
            rollout: (index, row if few else copies[index].running[rollout])
            for index, rollouts in enumerate(going)
            for row, rollout in enumerate(rollouts)
        }
        slots: Any = idle_slots(self.shape, self.shape.tail if few else self.shape.slots)
        for rollout, place in active.items():
            slots.places[place] = copies[place[0]].running[rollout]
            slots.tokens[place], slots.positions[place] = rollout.last_token, rollout.cached
            slots.steps[place], slots.numbers[place] = rollout.step, rollout.number
            slots.indices[place] = len(rollout.completion)
            slots.budgets[place] = min(rollout.room, self.shape.ticks)
            slots.tables[place][: len(rollout.pages)] = rollout.pages
        self._cache, drawn = decode(
            self._cache, self.model, self._put(slots), self._seed, np.int32(patience), self.shape, self.drawing
        )
        drawn = jax.device_get(drawn)

        for rollout, place in active.items():
            count = int(drawn.counts[place])
            tokens, logprobs = drawn.tokens[place][:count], drawn.logprobs[place][:count]
            if not np.isfinite(logprobs).all():
                raise DivergedError(
                    "The model's outputs are not finite, so it cannot be sampled. "
                    "If it was being trained, lower optimizer.learning_rate."
                )
            if rollout.started < 0:
                rollout.started = self.counters.ticks
            rollout.add_drawn(tokens, logprobs, stopped=int(tokens[-1]) in self.drawing.vocabulary.stop_ids)
            self.counters.drawn[place[0]] += count
        self.counters.ticks += int(drawn.ticks[0])
        self.counters.rows += int(drawn.ticks[0]) * slots.tokens.shape[1]
        self.counters.cache_read += int(drawn.pages_read.sum()) * self.shape.page
        self.counters.most_running = max(self.counters.most_running, len(active))
        return list(active)

    def _prefill(self, jobs: dict[int, Prefill]) -> None:
        reach = max(job.start + len(job.tokens) for job in jobs.values())
        table = chunk_table(self.model.kernels.paged, reach, self.shape.table, self.shape.page)
        chunks: Any = blank_chunks(self.shape, table)
        for index, job in jobs.items():
            count = len(job.tokens)
            chunks.tokens[index, :count] = job.tokens
            chunks.positions[index, :count] = job.start + np.arange(count)
            chunks.table[index, : len(job.pages)] = job.pages[:table]
            chunks.slot[index] = job.slot
            self.counters.prefilled += count
        self.counters.chunks += 1
        self._cache = prefill(self._cache, self.model, self._put(chunks), self.shape)

    def _fork(self, jobs: dict[int, Fork]) -> None:
        pages = np.zeros(self.shape.copies, np.int32)
        targets = np.full((self.shape.copies, self.shape.slots), -1, np.int32)
        for index, job in jobs.items():
            pages[index] = job.page
            targets[index, list(job.targets)] = list(job.targets.values())
        self._cache = fork(self._cache, self.model.without_weights(), *self._put((pages, targets)), self.shape)

    def _put(self, tree: Tree) -> Tree:
        """Sends each copy its row."""
        rows = sharding(self.model.mesh, ("rows",), (self.shape.copies,))
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, rows, x.__getitem__), tree)
