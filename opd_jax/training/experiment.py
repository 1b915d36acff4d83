"""Everything about a run that can be checked before any weights are loaded."""

import hashlib
from dataclasses import replace
from typing import Any

from opd_jax.checkpoints.compatibility import common_chat, common_context
from opd_jax.checkpoints.resolve import StoredModel, resolve, resolve_untrained
from opd_jax.checkpoints.run import experiment_settings
from opd_jax.config import Config
from opd_jax.errors import UserError
from opd_jax.evaluation.evaluate import Evaluation
from opd_jax.evaluation.graders import find_grader
from opd_jax.evaluation.tasks import Task
from opd_jax.fingerprints import checksum
from opd_jax.models.architecture import Lora
from opd_jax.objectives.losses import Objective
from opd_jax.parallel.parts import my_part
from opd_jax.training.checks import check_config
from opd_jax.training.reading import open_sources
from opd_jax.training.sizing import size_run


class Experiment:
    def __init__(self, config: Config):
        check_config(config)
        self.config = config
        self.objective = Objective(
            teacher_coefficient=config.teacher.coefficient, **config.loss.model_dump(exclude={"normalise"})
        )
        self.grader = find_grader(config.reward.name) if config.reward.name else None
        self.names, self.settings = list(config.sources), list(config.sources.values())
        tasks = self._read_tasks()

        model = config.student.model
        self.student = resolve_untrained(model, config.seed) if config.student.random_init else resolve(model)
        self.lora = self._lora()
        by_name = {source.teacher: resolve(source.teacher) for source in self.settings if source.teacher}
        self.teachers = [by_name.get(source.teacher) for source in self.settings]
        models = [self.student, *by_name.values()]
        self.chat = common_chat(self.student, models[1:], config.chat)
        self.sources = open_sources(config, self.grader, self.chat, common_context(models))
        self.loader, self.sampler, self.longest, self.micro_tokens = size_run(config, models, self.sources, self.chat)
        self.part = my_part(self.loader.mesh)
        # A share is of trained tokens where their number is known in advance, and of prompts otherwise.
        by_tokens = len(self.sources) > 1 and not config.batch.rollout_share
        self.source_weights = [
            settings.share / (source.mean_trained_tokens() if by_tokens else 1)
            for source, settings in zip(self.sources, self.settings, strict=True)
        ]
        self.evaluations = [
            Evaluation(task, self.chat, self.student, self.teachers[0], config.dtype, config.teacher) for task in tasks
        ]

    def _read_tasks(self) -> list[Task]:
        settings = self.config.eval
        settings = settings.model_copy(
            update={"system_prompt": settings.system_prompt or self.config.data.system_prompt}
        )
        names = settings.task_names
        keys = [name.rpartition(":")[2] for name in names]
        if stray := sorted(settings.data.keys() - set(keys)):
            raise UserError(f"eval.data.{stray[0]} is not for any of eval.tasks ({settings.tasks}).")
        return [Task(name, settings.data.get(key, ""), settings) for name, key in zip(names, keys, strict=True)]

    def _lora(self) -> Lora | None:
        """A student that is an adapter of the asked size goes on training that adapter."""
        size, stored = self.config.lora, self.student.lora
        if stored and (stored.rank, stored.alpha) == (size.rank, size.alpha):
            return stored
        return Lora(size.rank, size.alpha, self.student.architecture.matrices) if size.rank else None

    @property
    def inputs(self) -> dict[str, str]:
        """Fingerprints of the models and data, by which a resumed run knows them."""
        inputs = {"student.model": self.student.fingerprint, "the chat template": checksum([self.chat.template])}
        for index, (name, source, teacher) in enumerate(zip(self.names, self.sources, self.teachers, strict=True)):
            inputs[f"source {index + 1} ({name})"] = source.checksum
            inputs |= {f"the teacher of {name}": teacher.fingerprint} if teacher else {}
        return inputs

    def checkpoint_model(self, metrics: dict[str, Any]) -> StoredModel:
        """The student after the step with these metrics, as a checkpoint describes it."""
        # The loss and gradient tell apart runs whose settings are equal but whose weights are not.
        history = [metrics[name] for name in ("step", "learning_rate", "loss", "grad_norm")]
        identity = repr((experiment_settings(self.config.model_dump()), self.inputs, history))
        base = self.student.base if self.lora == self.student.lora else self.student
        return replace(
            self.student,
            fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16],
            tokenization=self.chat.tokenization,
            lora=self.lora,
            base=base if self.lora else None,
        )
