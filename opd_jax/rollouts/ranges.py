"""The steps of an int8 cache: one for each channel, found by running the model on fixed, random tokens.

A step for each token would need no such run, but the TPU's kernel spreads those into an array larger than the pool.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from opd_jax.data.batch import Inputs
from opd_jax.kernels.attention import Rows
from opd_jax.kernels.shapes import Heads, KeyHeads, Positions
from opd_jax.models.head import attention_rows
from opd_jax.models.layers import Memory
from opd_jax.models.model import Model

_TOKENS = 256
# Room for text that goes further than these tokens do; the rest is clipped. Keys suffer more from rounding.
_KEY_SLACK, _VALUE_SLACK = 1.5, 3.0
Peaks = Float32[Array, "kv_heads dim"]


class _Watched(NamedTuple):
    """A context that notes the largest key and value in each channel."""

    rows: Rows
    peaks: tuple[Peaks, Peaks] | None = None

    def attend(
        self, queries: Heads, keys: KeyHeads, values: KeyHeads, positions: Positions, window: int = 0
    ) -> tuple[Heads, Self]:
        peaks = tuple(jnp.abs(x).max((0, 1)).astype(jnp.float32) for x in (keys, values))
        return self.rows.attend(queries, keys, values, positions, window), self._replace(peaks=(peaks[0], peaks[1]))

    def recall(self) -> None:
        return None

    def remember(self, memory: Memory) -> Self:
        return self


def int8_steps(model: Model, vocabulary_size: int) -> list[tuple[Peaks, Peaks] | None]:
    """For the keys and values of each layer that has them. They depend on the weights alone."""
    tokens = jax.random.randint(jax.random.key(0), (1, _TOKENS), 0, vocabulary_size)
    inputs = Inputs(tokens, jnp.arange(_TOKENS)[None], jnp.zeros_like(tokens), jnp.full_like(tokens, -1))
    contexts = [_Watched(attention_rows(model, inputs))] * len(model.architecture.block)
    _, watched = model.decoder.extend(tokens, inputs.positions, contexts)

    def steps(keys: Peaks, values: Peaks) -> tuple[Peaks, Peaks]:
        # At some position, rope turns the whole length of a pair of channels into either one.
        half = len(model.architecture.rope.frequencies)
        first, second, unturned = jnp.split(keys, [half, 2 * half], axis=-1)
        pair = jnp.hypot(first, second)
        keys = jnp.concatenate([pair, pair, unturned], axis=-1)
        return jnp.maximum(keys, 1e-20) * _KEY_SLACK / 127, jnp.maximum(values, 1e-20) * _VALUE_SLACK / 127

    return [layer.peaks and steps(*layer.peaks) for layer in watched]
