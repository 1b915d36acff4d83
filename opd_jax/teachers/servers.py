"""How to ask vLLM and SGLang for the log-probabilities of given tokens, and how to tell a reply that is wrong."""

import copy
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import urllib3

from opd_jax import config
from opd_jax.errors import TemporaryError, UserError
from opd_jax.objectives.vocabulary import Vocabulary

API_KEY = "OPD_TEACHER_API_KEY"
VLLM_TOP_K = 20  # the default of --max-logprobs
_VLLM_MINUS_INFINITY = -9999.0
_RETRIED = (408, 429, *range(500, 600))
_BACKOFF_SECONDS = 0.5  # doubled for each retry

Entry = dict[int, float]  # the log-probabilities of some tokens at one position


class Connection:
    """JSON over HTTP, from any thread."""

    def __init__(self, url: str, settings: config.Teacher):
        self.url = url.rstrip("/").removesuffix("/v1")
        self.settings = settings
        self._key, self._retries = os.environ.get(API_KEY, "").strip(), settings.retries
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{API_KEY} holds characters that an HTTP header cannot.")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        timeout = urllib3.Timeout(connect=min(10, settings.timeout), read=settings.timeout)
        self._pool = urllib3.PoolManager(headers=headers, maxsize=settings.concurrency, timeout=timeout)

    def __call__(self, path: str, body: dict[str, Any] | None = None, patient: bool = True) -> Any:
        retry = urllib3.Retry(
            total=self._retries if patient else min(2, self._retries),
            status_forcelist=_RETRIED,
            allowed_methods=None,  # scoring changes nothing, so a POST may be repeated
            backoff_factor=_BACKOFF_SECONDS,
            backoff_jitter=_BACKOFF_SECONDS,
            raise_on_status=False,
        )
        try:
            method = "POST" if body else "GET"
            reply = self._pool.request(method, self.url + path, json=body, retries=retry, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            raise self.error(f"did not answer: {getattr(error, 'reason', error)}", temporary=True) from None
        if reply.status in (401, 403):
            raise self.error(f"answered {reply.status}. Set {API_KEY} to its API key.")
        if reply.status != 200:
            text = reply.data.decode(errors="replace")
            raise self.error(f"answered {reply.status} to {path}: {text}", temporary=reply.status in _RETRIED)
        with self.reading():
            return reply.json()

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self.error(f"sent a reply of another form than vLLM's or SGLang's: {error!r}") from None

    def error(self, problem: str, temporary: bool = False) -> UserError:
        if self._key:  # a server may quote the request
            problem = problem.replace(self._key, "[key]")
        return (TemporaryError if temporary else UserError)(f"The teacher at {self.url} {problem:.600}")


class Server(ABC):
    spare_positions: int  # of its context, which a request cannot fill

    def __init__(self, connection: Connection, card: dict[str, Any], base: dict[str, Any], vocabulary: Vocabulary):
        """`card` is an entry of /v1/models. If that is a LoRA, `base` is its base's, and otherwise the same."""
        self.connection, self.vocabulary = connection, vocabulary
        self.model: str = card["id"]
        self.is_lora = card is not base
        self.context: int = (base.get("max_model_len") or sys.maxsize) - self.spare_positions

    def on_new_connection(self) -> Self:
        server = copy.copy(self)
        server.connection = Connection(self.connection.url, self.connection.settings)
        return server

    @abstractmethod
    def _tokenize(self, text: str) -> list[int]: ...

    @abstractmethod
    def _entries(self, ids: list[int], start: int, top_k: int) -> list[Entry]: ...

    def entries(self, ids: list[int], start: int, top_k: int = 0) -> list[Entry]:
        """For each of `ids[start:]`: that token, the likeliest ones, and what the server tells of stop tokens."""
        with self.connection.reading():
            entries = self._entries(ids, start, top_k)
            if len(entries) != len(ids) - start:
                raise self.connection.error(f"scored {len(entries)} tokens of {len(ids) - start}.")
            for position, entry in enumerate(entries, start):
                if ids[position] not in entry:
                    raise self.connection.error(f"scored another token than {ids[position]} at position {position}.")
                if len(entry) < min(top_k, self.vocabulary.size):
                    raise self.connection.error(f"listed {len(entry)} of its top {top_k} at position {position}.")
                for value in entry.values():
                    if value is None or not _VLLM_MINUS_INFINITY < value < 1e-3:
                        raise self.connection.error(f"gave {value} as a log-probability at position {position}.")
        return entries

    def check_tokens(self, text: str, ours: list[int]) -> None:
        with self.connection.reading():
            theirs = self._tokenize(text)[-len(ours) :]  # it may put a token of its own first
        if len(theirs) != len(ours) or not all(map(self._is_same, ours, theirs)):
            raise self.connection.error(
                f"has another tokenizer than teacher.model. Name the model that it serves, {self.model}."
            )

    def check_name(self) -> None:
        """A request to SGLang names no model, so it would be answered by whichever is there."""
        with self.connection.reading():
            names = [card["id"] for card in self.connection("/v1/models")["data"]]
        if self.model not in names:
            raise self.connection.error(f"no longer serves {self.model}, but {', '.join(names) or 'nothing'}.")

    def check_room(self, tokens: int, top_k: int) -> None:
        """That it will take a run's requests. Its cache may be smaller than its context, so the longest is tried."""
        advice = "Lower max_new_tokens, or start it with a longer context and a cache that holds it."
        if tokens > self.context:
            raise self.connection.error(f"takes {self.context} tokens at most, and this needs {tokens}. {advice}")
        self.entries([0, 0], 1, top_k)
        try:
            self.entries([0] * tokens, tokens - 1)
        except UserError as error:
            raise type(error)(f"{error} That was a request of {tokens} tokens. {advice}") from None

    def _is_same(self, sent: int, echoed: int) -> bool:
        return sent == echoed


class Vllm(Server):
    spare_positions = 1

    def _tokenize(self, text: str) -> list[int]:
        return self.connection("/tokenize", {"model": self.model, "prompt": text, "add_special_tokens": False})[
            "tokens"
        ]

    def _entries(self, ids: list[int], start: int, top_k: int) -> list[Entry]:
        # Stop tokens merge into one, so a few more are needed. Even the likeliest alone often shows how it would stop.
        count = max(top_k, min(top_k + len(self.vocabulary.stop_ids) - 1, VLLM_TOP_K))
        request = {"model": self.model, "prompt": ids, "max_tokens": 1, "temperature": 1.0, "prompt_logprobs": count}
        listed = self.connection("/v1/completions", request)["choices"][0]["prompt_logprobs"]
        return [{int(token): each["logprob"] for token, each in entry.items()} for entry in listed[start:]]


class Sglang(Server):
    spare_positions = 7  # its max_req_input_len is six under, and a request must be shorter than that

    def _tokenize(self, text: str) -> list[int]:
        return [token for _, token, _ in self._generate(text=text, logprob_start_len=0)["input_token_logprobs"]]

    def _entries(self, ids: list[int], start: int, top_k: int) -> list[Entry]:
        stops = list(self.vocabulary.stop_ids)
        found = self._generate(
            input_ids=ids,
            logprob_start_len=start - 1,  # its first entry is null wherever it starts
            top_logprobs_num=top_k and min(top_k + len(stops) - 1, self.vocabulary.size),
            token_ids_logprob=stops,
        )
        entries = [
            {sent if self._is_same(sent, token) else token: logprob}
            for sent, (logprob, token, _) in zip(ids[start:], found["input_token_logprobs"][1:], strict=True)
        ]
        for sent, entry in zip(ids[start:], entries, strict=True):
            if sent not in entry:
                raise self.connection.error(f"scored another token than {sent}.")
        for name in ["input_token_ids_logprobs", "input_top_logprobs"] if top_k else ["input_token_ids_logprobs"]:
            for entry, listed in zip(entries, found[name][1:], strict=True):
                entry.update({token: logprob for logprob, token, _ in listed} | entry)
        return entries

    def _generate(self, **request: Any) -> dict[str, Any]:
        request |= {"sampling_params": {"max_new_tokens": 0, "temperature": 1.0}, "return_logprob": True}
        if self.is_lora:
            request["lora_path"] = self.model  # the adapter's name, despite the key
        return self.connection("/generate", request)["meta_info"]

    def _is_same(self, sent: int, echoed: int) -> bool:
        """It echoes the vocabulary's last id as 0."""
        return sent == echoed or (echoed == 0 and sent == self.vocabulary.size - 1)


_KINDS: dict[str, type[Server]] = {"vllm": Vllm, "sglang": Sglang}


def connect(url: str, model: str, vocabulary: Vocabulary, settings: config.Teacher) -> Server:
    """`model` chooses among several that the server may have."""
    connection = Connection(url, settings)
    with connection.reading():
        cards = {card["id"]: card for card in connection("/v1/models", patient=False)["data"]}
        if model not in cards and len(cards) != 1:
            names = ", ".join(cards) or "nothing"
            raise connection.error(f"serves {names}. Serve one model, or one under the name {model}.")
        card = cards.get(model) or next(iter(cards.values()))
        if card["owned_by"] not in _KINDS:
            raise connection.error(f"is neither vLLM nor SGLang, but {card['owned_by']!r}.")
        base = cards.get(card["parent"], {}) if card.get("parent") else card
        return _KINDS[card["owned_by"]](connection, card, base, vocabulary)
