"""Writes a rollout of many turns into a row, from which its very tokens can be read back."""

import itertools
from typing import Any

import numpy as np

from opd_jax.data.batch import Episode, Ids
from opd_jax.data.cells import parsed
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation
from opd_jax.data.messages import Message
from opd_jax.fingerprints import checksum

TOKENS_COLUMN = "sampled_tokens"


def stretches(episode: Episode) -> list[tuple[bool, Ids]]:
    """The completion in pieces, each with whether the student wrote it."""
    mask = np.ones(len(episode.completion), bool) if episode.mask is None else episode.mask
    edges = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(mask)]
    return [
        (bool(mask[start]), episode.completion[start:end]) for start, end in itertools.pairwise(edges) if start < end
    ]


def tokens_column(episode: Episode, messages: list[Message], chat: Chat) -> dict[str, Any]:
    """Messages alone would lose an unusual tokenisation, or the spacing within a call."""
    pieces = [ids.tolist() for _, ids in stretches(episode)]
    return {TOKENS_COLUMN: {"pieces": pieces, "check": _check(episode.prompt, episode.completion, messages, chat)}}


def recorded_episode(item: Conversation, chat: Chat) -> Episode | None:
    """The tokens that were sampled, unless the row's messages, the template or the tokenizer are now others."""
    record = parsed(item.row.get(TOKENS_COLUMN))
    if not isinstance(record, dict) or not record.get("pieces"):
        return None
    pieces = [np.array(piece, np.int32) for piece in record["pieces"]]
    completion = np.concatenate(pieces)
    mask = np.concatenate([np.full(len(piece), number % 2 == 0) for number, piece in enumerate(pieces)])
    for end, message in enumerate(item.messages):  # the opening may hold replies of its own
        if message["role"] == "assistant" and completion.max() < chat.size:
            (prompt,) = chat.prompts([item.messages[:end]])
            if record.get("check") == _check(prompt, completion, item.messages, chat):
                return Episode(prompt, completion, item.finished, mask)
    return None


def _check(prompt: Ids, completion: Ids, messages: list[Message], chat: Chat) -> str:
    said = [(each["content"], each.get("reasoning_content") or "", each.get("weight", 1)) for each in messages]
    calls = [call["function"] for each in messages for call in each.get("tool_calls") or ()]
    return checksum([prompt.tolist(), chat.decode(completion), said, calls])
