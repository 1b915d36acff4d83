"""Training data. Everything is checked once and kept on disk, and conversations are tokenised when drawn."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from opd_jax.config import Source
from opd_jax.data.batch import Episode, Ids
from opd_jax.data.cache import Records, Summary, Writer, cached, pack_row, unpack_row
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import for_teacher, source_rows
from opd_jax.data.documents import count_skipped, read_window, text_files_of, write_windows
from opd_jax.data.messages import Message
from opd_jax.data.oversize import check_prompt
from opd_jax.data.rows import Row, version_of_file, version_of_rows
from opd_jax.data.scan import PROBED_ROWS, Reader, Scan, sampling_flops_of
from opd_jax.errors import UserError
from opd_jax.files import location


class Conversations:
    """Prompts to sample from, or whole conversations to imitate, or both."""

    def __init__(self, reader: Reader):
        self.reader, path = reader, reader.settings.path
        version = version_of_rows(path, reader.settings.subset, reader.settings.split)
        scanned, self.summary = cached(path, version, reader.identity, lambda writer: Scan(reader, writer).run())
        dropped = np.frombuffer(scanned[0], "<i8")
        self._kept_before_dropped = dropped - np.arange(len(dropped))
        self.records = _copy_of_rows(reader.settings, version)
        self.checksum: str = self.summary["checksum"]
        self.counts: dict[str, int] = self.summary["counts"]
        self.total_sampling_flops: int = self.summary["sampling_flops"]

    def __len__(self) -> int:
        return self.counts["rows"]

    def row(self, index: int) -> Row:
        return unpack_row(self.records[index + int(np.searchsorted(self._kept_before_dropped, index, "right"))])

    def messages(self, index: int) -> list[Message]:
        """What a rollout starts from."""
        return self.reader.read(self.row(index), completed=False).prompt

    def prompts(self, index: int) -> tuple[Ids, Ids]:
        """The student's and the teacher's."""
        item = self.reader.read(self.row(index), completed=False)
        ours = item.prompt
        theirs = for_teacher(self.reader.teacher, item.row, ours)
        if theirs is not ours:
            check_prompt(item, theirs, self.reader.teacher_chat or self.reader.chat, self.reader.context)
        if self.reader.teacher_chat:
            return self.reader.chat.prompts([ours])[0], self.reader.teacher_chat.prompts([theirs])[0]
        ids = self.reader.chat.prompts([ours] if ours is theirs else [ours, theirs])
        return ids[0], ids[-1]

    def teacher_prompt(self, index: int, opening: list[Message] | None, context: str | None = None) -> Ids:
        """With an environment's `opening` in place of the row's messages, or a hook's `context` in place of its own."""
        messages = for_teacher(self.reader.teacher, self.row(index), opening or self.messages(index), context)
        return (self.reader.teacher_chat or self.reader.chat).prompts([messages])[0]

    def episodes(self, index: int) -> list[Episode]:
        whole = self.reader.uncut_episodes(self.row(index))
        cut = [_cut(episode, self.reader.max_tokens) for episode in whole]
        return [episode for episode in cut if episode.trained_tokens]

    def sampling_flops(self, index: int) -> int:
        return sampling_flops_of(self.row(index)) if self.total_sampling_flops else 0

    def reference(self, index: int) -> Any:
        """What the reward grades against."""
        assert self.reader.reference
        return self.reader.reference(self.row(index), self.reader.settings.answer_column)

    def longest_prompts(self) -> tuple[int, int]:
        """The student's, and either model's. Estimates: a longer one costs a compilation, and nothing else."""
        lengths = [tuple(map(len, self.prompts(index))) for index in self.summary["longest_prompts"]]
        return max(ours for ours, _ in lengths), max(map(max, lengths))

    def longest_episode(self) -> int:
        longest = 1
        for index in self.summary["longest_rows"]:
            longest = max([longest, *(episode.columns for episode in self.episodes(index))])
            if longest >= self.reader.max_tokens - 1:  # none can be longer
                break
        return longest

    def mean_prompt_tokens(self) -> float:
        indices = np.random.default_rng(0).permutation(len(self))[:PROBED_ROWS]
        return float(np.mean([max(map(len, self.prompts(index))) for index in indices]))

    def mean_trained_tokens(self) -> float:
        indices = np.random.default_rng(0).permutation(len(self))[: 8 * PROBED_ROWS]
        tokens = sum(episode.trained_tokens for index in indices for episode in self.episodes(index))
        return max(1, tokens / len(indices))


def _copy_of_rows(source: Source, version: list[Any]) -> Records:
    """One serves every prompt, template and limit."""

    def copy(writer: Writer) -> Summary:
        for row in source_rows(source):
            writer.add(pack_row(row))
        if version_of_rows(source.path, source.subset, source.split) != version:
            raise UserError(f"{source.path} changed while it was being read. Start again once it is complete.")
        return {}

    reading = source.model_dump(include={"subset", "split", "column", "text_column", "max_rows"})
    return cached(source.path, version, ["rows", reading], copy)[0]


def _cut(episode: Episode, max_tokens: int) -> Episode:
    room = max(0, max_tokens - episode.prefix_length - 1)
    if len(episode.completion) <= room:
        return episode
    mask = None if episode.mask is None else episode.mask[:room]
    return replace(episode, completion=episode.completion[:room], mask=mask, finished=False)


class Documents:
    """Windows of raw text to imitate."""

    total_sampling_flops = 0

    def __init__(self, source: Source, chat: Chat, context: int):
        size, files = min(source.window_tokens, context), text_files_of(source)
        version: list[Any] = [version_of_file(file) for file in files]
        version = version or version_of_rows(source.path, source.subset, source.split)
        reading = source.model_dump(include={"subset", "split", "text_column", "max_rows"})
        settings = ["documents", reading, size, chat.identity]
        build = functools.partial(write_windows, source, files, chat, size)
        self.windows, self.summary = cached(source.path, version, settings, build)
        self.checksum: str = self.summary["checksum"]
        self.counts: dict[str, int] = self.summary["counts"] | count_skipped(location(source.path), files)

    def __len__(self) -> int:
        return len(self.windows)

    def episodes(self, index: int) -> list[Episode]:
        return [read_window(self.windows[index])]

    def sampling_flops(self, index: int) -> int:
        return 0

    def longest_episode(self) -> int:
        return self.summary["longest"]

    def mean_trained_tokens(self) -> float:
        return self.summary["tokens"] / len(self)
