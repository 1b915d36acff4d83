"""From rows in the layouts that people bring, to lists of chat messages."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from opd_jax.config import Reading, Source, Teacher
from opd_jax.data.cells import is_blank, parsed, text_of
from opd_jax.data.messages import Message, has_null_fill, read_messages, read_tools, tools_of, with_tools
from opd_jax.data.rows import Row, is_published, read_rows
from opd_jax.errors import UserError

LIST_COLUMNS = ("messages", "conversations")
PROMPT_COLUMNS = (*LIST_COLUMNS, "prompt", "question", "problem", "instruction", "turns")
_REPLY_COLUMNS = ("completion", "response", "output")
COMPLETION_COLUMNS = (*_REPLY_COLUMNS, "solution", "r1_solution_1", "answer")
ANSWER_COLUMNS = ("final_answer", "answer", "answers", "ground_truth", "reward_model.ground_truth")
TOOL_COLUMNS = ("tools", "functions")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_INPUT_COLUMNS = ("input", "context", "passage")
_THINKING_COLUMNS = ("reasoning_content", "reasoning", "thinking")
# A prompt means something else without these, and there is no one way to write them into it.
_UNREADABLE_COLUMNS = (
    *("choices", "options", "documents", "contexts", "chat_template_kwargs"),
    *("image", "images", "audio", "audios", "video", "videos"),
)
_OTHER_COLUMNS = {"instruction", "history", *SYSTEM_COLUMNS, *_INPUT_COLUMNS, *_UNREADABLE_COLUMNS}
JOINED_COLUMNS = {*_OTHER_COLUMNS, *TOOL_COLUMNS}  # each joins the prompt or is refused, unless it is hidden
_FEW_ROWS, _FEW_SHARE = 10, 0.05
_QUOTED_CHARACTERS = 20  # shorter text may be found in a prompt by chance


class BlankCell(UserError):
    """The row's prompt or reply is empty."""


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
        return str(self.row.get("finished")).strip().lower() not in ("false", "0")  # CSV has only text

    @property
    def sampled(self) -> bool:
        """Whether `opd sample` wrote the last reply, which must then be taken exactly as it is."""
        return self.row.get("sampler_id") is not None


def source_rows(source: Source) -> Iterator[Row]:
    headings = [source.column] if source.column else [*PROMPT_COLUMNS, source.text_column or "text"]
    headings += [*SYSTEM_COLUMNS, *TOOL_COLUMNS]
    return itertools.islice(read_rows(source.path, headings, source.subset, source.split), source.max_rows or None)


def read_prompts(source: Source, hidden: Collection[str] = ()) -> list[Conversation]:
    """Conversations that end where the assistant is to speak. No row is left out."""
    conversations = (to_conversation(row, source, hidden=hidden) for row in source_rows(source))
    return [Conversation(conversation.prompt, conversation.row) for conversation in conversations]


def without_blanks(
    rows: Iterable[Row], read: Callable[[Row], Conversation], name: str, counts: Counter[str]
) -> Iterator[tuple[Row, Conversation]]:
    """Drops and counts a few empty rows of a published data set, which its user cannot mend."""
    may_drop, first_blank, kept, dropped = is_published(name), None, 0, 0
    for row in rows:
        try:
            conversation = read(row)
        except BlankCell as error:
            if not may_drop:
                raise
            first_blank = first_blank or error
            dropped += 1
            counts["empty rows dropped"] = dropped
        else:
            kept += 1
            yield row, conversation
    if dropped and (not kept or dropped > max(_FEW_ROWS, _FEW_SHARE * (kept + dropped))):
        raise UserError(f"{dropped} of {kept + dropped} rows are empty, too many to drop. The first: {first_blank}")


def to_conversation(row: Row, reading: Reading, completed: bool = False, hidden: Collection[str] = ()) -> Conversation:
    """With `completed`, a reply is taken from its own column unless the conversation holds one.

    `hidden` names the columns that the student must not see.
    """
    column = _prompt_column(row, reading)
    value = row.get(column)
    if column == "turns" and isinstance(turns := parsed(value), list):  # MT-bench: later turns answer unwritten replies
        value = turns[0] if turns else ""
    instances = parsed(row.get("instances")) if column == "instruction" else None  # Self-Instruct
    if isinstance(instances, list) and instances and isinstance(instances[0], dict):
        row = row._replace(values=row.values | instances[0])

    messages = read_messages(value, "user", row, column)
    taken = {name.lower() for name in (column, *hidden, reading.completion_column, reading.answer_column)}
    others = row._replace(values={key: item for key, item in row.values.items() if key.strip().lower() not in taken})
    says_more = any(key.strip().lower() in _OTHER_COLUMNS for key in others.values)
    if says_more and not Conversation(messages, row).sampled:  # a sample's messages are all that its model saw
        messages = _with_other_columns(messages, others, column, reading)
    asks = [message for message in Conversation(messages, row).prompt if message["role"] == "user"]
    if not asks or not asks[-1]["content"].strip():
        raise BlankCell(f"{row.where} has no user message to answer, or an empty one.")
    asks[-1]["content"] += reading.prompt_suffix

    if completed and messages[-1]["role"] != "assistant":
        messages += _reply(messages, row, others, reading)
    listed = others.column(*TOOL_COLUMNS)
    row = row._replace(null_filled=row.null_filled or has_null_fill(value))
    tools = read_tools(row.get(listed), row) if listed and not is_blank(row.get(listed)) else []
    own = tools_of(messages)
    if tools and own and tools != own:
        raise UserError(f"{row.where} has tools in both the column {listed} and a message, and they differ.")
    return Conversation(with_system_prompt(with_tools(messages, tools or own), reading.system_prompt), row)


def _prompt_column(row: Row, reading: Reading) -> str:
    """A row without a conversation may have a prompt instead, but a blank prompt never passes the choice on."""
    names = [reading.column] if reading.column else PROMPT_COLUMNS
    present = [name for name in names if row.has(name)]
    if not present:
        raise row.lacks(names, "data.column (or --column)")
    usable = (name for name in present if name not in LIST_COLUMNS or row.get(name) is not None)
    column = next(usable, present[0])
    if is_blank(row.get(column)):
        raise BlankCell(f"{row.where} has no user message: its {column} is empty. data.column names another.")
    return column.lower() if column.lower() in PROMPT_COLUMNS else column


def _with_other_columns(messages: list[Message], row: Row, column: str, reading: Reading) -> list[Message]:
    """Adds what the row says beside its prompt column. Many data sets repeat there what the prompt already says."""
    unread = [name for name in _UNREADABLE_COLUMNS if not is_blank(parsed(row.get(name)))]
    is_one_question = [message["role"] for message in messages] in (["user"], ["system", "user"])
    for name in ("instruction", *_INPUT_COLUMNS):
        value = row.get(name)
        if is_blank(value) or (name == "instruction" and reading.column):
            continue
        if isinstance(value, list | dict):
            if not isinstance(value, list) or value != messages[: len(value)]:
                unread.append(name)
            continue
        text = text_of(value, row, name)
        if not is_one_question:
            if not any(text.strip() in message["content"] for message in messages):
                unread.append(name)
        elif column == "instruction" or not _repeats(text, messages):
            parts = [text, messages[-1]["content"]] if name == "instruction" else [messages[-1]["content"], text]
            messages[-1]["content"] = "\n\n".join(parts)
    if unread and not reading.column:
        raise UserError(
            f"{row.where} has the column {unread[0]}, which would not reach the model. Write it into {column}, or "
            f"if the prompt is whole without it, set data.column (or --column) to {column}."
        )

    history, start = _history(row), int(messages[0]["role"] == "system")
    if messages[start : start + len(history)] != history:
        messages = [*messages[:start], *history, *messages[start:]]
    for name in SYSTEM_COLUMNS:
        if is_blank(row.get(name)) or reading.system_prompt:
            continue
        text = text_of(row.get(name), row, name)
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": text})
        elif text.strip() not in messages[0]["content"]:
            raise UserError(f"{row.where} has both the column {name} and another system message. Keep one.")
    return messages


def _repeats(text: str, messages: Sequence[Message]) -> bool:
    text, contents = text.strip(), [message["content"].strip() for message in messages]
    return text in contents or (len(text) >= _QUOTED_CHARACTERS and any(text in content for content in contents))


def _history(row: Row) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's pairs of question and answer."""
    history = parsed(row.get("history"))
    if is_blank(history):
        return []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        turns = (zip(("user", "assistant"), pair, strict=True) for pair in history)
        history = [{"role": role, "content": content} for turn in turns for role, content in turn]
    if not isinstance(history, list):
        raise UserError(f"{row.where}: history should be a list of [question, answer], but is {history!r:.80}.")
    return read_messages(history, "user", row, "history")


def reply_column(row: Row, reading: Reading) -> str | None:
    """A blank cell never passes the choice on, as from a solution to a bare answer."""
    return next(filter(row.has, [reading.completion_column] if reading.completion_column else COMPLETION_COLUMNS), None)


def _reply(messages: list[Message], row: Row, others: Row, reading: Reading) -> list[Message]:
    column, setting = reply_column(row, reading), "data.completion_column (or --completion-column)"
    value = row.get(column) if column else None
    if value is None and any(message["role"] == "assistant" for message in messages):
        return []
    if not column:
        raise row.lacks([reading.completion_column] if reading.completion_column else COMPLETION_COLUMNS, setting)
    if value is None or (is_blank(value) and column not in _REPLY_COLUMNS):
        raise BlankCell(f"{row.where} has no value in its column {column}. Fill it in, or name another in {setting}.")
    reply = read_messages(value, "assistant", row, column)
    for name in _THINKING_COLUMNS:
        thinking = others.get(name)
        is_prose = isinstance(thinking, str) and len(thinking.split()) > 1  # not a label, such as "on"
        if is_prose and thinking.strip() not in reply[0]["content"]:
            reply[:1] = read_messages([{"reasoning_content": thinking} | reply[0]], "assistant", row, name)
    return reply


def has_reply(conversation: Conversation, reading: Reading) -> bool:
    """Whether a reply was written for the row. A reference answer or solution is not one."""
    if conversation.messages[-1]["role"] == "assistant" or reading.completion_column:
        return True
    return bool(conversation.row.column("completion", "response"))


def answers_of(row: Row, column: str = "") -> list[str]:
    """The answers that count as right, from `column` or else the first of ANSWER_COLUMNS that the row has."""
    names, setting = [column] if column else ANSWER_COLUMNS, "answer_column (or --answer-column)"
    name = next(filter(row.has, names), None)
    if name and is_blank(row.get(name)):
        raise UserError(f"{row.where} has an empty answer in {name}. Fill it in, or name another in {setting}.")
    value = row.require(*names, setting=setting)
    listed = parsed(value)
    # Text such as [1, 2] is an interval or a vector, unless its items are quoted or the column's name is plural.
    if isinstance(listed, list) and (name == "answers" or {type(item) for item in listed} == {str}):
        value = listed
    values = value if isinstance(value, list) else [value]
    answers = [str(item) if isinstance(item, bool) else text_of(item, row, name or "") for item in values]
    answers = [answer.rpartition("#### ")[2] for answer in answers]  # GSM8K's answer ends its solution
    if not answers or not all(answer.strip() for answer in answers):
        raise UserError(f"{row.where} has an empty answer.")
    return answers


def with_system_prompt(messages: list[Message], text: str) -> list[Message]:
    if not text:
        return messages
    rest = messages[1:] if messages[0]["role"] == "system" else messages
    return [{"role": "system", "content": text}, *rest]


def for_teacher(teacher: Teacher, row: Row, messages: list[Message], context: str | None = None) -> list[Message]:
    """The teacher's own system prompt and `context`, by default the row's, go before the student's system prompt."""
    parts = [teacher.system_prompt, context or ""]
    if teacher.context_column and context is None:
        parts.append(text_of(row.require(teacher.context_column, setting="teacher.context_column"), row))
    if not any(parts):
        return messages
    if messages[0]["role"] == "system":
        parts.append(messages[0]["content"])
    return with_system_prompt(messages, "\n\n".join(filter(None, parts)))
