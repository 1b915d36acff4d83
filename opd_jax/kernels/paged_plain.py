"""Attention over a paged cache in plain JAX, a few pages at a time. A GPU would wait for the host at every turn."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from opd_jax.kernels.attention_blockwise import RunningSoftmax, fold_heads, unfold_heads
from opd_jax.kernels.shapes import MASKED, Heads, Lengths, Pages, Positions, Queries, Tables
from opd_jax.parallel.devices import tiles
from opd_jax.parallel.storage import from_storage

PAGES_PER_TURN = 16


def read(pages: Pages, ids: Int[Array, " count"], dtype: jnp.dtype) -> Float[Array, "count kv_heads page dim"]:
    heads, count = pages.shape[:2]
    flat = pages.reshape(-1, *pages.shape[2:])
    return from_storage(flat.at[jnp.arange(heads) * count + ids[:, None]].get(mode="clip")).astype(dtype)


def attend(queries: Queries, keys: Pages, values: Pages, tables: Tables, lengths: Lengths, window: int = 0) -> Queries:
    """Goes through the live pages of all slots as one list, so that a long sequence costs the others nothing."""
    (kv_heads, _, page, dim), slots = keys.shape, len(queries)
    group = PAGES_PER_TURN
    oldest = jnp.maximum(lengths - window, 0) if window else jnp.zeros_like(lengths)  # the first token that is seen
    counts = -(-lengths // page) - oldest // page
    ends = jnp.cumsum(counts)
    by_key_head = queries.reshape(slots, kv_heads, -1, dim).astype(jnp.float32) / math.log(2)

    def add_pages(turn: Array, running: RunningSoftmax) -> RunningSoftmax:
        listed = turn * group + jnp.arange(group)
        slot = jnp.minimum((listed[:, None] >= ends).sum(1), slots - 1)
        place = listed - (ends - counts - oldest // page)[slot]
        ids = tables.at[slot, place].get(mode="clip")
        columns = place[:, None] * page + jnp.arange(page)
        visible = ((columns >= oldest[slot, None]) & (columns < lengths[slot, None]))[:, None, None]

        logits = jnp.einsum("nhqd,nhkd->nhqk", by_key_head[slot], read(keys, ids, jnp.float32), precision="highest")
        logits = jnp.where(visible, logits, MASKED)
        own_peak = jnp.ceil(logits.max(-1, keepdims=True))
        weights = jnp.exp2(logits - own_peak)  # a page that is wholly hidden is rescaled to nothing
        weighted = jnp.einsum("nhqk,nhkd->nhqd", weights, read(values, ids, jnp.float32), precision="highest")

        # Whole powers of two rescale without rounding, so no bit depends on where the list is cut.
        peak = running.peak.at[slot].max(own_peak)
        old, new = _power_of_two(running.peak[slot] - peak[slot]), _power_of_two(own_peak - peak[slot])

        def merge(sums: Array, more: Array) -> Array:
            return sums.at[slot].set(old * sums[slot]).at[slot].add(new * more)

        total = merge(running.total, weights.sum(-1, keepdims=True))
        return RunningSoftmax(peak, total, merge(running.weighted, weighted))

    turns = -(-counts.sum() // group)
    running = jax.lax.fori_loop(0, turns, add_pages, RunningSoftmax.start(by_key_head))
    return running.result().reshape(queries.shape)


def _power_of_two(exponent: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """Of a whole number up to 0, from the float's bits."""
    biased = jnp.maximum(exponent + 127, 0).astype(jnp.int32)
    return (biased << 23).view(jnp.float32)


def attend_chunk(
    queries: Heads, keys: Pages, values: Pages, tables: Tables, positions: Positions, window: int
) -> Heads:
    """Consecutive tokens of one sequence. `queries` are scaled already."""
    kv_heads, _, page, dim = keys.shape
    group = tiles().cached // page
    folded = fold_heads(queries, kv_heads)

    def add_pages(turn: Array, running: RunningSoftmax) -> RunningSoftmax:
        ids = tables[0].at[turn * group + jnp.arange(group)].get(mode="clip")
        found = (read(pages, ids, queries.dtype) for pages in (keys, values))
        own_keys, own_values = (x.swapaxes(0, 1).reshape(1, kv_heads, -1, dim) for x in found)
        behind = positions[..., None] - (turn * group * page + jnp.arange(group * page))
        visible = (behind >= 0) & (behind < window) if window else behind >= 0
        return running.add(folded, own_keys, own_values, visible, scale=1.0)

    turns = jnp.maximum(positions.max(), 0) // (group * page) + 1
    first = jnp.maximum(positions[0, 0] - window, 0) // (group * page) if window else 0
    running = jax.lax.fori_loop(first, turns, add_pages, RunningSoftmax.start(folded))
    return unfold_heads(running.result(), queries.shape[1])
