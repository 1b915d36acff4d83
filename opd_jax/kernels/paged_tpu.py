"""Decoding and prefill on a TPU, by JAX's ragged paged attention.

The kernel reads a token's keys and values together, for 1, 2, 4 or 8 heads. So the heads are stored in such groups,
and each group of each sequence is given to it as a sequence of its own.
"""

import math

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jaxtyping import Array, Float, Int, Shaped

from opd_jax.kernels import tpu
from opd_jax.kernels.shapes import Heads, Lengths, Positions, Queries, Tables
from opd_jax.parallel.devices import divide_up, round_up
from opd_jax.parallel.storage import from_storage, stored_as

Pool = Shaped[Array, "groups pages page keys_and_values dim"]

_MOST_HEADS = 8
_MOST_PAGES = 16  # in a block: with more, the kernel runs out of scalar registers
_QUERIES = {"tick": 8, "chunk": 32}  # in a block. In a tick, all of them are multiplied by each one's keys
_TABLE_ENTRIES = 1 << 17  # in one call: half of the 1 MiB of scalar memory


def interleaved(
    keys: Shaped[Array, "kv_heads *tokens dim"], values: Shaped[Array, "kv_heads *tokens dim"]
) -> Shaped[Array, "groups *tokens keys_and_values dim"]:
    heads = math.gcd(len(keys), _MOST_HEADS)
    both = jnp.stack([keys, values], axis=1).reshape(-1, 2 * heads, *keys.shape[1:])
    if heads == 1 and both.dtype == jnp.int8:  # the kernel reads 32 bits at a time, and a key and a value fill only 16
        both = stored_as(both, "bfloat16")
    return jnp.moveaxis(both, 1, -2)


def pages_per_block(pool: Pool, table: int) -> int:
    """The kernel reads whole blocks of some megabytes, and holds two."""
    block_bytes = (4 if tpu.takes_large_blocks() else 2) << 20
    page_bytes = math.prod(pool.shape[2:]) * pool.dtype.itemsize
    return max(1, min(table, _MOST_PAGES, block_bytes // page_bytes))


def attend(queries: Queries, pool: Pool, tables: Tables, lengths: Lengths, window: int = 0) -> Queries:
    return _attend(queries[:, None], pool, tables, lengths, jnp.ones_like(lengths), window)[:, 0]


def attend_chunk(queries: Heads, pool: Pool, tables: Tables, positions: Positions, window: int) -> Heads:
    attended = _attend(queries, pool, tables, positions.max(1) + 1, (positions >= 0).sum(1), window)
    return jnp.where(positions[..., None, None] >= 0, attended, 0)


def _attend(queries: Heads, pool: Pool, tables: Tables, lengths: Lengths, counts: Lengths, window: int) -> Heads:
    """The first `counts` queries of each row are its sequence's last tokens. The others' results are undefined."""
    (rows, length, _, dim), (groups, pages, page, *_) = queries.shape, pool.shape
    if window:  # the kernel masks the tokens before the window, but would still read them
        passed = jnp.maximum(lengths - counts + 1 - window, 0) // page
        reach = min(tables.shape[1], divide_up(window + length - 2, page) + 1)
        tables = jnp.take_along_axis(tables, passed[:, None] + jnp.arange(reach), axis=1, mode="clip")
        lengths -= passed * page

    # The kernel does not check its reads, so even an idle row must name pages that exist.
    tables = (jnp.clip(tables, 0, pages - 1) + pages * jnp.arange(groups)[:, None, None]).reshape(groups * rows, -1)
    by_group = jnp.moveaxis(queries.reshape(rows, length, groups, -1, dim), 2, 0)
    sequences = (
        by_group.reshape(groups * rows, length, -1, dim),
        tables,
        *jnp.tile(jnp.stack([lengths, counts]), groups),
    )
    at_once = max(1, _TABLE_ENTRIES // round_up(tables.shape[1], tpu.LANES))
    attended = [
        _one_call(pool, window, *(x[first : first + at_once] for x in sequences))
        for first in range(0, groups * rows, at_once)
    ]
    return jnp.moveaxis(jnp.concatenate(attended).reshape(by_group.shape), 0, 2).reshape(queries.shape)


def _one_call(
    pool: Pool,
    window: int,
    queries: Float[Array, "sequences length heads dim"],
    tables: Int[Array, "sequences table"],
    lengths: Int[Array, " sequences"],
    counts: Int[Array, " sequences"],
) -> Float[Array, "sequences length heads dim"]:
    """Each sequence starts the next one's read, so none may be empty. Idle ones go last, and are left out."""
    sequences, length = queries.shape[:2]
    order = jnp.argsort(lengths == 0)
    counts = jnp.maximum(counts[order], 1)
    ends = jnp.cumsum(counts)

    # The kernel takes all queries as one list, with no padding between the sequences.
    listed = jnp.arange(sequences * length)
    owner = jnp.minimum(jnp.searchsorted(ends, listed, side="right", method="compare_all"), sequences - 1)
    flat = queries.at[order[owner], listed - (ends - counts)[owner]].get(mode="clip")

    scale = 1.0 if pool.dtype == jnp.int8 else None  # it converts only what it scales
    attended = ragged_paged_attention(
        flat.astype(jnp.bfloat16),
        from_storage(pool).reshape(-1, *pool.shape[2:]),
        jnp.maximum(lengths[order], 1),
        tables[order],
        jnp.pad(ends, (1, 0)),
        jnp.maximum((lengths > 0).sum(keepdims=True), 1),
        sliding_window=window or None,
        k_scale=scale,
        v_scale=scale,
        num_kv_pages_per_block=pages_per_block(pool, tables.shape[1]),
        num_queries_per_block=min(len(flat), _QUERIES["tick" if length == 1 else "chunk"]),
    )
    starts = (ends - counts)[jnp.argsort(order)]
    return attended.at[starts[:, None] + jnp.arange(length)].get(mode="clip").astype(queries.dtype)
