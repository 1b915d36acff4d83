"""Opens the data of a run."""

from typing import Any

from opd_jax.config import Config, MixedSource
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation, source_rows, to_conversation
from opd_jax.data.documents import read_documents
from opd_jax.data.rows import Row
from opd_jax.data.sources import Conversations, Documents
from opd_jax.errors import UserError
from opd_jax.evaluation.graders import Grader


def open_sources(config: Config, grader: Grader | None, chat: Chat, context: int) -> list[Conversations | Documents]:
    """In the order of `config.sources`, with every row checked."""
    sources: list[Conversations | Documents] = []
    for source in config.sources.values():
        items = _read(config, source, grader)
        if isinstance(items[0], str):
            sources.append(Documents(items, source, chat, context))
        else:
            sources.append(Conversations(items, source, config.teacher, chat, context))
    return sources


def _read(config: Config, source: MixedSource, grader: Grader | None) -> list[Any]:
    """Conversations, or the texts of documents."""
    share = config.batch.rollout_share
    if share < 1 and (texts := read_documents(source)):
        if share or config.teacher.system_prompt or config.teacher.context_column:
            raise UserError(f"{source.path} holds documents, which have no prompts to sample from or to add to.")
        return texts
    kept = ("finished", "sampling_flops", "sampler_id", config.teacher.context_column.lower())
    items = []
    for row in source_rows(source):
        item = to_conversation(row, source, completed=share < 1)
        values = {key: value for key, value in row.values.items() if key.lower() in kept}  # others can be large
        if grader:
            values["reference"] = grader.reference(row, source.answer_column)
        items.append(Conversation(item.messages if share < 1 else item.prompt, Row(values, row.where)))
    return items
