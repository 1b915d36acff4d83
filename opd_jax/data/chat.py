"""From conversations to token ids and back. Text is tokenised once; after that only ids are passed on."""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from opd_jax.data.batch import Episode, Ids
from opd_jax.data.cells import is_blank
from opd_jax.data.controls import MARK, Guard, control_tokens, reader_of_marks
from opd_jax.data.messages import Message, is_trained
from opd_jax.data.prefix_space import without_prefix_space
from opd_jax.data.template import (
    OPEN_THINKING,
    Template,
    is_cut_mid_thought,
    with_fixed_date,
    without_fixed_date,
    written,
)
from opd_jax.data.tokenization import Tokenization
from opd_jax.errors import UserError
from opd_jax.fingerprints import checksum
from opd_jax.objectives.vocabulary import Vocabulary

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ {'system': '\\n\\n', 'assistant': eos_token}.get(message.role, '') }}{% endfor %}"
)


class Chat:
    """The one chat format of a run, for models with at least `rows` rows in their embedding tables."""

    def __init__(self, tokenization: Tokenization, rows: int):
        self.tokenizer = tokenization.tokenizer
        self.size = min(rows, max(self.tokenizer.get_vocab().values()) + 1)
        self.starts_with_bos = self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]
        plain = "{{ bos_token }}" + _PLAIN_TEMPLATE if self.starts_with_bos else _PLAIN_TEMPLATE
        self.template = with_fixed_date(tokenization.template or plain)
        self.fingerprint = checksum([without_fixed_date(self.template)])
        self._template = Template(self.template, self.tokenizer.special_tokens_map)
        self.end_of_turn = self._template.end_of_turn

        # A base model given a chat template does not list that template's end of turn.
        added = {index: token for token, index in self.tokenizer.get_added_vocab().items()}
        ends = [int(token) for token in self.encode(self.end_of_turn) if token in added]
        self.stop_ids = tuple(dict.fromkeys(ends[:1] + [token for token in tokenization.stop_ids if token < self.size]))
        if not self.stop_ids:
            raise UserError("No stop token is known. Set eos_token in the model's tokenizer_config.json.")
        self.vocabulary = Vocabulary(self.size, rows, self.stop_ids)
        self.tokenization = replace(tokenization, template=self.template, stop_ids=self.stop_ids)

        self._stops = {added[token] for token in self.stop_ids if token in added}
        self._controls = control_tokens(self.tokenizer) | self._stops
        self.guard = Guard(self._controls)  # marks text so that `encode` finds no control token in it
        # A reply may use control tokens, such as Llama's <|python_tag|>, but not to begin or end a turn.
        around_turns = {token for token in self._controls if token in self._template.exchange}
        self._guard_reply = Guard((around_turns | self._stops) - {"<think>", "</think>"})
        # A tool's result comes from outside, so it may not even close the tags that the template puts around it.
        self._tags = {token for token in added.values() if re.fullmatch("<.+>", token) and token in self.template}
        self._guard_result = Guard(self._controls | self._tags)
        self._guard_sample = Guard(self._stops)

    @functools.cached_property
    def identity(self) -> str:
        """Differs between chats that could give other ids for the same messages."""
        libraries = [version(name) for name in ("transformers", "tokenizers")]
        return hashlib.sha256(repr((self.tokenization, self.size, libraries)).encode()).hexdigest()

    @functools.cached_property
    def tokens_fingerprint(self) -> str:
        """Of the vocabulary and the stop tokens."""
        return checksum([sorted(self.tokenizer.get_vocab().items()), sorted(self.stop_ids)])

    def render(self, messages: Sequence[Message], reply_due: bool = True) -> str:
        """The text to show."""
        return self.render_guarded(messages, reply_due).replace(MARK, "")

    def render_guarded(self, messages: Sequence[Message], reply_due: bool = True) -> str:
        """The text to `encode`, whole or in part: only the template's own control tokens will become such."""
        return self._template.render([self._guarded(message) for message in messages], reply_due)

    def _guarded(self, message: Message) -> Message:
        if message["role"] == "tool":
            return self._guard_result(message)
        if message["role"] != "assistant":
            return self.guard(message)
        content = message["content"]
        for stop in self._stops:  # the template writes the end of the turn
            content = content.removesuffix(stop)
        return self._guard_reply(message | {"content": content})

    def encode(self, text: str) -> Ids:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[Ids]:
        """Adds no special tokens: the template has written those."""
        if any(MARK in text for text in texts):
            lists = [each.ids for each in self._reader_of_marks.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
            lists = encoded["input_ids"]
        all_ids = [np.array(ids, np.int32) for ids in lists]
        for ids in all_ids:
            if ids.max(initial=0) >= self.size:
                token = self.tokenizer.convert_ids_to_tokens(int(ids.max()))
                raise UserError(f"A model has no embedding for the token {token}. Use a chat template without it.")
        return all_ids

    @functools.cached_property
    def _reader_of_marks(self) -> Tokenizer:
        return reader_of_marks(self.tokenizer, self._controls | self._tags)

    @functools.cached_property
    def _reader_of_continuations(self) -> Tokenizer:
        return Tokenizer.from_str(json.dumps(without_prefix_space(json.loads(self._reader_of_marks.to_str()))))

    def prompts(self, conversations: Sequence[Sequence[Message]]) -> list[Ids]:
        texts = [self.render_guarded(messages) for messages in conversations]
        return self.encode_all(texts) if texts else []

    def decode(self, ids: Ids | list[int]) -> str:
        return self.tokenizer.decode(np.asarray(ids).tolist(), clean_up_tokenization_spaces=False)

    def pieces(self, ids: Ids) -> list[str]:
        """Each token's text. A character that spans several tokens belongs to the last; the others get ""."""
        stream = DecodeStream(skip_special_tokens=False)
        pieces = [stream.step(self.tokenizer.backend_tokenizer, token) or "" for token in ids.tolist()]
        if pieces:  # an unfinished character at the end
            pieces[-1] += self.decode(ids)[sum(map(len, pieces)) :]
        return pieces

    def reply(self, episode: Episode) -> str:
        """A rollout's text, without its stop token, and with the <think> that its prompt may have opened.

        Of many turns, it is the last.
        """
        if episode.transcript:
            return episode.transcript.messages[-1]["content"]
        opened = OPEN_THINKING.search(self.decode(episode.prompt[-8:]))
        text = self._decode_after(episode.prompt, episode.completion[: -1 if episode.finished else None])
        return opened[0] + text if opened else text.removeprefix(self._template.space_before_reply)

    def _decode_after(self, prompt: Ids, ids: Ids) -> str:
        """SentencePiece drops a text's first space. Here it stays, unless encoding would put one there by itself."""
        last = self.decode(prompt[-1:])
        has_space = self.decode([*prompt[-1:], *ids[:1]]) == f"{last} {self.decode(ids[:1])}"
        if has_space and not self.decode(self.encode(f"{last}a")).endswith(f"{last} a"):
            return " " + self.decode(ids)
        return self.decode(ids)

    def turn(self, messages: Sequence[Message], finished: bool = True, verbatim: bool = False) -> Episode:
        """The last message, an assistant's, as the completion of everything before it."""
        prompt_text, text, finished = self._turn_texts(messages, finished, verbatim)
        prompt, joined = self.encode_all([prompt_text, prompt_text + text])
        completion = joined[len(prompt) :]
        if not np.array_equal(joined[: len(prompt)], prompt):  # a token spans the end of the prompt
            completion = np.array(self._reader_of_continuations.encode(text, add_special_tokens=False).ids)
        if finished:
            stops = np.flatnonzero(np.isin(completion, self.stop_ids))
            completion = completion[: stops[-1] + 1] if len(stops) else np.append(completion, self.stop_ids[:1])
        return Episode(prompt, completion.astype(np.int32), finished)

    def _turn_texts(self, messages: Sequence[Message], finished: bool, verbatim: bool) -> tuple[str, str, bool]:
        """The prompt, the reply, and whether it comes to an end."""
        guarded, reply = [self._guarded(message) for message in messages], messages[-1]
        prompt = self._template.render(guarded[:-1])
        finished = finished and (verbatim or not is_cut_mid_thought(reply))
        if finished and (reply.get("tool_calls") or not verbatim):
            return prompt, self._template.reply(guarded, prompt), True
        if reply.get("tool_calls"):
            raise UserError("A reply that is unfinished cannot have tool_calls.")
        text = self._guard_sample(written(reply)) if verbatim else written(guarded[-1])
        if not finished and is_blank(reply["content"]):  # all that there is may be reasoning_content
            text = text.removesuffix("\n</think>\n\n")
        return prompt, self._template.continuing(prompt, text) + (self.end_of_turn if finished else ""), finished

    def check(self, messages: Sequence[Message], finished: bool = True, verbatim: bool = False) -> None:
        """Refuses what `episodes` would for the template's sake, at less cost."""
        for turn in _trained_turns(messages, finished, verbatim):
            self._turn_texts(*turn)

    def turns(self, messages: Sequence[Message], finished: bool = True, verbatim: bool = False) -> list[Episode]:
        """One for each assistant turn whose weight is not 0."""
        return [self.turn(*turn) for turn in _trained_turns(messages, finished, verbatim)]

    def episodes(self, messages: Sequence[Message], finished: bool = True, verbatim: bool = False) -> list[Episode]:
        """Every assistant turn whose weight is not 0, in the context it has when sampled.

        That is one episode, unless the template rewrites earlier turns, as Qwen3's drops their thinking.
        """
        episodes: list[Episode] = []
        for episode in self.turns(messages, finished, verbatim):
            if episodes and (joined := _join(episodes[-1], episode)):
                episodes[-1] = joined
            else:
                episodes.append(episode)
        return [episode for episode in episodes if len(episode.completion)]


def _trained_turns(
    messages: Sequence[Message], finished: bool, verbatim: bool
) -> Iterator[tuple[Sequence[Message], bool, bool]]:
    """The arguments of `Chat.turn`. Only the last message can be unfinished or verbatim."""
    for end, message in enumerate(messages, 1):
        if is_trained(message):
            yield (messages, finished, verbatim) if end == len(messages) else (messages[:end], True, False)


def _join(earlier: Episode, turn: Episode) -> Episode | None:
    so_far = np.concatenate([earlier.prompt, earlier.completion])
    if not np.array_equal(turn.prompt[: len(so_far)], so_far):
        return None
    between = turn.prompt[len(so_far) :]
    mask = np.ones(len(earlier.completion), bool) if earlier.mask is None else earlier.mask
    return Episode(
        earlier.prompt,
        np.concatenate([earlier.completion, between, turn.completion]),
        turn.finished,
        mask=np.concatenate([mask, np.zeros(len(between), bool), np.ones(len(turn.completion), bool)]),
    )
