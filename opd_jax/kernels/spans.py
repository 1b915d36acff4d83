"""Which columns of a packed row each token sees, and so which blocks an attention kernel has to visit."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

Columns = Int[Array, "*queries"]


class Spans(NamedTuple):
    """A token sees the columns from `start` to its own, and those of a shared prompt. Padding sees only itself."""

    start: Columns
    prompt_start: Columns
    prompt_end: Columns  # one after the last

    @classmethod
    def of(cls, segments: Int[Array, " length"], prefixes: Int[Array, " length"], window: int = 0) -> Self:
        """For a row from `pack`, in which the segments that share a prompt come right after it."""
        columns = jnp.arange(len(segments))
        begins = (segments != jnp.roll(segments, 1)) | (segments < 0)
        start = jax.lax.cummax(jnp.where(begins, columns, 0))
        shares = prefixes >= 0
        prompt_end = jnp.where(shares, jax.lax.cummax(jnp.where(shares, 0, columns + 1)), 0)
        prompt_start = jnp.where(shares, start[prompt_end - 1], 0)
        if window:
            left_for_prompt = window - (columns + 1 - start)
            prompt_start = jnp.maximum(prompt_start, prompt_end - left_for_prompt)
            start = jnp.maximum(start, columns + 1 - window)
        return cls(start, prompt_start, prompt_end)

    def sees(self, queries: Columns, keys: Int[Array, "*keys"]) -> Bool[Array, "..."]:
        """The arguments are columns, and broadcast against the spans."""
        own = (self.start <= keys) & (keys <= queries)
        return own | ((self.prompt_start <= keys) & (keys < self.prompt_end))

    def blocks(self, queries: int, keys: int) -> tuple[Bool[Array, "down across"], Bool[Array, "down across"]]:
        """Of the blocks of so many queries and keys: those in which some pair is seen, and those that need no mask."""
        length = len(self.start)
        first = jnp.arange(0, length, keys)
        last = first + keys - 1
        start, prompt_start, prompt_end, column = (x.reshape(-1, queries, 1) for x in (*self, jnp.arange(length)))

        def overlap(low: Array, high: Array) -> Array:
            return jnp.maximum(jnp.minimum(high, last + 1) - jnp.maximum(low, first), 0)

        seen = overlap(start, column + 1) + overlap(prompt_start, prompt_end)
        return seen.max(1) > 0, seen.min(1) == keys
