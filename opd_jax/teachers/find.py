"""Finds teachers and tells their kinds, before any weights are loaded."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from opd_jax import config
from opd_jax.checkpoints.compatibility import common_chat, own_chat, with_stops_of
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.stored import ServedModel, StoredModel
from opd_jax.data.chat import Chat
from opd_jax.data.shared_tokens import reads_same_ids
from opd_jax.errors import UserError
from opd_jax.fingerprints import checksum
from opd_jax.objectives.objective import Objective
from opd_jax.teachers.aligned import AlignedTeacher
from opd_jax.teachers.alignment import Aligner
from opd_jax.teachers.interface import Feature, Teacher
from opd_jax.teachers.local import LocalTeacher
from opd_jax.teachers.probes import Probe
from opd_jax.teachers.served import ServedTeacher
from opd_jax.teachers.servers import VLLM_TOP_K, Server, connect


@dataclass(frozen=True, eq=False)
class FoundTeacher:
    name: str
    fingerprint: str  # of its weights. Of a server, only the name that it serves them under is known
    identity: str
    context: int
    chat: Chat  # that its prompts are written with
    stored: StoredModel | None = None  # if it runs on the student's devices
    aligner: Aligner | None = None  # if it has another tokenizer
    probe: Probe | None = None  # if it is served
    concurrency: int = 1

    @property
    def server(self) -> Server | None:
        return self.probe.server if self.probe else None

    def load(self, loader: Loader, objective: Objective | None = None) -> Teacher:
        """Without an `objective`, it is for `compare`."""
        if self.probe:
            top_k = objective.top_k if objective else VLLM_TOP_K
            return ServedTeacher(self.probe, loader.mesh, top_k, self.concurrency)
        assert self.stored
        if self.aligner:
            return AlignedTeacher(loader.frozen(self.stored), self.aligner, bool(objective and objective.needs.targets))
        return LocalTeacher(loader.frozen(self.stored))

    def check_room(self, tokens: int, top_k: int = VLLM_TOP_K) -> None:
        if self.probe:
            self.probe.server.check_room(tokens, top_k)
            self.probe.check_lengths(tokens)

    def check_supports(self, features: Iterable[Feature]) -> None:
        kind = ServedTeacher if self.probe else AlignedTeacher if self.aligner else LocalTeacher
        kind.check_supports(features, self.name)


def find_teachers(
    student: StoredModel,
    models: Sequence[StoredModel | ServedModel],
    chat_format: config.ChatFormat,
    settings: config.Teacher,
    references: Sequence[StoredModel] = (),
) -> tuple[Chat, list[FoundTeacher]]:
    """The student's chat format, which depends on its teachers, and each of those."""
    alike = [reads_same_ids(student.tokenization, model.tokenization) for model in models]
    others = [model for model, same in zip(models, alike, strict=True) if not same]
    chat = _students_chat(student, list(itertools.compress(models, alike)), others, chat_format, references)

    def find(model: StoredModel | ServedModel, same: bool) -> FoundTeacher:
        if isinstance(model, ServedModel):
            if not same:
                raise UserError(
                    f"A served teacher needs the student's tokenizer, and {model.name} has another: aligning them "
                    "takes the teacher's whole distribution. Leave out the URL, to load it beside the student."
                )
            server = connect(model.url, model.name, chat.vocabulary, settings)
            name, served = f"{server.model} at {model.url}", checksum(["served", server.model])
            probe = Probe(server, chat)
            return FoundTeacher(name, served, served, server.context, chat, None, None, probe, settings.concurrency)
        context = model.architecture.context
        if same:
            return FoundTeacher(model.name, model.fingerprint, model.identity, context, chat, model)
        own = own_chat(model, chat.tokenization, chat_format.template_args)
        identity = checksum([model.identity, own.fingerprint, own.stop_ids, sorted(own.tokenizer.get_vocab().items())])
        return FoundTeacher(model.name, model.fingerprint, identity, context, own, model, Aligner(chat, own, context))

    return chat, list(map(find, models, alike))


def _students_chat(
    student: StoredModel,
    alike: Sequence[StoredModel | ServedModel],
    others: Sequence[StoredModel | ServedModel],
    chat_format: config.ChatFormat,
    references: Sequence[StoredModel],
) -> Chat:
    """`others` have other tokenizers. A template argument may be for them alone."""
    if not others:
        return common_chat(student, alike, chat_format, references)
    for other in others:
        student = replace(student, tokenization=with_stops_of(student.tokenization, other.tokenization))
    template = common_chat(student, alike, chat_format.model_copy(update={"template_args": {}})).template
    arguments = {
        name: value
        for name, value in chat_format.template_args.items()
        if name in template or not any(name in other.tokenization.template for other in others)
    }
    return common_chat(student, alike, chat_format.model_copy(update={"template_args": arguments}), references)
