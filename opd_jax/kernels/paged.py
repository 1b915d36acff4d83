"""Attention over a paged cache, on one device: for a tick of decoding, and for a chunk of prefill."""

import math

import jax.numpy as jnp
from jax.experimental.pallas import next_power_of_2
from jaxtyping import Array, Int, Shaped

from opd_jax.kernels import attention_triton, paged_plain, paged_tpu, paged_triton, tpu, triton
from opd_jax.kernels.shapes import Heads, Pools, Positions, Tables
from opd_jax.kernels.spans import Spans
from opd_jax.parallel.devices import round_up, tiles

_FORMS = {"plain": paged_plain, "triton": paged_triton, "tpu": paged_tpu}
TABLE_MULTIPLE = 4  # so that limits which are close share their compiled programs


def stored_dim(dim: int, form: str) -> int:
    """A head's width in the pages, where zeros make it one that the kernel takes."""
    return {"tpu": round_up(dim, tpu.LANES), "triton": max(triton.LEAST_SIDE, next_power_of_2(dim))}.get(form, dim)


def as_stored(
    form: str, keys: Shaped[Array, "kv_heads *tokens dim"], values: Shaped[Array, "kv_heads *tokens dim"]
) -> Pools:
    """One device's keys and values, laid out as the form reads them. The tokens' axes stay where they are."""
    return (paged_tpu.interleaved(keys, values),) if form == "tpu" else (keys, values)


def heads_in(pools: Pools) -> int:
    return sum(math.prod((len(pool), *pool.shape[3:-1])) for pool in pools) // 2


def pages_read(lengths: Array, page: int, form: str) -> Int[Array, ""]:
    """By one layer in one tick. A TPU also fills up each sequence's last block, which is not counted."""
    counts = -(-lengths // page)
    if form != "plain":
        return counts.sum()
    return -(-counts.sum() // paged_plain.PAGES_PER_TURN) * paged_plain.PAGES_PER_TURN


def attend_tick(form: str, queries: Heads, pools: Pools, tables: Tables, positions: Positions, window: int) -> Heads:
    """One token in each slot. `queries` are scaled already."""
    lengths = positions[:, 0] + 1
    attended = _FORMS[form].attend(queries[:, 0], *pools, tables, lengths, window)
    return jnp.where(lengths[:, None, None] > 0, attended, 0)[:, None]


def chunk_table(form: str, tokens: int, table: int, page: int) -> int:
    """How many pages of a table `attend_chunk` is given, to reach so many tokens.

    A GPU gathers them all, so it takes one of a few sizes. The other forms stop at the last page that they need.
    """
    pages = tiles().cached // page if form == "triton" else table
    while pages * page < tokens:
        pages *= 4
    return min(pages, table)


def attend_chunk(form: str, queries: Heads, pools: Pools, tables: Tables, positions: Positions, window: int) -> Heads:
    """Consecutive tokens of one sequence. `queries` are scaled already."""
    if form != "triton":
        return _FORMS[form].attend_chunk(queries, *pools, tables, positions, window)

    # The sequence as one packed row, in which every column but the chunk's is padding.
    kv_heads, _, page, dim = pools[0].shape
    length = round_up(max(tables.shape[1] * page, queries.shape[1]), attention_triton.BLOCK)
    ids = tables[0].at[jnp.arange(length // page)].get(mode="clip")
    row_keys, row_values = (
        paged_plain.read(pages, ids, queries.dtype).swapaxes(1, 2).reshape(length, kv_heads, dim) for pages in pools
    )
    columns, first = jnp.arange(length), jnp.maximum(positions[0, 0], 0)
    oldest = jnp.maximum(columns + 1 - window, 0) if window else 0
    start = jnp.where((first <= columns) & (columns <= positions.max()), oldest, columns)
    routes = attention_triton.prepare(Spans(start, jnp.zeros_like(start), jnp.zeros_like(start)), dim)
    row_queries = queries[0].at[jnp.maximum(columns - first, 0)].get(mode="clip")
    attended = attention_triton.attend(row_queries, row_keys, row_values, routes, window, scale=1.0)
    return attended[jnp.maximum(positions, 0)]
