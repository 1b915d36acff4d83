"""One step of every method: the student samples, a teacher scores each token, and the student is updated.

Read on in this order: examples.py (prompts and rollouts), rewards.py, gradient.py, optimizer.py.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from opd_jax.models.model import Model, Weights
from opd_jax.objectives.objective import Objective
from opd_jax.parallel.offload import Offload
from opd_jax.rollouts.engine import Counters
from opd_jax.teachers.interface import Teacher
from opd_jax.teachers.local import LocalTeacher, score_inputs
from opd_jax.training.clock import Clock
from opd_jax.training.examples import BatchReader, Example, RollOut, SamplingState, with_mean_length
from opd_jax.training.gradient import Gradient, GradientSettings, GradientSum, Packer
from opd_jax.training.metrics import Outcome, Update, count_flops, summarise
from opd_jax.training.optimizer import OptimizerSpec, State, apply_gradients, norm_of
from opd_jax.training.rewards import Hook, Rewarder


class Sampled(NamedTuple):
    examples: list[Example]
    sampling: SamplingState  # for the next step
    counters: Counters


@dataclass(frozen=True)
class Step:
    read_batch: BatchReader
    roll_out: RollOut
    reward: Rewarder | None
    hook: Hook | None
    packer: Packer
    teachers: Sequence[Teacher]  # one for each source
    references: Mapping[str, Model]
    objective: Objective
    gradient_settings: GradientSettings
    optimizer: OptimizerSpec
    learning_rate: Callable[[int], float]  # of a step
    updates_per_batch: int
    ema: float  # the decay with which the teacher follows the student, or 0
    clock: Clock
    offload: Offload | None  # if the plan found that a larger cache repays it
    frozen: Sequence[Weights]  # the teachers' and references' weights, apart from any that the student shares

    def __call__(self, state: State, number: int) -> tuple[State, Outcome]:
        examples, sampling, counters = self.sample(state, number)
        updates = []
        for index in range(self.updates_per_batch):
            state, update = self.update(state, self.gradient(state, examples, number, index), number)
            updates.append(update)
        state = state._replace(sampling=with_mean_length(sampling, examples))
        return state, Outcome(number, examples, updates, counters, self.clock.read())

    def sample(self, state: State, number: int) -> Sampled:
        """Batch `number`: the student's rollouts with their rewards, then any fixed text."""
        prompts, fixed = self.read_batch(number)
        tell_teacher, counters = functools.partial(self._tell_teacher, number), list[Counters]()
        rollouts, sampling = list[Example](), state.sampling
        if prompts:
            roll_out = replace(self.roll_out, sampler=replace(self.roll_out.sampler, report=counters.append))
            with self.clock.timing("sample"), self._room_to_sample(state):
                # A hook may drop a rollout or change what the teacher reads, so the teacher then waits for it.
                rollouts, sampling = roll_out(
                    state.student, prompts, number, sampling, None if self.hook else tell_teacher
                )
        if self.reward or self.hook:
            with self.clock.timing("reward"):
                rollouts = self.reward(rollouts) if self.reward else rollouts
                rollouts = self.hook(rollouts, number) if self.hook else rollouts
        for example in rollouts + fixed:
            tell_teacher(example)
        return Sampled(rollouts + fixed, sampling, counters[0] if counters else Counters([]))

    def gradient(self, state: State, examples: list[Example], number: int, update: int = 0) -> Gradient:
        """Of the loss on that update's share of the examples. The devices hold one micro-batch's scores at a time."""
        teachers, objective = self.teachers_at(state), replace(self.objective, step=number)
        mine = [example for example in examples if example.update == update and example.mine and example.weight]
        pack = self.packer.for_update(mine, examples, objective, state.sampling.mean_length)
        # Stop only before the first update; later ones have already changed the weights.
        total = GradientSum(state.student, objective, self.gradient_settings, self.clock, interruptible=update == 0)
        for teacher in dict.fromkeys(teachers):
            own = [example for example in mine if teachers[example.source] is teacher]
            batches = pack(own, teacher, [state.student, *teacher.models, *self.references.values()])
            for batch, prepared in zip(batches, teacher.prepare([each.episode for each in own], batches), strict=True):
                scores = teacher.score(prepared)
                references = {
                    name: score_inputs(model, batch.on_devices.inputs) for name, model in self.references.items()
                }
                total.add(own, batch, scores, references)
        return total.finish(self.packer.part)

    def update(self, state: State, gradient: Gradient, number: int) -> tuple[State, Update]:
        """One optimizer step, or none if there was nothing to train on, or the loss or gradient is not finite."""
        with self.clock.timing("update"):
            rate, norm = self.learning_rate(number), float(norm_of(gradient.values))
            finite = math.isfinite(norm) and math.isfinite(gradient.loss)
            if finite and gradient.micro_batches:
                state = apply_gradients(state, gradient.values, self.optimizer, rate, self.ema)
            update = Update(gradient.loss, norm, rate, finite, gradient.padding_share, gradient.statistics)
            return jax.block_until_ready(state), update

    def metrics(self, state: State, outcome: Outcome, source_names: Sequence[str]) -> dict[str, Any]:
        """Over all hosts, which must call it together."""
        part, references = self.packer.part, list(self.references.values())
        flops = count_flops(
            outcome.examples, state.student, self.teachers_at(state), references, self.read_batch.sources, part
        )
        return summarise(outcome, source_names, part, hooked=self.hook is not None) | flops

    def teachers_at(self, state: State) -> Sequence[Teacher]:
        return [LocalTeacher(state.ema_teacher)] * len(self.teachers) if state.ema_teacher else self.teachers

    def _room_to_sample(self, state: State) -> AbstractContextManager[None]:
        """The optimizer's state and the teachers may wait in host memory."""
        if not self.offload:
            return nullcontext()
        return self.offload((state.optimizer, state.ema_teacher and state.ema_teacher.own), self.frozen)

    def _tell_teacher(self, number: int, example: Example) -> None:
        """So that a server can start on it. Telling it twice costs nothing."""
        if example.mine and example.weight:
            self.teachers[example.source].expect(example.episode, number)
