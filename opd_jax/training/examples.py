"""A step's examples: the rows that it draws, which host trains on each, and the student's rollouts for them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int

from opd_jax.data.batch import Episode, Ids
from opd_jax.data.conversations import Conversation
from opd_jax.data.order import apportion, draw_rows
from opd_jax.models.model import Model
from opd_jax.parallel.parts import Part
from opd_jax.rollouts.agents.agent import Agent
from opd_jax.rollouts.rollout import Rollout
from opd_jax.rollouts.sampler import Sampler
from opd_jax.training.random_cut import draw_limits, token_weights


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
    group_reward: float = 0.0  # the mean over its prompt's samples
    weight: float = 1.0  # of its loss; 0 leaves it out
    token_weights: Float[np.ndarray, " tokens"] | None = None  # with a random cut
    lag: float = 0.0  # the mean number of steps since its tokens were drawn

    @property
    def key(self) -> tuple[int, int]:
        return self.place, self.sample


def deal(count: int, part: Part) -> list[bool]:
    """Which of `count` rollouts are this host's. It takes consecutive ones, so a prompt's samples stay together."""
    return [index * part.parts // count == part.number for index in range(count)]


@dataclass
class BatchReader:
    """Draws rows and tokenises them. That needs no model, so it runs a step ahead of the devices."""

    sources: Sequence[Any]
    shares: list[float]  # of the rows, for each source
    prompts: int  # rows in a batch
    samples_per_prompt: int
    rollout_share: float  # of the rows, which the student answers. The others are fixed text
    updates: int
    seed: int
    part: Part
    ahead: int = 0  # later batches that are in use beside a step's own

    def __post_init__(self) -> None:
        thread = ThreadPoolExecutor(1)
        self._start = functools.lru_cache(2 * self.ahead + 2)(lambda step: thread.submit(self._read, step))

    def __call__(self, step: int) -> tuple[list[Example], list[Example]]:
        """The examples that the student is to write, which have no completion yet; and this host's fixed text."""
        reading = self._start(step)
        self._start(step + 1)
        examples = reading.result()
        return [each for each in examples if each.sampled], [each for each in examples if not each.sampled]

    def _read(self, step: int) -> list[Example]:
        count, share = self.prompts, self.rollout_share
        rows = draw_rows(self.seed, step, count, [len(source) for source in self.sources], self.shares)
        before, after = (apportion(steps * count, [share, 1 - share])[0] for steps in (step - 1, step))
        answered = after - before  # the student answers the first so many rows

        examples = []
        for update in range(self.updates):
            if 0 < share < 1:  # in turns, so that each update has some of both
                places = list(range(update, count, self.updates))
            else:
                places = [place for place in range(count) if place * self.updates // count == update]
            rollouts = [each for place in places if place < answered for each in self._group(place, *rows[place])]
            for example, mine in zip(rollouts, deal(len(rollouts), self.part), strict=True):
                examples.append(replace(example, update=update, mine=mine))
            fixed = [place for place in places if place >= answered]
            for place in fixed[self.part.number :: self.part.parts]:
                source, row = rows[place]
                for sample, episode in enumerate(self.sources[source].episodes(row)):
                    examples.append(Example(episode, source, row, place, sample, sampled=False, update=update))
        return sorted(examples, key=lambda example: example.place)

    def _group(self, place: int, source: int, row: int) -> list[Example]:
        ours, theirs = self.sources[source].prompts(row)
        episode = Episode(ours, ours[:0], finished=False, teacher_prompt=theirs)
        return [Example(episode, source, row, place, sample) for sample in range(self.samples_per_prompt)]


class Unfinished(NamedTuple):
    """What a rollout that is carried over has drawn so far."""

    tokens: Ids
    logprobs: Float32[np.ndarray, " _tokens"]
    drawn_at: Int[np.ndarray, " _tokens"]  # the step of each


@dataclass(frozen=True)
class SamplingState:
    """What one step's sampling hands to the next. It is the same on every host."""

    in_flight: Mapping[tuple[int, int], Unfinished] = field(default_factory=dict)  # by batch, and number in it
    batches_read: int = 0  # into those
    mean_length: float = 0.0  # with random cuts: of the latest rollouts, had they not been cut


def with_mean_length(state: SamplingState, examples: list[Example]) -> SamplingState:
    lengths = [example.token_weights.sum() for example in examples if example.token_weights is not None]
    return replace(state, mean_length=float(np.mean(lengths))) if lengths else state


OnFinish = Callable[[Example], None] | None  # is told of each rollout as it ends, while others are still being sampled


@dataclass(frozen=True)
class RollOut:
    """The student completes the prompts."""

    sampler: Sampler
    budget: Callable[[int], int]  # a step's limit on new tokens
    random_cut: bool

    def __call__(
        self, student: Model, prompts: list[Example], step: int, state: SamplingState, on_finish: OnFinish
    ) -> tuple[list[Example], SamplingState]:
        def tell(index: int, _: Episode) -> None:
            if on_finish:
                on_finish(self.completed(prompts[index], rollouts[index]))

        rollouts = self.new_rollouts(prompts, step)
        self.sampler.extend(student, rollouts, on_finish=tell)
        return list(map(self.completed, prompts, rollouts)), state

    def new_rollouts(self, prompts: list[Example], step: int) -> list[Rollout]:
        limits = [self.budget(step)] * len(prompts)
        if self.random_cut:
            limits = draw_limits(self.sampler.seed, step, len(prompts), self.budget(step)).tolist()
        return [
            Rollout(number, number, each.episode.prompt, limits[number], step) for number, each in enumerate(prompts)
        ]

    def completed(self, prompt: Example, rollout: Rollout) -> Example:
        episode = replace(rollout.episode(), teacher_prompt=prompt.episode.prompts[1])
        weights = token_weights(len(episode.completion), self.budget(rollout.step)) if self.random_cut else None
        return replace(prompt, episode=episode, token_weights=weights)


@dataclass(frozen=True)
class RollOutInEnvironment(RollOut):
    """The student takes turns with an environment of tools."""

    agent: Agent
    sources: Sequence[Any]

    def __call__(
        self, student: Model, prompts: list[Example], step: int, state: SamplingState, on_finish: OnFinish
    ) -> tuple[list[Example], SamplingState]:
        rows = [(self.sources[example.source], example.row) for example in prompts]
        starts = [Conversation(source.messages(row), source.row(row)) for source, row in rows]
        episodes = self.agent(replace(self.sampler, budget=self.budget(step)), student, starts, step)
        written = []
        for example, (source, row), episode in zip(prompts, rows, episodes, strict=True):
            assert episode.transcript
            teacher_prompt = source.teacher_prompt(row, episode.transcript.opening)
            written.append(replace(example, episode=replace(episode, teacher_prompt=teacher_prompt)))
            if on_finish:
                on_finish(written[-1])
        return written, state
