"""From rewards to advantages, and other sums along a sequence."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.signal import lfilter

Span = Literal["future", "past", "mean"]


def discounted_returns(
    rewards: Float[Array, "rows length"],
    mask: Bool[Array, "rows length"],
    segments: Int[Array, "rows length"],
    discount: float,
) -> Float[Array, "rows length"]:
    """A_t = sum_k discount^k * r_(t+k), over the masked-in tokens of t's own segment. Zero elsewhere."""
    continues = jnp.pad(segments[:, :-1] == segments[:, 1:], ((0, 0), (0, 1)))
    decay = continues * jnp.where(mask, discount, 1.0)

    def compose(later: tuple[Array, Array], earlier: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] * later[0], earlier[1] + earlier[0] * later[1]

    _, returns = jax.lax.associative_scan(compose, (decay, jnp.where(mask, rewards, 0)), reverse=True, axis=1)
    return jnp.where(mask, returns, 0)


def along_sequence(
    span: Span,
    values: Float[Array, "rows length"],
    mask: Bool[Array, "rows length"],
    segments: Int[Array, "rows length"],
    discount: float | None,
) -> Float[Array, "rows length"]:
    """The discounted sum over a sequence's later tokens, the plain sum over its earlier ones, or the mean over all."""

    def later(values: Array, discount: float = 1.0) -> Array:
        return discounted_returns(values, mask, segments, discount) - values

    def earlier(values: Array) -> Array:
        return discounted_returns(values[:, ::-1], mask[:, ::-1], segments[:, ::-1], 1.0)[:, ::-1] - values

    if span == "mean":
        total, count = (earlier(each) + each + later(each) for each in (values, mask.astype(values.dtype)))
        return total / jnp.maximum(count, 1)
    if span == "past":
        return earlier(values)
    assert discount is not None
    return later(values, discount)


class Horizons:
    """How many tokens a rollout can expect after each position, discounted. Its own length must not tell it.

    So it is the mean of sum_(k>=1) discount^k over the tokens to come, in the batch's other rollouts that got as far.
    """

    def __init__(self, lengths: Sequence[int], discount: float):
        self.discount = discount
        self.alive = np.bincount(lengths)[:0:-1].cumsum()[::-1]  # the rollouts that have a token at each position
        self.total = self._later(self.alive)

    def of(self, length: int) -> Float[np.ndarray, " length"]:
        others = self.alive[:length] - 1
        return np.where(others > 0, self.total[:length] - self._later(np.ones(length)), 0) / np.maximum(others, 1)

    def _later(self, counts: np.ndarray) -> np.ndarray:
        return lfilter([0, self.discount], [1, -self.discount], counts[::-1].astype(float))[::-1]


def group_centred(rewards: Float[np.ndarray, "prompts samples"]) -> Float[np.ndarray, "prompts samples"]:
    """R - mean(R over the samples of the same prompt)."""
    return rewards - rewards.mean(axis=1, keepdims=True)
