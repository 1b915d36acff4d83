"""Drawing one token from a distribution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int, PRNGKeyArray

from opd_jax.objectives.divergences import IMPOSSIBLE, LogProbs
from opd_jax.objectives.vocabulary import Logits, Vocabulary

_BLOCK = 256


class Drawing(NamedTuple):
    vocabulary: Vocabulary
    temperature: float  # 0 is greedy
    top_p: float

    def logprobs(self, logits: Logits, merge_stops: bool = False) -> LogProbs:
        return self.vocabulary.logprobs(logits, self.temperature or 1.0, merge_stops)

    def choose(self, key: PRNGKeyArray, index: Array, logprobs: Float32[Array, " vocab"]) -> Array:
        """The token at `index` of the rollout with this `key`."""
        if self.temperature == 0:
            return jnp.argmax(logprobs)
        if self.top_p < 1:
            logprobs = nucleus(logprobs, self.top_p)
        return draw(jax.random.fold_in(key, index), logprobs)


def draw(key: PRNGKeyArray, logprobs: Float32[Array, " vocab"]) -> Int[Array, ""]:
    """Draws a block of tokens, then a token in it: exact, with far fewer random numbers than one per token."""
    padded = jnp.pad(logprobs, (0, -len(logprobs) % _BLOCK), constant_values=IMPOSSIBLE)
    blocks = padded.reshape(-1, _BLOCK)
    block_key, token_key = jax.random.split(key)
    block = jax.random.categorical(block_key, jax.nn.logsumexp(blocks, axis=1))
    return block * _BLOCK + jax.random.categorical(token_key, blocks[block])


def nucleus(logprobs: Float32[Array, " vocab"], top_p: float) -> Float32[Array, " vocab"]:
    """Keeps the fewest likeliest tokens that together have probability `top_p`, and any tied with them."""
    probabilities = jnp.exp(logprobs)

    # Bisects the threshold's bits, which are ordered as positive floats are. A sort would cost more.
    def refine(bit: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (29 - bit))
        enough = jnp.where(probabilities >= higher.view(jnp.float32), probabilities, 0).sum() >= top_p
        return jnp.where(enough, higher, threshold)

    threshold = jax.lax.fori_loop(0, 30, refine, jnp.int32(0))
    return jnp.where(probabilities >= threshold.view(jnp.float32), logprobs, IMPOSSIBLE)
