"""One training step: sample, then score and differentiate micro-batch by micro-batch, then update."""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from opd_jax.checkpoints import store
from opd_jax.models.feed import micro_batches
from opd_jax.models.model import Weights
from opd_jax.objectives.losses import LOSSES
from opd_jax.parallel.signals import stop_if_signalled
from opd_jax.teachers.local import score_batch
from opd_jax.training.collect import Group, read_groups, reward, roll_out
from opd_jax.training.experiment import Experiment
from opd_jax.training.metrics import Outcome, count_flops, summarise
from opd_jax.training.optimizer import apply_gradients, initial_state, learning_rate
from opd_jax.training.update import accumulate_gradients, zero_gradients


class Trainer:
    """Owns the arrays of a run."""

    def __init__(self, experiment: Experiment):
        self.experiment, self.config = experiment, experiment.config
        loader = experiment.loader
        self.student = loader.student(experiment.student, experiment.lora, self.config.seed)
        teachers = {stored.name: stored for stored in experiment.teachers if stored}
        loaded = {name: loader.frozen(stored) for name, stored in teachers.items()}
        self.teachers = [loaded[stored.name] if stored else None for stored in experiment.teachers]
        self.evaluator = self.teachers[0]  # for the task kl
        if not LOSSES[self.config.loss.name].teacher:
            self.teachers = [None] * len(self.teachers)
        self.optimizer_state = initial_state(self.student)
        self.gradients = zero_gradients(self.student)
        self._seconds: dict[str, float] = defaultdict(float)
        self._reader = ThreadPoolExecutor(1)
        self._read_ahead: dict[int, Future[list[Group]]] = {}

    def restore(self, run: Path, step: int) -> None:
        """Frees each part before reading its saved form, so that resuming needs no more memory than training."""
        weights, self.optimizer_state = (
            store.restore(run, step, item, store.released(like))
            for item, like in (("weights", self.student.trainable), ("optimizer", self.optimizer_state))
        )
        self.student = self.student.with_weights(weights)

    def step(self, step: int) -> tuple[dict[str, Any], list[Outcome]]:
        """Returns the step's metrics, and this host's episodes with their statistics."""
        settings = self.config.optimizer
        rate, updates = learning_rate(settings, step, self.config.steps), settings.updates_per_batch
        self._seconds.clear()
        outcomes, losses, norms, skipped = [], [], [], 0
        with self._timed("step"):
            groups = self._collect(step)
            for update in range(updates):
                # Once the weights have changed, the step can no longer be abandoned.
                new = self._accumulate(
                    [g for g in groups if g.place * updates // self.config.batch.prompts == update], not update
                )
                losses.append(sum(self.experiment.part.gather(sum(float(o.statistics["loss"].sum()) for o in new))))
                with self._timed("update"):
                    weights, self.optimizer_state, self.gradients, norm, finite = apply_gradients(
                        self.student, self.optimizer_state, self.gradients, losses[-1], rate, settings
                    )
                    self.student = self.student.with_weights(weights)
                    norms.append(norm)
                    jax.block_until_ready(weights)
                skipped += not finite
                outcomes += new
        metrics: dict[str, Any] = {
            "step": step,
            "loss": np.mean(losses),
            "grad_norm": np.mean(norms),
            "learning_rate": rate,
        }
        metrics |= {"skipped_updates": skipped} | summarise(self.experiment, outcomes)
        metrics |= count_flops(self.experiment, groups, self.student, self.teachers) | dict(self._seconds)
        return metrics | {"tokens_per_second": metrics["tokens"] / metrics["step_seconds"]}, outcomes

    def gradient(self, step: int) -> Weights:
        """Of the step's whole batch, not applied."""
        self._accumulate(self._collect(step), interruptible=True)
        gradients, self.gradients = self.gradients, zero_gradients(self.student)
        return gradients

    def _collect(self, step: int) -> list[Group]:
        experiment = self.experiment
        reading = self._read_ahead.get(step) or self._reader.submit(read_groups, experiment, step)
        self._read_ahead = {step + 1: self._reader.submit(read_groups, experiment, step + 1)}
        groups = reading.result()
        if self.config.batch.rollout_share:
            with self._timed("sample"):
                groups = roll_out(experiment, self.student, step, groups)
        if experiment.grader:
            with self._timed("reward"):
                groups = reward(experiment, groups)
        return groups

    def _accumulate(self, groups: list[Group], interruptible: bool) -> list[Outcome]:
        """Adds the groups' gradient. Each micro-batch has one teacher, whose hidden states live only that long."""
        config, experiment = self.config, self.experiment
        outcomes = [Outcome(group, index, {}) for group in groups for index in range(len(group.episodes))]
        counts = [outcome.episode.trained_tokens for outcome in outcomes]
        tokens, sequences = np.sum(experiment.part.gather([sum(counts), len(counts)]), axis=0).tolist()
        weights = [1 / tokens if config.loss.normalise == "token" else 1 / (count * sequences) for count in counts]
        vocabulary, temperature = experiment.chat.vocabulary, config.sampling.temperature

        for teacher in {id(teacher): teacher for teacher in self.teachers}.values():
            own = [index for index, outcome in enumerate(outcomes) if self.teachers[outcome.group.source] is teacher]
            episodes, models = [outcomes[index].episode for index in own], [self.student, teacher or self.student]
            sizes = experiment.longest, experiment.micro_tokens
            for batch in micro_batches(episodes, models, *sizes, [weights[index] for index in own]):
                if interruptible:
                    stop_if_signalled()
                with self._timed("score"):
                    sampled = LOSSES[config.loss.name].sampled
                    scores = teacher and score_batch(teacher, batch.on_devices, vocabulary, temperature, sampled)
                    jax.block_until_ready(scores)
                with self._timed("update"):
                    self.gradients, statistics = accumulate_gradients(
                        self.gradients,
                        self.student,
                        batch.on_devices,
                        scores,
                        experiment.objective,
                        vocabulary,
                        temperature,
                        rewarded=bool(experiment.grader),
                        remat=config.remat,
                    )
                    for index, values in batch.unpack(statistics).items():
                        outcomes[own[index]].statistics.update(values)
        return outcomes

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[f"{phase}_seconds"] += time.perf_counter() - start
