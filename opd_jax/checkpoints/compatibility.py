"""What the models of a run must agree on: tokens, chat format and context length."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opd_jax.checkpoints.resolve import resolve
from opd_jax.checkpoints.stored import ServedModel, StoredModel
from opd_jax.config import ChatFormat
from opd_jax.data.chat import Chat
from opd_jax.data.shared_tokens import check_same_ids, reads_same_ids, with_chat_tokens
from opd_jax.data.template import without_fixed_date
from opd_jax.data.text_files import read_text
from opd_jax.data.tokenization import Tokenization
from opd_jax.errors import UserError
from opd_jax.files import location


def common_chat(
    student: StoredModel,
    teachers: Sequence[StoredModel | ServedModel],
    settings: ChatFormat,
    references: Sequence[StoredModel] = (),
) -> Chat:
    """The student's tokenizer, the teacher's template unless another is named, and the stop tokens of every model."""
    models: list[StoredModel | ServedModel] = [*teachers, student]
    for reference in references:
        if not reads_same_ids(student.tokenization, reference.tokenization):
            raise UserError(f"A reference needs the student's tokenizer, and {reference.name} has another.")
    rows = min(model.architecture.vocab_rows for model in (*models, *references) if isinstance(model, StoredModel))
    from_file = settings.template.endswith((".jinja", ".j2"))
    if settings.template and not from_file:
        models.insert(0, resolve(settings.template))
        if not models[0].tokenization.template:
            raise UserError(f"{settings.template} has no chat template to take.")
    for first, second in itertools.combinations([*models, *references], 2):
        check_same_ids(first.tokenization, second.tokenization, first.name, second.name)

    lead = next((model for model in models if model.tokenization.template), models[0]).tokenization
    extended = student.tokenization if lead is student.tokenization else with_chat_tokens(student.tokenization, lead)
    stop_ids = tuple(token for model in (*models, *references) for token in model.tokenization.stop_ids)
    template = read_text(location(settings.template)) if from_file else lead.template
    if not settings.template and _extends(student.tokenization.template, template):
        template = student.tokenization.template  # the same, with the arguments that it was trained with

    def chat_with(template: str) -> Chat:
        tokenization = replace(extended, template=template, stop_ids=stop_ids)
        return Chat(tokenization.with_template_defaults(settings.template_args), rows)

    question = [{"role": "user", "content": "?"}]
    for teacher in teachers if not settings.template else ():
        own = teacher.tokenization.template
        if (
            own
            and not _extends(template, own)
            and chat_with(own).render(question) != chat_with(template).render(question)
        ):
            raise UserError(f"{teacher.name} has another chat template than the first teacher. Choose chat.template.")
    return chat_with(template)


def own_chat(model: StoredModel, other: Tokenization, arguments: Mapping[str, Any]) -> Chat:
    """Of a teacher with another tokenizer than `other`. It takes those template arguments that it knows."""
    tokenization = with_stops_of(model.tokenization, other)
    known = {name: value for name, value in arguments.items() if name in tokenization.template}
    return Chat(tokenization.with_template_defaults(known), model.architecture.vocab_rows)


def with_stops_of(ours: Tokenization, other: Tokenization) -> Tokenization:
    """Across tokenizers too, a stop token of one model is a stop token of every model that has it."""
    added = ours.tokenizer.get_added_vocab()
    names = [name for name, token in other.tokenizer.get_added_vocab().items() if token in other.stop_ids]
    return replace(ours, stop_ids=(*ours.stop_ids, *(added[name] for name in names if name in added)))


def _extends(template: str, original: str) -> bool:
    """Whether they differ only in what a run writes into a template: its arguments and the date."""
    return without_fixed_date(template).endswith(without_fixed_date(original))


def common_context(models: Sequence[StoredModel]) -> int:
    return min(model.architecture.context for model in models)


def check_context(prompt_tokens: int, new_tokens: int, context: int) -> None:
    if prompt_tokens + new_tokens > context:
        raise UserError(
            f"A prompt of {prompt_tokens} tokens and {new_tokens} more do not fit the model's context of {context}. "
            "Lower max_new_tokens, or extend the context with YaRN rope scaling: --yarn-factor, or for training "
            "rope_scaling in the model's config.json."
        )
