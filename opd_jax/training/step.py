"""One step of every method: the student samples, a teacher scores each token, and the student is updated.

Each part can be replaced on its own. A teacher goes in teachers/, a loss in objectives/losses.py or a file of
your own, and a model family in models/families.py.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import optax

from opd_jax.config import Config
from opd_jax.data.batch import Episode, loss_weights
from opd_jax.models.feed import MicroBatch, micro_batches
from opd_jax.models.model import Model, Weights, working_copy
from opd_jax.objectives.objective import Objective
from opd_jax.parallel.offload import Offload
from opd_jax.parallel.parts import Part
from opd_jax.planning.sizing import Sizing
from opd_jax.teachers.interface import Scores, Teacher
from opd_jax.teachers.local import LocalTeacher
from opd_jax.training.clock import Clock
from opd_jax.training.examples import Drawer, Example
from opd_jax.training.gradient import accumulate_gradients, zero_gradients
from opd_jax.training.metrics import Outcome, Update
from opd_jax.training.optimizer import Recipe, learning_rate
from opd_jax.training.queued import Queued
from opd_jax.training.rewards import Rewarder
from opd_jax.training.rollouts import Alone, InEnvironment
from opd_jax.training.state import State, apply_gradients


class Scored(NamedTuple):
    examples: list[Example]  # that `batch` takes its episodes from
    batch: MicroBatch
    scores: Scores | None


@dataclass(frozen=True)
class Step:
    config: Config
    draw: Drawer
    roll_out: Alone | InEnvironment
    sizing: Sizing
    reward: Rewarder | None
    teachers: Sequence[Teacher]  # one for each source
    objective: Objective
    optimizer: Recipe
    part: Part
    clock: Clock
    offload: Offload | None  # if the plan found that a larger cache repays it

    def __call__(self, state: State, number: int) -> tuple[State, Outcome]:
        examples = self.sample(state, number)
        updates: list[Update] = []
        for index in range(self.config.optimizer.updates_per_batch):
            share = [example for example in examples if example.update == index]
            scored = self.score(state, share)
            # Stop only before the first update; later ones have already changed the weights.
            state, update = self.update(state, scored, number, interruptible=not updates)
            updates.append(update)
        return state, Outcome(number, examples, updates, self.clock.read())

    def sample(self, state: State, number: int) -> list[Example]:
        """Batch `number`, with the student's rollouts and their rewards."""
        examples = self.draw(number)
        blanks = [example for example in examples if example.sampled]  # they come first
        tell_teacher = functools.partial(self._tell_teacher, number)
        if blanks:
            with self.clock.timing("sample"), self._room_to_sample(state):
                examples = self.roll_out(state.student, blanks, number, tell_teacher) + examples[len(blanks) :]
        for example in examples:
            tell_teacher(example)
        if self.reward:
            with self.clock.timing("reward"):
                examples = self.reward(examples)
        return examples

    def score(self, state: State, examples: list[Example]) -> Iterator[Scored]:
        """This host's examples, a micro-batch at a time, each scored by its source's teacher as it is needed."""
        mine = [example for example in examples if example.mine]
        counts = [example.episode.trained_tokens for example in mine]
        tokens, sequences = np.sum(self.part.gather([sum(counts), len(counts)]), axis=0).tolist()
        teachers = self.teachers_at(state)

        def feed(episodes: Sequence[Episode], others: Sequence[Model]) -> list[MicroBatch]:
            weights = loss_weights(episodes, self.config.loss.normalise, tokens, sequences)
            models = [state.student, *others]
            return micro_batches(episodes, models, self.sizing.longest, self.sizing.micro_tokens, weights)

        for teacher in dict.fromkeys(teachers):
            own = [example for example in mine if teachers[example.source] is teacher]
            for batch, scores in teacher.score([each.episode for each in own], feed):
                yield Scored(own, batch, scores)

    def update(
        self, state: State, scored: Iterable[Scored], number: int, interruptible: bool = True
    ) -> tuple[State, Update]:
        """One optimizer step, or none if the loss or gradient is not finite."""
        gradients, loss, padding = self.gradient(state.student, scored, interruptible)
        with self.clock.timing("update"):
            rate = learning_rate(self.config.optimizer, number, self.config.steps)
            norm = float(_norm(gradients))
            finite = math.isfinite(norm) and math.isfinite(loss)
            if finite:
                state = apply_gradients(state, gradients, self.optimizer, rate, self.config.teacher.ema)
            return jax.block_until_ready(state), Update(loss, norm, rate, finite, padding)

    def gradient(
        self, student: Model, scored: Iterable[Scored], interruptible: bool = True
    ) -> tuple[Weights, float, float]:
        """The gradient, the loss, and the share of the rows that was padding. Fills in each example's `statistics`."""
        accumulate = functools.partial(
            accumulate_gradients,
            objective=self.objective,
            vocabulary=self.sizing.sampler.vocabulary,
            temperature=self.config.sampling.temperature,
            remat=self.config.remat,
        )
        self.clock.start()
        gradients, student, queued = zero_gradients(student), working_copy(student), Queued(interruptible)
        self.clock.ends_with("update", student.trainable)
        for examples, batch, scores in scored:
            self.clock.ends_with("score", scores)
            queued.before_update()
            gradients, statistics = accumulate(gradients, student, batch.on_devices, scores)
            self.clock.ends_with("update", statistics)
            queued.add(examples, batch, statistics)
        loss, padding, columns = np.sum(self.part.gather(queued.finish()), axis=0).tolist()
        return gradients, loss, padding / max(columns, 1)

    def teachers_at(self, state: State) -> Sequence[Teacher]:
        if state.follower is None:
            return self.teachers
        return [LocalTeacher(state.follower)] * len(self.draw.sources)

    def _room_to_sample(self, state: State) -> AbstractContextManager[None]:
        """The optimizer's state and the teachers may wait in host memory."""
        if not self.offload:
            return nullcontext()
        changing = state.optimizer, state.follower and state.follower.own
        return self.offload(changing, self.sizing.loader.frozen_apart_from(state.student))

    def _tell_teacher(self, number: int, example: Example) -> None:
        """So that a server can start on it. Telling it twice costs nothing."""
        if example.mine:
            self.teachers[example.source].expect(example.episode, number)


_norm = jax.jit(optax.tree.norm)
