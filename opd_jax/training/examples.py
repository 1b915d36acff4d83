"""A step's examples: the rows that it draws, which host trains on each, and the student's rollouts for them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from opd_jax.data.batch import Episode
from opd_jax.data.conversations import Conversation
from opd_jax.data.order import apportion, draw_rows
from opd_jax.models.model import Model
from opd_jax.parallel.parts import Part
from opd_jax.rollouts.agents.agent import Agent
from opd_jax.rollouts.sampler import Sampler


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
    _thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    _ahead: dict[int, Future[list[Example]]] = field(default_factory=dict)

    def __call__(self, step: int) -> tuple[list[Example], list[Example]]:
        """The examples that the student is to write, which have no completion yet; and this host's fixed text."""
        reading = self._ahead.get(step) or self._thread.submit(self._read, step)
        self._ahead = {step + 1: self._thread.submit(self._read, step + 1)}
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


OnFinish = Callable[[Example], None] | None  # is told of each rollout as it ends, while others are still being sampled


@dataclass(frozen=True)
class RollOut:
    """The student completes the prompts."""

    sampler: Sampler
    budget: Callable[[int], int] | None  # a step's limit on new tokens

    def __call__(self, student: Model, prompts: list[Example], step: int, on_finish: OnFinish) -> list[Example]:
        def written(index: int, rollout: Episode) -> Example:
            return replace(prompts[index], episode=replace(rollout, teacher_prompt=prompts[index].episode.prompts[1]))

        def tell(index: int, rollout: Episode) -> None:
            if on_finish:
                on_finish(written(index, rollout))

        ids = [example.episode.prompt for example in prompts]
        rollouts = self.sampler_at(step)(student, ids, step, on_finish=tell)
        return [written(index, rollout) for index, rollout in enumerate(rollouts)]

    def sampler_at(self, step: int) -> Sampler:
        return replace(self.sampler, budget=self.budget(step)) if self.budget else self.sampler


@dataclass(frozen=True)
class RollOutInEnvironment(RollOut):
    """The student takes turns with an environment of tools."""

    agent: Agent
    sources: Sequence[Any]

    def __call__(self, student: Model, prompts: list[Example], step: int, on_finish: OnFinish) -> list[Example]:
        rows = [(self.sources[example.source], example.row) for example in prompts]
        starts = [Conversation(source.messages(row), source.row(row)) for source, row in rows]
        rollouts = self.agent(self.sampler_at(step), student, starts, step)
        written = []
        for example, (source, row), rollout in zip(prompts, rows, rollouts, strict=True):
            assert rollout.transcript
            teacher_prompt = source.teacher_prompt(row, rollout.transcript.opening)
            written.append(replace(example, episode=replace(rollout, teacher_prompt=teacher_prompt)))
            if on_finish:
                on_finish(written[-1])
        return written
