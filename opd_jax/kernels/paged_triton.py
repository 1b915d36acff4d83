"""Paged attention for one token a slot, as a Triton kernel. JAX had one, but no longer does from 0.12."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jaxtyping import Array

from opd_jax.kernels import triton
from opd_jax.kernels.shapes import MASKED, Lengths, Pages, Queries, Tables
from opd_jax.parallel.devices import divide_up, gpu_capability
from opd_jax.parallel.storage import from_storage

_PROGRAMS = 2048  # enough to fill a GPU; with fewer slots and heads, sequences are split
_MOST_SPLITS = 16


def _kernel(
    queries: Array,
    keys: Array,
    values: Array,
    table: Array,
    length: Array,
    peak: Array,
    total: Array,
    weighted: Array,
    window: int,
) -> None:
    """Takes references. One key head of one slot, over every so-manyth page: a running softmax, left unnormalised."""
    split, splits, page = pallas.program_id(2), pallas.num_programs(2), keys.shape[1]
    rows, tokens = queries[...], length[0]

    oldest = jnp.maximum(tokens - window, 0) if window else 0  # the first token that is seen

    def multiply(left: Array, right: Array) -> Array:
        return triton.dot(left, right.astype(rows.dtype))

    def add_page(turn: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, old_total, old_weighted = running
        place = oldest // page + turn * splits + split
        own = table[place]
        columns = place * page + jnp.arange(page)
        visible = (columns >= oldest) & (columns < tokens)
        logits = jnp.where(visible[None], multiply(rows, keys[own].T), MASKED)
        new_peak = jnp.maximum(old_peak, logits.max(1))
        weights, decay = jnp.exp(logits - new_peak[:, None]), jnp.exp(old_peak - new_peak)
        new_weighted = decay[:, None] * old_weighted + multiply(weights, values[own])
        return new_peak, decay * old_total + weights.sum(1), new_weighted

    turns = pallas.cdiv(pallas.cdiv(tokens, page) - oldest // page - split, splits)
    start = jnp.full(len(rows), MASKED, jnp.float32), jnp.zeros(len(rows)), jnp.zeros(rows.shape)
    peak[...], total[...], weighted[...] = jax.lax.fori_loop(0, turns, add_page, start)


def attend(queries: Queries, keys: Pages, values: Pages, tables: Tables, lengths: Lengths, window: int = 0) -> Queries:
    keys, values = from_storage(keys), from_storage(values)
    (slots, heads, dim), kv_heads = queries.shape, len(keys)
    group = heads // kv_heads
    rows = max(triton.LEAST_SIDE, pallas.next_power_of_2(group))
    splits = min(_MOST_SPLITS, divide_up(_PROGRAMS, slots * kv_heads))
    grouped = queries.astype(jnp.bfloat16).reshape(slots, kv_heads, group, dim)
    grouped = jnp.pad(grouped, ((0, 0), (0, 0), (0, rows - group), (0, 0)))

    pool = pallas.BlockSpec((None, *keys.shape[1:]), lambda slot, head, split: (head, 0, 0, 0))
    column = pallas.BlockSpec((None, None, None, rows), lambda slot, head, split: (slot, head, split, 0))
    matrix = pallas.BlockSpec((None, None, None, rows, dim), lambda slot, head, split: (slot, head, split, 0, 0))
    grid = (slots, kv_heads, splits)
    parts = triton.call(
        functools.partial(_kernel, window=window),
        grid=grid,
        in_specs=[
            pallas.BlockSpec((None, None, rows, dim), lambda slot, head, split: (slot, head, 0, 0)),
            pool,
            pool,
            pallas.BlockSpec((None, tables.shape[1]), lambda slot, head, split: (slot, 0)),
            pallas.BlockSpec((1,), lambda slot, head, split: (slot,)),
        ],
        out_specs=[column, column, matrix],
        results=[jax.ShapeDtypeStruct((*grid, *size), jnp.float32) for size in ((rows,), (rows,), (rows, dim))],
        warps=4,
        stages=_stages(keys),
        name="paged_attention",
    )(grouped, keys, values, tables, lengths)

    peak, total, weighted = (part[:, :, :, :group] for part in parts)
    share = jnp.exp(peak - peak.max(2, keepdims=True))
    attended = (share[..., None] * weighted).sum(2) / (share * total).sum(2)[..., None]
    return attended.reshape(queries.shape)


def _stages(keys: Pages) -> int:
    """Pages in flight, as measured on an H100. Wider heads or other GPUs may lack shared memory for over 2."""
    if keys.shape[-1] > 128 or gpu_capability() != 9:
        return 2
    return {"bfloat16": 5, "int8": 3}.get(keys.dtype.name, 2)
