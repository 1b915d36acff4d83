"""Finds text that is too long without tokenising all of it, which takes some 500 bytes of memory for each byte."""

import bisect
from collections.abc import Sequence
from typing import Any

from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation
from opd_jax.data.messages import Message, is_trained
from opd_jax.errors import UserError

PIECE = 1 << 15  # characters that are tokenised at once
_TOKENS_AT_A_CUT = 32  # more than cutting a text in two can add


def surely_over(messages: Sequence[Message], chat: Chat, tokens: int) -> bool:
    """Whether the prompt has more tokens than that. If it may not, it is cheap to tokenise."""
    return _end_of(chat.render_guarded(messages), chat, tokens) is not None


def check_prompt(item: Conversation, messages: Sequence[Message], chat: Chat, context: int) -> None:
    if len(repr(messages).encode()) > context and surely_over(messages, chat, context):
        raise too_long(item, "prompt", context)


def too_long(item: Conversation, part: str, context: int) -> UserError:
    return UserError(
        f"{item.row.where}: its {part} alone does not fit the model's context of {context} tokens. Shorten it, or "
        "extend the context with YaRN: --yarn-factor, or for training rope_scaling in the model's config.json."
    )


def shortened(value: Any, chat: Chat, tokens: int) -> Any:
    """Cuts each text in some messages, but only after more than so many of its tokens.

    Thinking and the answer after it are cut apart, since a template may leave the thinking out.
    """
    if isinstance(value, dict):
        return {key: shortened(item, chat, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [shortened(item, chat, tokens) for item in value]
    if not isinstance(value, str) or len(value) <= PIECE:
        return value
    parts = []
    for part in value.rpartition("</think>"):
        text = part.lstrip()  # as a template may
        end = _end_of(text, chat, tokens) if len(text) > PIECE else None
        if end is not None:  # one more character, or spaces at the cut would be stripped too
            part = part[: len(part) - len(text) + end] + text[end:].strip()[-1:]
        parts.append(part)
    return "".join(parts)


def turns_within(messages: list[Message], chat: Chat, tokens: int) -> list[Message]:
    """Ends a conversation at a reply that, like all later ones, starts beyond so many tokens."""
    if len(messages) < 4 or len(repr(messages)) <= PIECE:
        return messages
    # Only these prompts are sure to grow: a template may drop a tool loop's thinking at the next question.
    last_question = max(index for index, message in enumerate(messages) if message["role"] == "user")
    replies = [
        index
        for index, message in enumerate(messages)
        if is_trained(message) and (index > last_question or messages[index - 1]["role"] == "user")
    ]
    first = bisect.bisect_left(replies, True, key=lambda index: surely_over(messages[:index], chat, tokens))
    return messages[: replies[first] + 1] if first < len(replies) else messages


def _end_of(text: str, chat: Chat, tokens: int) -> int | None:
    """A place before which the text surely has more than so many tokens."""
    count = _TOKENS_AT_A_CUT
    for start in range(0, len(text), PIECE):
        count += len(chat.encode(text[start : start + PIECE])) - _TOKENS_AT_A_CUT
        if count > tokens + _TOKENS_AT_A_CUT:
            return start + PIECE
    return None
