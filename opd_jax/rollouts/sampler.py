"""Sampling: prompts in, episodes out."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opd_jax.config import Sampling
from opd_jax.data.batch import Episode, Ids
from opd_jax.models.model import Model
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel import hosts
from opd_jax.parallel.chips import MEMORY_MARGIN, bytes_in_use, this_chip
from opd_jax.parallel.devices import round_up, tiles
from opd_jax.parallel.mesh import copies_mesh
from opd_jax.parallel.signals import stop_if_signalled
from opd_jax.rollouts.draw import Drawing
from opd_jax.rollouts.engine import Counters, Engine
from opd_jax.rollouts.forecast import Demand, best_sampler
from opd_jax.rollouts.pauses import OnStop, Pauses
from opd_jax.rollouts.rollout import Rollout
from opd_jax.rollouts.scheduler import OnFinish, Scheduler
from opd_jax.rollouts.shape import SamplerShape
from opd_jax.rollouts.weights import sampling_copy

_IDLE_SHARE = 1 / 16  # of the slots, that must be idle before decoding returns to the host to refill them


class Rollouts(NamedTuple):
    episodes: list[Episode]
    started: Ids  # the tick at which each first had a slot
    counters: Counters

    @property
    def lengths(self) -> Ids:
        return np.array([len(episode.completion) for episode in self.episodes])


@dataclass(frozen=True)
class Sampler:
    """Calls with at most `capacity` prompts, of at most `prompt_width` tokens, share their compiled programs."""

    vocabulary: Vocabulary
    settings: Sampling
    seed: int = 0
    capacity: int = 0
    prompt_width: int = 0
    shape: SamplerShape | None = None  # for such calls; by default, it is chosen for the memory that is free
    budget: int = 0  # a lower limit than `settings.max_new_tokens`, with the same programs
    report: Callable[[Counters], None] | None = None  # is given each call's counters

    @property
    def limit(self) -> int:
        return self.budget or self.settings.max_new_tokens

    def __call__(
        self,
        model: Model,
        prompts: Sequence[Ids],
        step: int = 0,
        numbers: Sequence[int] = (),
        on_stop: OnStop | None = None,
        on_finish: OnFinish | None = None,
    ) -> list[Episode]:
        """One rollout per prompt; repeat a prompt, in a run, for several samples of it.

        Every host passes all the prompts, and gets all the episodes. The random draws depend only on the seed, `step`,
        the token's index and the rollout's entry in `numbers`, by default 0, 1, 2...

        With `on_stop`, a rollout pauses at each stop token until the future gives it more tokens, or None to end it.
        Those tokens count towards the limit, and are masked out of the episode. Every host calls `on_finish` with each
        rollout's index and episode as soon as it has ended.
        """
        return self.roll_out(model, prompts, step, numbers, on_stop=on_stop, on_finish=on_finish).episodes

    def roll_out(
        self,
        model: Model,
        prompts: Sequence[Ids],
        step: int = 0,
        numbers: Sequence[int] = (),
        limits: Sequence[int] = (),
        on_stop: OnStop | None = None,
        on_finish: OnFinish | None = None,
    ) -> Rollouts:
        """`limits` may give each rollout a limit of its own, from 1 to `settings.max_new_tokens`."""
        numbers = numbers or range(len(prompts))
        each = zip(numbers, prompts, limits or [self.limit] * len(prompts), strict=True)
        rollouts = [Rollout(index, number, prompt, limit, step) for index, (number, prompt, limit) in enumerate(each)]
        counters = self.extend(model, rollouts, on_stop, on_finish)
        started = np.array([rollout.started for rollout in rollouts], int)
        return Rollouts([rollout.episode() for rollout in rollouts], started, counters)

    def extend(
        self,
        model: Model,
        rollouts: Sequence[Rollout],
        on_stop: OnStop | None = None,
        on_finish: OnFinish | None = None,
        until: Callable[[], bool] = lambda: False,
    ) -> Counters:
        """Adds tokens to rollouts, which may already have some, until all have ended or `until()` is true."""
        if not rollouts or until():
            return Counters([])
        width, shape = max(len(rollout.prompt) for rollout in rollouts), self.shape
        if shape is None or width > round_up(self.prompt_width, shape.chunk):
            shape = shape_for(model, self.settings, max(self.capacity, len(rollouts)), max(self.prompt_width, width))
        if on_stop:  # the two programs round differently, and which one runs would depend on how long the pauses take
            shape = shape._replace(tail=0)
        drawing = Drawing(self.vocabulary, self.settings.temperature, self.settings.top_p)
        with (
            sampling_copy(model, copies_mesh(model.mesh, shape.tensor)) as copy,
            closing(Engine(copy, shape, drawing, self.seed)) as engine,
        ):
            _run(Scheduler(rollouts, shape, on_finish), engine, Pauses(on_stop) if on_stop else None, until)
        if self.report:
            self.report(engine.counters)
        return engine.counters


def _run(scheduler: Scheduler, engine: Engine, pauses: Pauses | None, until: Callable[[], bool]) -> None:
    slots = engine.shape.copies * engine.shape.slots
    while scheduler.unfinished and not until():
        stop_if_signalled()
        scheduler.prepare()
        engine.run_jobs(scheduler.copies)
        eager = scheduler.waiting or pauses is not None
        extended = engine.decode(scheduler.copies, patience=max(1, int(slots * _IDLE_SHARE)) if eager else slots)
        for rollout in extended:
            if rollout.stopped and pauses is not None:
                pauses.add(rollout)
            elif rollout.ended:
                scheduler.finish(rollout)
        if pauses is not None:
            for rollout, tokens in pauses.replies(idle=not extended):
                if tokens is None:
                    scheduler.finish(rollout)
                else:
                    scheduler.resume(rollout, tokens)
    engine.counters.evictions = scheduler.evictions


def shape_for(model: Model, settings: Sampling, rollouts: int, prompt_width: int) -> SamplerShape:
    """For the memory that is free now on every host."""
    chip = this_chip()
    free = min(hosts.gather(chip.memory * (1 - MEMORY_MARGIN) - bytes_in_use()))
    free -= free % (chip.memory / 64)  # so that a little more or less in use compiles nothing new
    demand = Demand(rollouts, round_up(prompt_width, tiles().prefill), settings.max_new_tokens)
    return best_sampler(model, settings, demand, chip, free).shape
