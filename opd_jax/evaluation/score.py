"""`opd score`: what the teacher makes of each token of the student's answers."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opd_jax.checkpoints.compatibility import check_context
from opd_jax.checkpoints.resolve import resolve_served
from opd_jax.checkpoints.stored import ServedModel, StoredModel
from opd_jax.checkpoints.usage import as_trained, check_environment
from opd_jax.config import ChatFormat, Inference, Teacher
from opd_jax.data.batch import Episode
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation, has_reply, to_conversation
from opd_jax.data.hidden import hidden_columns
from opd_jax.data.messages import Transcript, as_columns
from opd_jax.data.oversize import check_prompt, shortened, too_long
from opd_jax.data.transcripts import recorded_episode
from opd_jax.errors import UserError
from opd_jax.fingerprints import checksum
from opd_jax.parallel import hosts
from opd_jax.parallel.parts import my_part
from opd_jax.rollouts.completions import Data, given_rows
from opd_jax.rollouts.generate import Generator, loader_for, messages_of, resolve_for_inference
from opd_jax.teachers.compare import compare
from opd_jax.teachers.find import FoundTeacher, find_teachers
from opd_jax.teachers.interface import Feature
from opd_jax.teachers.servers import VLLM_TOP_K

_ROWS_AT_ONCE = 256
_NUMBERS = ("penalty", "reverse_kl", "student_logprobs", "teacher_logprobs")


def score(
    student: str | Path, teacher: str | Path, data: Data, teacher_url: str = "", **options: Any
) -> list[dict[str, Any]]:
    """Scores each row's last assistant turn, or for a bare prompt the student's own samples.

    `options` are the fields of `config.Inference`. Scores are always those of temperature 1.
    """
    return list(scored_rows(student, teacher, data, Inference.read(options), teacher_url))


def resolve_teacher(teacher: str | Path, url: str, options: Inference) -> StoredModel | ServedModel:
    if url:
        return resolve_served(teacher, Teacher.read({"url": url}).url)
    return resolve_for_inference(teacher, options.model_copy(update={"base": ""}))  # --base is the student's


def scored_rows(
    student: str | Path, teacher: str | Path, data: Data, given: Inference, teacher_url: str = ""
) -> Iterator[dict[str, Any]]:
    """On several hosts, each scores a part, and all get every row."""
    stored, theirs = resolve_for_inference(student, given), resolve_teacher(teacher, teacher_url, given)
    options = as_trained(given, stored.usage)
    hidden = hidden_columns(stored.usage.get("teachers_column", ""), options.environment)
    chat, (found,) = hosts.together(lambda: find_teachers(stored, [theirs], options.part(ChatFormat), Teacher()))
    local = [stored, found.stored] if found.stored else [stored]

    def items() -> Iterator[Conversation]:
        """The data is read again for each pass, so that it is never all in memory."""
        for row in given_rows(data, given):
            # A reply that is given has its own prompt. Only a bare prompt gets the student's habitual one.
            answered = has_reply(to_conversation(row, given, hidden=hidden), given)
            yield to_conversation(row, given if answered else options, completed=answered, hidden=hidden)

    def bare() -> Iterator[Conversation]:
        return itertools.filterfalse(_is_answered, items())

    models = [stored.identity, found.identity]
    contents = checksum(item.messages for item in items())
    hosts.check_agreement(
        {"the models": models, "the data": contents, "the options": options.model_dump(exclude={"template", "base"})}
    )
    context = min(stored.architecture.context, found.context)
    length = max((_last_turn(item, chat, context).columns for item in filter(_is_answered, items())), default=0)
    clip = "max_new_tokens" not in given.model_fields_set
    if next(bare(), None):
        check_environment(options, stored.usage)
    generator = Generator(bare(), chat, options, context, clip) if next(bare(), None) else None
    if generator and generator.agent:
        found.check_supports([Feature.MANY_TURNS])
    if generator:
        length = max(length, generator.width + generator.sampling.max_new_tokens)
    hosts.together(lambda: found.check_room(length + 1))

    loader = loader_for(local, options)
    ours, scorer = loader.frozen(stored), found.load(loader)
    written = generator(ours, bare(), lambda _, episodes: [_as_lists(each) for each in episodes]) if generator else []
    sampled = (_from_lists(*lists) for chunk in written for lists in chunk)

    def episodes_of(item: Conversation) -> Iterable[Episode]:
        return [_last_turn(item, chat, context)] if _is_answered(item) else itertools.islice(sampled, options.samples)

    pairs = ((item, episode) for item in items() for episode in episodes_of(item))
    part, notes = my_part(ours.mesh), {"kl_top_k": VLLM_TOP_K} if found.server else {}
    while chunk := list(itertools.islice(pairs, _ROWS_AT_ONCE * part.parts)):
        own = chunk[len(chunk) * part.number // part.parts : len(chunk) * (part.number + 1) // part.parts]
        episodes = [_for_teacher(item, episode, found) for item, episode in own]
        results = compare(ours, scorer, episodes, chat.vocabulary, length)
        rows = [
            _row(item, episode, result, chat, found.chat) | notes
            for (item, episode), result in zip(own, results, strict=True)
        ]
        yield from itertools.chain(*part.gather(rows))


def _as_lists(episode: Episode) -> list[Any]:
    """For passing between hosts."""
    mask = None if episode.mask is None else episode.mask.tolist()
    return [episode.prompt.tolist(), episode.completion.tolist(), bool(episode.finished), mask, episode.transcript]


def _from_lists(prompt: list[int], completion: list[int], finished: bool, mask: Any, transcript: Any) -> Episode:
    episode = Episode(np.array(prompt, np.int32), np.array(completion, np.int32), finished)
    return replace(episode, mask=mask and np.array(mask), transcript=transcript and Transcript(*transcript))


def _last_turn(item: Conversation, chat: Chat, context: int) -> Episode:
    check_prompt(item, item.messages[:-1], chat, context)
    if shortened(item.messages[-1], chat, context) != item.messages[-1]:
        raise too_long(item, "reply", context)
    try:
        episode = recorded_episode(item, chat) or chat.turn(item.messages, item.finished, item.sampled)
        check_context(len(episode.prompt), len(episode.completion), context)
    except UserError as error:
        raise UserError(f"{item.row.where}: {error}") from error
    if not len(episode.completion):
        raise UserError(f"{item.row.where} has an empty, unfinished reply, so there is nothing to score.")
    return episode


def _is_answered(item: Conversation) -> bool:
    return item.messages[-1]["role"] == "assistant"


def _for_teacher(item: Conversation, episode: Episode, teacher: FoundTeacher) -> Episode:
    if not teacher.aligner:
        return episode
    if episode.mask is not None:
        teacher.check_supports([Feature.MANY_TURNS])
    messages = item.messages[:-1] if _is_answered(item) else item.prompt
    return replace(episode, teacher_prompt=teacher.chat.prompts([messages])[0])


def _row(
    item: Conversation, episode: Episode, result: dict[str, np.ndarray], chat: Chat, teacher_chat: Chat
) -> dict[str, Any]:
    """What a teacher with another tokenizer cannot say of a token is None."""
    favourites = [
        [{"token": teacher_chat.decode([token]), "logprob": logprob} for token, logprob in zip(*top, strict=True)]
        for top in zip(result["teacher_top_ids"].tolist(), result["teacher_top_logprobs"].tolist(), strict=True)
    ]
    row = {
        **as_columns(item.messages if _is_answered(item) else messages_of(item, episode, chat)),
        "finished": episode.finished,
        "token_ids": episode.completion.tolist(),
        "tokens": chat.pieces(episode.completion),
        **{name: [None if math.isnan(value) else value for value in result[name].tolist()] for name in _NUMBERS},
        "teacher_top": favourites,
    }
    if "scored" in result:
        row["teacher_top"] = [top if scored else [] for top, scored in zip(favourites, result["scored"], strict=True)]
        row["aligned_share"] = float(result["scored"].mean())
    if episode.mask is not None:  # an environment's tokens have no scores
        row["from_environment"] = (~episode.mask).tolist()
        for name in (*_NUMBERS, "teacher_top"):
            values = iter(row[name])
            row[name] = [next(values) if written else None for written in episode.mask]
    return row
