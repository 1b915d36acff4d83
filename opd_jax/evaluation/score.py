"""`opd score`: what the teacher makes of each token of the student's answers."""

import itertools
from collections.abc import Iterable, Iterator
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

    def items() -> Iterator[Conversation]:
        """The data is read again for each pass, so that it is never all in memory."""
        for row in given_rows(data, options):
            item = to_conversation(row, options)
            yield to_conversation(row, options, completed=True) if has_reply(item, options) else item

    def bare() -> Iterator[Conversation]:
        return itertools.filterfalse(_is_answered, items())

    bare_count = sum(1 for _ in bare())  # a bad row is reported before a model is fetched
    stored = [resolve_for_inference(name, options) for name in (student, teacher)]
    chat, context = common_chat(stored[0], stored[1:], options.part(ChatFormat)), common_context(stored)
    length = max((_last_turn(item, chat, context).columns for item in filter(_is_answered, items())), default=0)
    generator = Generator(bare(), chat, options, context) if bare_count else None
    if generator:
        length = max(length, generator.width + generator.sampling.max_new_tokens)

    ours, theirs = map(loader_for(stored, options).frozen, stored)
    sampled = itertools.chain.from_iterable(generator(ours, bare(), lambda _, episodes: episodes) if generator else [])

    def episodes_of(item: Conversation) -> Iterable[Episode]:
        return [_last_turn(item, chat, context)] if _is_answered(item) else itertools.islice(sampled, options.samples)

    pairs = ((item, episode) for item in items() for episode in episodes_of(item))
    while chunk := list(itertools.islice(pairs, _ROWS_AT_ONCE)):
        results = compare(ours, theirs, [episode for _, episode in chunk], chat.vocabulary, length)
        for (item, episode), result in zip(chunk, results, strict=True):
            yield _row(item, episode, {name: values.tolist() for name, values in result.items()}, chat)


def _last_turn(item: Conversation, chat: Chat, context: int) -> Episode:
    try:
        episode = chat.turn(item.messages, item.finished, item.sampled)
        check_context(len(episode.prompt), len(episode.completion), context)
    except UserError as error:
        raise UserError(f"{item.row.where}: {error}") from error
    if not len(episode.completion):
        raise UserError(f"{item.row.where} has an empty, unfinished reply, so there is nothing to score.")
    return episode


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
