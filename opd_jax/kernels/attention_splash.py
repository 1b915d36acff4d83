"""Attention over one packed row on a TPU, by JAX's Splash kernels. Off the TPU, they run in Pallas's interpreter."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Bool, Int

from opd_jax.kernels.saving import COSTLY
from opd_jax.kernels.shapes import Row
from opd_jax.kernels.spans import Spans
from opd_jax.parallel.devices import platform, tiles

_TPU_LANES = 128
Segments = tuple[Int[Array, " length"], Bool[Array, "queries keys"]]  # each column's id, and the blocks to compute


def prepare(spans: Spans, segments: Int[Array, " length"]) -> Segments:
    """Splash's own way to skip blocks at run time takes a mask of length x length, which is gigabytes for long rows."""
    block = math.gcd(len(segments), tiles().attention)
    return segments, spans.blocks(block, block)[0]


def attend(queries: Row, keys: Row, values: Row, prepared: Segments, window: int) -> Row:
    segments, needed = prepared
    length, heads, dim = queries.shape
    block = math.gcd(length, tiles().attention)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    mask = splash.LocalMask((length, length), (window - 1, 0), 0) if window else splash.CausalMask((length, length))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**{f"block_{name}": block for name in names}),  # type: ignore[arg-type]
        residual_checkpoint_name=COSTLY,
        interpret=platform() != "tpu",
    )
    kernel.fwd_mask_info = _narrowed(kernel.fwd_mask_info, needed, axis=2)
    kernel.dq_mask_info = _narrowed(kernel.dq_mask_info, needed, axis=2)
    kernel.dkv_mask_info = _narrowed(kernel.dkv_mask_info, needed, axis=1)

    padding = ((0, 0), (0, 0), (0, -dim % _TPU_LANES))
    scaled = (queries.astype(jnp.float32) * dim**-0.5).astype(queries.dtype)
    arrays = (jnp.pad(x.swapaxes(0, 1), padding) for x in (scaled, keys, values))
    return kernel(*arrays, splash.SegmentIds(segments, segments))[..., :dim].swapaxes(0, 1)


def _narrowed(tables: Any, needed: Bool[Array, "queries keys"], axis: int) -> Any:
    """Splash's tables, of heads x query blocks x key blocks, with only the needed blocks left. It walks along `axis`.

    `block_mask` says whether a step computes, and `data_next` which block it fetches.
    """
    fetched = tables.data_next.astype(jnp.int32)
    runs = (tables.block_mask > 0) & jnp.take_along_axis(needed[None], fetched, axis)
    first = needed[None].argmax(axis, keepdims=True)
    fetched = jax.lax.cummax(jnp.where(runs, fetched, first), axis)  # an idle step keeps the block that is there
    return tables._replace(block_mask=tables.block_mask * runs, data_next=fetched.astype(tables.data_next.dtype))
