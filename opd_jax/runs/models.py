"""The models of a run: finding them, what they share, and loading them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp

from opd_jax.checkpoints import retention
from opd_jax.checkpoints.compatibility import common_context
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve, resolve_served, resolve_untrained
from opd_jax.checkpoints.stored import ServedModel, StoredModel
from opd_jax.config import Config
from opd_jax.console import say
from opd_jax.data.chat import Chat
from opd_jax.errors import UserError
from opd_jax.models.architecture import Lora
from opd_jax.models.model import Model
from opd_jax.planning.abstract import Architectures, Named
from opd_jax.teachers.find import FoundTeacher, find_teachers
from opd_jax.teachers.interface import Feature


@dataclass(frozen=True)
class RunModels:
    student: StoredModel
    teachers: list[FoundTeacher | None]  # one for each source
    references: dict[str, StoredModel]
    lora: Lora | None
    chat: Chat

    @classmethod
    def find(cls, config: Config) -> Self:
        name = config.student.model
        student = resolve_untrained(name, config.seed) if config.student.random_init else resolve(name)
        named = [(source.teacher, source.teacher_url) for source in config.sources.values()]
        found: dict[tuple[str, str], StoredModel | ServedModel] = {}
        for teacher_name, url in dict.fromkeys(named):
            if url:
                found[teacher_name, url] = resolve_served(teacher_name, url)
            elif teacher_name:
                found[teacher_name, url] = (
                    student if config.teacher.ema and teacher_name == name else resolve(teacher_name)
                )

        # A student that is an adapter of the asked size goes on training that adapter.
        size, lora = config.lora, student.lora
        if not lora or (lora.rank, lora.alpha) != (size.rank, size.alpha):
            lora = Lora(size.rank, size.alpha, student.architecture.matrices) if size.rank else None
        references = {key: student if model == name else resolve(model) for key, model in config.references.items()}
        chat, teachers = find_teachers(
            student, list(found.values()), config.chat, config.teacher, list(references.values())
        )
        if config.teacher.ema:
            _check_ema_teacher(teachers[0], student, lora)
        by_name = dict(zip(found, teachers, strict=True))
        return cls(student, [by_name.get(each) for each in named], references, lora, chat)

    @property
    def local_teachers(self) -> list[StoredModel]:
        """Once each, those on the student's devices."""
        return list({teacher.name: teacher.stored for teacher in self.teachers if teacher and teacher.stored}.values())

    @property
    def all(self) -> list[StoredModel]:
        """That are on the devices."""
        return [self.student, *self.local_teachers, *self.references.values()]

    @property
    def architectures(self) -> Architectures:
        def named(model: StoredModel) -> Named:
            return Named((model.base or model).name, model.architecture)

        base = self.student.base if self.student.base and self.lora == self.student.lora else self.student
        references = {key: named(model) for key, model in self.references.items()}
        return Architectures(
            Named(base.name, self.student.architecture), list(map(named, self.local_teachers)), references
        )

    @property
    def context(self) -> int:
        return common_context(self.all)

    def check_room(self, tokens: int, top_k: int) -> None:
        for teacher in filter(None, dict.fromkeys(self.teachers)):
            teacher.check_room(tokens, top_k)

    def protect(self, dependant: Path) -> None:
        """Tells the runs that these models come from to keep those checkpoints."""
        for model in (each for stored in self.all for each in stored.lineage):
            try:
                if model.checkpoint:
                    retention.mark(*model.checkpoint, "needed", f"{dependant.resolve()} depends on it.")
            except OSError as error:
                say(f"Cannot note in its run that {model.name} is needed, so ask its owner to keep it. {error}")

    def load_ema_teacher(self, loader: Loader, student: Model) -> Model:
        """The teacher's first weights, in float32 arrays of its own."""
        teacher = self.local_teachers[0]
        if teacher.identity == self.student.identity:
            return student.with_weights(jax.tree.map(jnp.copy, student.trainable))
        return loader.merged(teacher, "float32")

    def trained(self, fingerprint: str, usage: dict) -> StoredModel:
        """The student, as a checkpoint describes it."""
        base = self.student.base if self.lora == self.student.lora else self.student
        return replace(
            self.student,
            fingerprint=fingerprint,
            tokenization=self.chat.tokenization,
            lora=self.lora,
            base=base if self.lora else None,
            usage=usage,
        )


def _check_ema_teacher(found: FoundTeacher, student: StoredModel, lora: Lora | None) -> None:
    found.check_supports([Feature.EMA])
    teacher = found.stored
    assert teacher
    if teacher.identity != student.identity and (lora or teacher.architecture != student.architecture):
        raise UserError(
            "A teacher that follows the student must have its architecture, and with LoRA its weights too. "
            "Leave out teacher.model."
        )
