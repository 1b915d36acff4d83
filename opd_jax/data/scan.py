"""The one pass over a source's rows, before any is trained on."""

import functools
import heapq
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from opd_jax.config import Source, Teacher
from opd_jax.data.batch import Episode
from opd_jax.data.cache import Summary, Writer, pack_row, unpack_row
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import (
    LIST_COLUMNS,
    Conversation,
    for_teacher,
    reply_column,
    source_rows,
    to_conversation,
    without_blanks,
)
from opd_jax.data.messages import Message, is_trained
from opd_jax.data.oversize import PIECE, shortened, surely_over, turns_within
from opd_jax.data.rows import Row
from opd_jax.data.transcripts import recorded_episode
from opd_jax.errors import UserError
from opd_jax.fingerprints import checksum

# How much is tokenised at the start, to learn typical and greatest lengths and how many rows are cut.
PROBED_ROWS = 512
_PROBED_BYTES = 1 << 23
_OF_THE_LAST_REPLY = ("finished", "sampler_id")


@dataclass(frozen=True)
class Reader:
    """How a run reads the rows of one source."""

    settings: Source
    teacher: Teacher
    chat: Chat
    context: int
    imitates: bool = False  # whether the rows' own replies are trained on
    reference: Callable[[Row, str], Any] | None = None  # a grader's
    grader_name: str = ""
    whole_rows: bool = False  # every column counts, as for an environment
    hidden: Sequence[str] = ()  # columns that the student must not see
    teacher_chat: Chat | None = None  # if the teacher has another tokenizer

    @property
    def max_tokens(self) -> int:
        return min(self.settings.max_tokens, self.context)

    @property
    def identity(self) -> list[Any]:
        """All that decides the result of a scan, apart from the rows."""
        settings = self.settings.model_dump(include=set(Source.model_fields) - {"path"})
        briefing = [self.teacher.system_prompt, self.teacher.context_column]
        briefing += [self.teacher_chat.identity] if self.teacher_chat else []
        grading = [bool(self.reference), self.grader_name]
        return [
            settings,
            briefing,
            self.chat.identity,
            self.max_tokens,
            self.imitates,
            grading,
            self.whole_rows,
            self.hidden,
        ]

    def read(self, row: Row, completed: bool) -> Conversation:
        return to_conversation(row, self.settings, completed, self.hidden)

    def within_reach(self, item: Conversation) -> tuple[Conversation, list[Message]]:
        """Without most of what lies beyond `max_tokens`: the conversation, and its messages as the teacher has them."""
        messages = turns_within(item.messages, self.chat, self.max_tokens)
        if len(messages) < len(item.messages):  # how the last reply ended is not true of an earlier one
            values = {key: value for key, value in item.row.values.items() if key.lower() not in _OF_THE_LAST_REPLY}
            item = Conversation(messages, item.row._replace(values=values))
        briefed = for_teacher(self.teacher, item.row, messages)
        ours = shortened(messages, self.chat, self.max_tokens)
        theirs = ours if briefed is messages else shortened(briefed, self.teacher_chat or self.chat, self.max_tokens)
        return item._replace(messages=ours), theirs

    def uncut_episodes(self, row: Row) -> list[Episode]:
        """Exact up to `max_tokens`, and longer than that wherever the row is."""
        whole = self.read(row, self.imitates)
        item, briefed = self.within_reach(whole)
        if self.teacher_chat:  # each turn alone, since what lies between turns differs too
            turns = self.chat.turns(item.messages, item.finished, item.sampled)
            pairs = zip(turns, self.teacher_chat.turns(briefed, item.finished, item.sampled), strict=True)
            return [replace(ours, teacher_prompt=their.prompt) for ours, their in pairs if len(ours.completion)]
        if briefed is item.messages and (recorded := recorded_episode(whole, self.chat)):
            return [recorded]
        episodes = self.chat.episodes(item.messages, item.finished, item.sampled)
        if briefed is item.messages:
            return episodes
        theirs = self.chat.episodes(briefed, item.finished, item.sampled)
        return [replace(ours, teacher_prompt=their.prompt) for ours, their in zip(episodes, theirs, strict=True)]


def sampling_flops_of(row: Row) -> int:
    try:
        return int(Decimal(row.values.get("sampling_flops") or 0))
    except (ArithmeticError, ValueError, TypeError) as error:
        raise UserError(f"{row.where}: sampling_flops should be a number.") from error


class Scan:
    """Refuses bad rows, and counts useless ones. Its one record holds the numbers of the rows that it drops."""

    def __init__(self, reader: Reader, writer: Writer):
        self.reader, self.writer, self.chat = reader, writer, reader.chat
        self.prompt_limit = min(reader.settings.max_prompt_tokens, reader.max_tokens - 1)
        self.markup = len(self.chat.render([{"role": "user", "content": ""}]).encode())
        self.counts = Counter({"rows": 0, "long prompts dropped": 0})
        self.prompt_sizes, self.row_sizes = array("q"), array("q")
        self.kept = bytearray()  # for each row of the source, whether it is
        self.sampling_flops = 0
        self.forms: set[int] = set()
        self.reply_columns: dict[bool, str] = {}
        self.maybe_cut = _Sample()

    def run(self) -> Summary:
        total = checksum(self._kept_rows())
        if not self.counts["rows"]:
            path = self.reader.settings.path
            if self.counts["long prompts dropped"]:
                limit = self.prompt_limit
                raise UserError(f"Every prompt of {path} has over {limit} tokens. Raise data.max_prompt_tokens.")
            raise UserError(f"Every reply of {path} has the weight 0, so there is nothing to train on.")
        self.writer.add(np.flatnonzero(np.frombuffer(self.kept, np.uint8) == 0).astype("<i8").tobytes())
        return {
            "checksum": total,
            "counts": dict(self.counts) | (self._count_cut() if self.reader.imitates else {}),
            "sampling_flops": self.sampling_flops,
            "longest_prompts": _largest(self.prompt_sizes),
            "longest_rows": _largest(self.row_sizes),
        }

    def _rows(self) -> Iterator[Row]:
        for row in source_rows(self.reader.settings):
            self.kept.append(False)
            yield row

    def _kept_rows(self) -> Iterator[tuple[list[Message], dict[str, Any]]]:
        """Yields all of each that training depends on."""
        reader = self.reader
        used = ("finished", "sampling_flops", "sampler_id", reader.teacher.context_column.lower())
        read = functools.partial(reader.read, completed=reader.imitates)
        for row, item in without_blanks(self._rows(), read, reader.settings.path, self.counts):
            self._check_reply_column(item)
            prompt = reader.read(row, completed=False).prompt if len(item.messages) > 2 else item.prompt
            messages = item.messages if reader.imitates else prompt
            values = {key: value for key, value in row.values.items() if reader.whole_rows or key.lower() in used}
            if reader.reference:
                values["reference"] = reader.reference(row, reader.settings.answer_column)
            briefed = for_teacher(reader.teacher, item.row, messages)
            try:
                is_long = self._may_exceed(prompt, self.prompt_limit) and self._is_long(prompt)
                if not is_long:
                    self._check_template(item, prompt, briefed)
            except UserError as error:
                raise UserError(f"{row.where}: {error}") from error
            if is_long:
                self.counts["long prompts dropped"] += 1
            elif reader.imitates and not any(map(is_trained, messages)):
                self.counts["rows of weight 0 dropped"] += 1
            else:
                self._keep(row, briefed, for_teacher(reader.teacher, item.row, prompt))
                yield briefed, values

    def _check_reply_column(self, item: Conversation) -> None:
        """A row that lacks the solution that others have must not pass its bare answer off as one."""
        column = reply_column(item.row, self.reader.settings)
        if not self.reader.imitates or not column or item.row.column(*LIST_COLUMNS):
            return
        self.reply_columns.setdefault(column == "answer", f"{item.row.where} has its reply in {column}")
        if len(self.reply_columns) > 1:
            raise UserError(f"{', but '.join(self.reply_columns.values())}. Choose one with data.completion_column.")

    def _check_template(self, item: Conversation, prompt: list[Message], briefed: list[Message]) -> None:
        """A template may reject some orders of roles, or some fields. That must show now, not when a row is drawn."""
        form = hash(tuple((message["role"], not message["content"].strip()) for message in briefed))
        if form in self.forms and _is_plain(briefed):
            return
        self.forms.add(form)
        theirs = for_teacher(self.reader.teacher, item.row, prompt)
        self.chat.prompts([prompt, shortened(theirs, self.chat, self.reader.max_tokens)])
        if self.reader.imitates:
            item, briefed = self.reader.within_reach(item)
            self.chat.check(briefed, item.finished, item.sampled)

    def _may_exceed(self, messages: Sequence[Message], tokens: int) -> bool:
        """A token is at least a byte, so most rows are known to fit without being tokenised."""
        return not _is_plain(messages) or _bytes(messages) + self.markup * len(messages) > tokens

    def _is_long(self, prompt: list[Message]) -> bool:
        if _bytes(prompt) > PIECE and surely_over(prompt, self.chat, self.prompt_limit):
            return True
        return len(self.chat.prompts([prompt])[0]) > self.prompt_limit

    def _keep(self, row: Row, briefed: list[Message], briefed_prompt: list[Message]) -> None:
        self.kept[-1] = True
        self.counts["rows"] += 1
        self.sampling_flops += sampling_flops_of(row)
        self.prompt_sizes.append(_bytes(briefed_prompt))
        self.row_sizes.append(_bytes(briefed))
        if self.reader.imitates and self._may_exceed(briefed, self.reader.max_tokens):
            self.maybe_cut.add(pack_row(row), self.row_sizes[-1])

    def _count_cut(self) -> dict[str, int]:
        records, cut = self.maybe_cut.records(), 0
        for record in records:
            episodes = self.reader.uncut_episodes(unpack_row(record))
            cut += any(episode.columns >= self.reader.max_tokens for episode in episodes)
        if len(records) == self.maybe_cut.offered:
            return {"rows cut": cut}
        return {"rows cut (estimated)": round(cut / len(records) * self.maybe_cut.offered)}


class _Sample:
    """All the records offered, or a seeded random sample once they pass both PROBED_ROWS and _PROBED_BYTES."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.heap: list[tuple[float, int, bytes]] = []
        self.offered = self.bytes = 0

    def add(self, record: bytes, size: int) -> None:
        heapq.heappush(self.heap, (self.random.random(), size, record))
        self.offered += 1
        self.bytes += size
        if self.bytes > _PROBED_BYTES and len(self.heap) > PROBED_ROWS:
            self.bytes -= heapq.heappop(self.heap)[1]

    def records(self) -> list[bytes]:
        return [record for *_, record in self.heap]


def _is_plain(messages: Sequence[Message]) -> bool:
    return all(message.keys() == {"role", "content"} for message in messages)


def _bytes(messages: Sequence[Message]) -> int:
    fields = (value for message in messages for key, value in message.items() if key != "role")
    return sum(len(str(value).encode(errors="replace")) for value in fields)


def _largest(sizes: Sequence[int]) -> list[int]:
    return heapq.nlargest(PROBED_ROWS, range(len(sizes)), key=sizes.__getitem__)
