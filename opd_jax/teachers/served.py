"""A teacher behind a server. It tells the log-probability of each token that stands, and of its own top k."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from opd_jax.data.batch import Episode, spread
from opd_jax.models.feed import MicroBatch
from opd_jax.objectives.divergences import IMPOSSIBLE
from opd_jax.objectives.objective import Supply
from opd_jax.objectives.tokens import Given, Listed
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel import hosts
from opd_jax.parallel.parts import shard_agreed_rows
from opd_jax.parallel.signals import interruptible
from opd_jax.parallel.threads import DaemonPool
from opd_jax.teachers.ahead import Ahead
from opd_jax.teachers.interface import ALTERNATIVES, Feed, Shown, Softmax
from opd_jax.teachers.probes import Probe
from opd_jax.teachers.servers import Entry

_LEAST_REST = 1e-7  # float32 cannot tell less from nothing, in a sum that is nearly 1
_STOP_TOLERANCE = 1e-3  # nats
_RECHECKED = 16  # one request in so many is repeated at another length


class ListedScores(NamedTuple):
    per_position: Listed

    def through_head(self, chunk: Listed, softmax: Softmax) -> Listed:
        return chunk

    def beside(self, student: Given, chunk: Listed, softmax: Softmax) -> Given:
        return student._replace(listed=chunk)

    def shown(self, targets: Int[Array, " tokens"], chunk: Listed, softmax: Softmax) -> Shown:
        return Shown(chunk.own_logprobs, chunk.top_logprobs[:, :ALTERNATIVES], chunk.top_ids[:, :ALTERNATIVES])


class ServedTeacher:
    supplies = Supply.TOP_K

    def __init__(self, probe: Probe, mesh: jax.sharding.Mesh, top_k: int, concurrency: int):
        self.probe, self.server, self.vocabulary = probe, probe.server, probe.server.vocabulary
        self.mesh, self.top_k = mesh, top_k
        self._requests, self._numbers = Ahead(self._ask, DaemonPool(concurrency)), itertools.count(1)

    def expect(self, episode: Episode, step: int) -> None:
        self._requests.start(episode, step)

    def score(self, episodes: Sequence[Episode], feed: Feed) -> Iterator[tuple[MicroBatch, ListedScores]]:
        replies = hosts.together(lambda: self._checked_replies(episodes))
        empty = blank_list(0, self.top_k, self.vocabulary)
        for batch in feed(episodes, []):
            listed = spread(batch.on_host, replies, empty)
            yield batch, ListedScores(shard_agreed_rows(listed, self.mesh))

    def flops(self, episodes: Sequence[Episode]) -> int:
        """None on these devices."""
        return 0

    def _checked_replies(self, episodes: Sequence[Episode]) -> list[Listed]:
        replies = self._requests.results(episodes)
        with interruptible():
            self.probe.check_unchanged()
        return replies

    def _ask(self, episode: Episode) -> Listed:
        """About the episode's trained tokens."""
        start = len(episode.prompts[1])
        ids = episode.prompts[1].tolist() + episode.completion.tolist()
        entries = self.server.entries(ids, start, self.top_k)
        if next(self._numbers) % _RECHECKED == 0:
            self.probe.check_reply(
                ids, start, [entry[token] for entry, token in zip(entries, ids[start:], strict=True)]
            )
        trained = range(len(entries)) if episode.mask is None else np.flatnonzero(episode.mask).tolist()

        listed = blank_list(len(trained), self.top_k, self.vocabulary)
        for row, index in enumerate(trained):
            entry, token = entries[index], ids[start + index]
            listed.logprobs[row] = listed.own_logprobs[row] = entry[token]
            if token in self.vocabulary.stop_ids:
                entry = self._with_other_stops(entry, ids[: start + index])
                listed.logprobs[row] = self._stopping(entry)
            if self.top_k:
                top = self._top(entry)
                listed.top_ids[row, : len(top)], listed.top_logprobs[row, : len(top)] = list(top), list(top.values())
                listed.rest[row] = math.log(max(_unlisted(top), _LEAST_REST))
        return listed

    def _with_other_stops(self, entry: Entry, before: list[int]) -> Entry:
        """vLLM tells only of tokens that stand in the prompt, so a stop token that could matter costs a request."""
        for stop in self.vocabulary.stop_ids:
            if stop not in entry and _unlisted(entry) > _STOP_TOLERANCE * math.exp(self._stopping(entry)):
                entry = self.server.entries([*before, stop], len(before))[0] | entry
        return entry

    def _stopping(self, entry: Entry) -> float:
        return float(np.logaddexp.reduce([entry[stop] for stop in self.vocabulary.stop_ids if stop in entry]))

    def _top(self, entry: Entry) -> Entry:
        """Likeliest first, with stopping as one event."""
        stops, size = self.vocabulary.stop_ids, self.vocabulary.size
        merged = {token: logprob for token, logprob in entry.items() if token not in stops and token < size}
        if any(stop in entry for stop in stops):
            merged[stops[0]] = self._stopping(entry)
        return {token: merged[token] for token in heapq.nlargest(self.top_k, merged, key=merged.__getitem__)}


def blank_list(tokens: int, top_k: int, vocabulary: Vocabulary) -> Listed:
    """A place in the top k that stays empty, as when stop tokens merge, holds a token beyond the vocabulary."""
    top_ids = np.full((tokens, top_k), vocabulary.rows, np.int32)
    logprobs, own_logprobs, rest = np.zeros((3, tokens), np.float32)
    return Listed(logprobs, own_logprobs, top_ids, np.full(top_ids.shape, IMPOSSIBLE, np.float32), rest)


def _unlisted(entry: Entry) -> float:
    """The probability of all other tokens."""
    return 1 - math.fsum(map(math.exp, entry.values()))
