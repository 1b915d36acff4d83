"""Opens the data of a run."""

import itertools
from collections.abc import Sequence

from opd_jax.config import Config, Source
from opd_jax.data.chat import Chat
from opd_jax.data.documents import holds_documents
from opd_jax.data.hidden import hidden_columns
from opd_jax.data.scan import Reader
from opd_jax.data.sources import Conversations, Documents
from opd_jax.errors import UserError
from opd_jax.evaluation.graders import Grader
from opd_jax.teachers.find import FoundTeacher
from opd_jax.teachers.interface import Feature


def open_sources(
    config: Config, grader: Grader | None, chat: Chat, context: int, teachers: Sequence[FoundTeacher | None] = ()
) -> list[Conversations | Documents]:
    """In the order of `config.sources`, with every row checked."""
    pairs = itertools.zip_longest(config.sources.values(), teachers)
    return [_open(source, config, grader, chat, context, found) for source, found in pairs]


def _open(
    source: Source, config: Config, grader: Grader | None, chat: Chat, context: int, found: FoundTeacher | None
) -> Conversations | Documents:
    share, teacher = config.batch.rollout_share, config.teacher
    if share < 1 and holds_documents(source):
        if share or teacher.system_prompt or teacher.context_column:
            raise UserError(f"{source.path} holds documents, which have no prompts to sample from or to add to.")
        if found:
            found.check_supports([Feature.DOCUMENTS])
        return Documents(source, chat, context)
    reader = Reader(
        source,
        teacher,
        chat,
        context,
        imitates=share < 1,
        reference=grader.reference if grader else None,
        grader_name=grader.name if grader else "",
        whole_rows=bool((config.environment.name or config.batch.hook) and share),
        hidden=hidden_columns(teacher.context_column, config.environment.name if share else ""),
        teacher_chat=found.chat if found and found.aligner else None,
    )
    return Conversations(reader)
