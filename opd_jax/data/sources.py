"""Training data. Everything is read and checked at the start, and conversations are tokenised when drawn."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opd_jax.config import Source, Teacher
from opd_jax.console import say
from opd_jax.data.batch import Episode, Ids
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation, Message, for_teacher
from opd_jax.data.documents import windows
from opd_jax.errors import UserError
from opd_jax.fingerprints import checksum

# How many rows are tokenised at the start, to learn typical and greatest lengths.
_PROBED_ROWS = 512


def _bytes(messages: Sequence[Message]) -> int:
    return sum(len(message["content"].encode()) for message in messages)


class Conversations:
    """Prompts to sample from, or whole conversations to imitate, or both."""

    def __init__(self, items: list[Conversation], settings: Source, teacher: Teacher, chat: Chat, context: int):
        self.teacher, self.chat = teacher, chat
        self.max_tokens = min(settings.max_tokens, context)
        self._try_each_form(items)
        self.items = self._drop_long_prompts(items, settings)
        self.counts = {"rows": len(self.items), "long prompts dropped": len(items) - len(self.items)}
        self.total_sampling_flops = sum(map(self.sampling_flops, range(len(self))))
        self.checksum = checksum((for_teacher(teacher, item.row, item.messages), item.row) for item in self.items)

    def __len__(self) -> int:
        return len(self.items)

    def prompts(self, index: int) -> tuple[Ids, Ids]:
        """The student's and the teacher's."""
        item = self.items[index]
        ours, theirs = item.prompt, for_teacher(self.teacher, item.row, item.prompt)
        ids = self.chat.prompts([ours] if ours is theirs else [ours, theirs])
        return ids[0], ids[-1]

    def episodes(self, index: int) -> list[Episode]:
        item = self.items[index]
        episodes = self.chat.episodes(item.messages, item.finished, item.sampled)
        if (messages := for_teacher(self.teacher, item.row, item.messages)) is not item.messages:
            theirs = self.chat.episodes(messages, item.finished, item.sampled)
            episodes = [
                replace(ours, teacher_prompt=their.prompt) for ours, their in zip(episodes, theirs, strict=True)
            ]
        return [cut for episode in episodes if (cut := _cut(episode, self.max_tokens)).trained_tokens]

    def sampling_flops(self, index: int) -> int:
        return int(self.items[index].row.values.get("sampling_flops") or 0)

    def reference(self, index: int) -> Any:
        """What the reward grades against."""
        return self.items[index].row.values["reference"]

    def longest_prompts(self) -> tuple[int, int]:
        """The student's, and either model's. Estimates: a longer one costs a compilation, and nothing else."""
        pairs = [self.prompts(index) for index in self._longest(prompts=True)]
        return max(len(ours) for ours, _ in pairs), max(len(ids) for pair in pairs for ids in pair)

    def longest_episode(self) -> int:
        episodes = [episode for index in self._longest(prompts=False) for episode in self.episodes(index)]
        return max((episode.columns for episode in episodes), default=1)

    def mean_prompt_tokens(self) -> float:
        indices = np.random.default_rng(0).permutation(len(self))[:_PROBED_ROWS]
        return float(np.mean([max(map(len, self.prompts(index))) for index in indices]))

    def mean_trained_tokens(self) -> float:
        indices = np.random.default_rng(0).permutation(len(self))[: 8 * _PROBED_ROWS]
        return max(
            1, sum(episode.trained_tokens for index in indices for episode in self.episodes(index)) / len(indices)
        )

    def _longest(self, prompts: bool) -> list[int]:
        sizes = [
            _bytes(for_teacher(self.teacher, item.row, item.prompt if prompts else item.messages))
            for item in self.items
        ]
        return heapq.nlargest(_PROBED_ROWS, range(len(sizes)), key=sizes.__getitem__)

    def _try_each_form(self, items: list[Conversation]) -> None:
        """A template may reject some orders of roles. That must show now, not when the row is drawn."""
        forms = {tuple((message["role"], *message) for message in item.messages): item for item in reversed(items)}
        for item in forms.values():
            try:
                self.chat.render(item.prompt)
                self.chat.episodes(item.messages)
            except UserError as error:
                raise UserError(f"{item.row.where}: {error}") from error

    def _drop_long_prompts(self, items: list[Conversation], settings: Source) -> list[Conversation]:
        limit = min(settings.max_prompt_tokens, self.max_tokens - 1)
        # A token is at least a byte, so most prompts are known to fit without being tokenised.
        markup = len(self.chat.render([{"role": "user", "content": ""}]).encode())
        unsure = [index for index, item in enumerate(items) if _bytes(item.prompt) + markup * len(item.prompt) > limit]
        dropped = set()
        for first in range(0, len(unsure), 1024):
            indices = unsure[first : first + 1024]
            prompts = self.chat.prompts([items[index].prompt for index in indices])
            dropped |= {index for index, ids in zip(indices, prompts, strict=True) if len(ids) > limit}
        if len(dropped) == len(items):
            raise UserError(f"Every prompt of {settings.path} has over {limit} tokens. Raise data.max_prompt_tokens.")
        if dropped:
            say(f"Dropped {len(dropped)} of {len(items)} prompts of {settings.path}, for having over {limit} tokens.")
        return [item for index, item in enumerate(items) if index not in dropped]


def _cut(episode: Episode, max_tokens: int) -> Episode:
    room = max(0, max_tokens - episode.prefix_length - 1)
    if len(episode.completion) <= room:
        return episode
    mask = None if episode.mask is None else episode.mask[:room]
    return replace(episode, completion=episode.completion[:room], mask=mask, finished=False)


class Documents:
    """Windows of raw text to imitate."""

    def __init__(self, texts: list[str], settings: Source, chat: Chat, context: int):
        self.windows = windows(texts, chat, min(settings.window_tokens, context))
        self.checksum = checksum(texts)
        self.counts = {"documents": len(texts), "windows": len(self.windows)}
        self.total_sampling_flops = 0

    def __len__(self) -> int:
        return len(self.windows)

    def episodes(self, index: int) -> list[Episode]:
        return [self.windows[index]]

    def sampling_flops(self, index: int) -> int:
        return 0

    def longest_episode(self) -> int:
        return max(window.trained_tokens for window in self.windows)

    def mean_trained_tokens(self) -> float:
        return sum(window.trained_tokens for window in self.windows) / len(self)
