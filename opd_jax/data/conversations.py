"""From rows in the layouts that people bring, to lists of chat messages."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opd_jax.config import Reading, Source, Teacher
from opd_jax.data.rows import Row, read_rows
from opd_jax.errors import UserError

Message = dict[str, Any]

PROMPT_COLUMNS = ("messages", "conversations", "prompt", "question", "problem", "instruction", "turns")
COMPLETION_COLUMNS = ("completion", "response", "output", "solution", "r1_solution_1", "answer")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}


class Conversation(NamedTuple):
    messages: list[Message]
    row: Row

    @property
    def prompt(self) -> list[Message]:
        """What a rollout starts from: everything if a reply is due, else what precedes the first reply."""
        if self.messages[-1]["role"] != "assistant":
            return self.messages
        return list(itertools.takewhile(lambda message: message["role"] != "assistant", self.messages))

    @property
    def finished(self) -> bool:
        """False if `opd sample` cut the last reply off at the length limit."""
        return self.row.values.get("finished") is not False

    @property
    def sampled(self) -> bool:
        """Whether `opd sample` wrote the last reply, which must then be taken exactly as it is."""
        return "sampler_id" in self.row.values


def source_rows(source: Source) -> Iterator[Row]:
    headings = [source.column] if source.column else [*PROMPT_COLUMNS, source.text_column or "text"]
    return itertools.islice(read_rows(source.path, headings, source.subset, source.split), source.max_rows or None)


def read_prompts(source: Source) -> list[Conversation]:
    """Conversations that end where the assistant is to speak."""
    conversations = (to_conversation(row, source) for row in source_rows(source))
    return [Conversation(conversation.prompt, conversation.row) for conversation in conversations]


def to_conversation(row: Row, reading: Reading, completed: bool = False) -> Conversation:
    """With `completed`, a reply is taken from its own column unless the conversation holds one."""
    names: Sequence[str] = [reading.column] if reading.column else PROMPT_COLUMNS
    value = row.require(*names, setting="data.column (or --column)")
    column = (row.column(*names) or "").strip().lower()
    if column == "turns" and isinstance(value, list):  # MT-bench: later turns answer replies that do not exist
        value = value[0] if value else ""
    if column == "instruction":  # Alpaca and Self-Instruct
        instances = row.values.get("instances")
        if isinstance(instances, list) and instances and isinstance(instances[0], dict):
            row = row._replace(values=row.values | instances[0])
        if (extra := row.column("input")) and row.values[extra] and isinstance(value, str):
            value = f"{value}\n\n{row.values[extra]}"

    messages = _messages(value, "user", row)
    if completed and messages[-1]["role"] != "assistant":
        names = [reading.completion_column] if reading.completion_column else COMPLETION_COLUMNS
        if row.column(*names) or not any(message["role"] == "assistant" for message in messages):
            reply = row.require(*names, setting="data.completion_column (or --completion-column)")
            messages += _messages(reply, "assistant", row)

    opening = Conversation(messages, row).prompt
    asks = [message for message in opening if message["role"] == "user"]
    if not asks or not asks[-1]["content"].strip():
        raise UserError(f"{row.where} has no user message to answer, or an empty one.")
    asks[-1]["content"] += reading.prompt_suffix
    return Conversation(with_system_prompt(messages, reading.system_prompt), row)


def has_reply(conversation: Conversation, reading: Reading) -> bool:
    """Whether a reply was written for the row. A reference answer or solution is not one."""
    columns = [reading.completion_column] if reading.completion_column else ["completion", "response"]
    return conversation.messages[-1]["role"] == "assistant" or bool(
        reading.completion_column or conversation.row.column(*columns)
    )


def with_system_prompt(messages: list[Message], text: str) -> list[Message]:
    if not text:
        return messages
    return [{"role": "system", "content": text}, *messages[messages[0]["role"] == "system" :]]


def for_teacher(teacher: Teacher, row: Row, messages: list[Message]) -> list[Message]:
    """The teacher's own system prompt and context go before any system prompt that the student has."""
    parts = [teacher.system_prompt]
    if teacher.context_column:
        parts.append(text_of(row.require(teacher.context_column, setting="teacher.context_column"), row))
    if not any(parts):
        return messages
    if messages[0]["role"] == "system":
        parts.append(messages[0]["content"])
    return with_system_prompt(messages, "\n\n".join(filter(None, parts)))


def _messages(value: Any, role: str, row: Row) -> list[Message]:
    if not isinstance(value, list):
        return [{"role": role, "content": text_of(value, row)}]
    if not value or not all(isinstance(message, dict) for message in value):
        raise UserError(f'{row.where}: a conversation should be a list of {{"role": ..., "content": ...}}.')
    messages = []
    for message in value:
        given = {key.lower(): item for key, item in message.items() if item is not None}
        speaker = str(given.pop("role", None) or given.pop("from", None))
        if speaker.lower() not in _ROLES:
            raise UserError(f"{row.where}: the role {speaker!r} is not one of {', '.join(_ROLES)}.")
        content = given.pop("content" if "content" in given else "value", "" if "tool_calls" in given else None)
        messages.append({"role": _ROLES[speaker.lower()], "content": text_of(content, row), **given})
    return messages


def text_of(value: Any, row: Row) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(f"{row.where}: expected text, but found {value!r:.80}.")
    try:
        return str(value).encode().decode()
    except UnicodeError as error:
        raise UserError(f"{row.where} holds half of a surrogate pair, which is not text.") from error
