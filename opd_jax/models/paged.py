"""Attention over a paged cache, on one device: a kernel on GPU and TPU, and plain forms that run anywhere."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pallas_tpu
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention as tpu_paged_attention
from jaxtyping import Array, Float, Float32, Int, Shaped

from opd_jax.models.attention import RunningSoftmax, fold_heads, unfold_heads
from opd_jax.models.layers import Heads, Positions
from opd_jax.models.paged_gpu import paged_attention as gpu_paged_attention
from opd_jax.parallel.devices import platform, round_up, tiles
from opd_jax.parallel.storage import from_storage

Pages = Shaped[Array, "kv_heads pages page dim"]
Tables = Int[Array, "slots table"]  # each sequence's pages, in order
Lengths = Int[Array, " slots"]  # 0 for an idle slot
Queries = Float[Array, "slots heads dim"]  # scaled already

_PLAIN_PAGES_PER_TURN = 16
_TPU_PAGES_PER_BLOCK = 4
TABLE_MULTIPLE = _TPU_PAGES_PER_BLOCK
_HIDDEN = -1e30


def stored_dim(dim: int, kernel: str) -> int:
    """A head's width in the pages, where zeros make it one that the kernel takes."""
    if kernel == "tpu":
        return round_up(dim, 128)
    if kernel == "gpu":
        return max(16, 1 << (dim - 1).bit_length())
    return dim


def pages_read(lengths: Array, page: int, kernel: str) -> Int[Array, ""]:
    """By one layer in one tick, as each form below rounds them up."""
    counts = -(-lengths // page)
    if kernel == "tpu":
        return (-(-counts // _TPU_PAGES_PER_BLOCK)).sum() * _TPU_PAGES_PER_BLOCK
    if kernel == "gpu":
        return counts.sum()
    return -(-counts.sum() // _PLAIN_PAGES_PER_TURN) * _PLAIN_PAGES_PER_TURN


def _read(pages: Pages, ids: Int[Array, " count"], dtype: jnp.dtype) -> Float[Array, "count kv_heads page dim"]:
    heads, count = pages.shape[:2]
    flat = pages.reshape(-1, *pages.shape[2:])
    return from_storage(flat.at[jnp.arange(heads) * count + ids[:, None]].get(mode="clip")).astype(dtype)


def _plain(queries: Queries, keys: Pages, values: Pages, tables: Tables, lengths: Lengths, window: int = 0) -> Queries:
    """Goes through the live pages of all slots as one list, so that a long sequence costs the others nothing."""
    (kv_heads, _, page, dim), slots = keys.shape, len(queries)
    group = _PLAIN_PAGES_PER_TURN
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

        logits = jnp.einsum("nhqd,nhkd->nhqk", by_key_head[slot], _read(keys, ids, jnp.float32), precision="highest")
        logits = jnp.where(visible, logits, _HIDDEN)
        own_peak = jnp.ceil(logits.max(-1, keepdims=True))
        weights = jnp.exp2(logits - own_peak)  # a page that is wholly hidden is rescaled to nothing
        weighted = jnp.einsum("nhqk,nhkd->nhqd", weights, _read(values, ids, jnp.float32), precision="highest")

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


def _gpu(queries: Queries, keys: Pages, values: Pages, tables: Tables, lengths: Lengths, window: int = 0) -> Queries:
    return gpu_paged_attention(queries, from_storage(keys), from_storage(values), tables, lengths, window)


def _tpu(queries: Queries, keys: Pages, values: Pages, tables: Tables, lengths: Lengths, window: int = 0) -> Queries:
    """Off the TPU, it runs in Pallas's interpreter. It accumulates in the queries' dtype."""
    if window:  # the kernel has none, and a TPU runs the plain form's loop without the host
        return _plain(queries, keys, values, tables, lengths, window)
    device = jax.sharding.get_abstract_mesh().abstract_device
    two_cores = device is not None and device.num_cores == 2 and len(queries) % 2 == 0
    with nullcontext() if platform() == "tpu" else pallas_tpu.force_tpu_interpret_mode():
        return tpu_paged_attention(
            queries.astype(jnp.float32),
            from_storage(keys),
            from_storage(values),
            lengths,
            tables,
            pages_per_compute_block=_TPU_PAGES_PER_BLOCK,
            megacore_mode="batch" if two_cores else None,
        )


PAGED_KERNELS: dict[str, Callable[..., Queries]] = {
    "plain": _plain,
    "gpu": _gpu,
    "tpu": _tpu,
}


def attend_tick(
    kernel: str, queries: Heads, keys: Pages, values: Pages, tables: Tables, positions: Positions, window: int
) -> Heads:
    """One token in each slot. `queries` are scaled already."""
    lengths = positions[:, 0] + 1
    attended = PAGED_KERNELS[kernel](queries[:, 0], keys, values, tables, lengths, window)
    return jnp.where(lengths[:, None, None] > 0, attended, 0)[:, None]


def attend_chunk(
    queries: Heads, keys: Pages, values: Pages, tables: Tables, positions: Positions, window: int
) -> Heads:
    """Consecutive tokens of one sequence. `queries` are scaled already."""
    kv_heads, _, page, dim = keys.shape
    group = tiles().cached // page
    folded = fold_heads(queries, kv_heads)

    def add_pages(turn: Array, running: RunningSoftmax) -> RunningSoftmax:
        ids = tables[0].at[turn * group + jnp.arange(group)].get(mode="clip")
        read = (_read(pages, ids, queries.dtype) for pages in (keys, values))
        own_keys, own_values = (x.swapaxes(0, 1).reshape(1, kv_heads, -1, dim) for x in read)
        behind = positions[..., None] - (turn * group * page + jnp.arange(group * page))
        visible = (behind >= 0) & (behind < window) if window else behind >= 0
        return running.add(folded, own_keys, own_values, visible, scale=1.0)

    turns = jnp.maximum(positions.max(), 0) // (group * page) + 1
    first = jnp.maximum(positions[0, 0] - window, 0) // (group * page) if window else 0
    running = jax.lax.fori_loop(first, turns, add_pages, RunningSoftmax.start(folded))
    return unfold_heads(running.result(), queries.shape[1])
