"""The step's three parts, one call each, for trying out advantages of your own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from opd_jax.checkpoints import store
from opd_jax.config import Config, flatten, load_config
from opd_jax.data.batch import Episode
from opd_jax.errors import UserError
from opd_jax.files import location
from opd_jax.models.feed import micro_batches
from opd_jax.objectives.objective import Objective
from opd_jax.parallel import hosts
from opd_jax.runs.saved_state import to_checkpoint
from opd_jax.runs.setup import assemble, checkpoint_metadata, set_up
from opd_jax.teachers.compare import target_logprobs
from opd_jax.teachers.interface import Feature, Teacher
from opd_jax.teachers.served import ServedScores
from opd_jax.training.examples import Example, deal

PerToken = Sequence[Float[np.ndarray, " tokens"]]  # an array for each rollout
_UNUSED = (
    "loss.",
    "reward.",
    "references.",
    "batch.hook",
    "sampling.random_cut",
    "sampling.carry_over",
    "teacher.coefficient",
    "optimizer.updates_per_batch",
    "eval.tasks",
    "eval.named",
    "logging.wandb",
)


class Steps:
    """Takes the models, data, sampling and optimizer from a `distill` config. All hosts make the same calls."""

    def __init__(self, config: Config | ConfigDict | str | Path):
        config, sampled = load_config(config), {"loss.name": "sampled_reverse_kl"}
        defaults = flatten(Config().model_dump())
        for key, value in flatten(config.model_dump()).items():
            if key.startswith(_UNUSED) and value not in (defaults.get(key), sampled.get(key)):
                raise UserError(f"Steps does not use {key}. Leave it out, or call `train`.")
        if len({(source.teacher, source.teacher_url) for source in config.sources.values()}) > 1:
            raise UserError("Steps takes one teacher. `train` takes several.")
        self.config = load_config(config, sampled)
        self._setup = set_up(self.config)
        for teacher in filter(None, self._setup.models.teachers):
            teacher.check_supports([Feature.STEPS])
        self._step, self._state = assemble(self._setup)
        self._batches, self._latest = 0, {"step": 0.0}

    def sample(self) -> list[Episode]:
        """The student's rollouts for the next batch of prompts, with each prompt's samples in a run."""
        self._batches += 1
        return [example.episode for example in self._step.sample(self._state, self._batches).examples]

    def score(self, rollouts: Sequence[Episode]) -> PerToken:
        """The teacher's log-probability of each token, to set against a rollout's `sampler_logprobs`.

        As there, an environment's tokens have 0, and no advantage of theirs is used.
        """
        settings = self._setup.models.chat.vocabulary, self.config.sampling.temperature
        teacher, packer = self._step.teachers_at(self._state)[0], self._step.packer
        examples = [example for example in self._examples(rollouts) if example.mine]
        episodes, found = [example.episode for example in examples], []
        batches = micro_batches(episodes, [self._state.student, *teacher.models], packer.longest, packer.micro_tokens)
        for batch, prepared in zip(batches, teacher.prepare(episodes, batches), strict=True):
            scores = teacher.score(prepared)
            if isinstance(scores, ServedScores):
                scored = scores.per_position.logprobs
            else:
                scored = target_logprobs(self._state.student, batch.on_devices, scores, *settings, merge_stops=True)
            for index, values in batch.unpack({"logprobs": scored}).items():
                found.append((examples[index].place, values["logprobs"].tolist()))
        by_place = dict(pair for pairs in self._step.packer.part.gather(found) for pair in pairs)
        logprobs = [np.zeros(len(rollout.completion), np.float32) for rollout in rollouts]
        for place, rollout in enumerate(rollouts):
            logprobs[place][slice(None) if rollout.mask is None else rollout.mask] = by_place[place]
        return logprobs

    def update(self, rollouts: Sequence[Episode], advantages: PerToken) -> dict[str, float]:
        """One optimizer step on the mean over tokens of -advantage * p_student / p_sampler."""
        number = int(self._latest["step"]) + 1
        if [np.shape(each) for each in advantages] != [rollout.completion.shape for rollout in rollouts]:
            raise UserError("Give an array of advantages for each rollout, with a number for each of its tokens.")
        if number > self.config.steps:
            raise UserError(f"The learning rate's schedule has ended. Raise steps, which is {self.config.steps}.")
        weighed = [replace(rollout, advantage=each) for rollout, each in zip(rollouts, advantages, strict=True)]
        step = replace(self._step, teachers=[Teacher()], objective=Objective.of("policy_gradient", rewarded=True))
        gradient = step.gradient(self._state._replace(ema_teacher=None), self._examples(weighed), number)
        self._state, update = step.update(self._state, gradient, number)
        if not update.finite:
            raise UserError("The loss or gradient is not finite, so it was not applied. Check the advantages.")
        self._latest = {"step": number, "learning_rate": update.learning_rate}
        self._latest |= {"loss": update.loss, "grad_norm": update.grad_norm}
        return dict(self._latest)

    def text(self, rollout: Episode) -> tuple[str, str]:
        """The prompt as the student saw it, and the reply."""
        chat = self._setup.models.chat
        return chat.decode(rollout.prompt), chat.reply(rollout)

    def save(self, folder: str | Path) -> Path:
        """Writes the student into a new folder, which is then a MODEL."""
        path = location(folder)
        taken = hosts.on_leader(lambda: path.exists() and (path.is_file() or any(path.iterdir())))
        if not self._latest["step"] or taken:
            raise UserError(f"Saving needs at least one update, and {path} to be a new or empty folder.")
        hosts.on_leader(lambda: self._setup.models.protect(path))
        with store.Saver(path) as saver:
            saver.save(
                int(self._latest["step"]), to_checkpoint(self._state)[0], checkpoint_metadata(self._setup, self._latest)
            )
        return path

    def _examples(self, rollouts: Sequence[Episode]) -> list[Example]:
        mine = deal(len(rollouts), self._step.packer.part)
        return [Example(rollout, place=place, mine=mine[place]) for place, rollout in enumerate(rollouts)]
