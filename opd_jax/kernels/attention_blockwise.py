"""Attention over packed rows, a block at a time, so that memory is linear in the length."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Float32, Int

from opd_jax.kernels.saving import COSTLY
from opd_jax.kernels.shapes import MASKED, Heads, KeyHeads, Positions
from opd_jax.parallel.devices import tiles
from opd_jax.parallel.products import product

# The query heads that share a key head are folded into the query axis.
Queries = Float[Array, "rows kv_heads queries dim"]
Keys = Float[Array, "rows kv_heads keys dim"]
Visible = Bool[Array, "rows length keys"]
Blocked = Float[Array, "blocks rows kv_heads _tokens dim"]


def fold_heads(x: Heads, kv_heads: int) -> Queries:
    return x.swapaxes(1, 2).reshape(x.shape[0], kv_heads, -1, x.shape[3])


def unfold_heads(x: Queries, length: int) -> Heads:
    return x.reshape(x.shape[0], -1, length, x.shape[3]).swapaxes(1, 2)


def _product(equation: str, left: Array, right: Array) -> Array:
    return product(equation, left, right, right.dtype.name)


def _logits(
    queries: Queries, keys: Keys, visible: Visible, scale: float | None = None
) -> Float32[Array, "rows kv_heads queries keys"]:
    logits = _product("rhqd,rhkd->rhqk", queries, keys) * (scale or queries.shape[-1] ** -0.5)
    visible = jnp.tile(visible, (1, queries.shape[2] // visible.shape[1], 1))
    return jnp.where(visible[:, None], logits, MASKED)


class RunningSoftmax(NamedTuple):
    """Attention over the blocks of keys seen so far. Every query must see some key in the end."""

    peak: Float32[Array, "... 1"]
    total: Float32[Array, "... 1"]
    weighted: Float32[Array, "... dim"]

    @classmethod
    def start(cls, queries: Float[Array, "... dim"]) -> Self:
        column = jnp.zeros((*queries.shape[:-1], 1))
        return cls(column + MASKED, column, jnp.zeros(queries.shape))

    def add(
        self, queries: Queries, keys: Keys, values: Keys, visible: Visible, scale: float | None = None
    ) -> "RunningSoftmax":
        logits = _logits(queries, keys, visible, scale)
        peak = jnp.maximum(self.peak, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - peak), jnp.exp(self.peak - peak)
        weighted = _product("rhqk,rhkd->rhqd", weights, values)
        total = decay * self.total + weights.sum(-1, keepdims=True)
        return RunningSoftmax(peak, total, decay * self.weighted + weighted)

    def result(self) -> Float32[Array, "... dim"]:
        return self.weighted / self.total


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedRows:
    """A token sees its own segment up to itself, and the whole segment that `prefixes` names."""

    segments: Int[Array, "blocks rows block"]
    prefixes: Int[Array, "blocks rows block"]
    pairs: Int[Array, "pairs 2"]  # the (query block, key block) pairs with work to do come first
    pair_count: Int[Array, ""]
    positions: Int[Array, "blocks rows block"] | None = None  # if there is a window
    window: int = field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, segments: Int[Array, "rows length"], prefixes: Int[Array, "rows length"]) -> Self:
        """Segment ids rise along a row. Padding, and a missing prefix, are -1."""
        rows, length = segments.shape
        block = math.gcd(length, tiles().attention)
        segments, prefixes = (ids.reshape(rows, -1, block).swapaxes(0, 1) for ids in (segments, prefixes))

        def lowest(ids: Array) -> Array:
            return jnp.where(ids < 0, length, ids).min(-1)

        def meets_segments(ids: Array) -> Bool[Array, "blocks blocks"]:
            return ((lowest(ids)[:, None] <= segments.max(-1)) & (ids.max(-1)[:, None] >= lowest(segments))).any(-1)

        needed = jnp.tril(meets_segments(segments) | meets_segments(prefixes)) | jnp.eye(len(segments), dtype=bool)
        return cls(segments, prefixes, jnp.argwhere(needed, size=needed.size), needed.sum())

    def within(self, positions: Positions, window: int) -> Self:
        """Also passes over the pairs of blocks that are too far apart."""
        blocks, rows, block = self.segments.shape
        positions = positions.reshape(rows, blocks, block).swapaxes(0, 1)
        near = (positions.min(-1)[:, None] - positions.max(-1) < window).any(-1)
        needed = near[self.pairs[:, 0], self.pairs[:, 1]] & (jnp.arange(len(self.pairs)) < self.pair_count)
        pairs = self.pairs[jnp.flatnonzero(needed, size=needed.size)]
        return replace(self, pairs=pairs, pair_count=needed.sum(), positions=positions, window=window)

    def visible(self, query_block: Int[Array, ""], key_block: Int[Array, ""]) -> Visible:
        block = self.segments.shape[-1]
        causal = jnp.tri(block, dtype=bool) | (key_block < query_block)
        if self.positions is not None:
            causal &= self.positions[query_block][..., None] - self.positions[key_block][:, None] < self.window
        keys, prefix = self.segments[key_block][:, None], self.prefixes[query_block][..., None]
        return causal & ((self.segments[query_block][..., None] == keys) | ((prefix == keys) & (prefix >= 0)))

    def attend(self, queries: Heads, keys: KeyHeads, values: KeyHeads, positions: Positions, window: int) -> Heads:
        blocks, rows, block = self.segments.shape

        def split(x: Heads) -> Blocked:
            in_blocks = x.reshape(rows, blocks, block, *x.shape[2:])
            return jax.vmap(fold_heads, (1, None))(in_blocks, keys.shape[2])

        attended = _attend(
            self.within(positions, window) if window else self, split(queries), split(keys), split(values)
        )
        return jax.vmap(unfold_heads, (0, None), 1)(attended, block).reshape(queries.shape)


@jax.custom_vjp
def _attend(layout: PackedRows, queries: Blocked, keys: Blocked, values: Blocked) -> Blocked:
    return _forward(layout, queries, keys, values)[0]


def _forward(layout: PackedRows, queries: Blocked, keys: Blocked, values: Blocked) -> tuple[Blocked, tuple]:
    def add_pair(index: Array, running: RunningSoftmax) -> RunningSoftmax:
        q, k = layout.pairs[index]
        block = RunningSoftmax(*(x[q] for x in running)).add(queries[q], keys[k], values[k], layout.visible(q, k))
        return RunningSoftmax(*(x.at[q].set(new) for x, new in zip(running, block, strict=True)))

    running = jax.lax.fori_loop(0, layout.pair_count, add_pair, RunningSoftmax.start(queries))
    attended = checkpoint_name(running.result().astype(queries.dtype), COSTLY)
    normaliser = checkpoint_name(running.peak + jnp.log(running.total), COSTLY)
    return attended, (layout, queries, keys, values, attended, normaliser)


def _backward(saved: tuple, cotangent: Blocked) -> tuple[None, Blocked, Blocked, Blocked]:
    """Recomputes each block's weights from the saved normaliser, as in FlashAttention."""
    layout, queries, keys, values, attended, normaliser = saved
    dtype = queries.dtype
    mean = (cotangent.astype(jnp.float32) * attended).sum(-1, keepdims=True)

    def add_pair(index: Array, sums: tuple[Blocked, ...]) -> tuple[Blocked, ...]:
        q, k = layout.pairs[index]
        weights = jnp.exp(_logits(queries[q], keys[k], layout.visible(q, k)) - normaliser[q])
        to_weights = _product("rhqd,rhkd->rhqk", cotangent[q], values[k])
        to_logits = weights * (to_weights - mean[q]) * queries.shape[-1] ** -0.5
        return (
            sums[0].at[q].add(_product("rhqk,rhkd->rhqd", to_logits, keys[k])),
            sums[1].at[k].add(_product("rhqk,rhqd->rhkd", to_logits, queries[q])),
            sums[2].at[k].add(_product("rhqk,rhqd->rhkd", weights, cotangent[q])),
        )

    zeros = tuple(jnp.zeros(x.shape) for x in (queries, keys, values))
    to_queries, to_keys, to_values = jax.lax.fori_loop(0, layout.pair_count, add_pair, zeros)
    return None, to_queries.astype(dtype), to_keys.astype(dtype), to_values.astype(dtype)


_attend.defvjp(_forward, _backward)
