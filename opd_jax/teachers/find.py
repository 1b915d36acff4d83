"""Finds teachers and tells their kinds, before any weights are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from opd_jax import config
from opd_jax.checkpoints.compatibility import common_chat
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.stored import ServedModel, StoredModel
from opd_jax.data.chat import Chat
from opd_jax.fingerprints import checksum
from opd_jax.teachers.interface import Teacher
from opd_jax.teachers.local import LocalTeacher
from opd_jax.teachers.served import ServedTeacher
from opd_jax.teachers.servers import VLLM_TOP_K, Server, connect


@dataclass(frozen=True, eq=False)
class FoundTeacher:
    name: str
    fingerprint: str  # of its weights. Of a server, only the name that it serves them under is known
    identity: str
    context: int
    stored: StoredModel | None = None  # if it runs on the student's devices
    server: Server | None = None
    concurrency: int = 1

    def load(self, loader: Loader, top_k: int = VLLM_TOP_K) -> Teacher:
        """By default for `compare`. A server is asked for its `top_k`."""
        if self.server:
            return ServedTeacher(self.server, loader.mesh, top_k, self.concurrency)
        assert self.stored
        return LocalTeacher(loader.frozen(self.stored))

    def check_room(self, tokens: int, top_k: int = VLLM_TOP_K) -> None:
        if self.server:
            self.server.check_room(tokens, top_k)


def find_teachers(
    student: StoredModel,
    models: Sequence[StoredModel | ServedModel],
    chat_format: config.ChatFormat,
    settings: config.Teacher,
) -> tuple[Chat, list[FoundTeacher]]:
    """The student's chat format, which depends on its teachers, and each of those."""
    chat = common_chat(student, models, chat_format)

    def find(model: StoredModel | ServedModel) -> FoundTeacher:
        if isinstance(model, StoredModel):
            return FoundTeacher(model.name, model.fingerprint, model.identity, model.architecture.context, model)
        server = connect(model.url, model.name, chat, settings)
        served = checksum(["served", server.model])
        return FoundTeacher(
            f"{server.model} at {model.url}", served, served, server.context, None, server, settings.concurrency
        )

    return chat, [find(model) for model in models]
