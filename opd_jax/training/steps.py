"""The method's three steps, one call each, for trying out advantages of your own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from opd_jax.checkpoints import store
from opd_jax.config import Config, flatten, load_config
from opd_jax.data.batch import Episode
from opd_jax.errors import UserError
from opd_jax.files import location
from opd_jax.models.feed import MicroBatch, micro_batches
from opd_jax.objectives.losses import Objective
from opd_jax.teachers.local import score_batch
from opd_jax.training.collect import read_groups, roll_out
from opd_jax.training.experiment import Experiment
from opd_jax.training.optimizer import apply_gradients, initial_state, learning_rate
from opd_jax.training.update import accumulate_gradients, zero_gradients

PerToken = Sequence[Float[np.ndarray, " tokens"]]  # an array for each rollout
_UNUSED = ("loss.", "reward.", "teacher.coefficient", "optimizer.updates_per_batch", "eval.tasks", "logging.wandb")


class Steps:
    """Takes the models, data, sampling and optimizer from a `distill` config. It runs on one host."""

    def __init__(self, config: Config | ConfigDict | str | Path):
        config, defaults = load_config(config), flatten(Config().model_dump())
        for key, value in flatten(config.model_dump()).items():
            if key.startswith(_UNUSED) and value != defaults[key]:
                raise UserError(f"Steps does not use {key}. Leave it out, or call `train`.")
        if len({source.teacher for source in config.sources.values()}) > 1 or jax.process_count() > 1:
            raise UserError("Steps takes one teacher and one host. `train` takes several.")
        self.config, self.experiment = config, Experiment(config)
        loader, teacher = self.experiment.loader, self.experiment.teachers[0]
        assert teacher
        self.student = loader.student(self.experiment.student, self.experiment.lora, config.seed)
        self.teacher = loader.frozen(teacher)
        self._state, self._gradients = initial_state(self.student), zero_gradients(self.student)
        self._batches, self._latest = 0, {"step": 0.0}

    def sample(self) -> list[Episode]:
        """The student's rollouts for the next batch of prompts, with each prompt's samples in a run."""
        self._batches += 1
        groups = roll_out(self.experiment, self.student, self._batches, read_groups(self.experiment, self._batches))
        return [rollout for group in groups for rollout in group.episodes]

    def score(self, rollouts: Sequence[Episode]) -> PerToken:
        """The teacher's log-probability of each token, to set against a rollout's `sampler_logprobs`."""
        vocabulary, temperature = self.experiment.chat.vocabulary, self.config.sampling.temperature
        found: dict[int, dict[str, np.ndarray]] = {}
        for batch in self._batches_of(rollouts):
            found |= batch.unpack(
                {"logprobs": score_batch(self.teacher, batch.on_devices, vocabulary, temperature).logprobs}
            )
        return [found[index]["logprobs"] for index in range(len(rollouts))]

    def update(self, rollouts: Sequence[Episode], advantages: PerToken) -> dict[str, float]:
        """One optimizer step on the mean over tokens of -advantage * p_student / p_sampler."""
        config, step, loss = self.config, int(self._latest["step"]) + 1, 0.0
        if [np.shape(each) for each in advantages] != [rollout.completion.shape for rollout in rollouts]:
            raise UserError("Give an array of advantages for each rollout, with a number for each of its tokens.")
        if step > config.steps:
            raise UserError(f"The learning rate's schedule has ended. Raise steps, which is {config.steps}.")
        weighed = [replace(rollout, advantage=each) for rollout, each in zip(rollouts, advantages, strict=True)]
        fixed = Objective("policy_gradient"), self.experiment.chat.vocabulary, config.sampling.temperature
        for batch, *_ in self._batches_of(weighed):
            self._gradients, tokens = accumulate_gradients(
                self._gradients, self.student, batch, None, *fixed, remat=config.remat
            )
            loss += float(tokens["loss"].sum())
        rate = learning_rate(config.optimizer, step, config.steps)
        applied = apply_gradients(self.student, self._state, self._gradients, loss, rate, config.optimizer)
        self.student, self._state, self._gradients = self.student.with_weights(applied.weights), *applied[1:3]
        if not applied.finite:
            raise UserError("The loss or gradient is not finite, so it was not applied. Check the advantages.")
        self._latest = {"step": step, "learning_rate": rate, "loss": loss, "grad_norm": applied.grad_norm}
        return dict(self._latest)

    def text(self, rollout: Episode) -> tuple[str, str]:
        """The prompt as the student saw it, and the reply."""
        return self.experiment.chat.decode(rollout.prompt), self.experiment.chat.reply(rollout)

    def save(self, folder: str | Path) -> Path:
        """Writes the student into a new folder, which is then a MODEL."""
        path = location(folder)
        if not self._latest["step"] or (path.exists() and (path.is_file() or any(path.iterdir()))):
            raise UserError(f"Saving needs at least one update, and {path} to be a new or empty folder.")
        metadata = self.experiment.checkpoint_model(self._latest).metadata()
        with store.Saver(path, self.config.checkpoint) as saver:
            saver.save(int(self._latest["step"]), self.student.trainable, self._state, metadata)
        return path

    def _batches_of(self, rollouts: Sequence[Episode]) -> Iterator[MicroBatch]:
        sizes = self.experiment.longest, self.experiment.micro_tokens
        return micro_batches(rollouts, [self.student, self.teacher], *sizes)
