"""Everything about a run that can be checked before any weights are loaded."""

import hashlib
import math
from dataclasses import replace
from typing import Any

from opd_jax.checkpoints.compatibility import check_context, common_chat, common_context
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import StoredModel, resolve, resolve_untrained
from opd_jax.checkpoints.run import experiment_settings
from opd_jax.config import Config, MixedSource
from opd_jax.data.conversations import Conversation, source_rows, to_conversation
from opd_jax.data.documents import read_documents
from opd_jax.data.rows import Row
from opd_jax.data.sources import Conversations, Documents
from opd_jax.errors import UserError
from opd_jax.evaluation.evaluate import Evaluation
from opd_jax.evaluation.graders import find_grader
from opd_jax.evaluation.tasks import Task
from opd_jax.fingerprints import checksum
from opd_jax.models.architecture import Lora
from opd_jax.objectives.losses import Objective
from opd_jax.parallel.devices import tiles
from opd_jax.parallel.mesh import row_shards
from opd_jax.parallel.parts import my_part
from opd_jax.rollouts.sampler import Sampler
from opd_jax.training.checks import check_config


class Experiment:
    def __init__(self, config: Config):
        check_config(config)
        self.config = config
        self.objective = Objective(
            teacher_coefficient=config.teacher.coefficient, **config.loss.model_dump(exclude={"normalise"})
        )
        self.grader = find_grader(config.reward.name) if config.reward.name else None
        self.names, self.settings = list(config.sources), list(config.sources.values())
        contents = [self._read(source) for source in self.settings]
        tasks = self._read_tasks()

        model = config.student.model
        self.student = resolve_untrained(model, config.seed) if config.student.random_init else resolve(model)
        self.lora = self._lora()
        by_name = {source.teacher: resolve(source.teacher) for source in self.settings if source.teacher}
        self.teachers = [by_name.get(source.teacher) for source in self.settings]
        self.loader = Loader.suited_to([self.student, *by_name.values()], config.mesh, config.dtype, config.attention)
        self.part = my_part(self.loader.mesh)
        self.chat = common_chat(self.student, list(by_name.values()), config.chat)
        context = common_context([self.student, *by_name.values()])
        self.sources: list[Conversations | Documents] = [
            Documents(items, source, self.chat, context)
            if isinstance(items[0], str)
            else Conversations(items, source, config.teacher, self.chat, context)
            for items, source in zip(contents, self.settings, strict=True)
        ]
        self._size_batches(context)
        self.evaluations = [
            Evaluation(task, self.chat, self.student, self.teachers[0], config.dtype, config.teacher) for task in tasks
        ]

    def _read(self, source: MixedSource) -> list[Any]:
        """Conversations, or the texts of documents."""
        config, share = self.config, self.config.batch.rollout_share
        if share < 1 and (texts := read_documents(source)):
            if share or config.teacher.system_prompt or config.teacher.context_column:
                raise UserError(f"{source.path} holds documents, which have no prompts to sample from or to add to.")
            return texts
        kept = ("finished", "sampling_flops", "sampler_id", config.teacher.context_column.lower())
        items = []
        for row in source_rows(source):
            item = to_conversation(row, source, completed=share < 1)
            values = {key: value for key, value in row.values.items() if key.lower() in kept}  # others can be large
            if self.grader:
                values["reference"] = self.grader.reference(row, source.answer_column)
            items.append(Conversation(item.messages if share < 1 else item.prompt, Row(values, row.where)))
        return items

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

    def _size_batches(self, context: int) -> None:
        """Fixes the shapes of the three steps, so that each compiles once."""
        config, share = self.config, self.config.batch.rollout_share
        longest = max(source.longest_episode() for source in self.sources) if share < 1 else 1
        width, group = 0, float(longest)  # `group` is the tokens that one row of data brings
        for source in self.sources:
            if share and isinstance(source, Conversations):
                ours, either = source.longest_prompts()
                check_context(either, config.sampling.max_new_tokens, context)
                width, longest = max(width, ours), max(longest, either - 1 + config.sampling.max_new_tokens)
                group = max(
                    group,
                    source.mean_prompt_tokens() + config.batch.samples_per_prompt * config.sampling.max_new_tokens,
                )
        # By default, a small batch is split evenly, so that no micro-batch is mostly padding.
        tokens = group * config.batch.prompts / config.optimizer.updates_per_batch / row_shards(self.loader.mesh)
        even = math.ceil(tokens / math.ceil(tokens / tiles().micro_batch))
        self.longest, self.micro_tokens = longest, config.batch.micro_tokens or even
        rollouts = -(-config.batch.prompts // self.part.parts) * config.batch.samples_per_prompt
        self.sampler = Sampler(self.chat.vocabulary, config.sampling, config.seed, rollouts, width)
        # A share is of trained tokens where their number is known in advance, and of prompts otherwise.
        by_tokens = len(self.sources) > 1 and not share
        self.source_weights = [
            settings.share / (source.mean_trained_tokens() if by_tokens else 1)
            for source, settings in zip(self.sources, self.settings, strict=True)
        ]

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
