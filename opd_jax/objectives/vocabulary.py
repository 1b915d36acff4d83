"""From a head's logits to the distribution that is sampled and compared."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from opd_jax.objectives.divergences import IMPOSSIBLE, LogProbs, PerToken, pick
from opd_jax.parallel.devices import platform

Logits = Float32[Array, "*tokens _rows"]
Pair = tuple[Float32[Array, "*tokens 1"], Float32[Array, "*tokens 1"]]


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that all models of a run share."""

    size: int  # real tokens
    rows: int  # of the smallest head; rows beyond `size` are padding
    stop_ids: tuple[int, ...]

    def logprobs(self, logits: Logits, temperature: float, merge_stops: bool = False) -> LogProbs:
        """Normalised over the real tokens.

        `merge_stops` makes stopping one event, held by the first stop token, as models may stop in different words.
        """
        apart, stops = self._normalised(logits, temperature)
        if not merge_stops or len(self.stop_ids) == 1:
            return apart
        ids, stop = jnp.arange(self.rows), jax.nn.logsumexp(stops, axis=-1, keepdims=True)
        return jnp.where(ids == self.stop_ids[0], stop, jnp.where(self.is_stop(ids), IMPOSSIBLE, apart))

    def gradient(
        self,
        logits: Logits,
        temperature: float,
        merge_stops: bool,
        to_logprobs: Callable[[PerToken], LogProbs],
        weights: PerToken,
    ) -> Logits:
        """The gradient of sum(weights * losses) for the logits, given the function that gives it for their `logprobs`.

        With that as g, it is (g - p * sum(g)) / temperature. g is computed anew for each use, behind a barrier,
        since XLA would write an array with several uses to memory.
        """
        ids, (apart, stops) = jnp.arange(self.rows), self._normalised(logits, temperature)
        merged = self.stop_ids if merge_stops and len(self.stop_ids) > 1 else ()
        for_total, for_stop, for_rest = jax.lax.optimization_barrier((weights,) * 3)
        impossible = self.is_stop(ids) & (ids != merged[0]) if merged else False
        total = jnp.where(impossible, 0, to_logprobs(for_total)).sum(-1, keepdims=True)
        g = to_logprobs(for_rest)
        if merged:  # each stop token takes its share of the gradient of stopping
            to_stopping = pick(to_logprobs(for_stop), jnp.full(weights.shape, merged[0]))
            to_stops = to_stopping[..., None] * jax.nn.softmax(stops)
            for place, stop_id in enumerate(merged):
                g = jnp.where(ids == stop_id, to_stops[..., place, None], g)
        gradient = jnp.where(ids < self.size, g - jnp.exp(apart) * total, 0) * (1 / temperature)
        return jnp.pad(gradient, [(0, 0)] * (logits.ndim - 1) + [(0, logits.shape[-1] - self.rows)])

    def is_stop(self, tokens: Int[Array, "*tokens"]) -> Bool[Array, "*tokens"]:
        return functools.reduce(jnp.logical_or, [tokens == each for each in self.stop_ids])

    def merged_ids(self, tokens: Int[Array, "*tokens"]) -> Int[Array, "*tokens"]:
        """Where to look tokens up once the stop tokens are merged."""
        return jnp.where(self.is_stop(tokens), self.stop_ids[0], tokens)

    def _normalised(self, logits: Logits, temperature: float) -> tuple[LogProbs, Float32[Array, "*tokens stops"]]:
        """Each token's log-probability, and the stop tokens' again on their own."""

        def scaled(logits: Array, ids: Array) -> Array:
            return jnp.where(ids < self.size, logits * (1 / temperature), IMPOSSIBLE)

        every = scaled(logits[..., : self.rows], jnp.arange(self.rows))
        stops = scaled(jnp.stack([logits[..., each] for each in self.stop_ids], -1), jnp.array(self.stop_ids))
        peak, total = _peak_and_total(every)
        log_total = jnp.log(total)
        return every - peak - log_total, stops - peak - log_total


def _peak_and_total(x: Logits) -> Pair:
    """max(x), and sum(exp(x - max(x))). A GPU takes both in one pass over memory."""
    if platform() != "gpu":
        peak = x.max(-1, keepdims=True)
        return peak, jnp.exp(x - peak).sum(-1, keepdims=True)

    def merge(one: Pair, other: Pair) -> Pair:
        (peak, total), (other_peak, other_total) = one, other
        decay = jnp.exp(-jnp.abs(peak - other_peak))
        merged = jax.lax.select(peak > other_peak, total + decay * other_total, decay * total + other_total)
        return jnp.maximum(peak, other_peak), merged

    peak, total = jax.lax.reduce((x, jnp.ones_like(x)), (IMPOSSIBLE, 0.0), merge, [x.ndim - 1])
    return peak[..., None], total[..., None]
