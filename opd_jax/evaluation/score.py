"""`opd score`: what the teacher makes of each token of the student's answers."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from opd_jax.checkpoints.compatibility import check_context, common_chat, common_context
from opd_jax.config import ChatFormat, Inference
from opd_jax.data.batch import Episode
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation, has_reply, to_conversation
from opd_jax.data.messages import as_columns
from opd_jax.errors import UserError
from opd_jax.rollouts.completions import Data, given_rows
from opd_jax.rollouts.generate import Generator, loader_for, resolve_for_inference
from opd_jax.teachers.compare import compare

_ROWS_AT_ONCE = 256


def score(student: str | Path, teacher: str | Path, data: Data, **options: Any) -> list[dict[str, Any]]:
    """Scores each row's last assistant turn, or for a bare prompt the student's own samples.

    `options` are the fields of `config.Inference`. Scores are always those of temperature 1.
    """
    return list(scored_rows(student, teacher, data, Inference.read(options)))


def scored_rows(student: str | Path, teacher: str | Path, data: Data, options: Inference) -> Iterator[dict[str, Any]]:
    if jax.process_count() > 1:
        raise UserError("Scoring runs on one host.")
    items = [to_conversation(row, options) for row in given_rows(data, options)]
    items = [to_conversation(item.row, options, completed=has_reply(item, options)) for item in items]
    stored = [resolve_for_inference(name, options) for name in (student, teacher)]
    chat, context = common_chat(stored[0], stored[1:], options.part(ChatFormat)), common_context(stored)
    given = [_last_turn(item, chat) if _is_answered(item) else None for item in items]
    length = 0
    for item, episode in zip(items, given, strict=True):
        if episode and not len(episode.completion):
            raise UserError(f"{item.row.where} has an empty, unfinished reply, so there is nothing to score.")
        if episode:
            check_context(len(episode.prompt), len(episode.completion), context)
            length = max(length, episode.columns)
    bare = [item for item in items if not _is_answered(item)]
    generator = Generator(bare, chat, options, context) if bare else None

    ours, theirs = map(loader_for(stored, options).frozen, stored)
    sampled = itertools.chain.from_iterable(
        generator(ours, bare, lambda *both: list(zip(*both, strict=True))) if generator else []
    )
    pairs = (
        pair
        for item, episode in zip(items, given, strict=True)
        for pair in ([(item, episode)] if episode else itertools.islice(sampled, options.samples))
    )
    length = max(length, generator.width + generator.sampling.max_new_tokens) if generator else length
    while chunk := list(itertools.islice(pairs, _ROWS_AT_ONCE)):
        results = compare(ours, theirs, [episode for _, episode in chunk], chat.vocabulary, length)
        for (item, episode), result in zip(chunk, results, strict=True):
            yield _row(item, episode, {name: values.tolist() for name, values in result.items()}, chat)


def _last_turn(item: Conversation, chat: Chat) -> Episode:
    try:
        return chat.turn(item.messages, item.finished, item.sampled)
    except UserError as error:
        raise UserError(f"{item.row.where}: {error}") from error


def _is_answered(item: Conversation) -> bool:
    return item.messages[-1]["role"] == "assistant"


def _row(item: Conversation, episode: Episode, result: dict[str, list], chat: Chat) -> dict[str, Any]:
    reply = [] if _is_answered(item) else [{"role": "assistant", "content": chat.reply(episode)}]
    favourites = zip(result.pop("teacher_top_ids"), result.pop("teacher_top_logprobs"), strict=True)
    return {
        **as_columns(item.messages + reply),
        "finished": episode.finished,
        "token_ids": episode.completion.tolist(),
        "tokens": chat.pieces(episode.completion),
        **result,
        "teacher_top": [
            [{"token": chat.decode([token]), "logprob": logprob} for token, logprob in zip(*top, strict=True)]
            for top in favourites
        ],
    }
