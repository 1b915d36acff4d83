"""A step's examples: which rows it draws, whether the student or the data writes each, and which host trains on it."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opd_jax.config import BatchSize
from opd_jax.data.batch import Episode
from opd_jax.data.order import apportion, draw_rows
from opd_jax.parallel.parts import Part


@dataclass(frozen=True)
class Example:
    """An episode in a step. Every host has all the rollouts, and of the fixed text only its own."""

    episode: Episode
    source: int = 0
    row: int = 0
    place: int = 0  # of its row in the batch
    sample: int = 0  # among the episodes of that row
    sampled: bool = True  # written by the student
    update: int = 0  # which of the step's updates it belongs to
    mine: bool = True  # whether this host trains on it
    rewards: dict[str, float] = field(default_factory=dict)  # by the metric's name
    statistics: dict[str, np.ndarray] = field(default_factory=dict)  # per trained token, once it is trained on


def deal(count: int, part: Part) -> list[bool]:
    """Which of so many things are this host's. They come in runs, so that a prompt's samples stay together."""
    return [index * part.parts // count == part.number for index in range(count)]


class Drawer:
    """Draws and tokenises. That needs no model, so it runs a step ahead of the devices."""

    def __init__(
        self, sources: Sequence[Any], weights: list[float], batch: BatchSize, updates: int, seed: int, part: Part
    ):
        self.sources, self.weights, self.batch = sources, weights, batch
        self.updates, self.seed, self.part = updates, seed, part
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[Example]]] = {}

    def __call__(self, step: int) -> list[Example]:
        """In the order of the batch. Those that the student is to write have no completion yet."""
        reading = self._ahead.get(step) or self._reader.submit(self._read, step)
        self._ahead = {step + 1: self._reader.submit(self._read, step + 1)}
        return reading.result()

    def _read(self, step: int) -> list[Example]:
        count, share = self.batch.prompts, self.batch.rollout_share
        rows = draw_rows(self.seed, step, count, [len(source) for source in self.sources], self.weights)
        before, after = (apportion(steps * count, [share, 1 - share])[0] for steps in (step - 1, step))
        answered = after - before  # the student answers the first so many rows

        examples = []
        for update in range(self.updates):
            if 0 < share < 1:  # in turns, so that each update has some of both
                places = list(range(update, count, self.updates))
            else:
                places = [place for place in range(count) if place * self.updates // count == update]
            rollouts = [each for place in places if place < answered for each in self._prompts(place, *rows[place])]
            for example, mine in zip(rollouts, deal(len(rollouts), self.part), strict=True):
                examples.append(replace(example, update=update, mine=mine))
            fixed = [place for place in places if place >= answered]
            for place in fixed[self.part.number :: self.part.parts]:
                source, row = rows[place]
                for sample, episode in enumerate(self.sources[source].episodes(row)):
                    examples.append(Example(episode, source, row, place, sample, sampled=False, update=update))
        return sorted(examples, key=lambda example: example.place)

    def _prompts(self, place: int, source: int, row: int) -> list[Example]:
        ours, theirs = self.sources[source].prompts(row)
        episode = Episode(ours, ours[:0], finished=False, teacher_prompt=theirs)
        return [Example(episode, source, row, place, sample) for sample in range(self.batch.samples_per_prompt)]
