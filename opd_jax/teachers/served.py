"""A teacher behind a server. It tells the log-probability of each given token, and of its own top k."""

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from opd_jax.data.batch import Episode, spread
from opd_jax.models.feed import MicroBatch
from opd_jax.objectives.divergences import IMPOSSIBLE
from opd_jax.objectives.inputs import LossInputs, ServedLogprobs
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel import hosts
from opd_jax.parallel.parts import shard_agreed_rows
from opd_jax.parallel.signals import interruptible
from opd_jax.parallel.threads import DaemonPool
from opd_jax.teachers.ahead import Ahead
from opd_jax.teachers.interface import ALTERNATIVES, Feature, Softmax, Teacher, TeacherReport
from opd_jax.teachers.probes import Probe
from opd_jax.teachers.servers import Entry

_LEAST_REST = 1e-7  # float32 cannot tell less from nothing, in a sum that is nearly 1
_STOP_TOLERANCE = 1e-3  # nats
_RECHECKED = 16  # one request in so many is repeated at another length


class ServedScores(NamedTuple):
    per_position: ServedLogprobs

    def apply_head(self, chunk: ServedLogprobs, softmax: Softmax) -> ServedLogprobs:
        return chunk

    def add_to(self, student: LossInputs, chunk: ServedLogprobs, softmax: Softmax) -> LossInputs:
        return student._replace(served=chunk)

    def report(self, targets: Int[Array, " tokens"], chunk: ServedLogprobs, softmax: Softmax) -> TeacherReport:
        return TeacherReport(chunk.own_logprobs, chunk.top_logprobs[:, :ALTERNATIVES], chunk.top_ids[:, :ALTERNATIVES])


class ServedTeacher(Teacher):
    unsupported: ClassVar = {
        Feature.WHOLE_DISTRIBUTION: "cannot have it from a server, which gives only its top k. Set loss.top_k=20, or "
        "choose loss.name=sampled_reverse_kl without loss.baseline",
        Feature.TEMPERATURE: "means nothing with a served teacher, which scores at temperature 1",
        Feature.EMA: "means nothing with a served teacher",
    }

    def __init__(self, probe: Probe, mesh: jax.sharding.Mesh, top_k: int, concurrency: int):
        self.probe, self.server, self.vocabulary = probe, probe.server, probe.server.vocabulary
        self.mesh, self.top_k = mesh, top_k
        self._requests, self._numbers = Ahead(self._ask, DaemonPool(concurrency)), itertools.count(1)
        self._step = self._probed_step = 0  # 0 outside training

    def expect(self, episode: Episode, step: int) -> None:
        self._step = step
        self._requests.start(episode, step)

    def prepare(self, episodes: Sequence[Episode], batches: Sequence[MicroBatch]) -> list[ServedLogprobs]:
        replies = hosts.together(lambda: self._checked_replies(episodes))
        empty = blank_logprobs(0, self.top_k, self.vocabulary)
        return [spread(batch.on_host, replies, empty) for batch in batches]

    def score(self, prepared: ServedLogprobs) -> ServedScores:
        return ServedScores(shard_agreed_rows(prepared, self.mesh))

    def _checked_replies(self, episodes: Sequence[Episode]) -> list[ServedLogprobs]:
        replies = self._requests.results(episodes)
        # Once a step: after its first update, a failure could no longer save the last whole step.
        if self._step != self._probed_step or (episodes and not self._step):
            with interruptible():
                self.probe.check_unchanged()
            self._probed_step = self._step
        return replies

    def _ask(self, episode: Episode) -> ServedLogprobs:
        """About the episode's trained tokens."""
        start = len(episode.prompts[1])
        ids = episode.prompts[1].tolist() + episode.completion.tolist()
        entries = self.server.entries(ids, start, self.top_k)
        if next(self._numbers) % _RECHECKED == 0:
            self.probe.check_reply(
                ids, start, [entry[token] for entry, token in zip(entries, ids[start:], strict=True)]
            )
        trained = range(len(entries)) if episode.mask is None else np.flatnonzero(episode.mask).tolist()

        listed = blank_logprobs(len(trained), self.top_k, self.vocabulary)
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
        """vLLM tells only of tokens that are in the prompt, so a stop token that could matter costs a request."""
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


def blank_logprobs(tokens: int, top_k: int, vocabulary: Vocabulary) -> ServedLogprobs:
    """A place in the top k that stays empty, as when stop tokens merge, holds a token beyond the vocabulary."""
    top_ids = np.full((tokens, top_k), vocabulary.rows, np.int32)
    logprobs, own_logprobs, rest = np.zeros((3, tokens), np.float32)
    return ServedLogprobs(logprobs, own_logprobs, top_ids, np.full(top_ids.shape, IMPOSSIBLE, np.float32), rest)


def _unlisted(entry: Entry) -> float:
    """The probability of all other tokens."""
    return 1 - math.fsum(map(math.exp, entry.values()))
