"""Attention over one packed row on a TPU, by JAX's Splash kernels. Off the TPU, they run in Pallas's interpreter."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Bool, Int

from opd_jax.kernels import tpu
from opd_jax.kernels.saving import COSTLY
from opd_jax.kernels.shapes import Row
from opd_jax.kernels.spans import Spans
from opd_jax.parallel.devices import divide_up, platform, tiles

Segments = tuple[Int[Array, " padded"], Bool[Array, "queries keys"]]  # each column's id, and the blocks to compute
_MOST_FUSED_BLOCKS = 16


def block_for(length: int, window: int) -> int:
    """On a TPU, 1,024, or 2,048 in long rows. Large blocks waste more on short sequences and in windows."""
    least = math.gcd(length, tiles().attention)
    if length <= least or not tpu.takes_large_blocks():
        return least
    return 4 * least if length > 16 * least and not 0 < window < length else 2 * least


def gradient_copies(length: int, window: int = 0) -> int:
    """The fused backward pass writes the queries' gradient once for each block of keys, even for those that it skips.

    So windows and very long rows take two kernels instead, and have 0.
    """
    blocks = divide_up(length, block_for(length, window))
    return 0 if window or blocks > _MOST_FUSED_BLOCKS else blocks


def prepare(segments: Int[Array, " length"], window: int) -> Segments:
    """Splash's own way to skip blocks at run time takes a mask of length x length, which is gigabytes for long rows."""
    block = block_for(len(segments), window)
    segments = jnp.pad(segments, (0, -len(segments) % block), constant_values=-1)
    return segments, Spans.of(segments, jnp.full_like(segments, -1), window).blocks(block, block)[0]


def attend(queries: Row, keys: Row, values: Row, prepared: Segments, window: int) -> Row:
    segments, needed = prepared
    (length, heads, dim), padded = queries.shape, len(segments)
    mask = splash.LocalMask((padded, padded), (window - 1, 0), 0) if window else splash.CausalMask((padded, padded))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=_block_sizes(padded // len(needed), fused=gradient_copies(length, window) > 0),
        residual_checkpoint_name=COSTLY,
        interpret=platform() != "tpu",
    )
    kernel.fwd_mask_info = _narrowed(kernel.fwd_mask_info, needed, axis=2)
    kernel.dkv_mask_info = _narrowed(kernel.dkv_mask_info, needed, axis=1)
    if kernel.dq_mask_info is not None:
        kernel.dq_mask_info = _narrowed(kernel.dq_mask_info, needed, axis=2)

    padding = ((0, 0), (0, padded - length), (0, -dim % tpu.LANES))
    scaled = (queries.astype(jnp.float32) * dim**-0.5).astype(queries.dtype)
    arrays = (jnp.pad(x.swapaxes(0, 1), padding) for x in (scaled, keys, values))
    return kernel(*arrays, splash.SegmentIds(segments, segments))[:, :length, :dim].swapaxes(0, 1)


def _block_sizes(block: int, fused: bool) -> splash.BlockSizes:
    keys_at_once = block // 2 if block > tiles().attention else block  # so that their logits fit in fast memory
    return splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=keys_at_once,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=keys_at_once,
        block_q_dq=None if fused else block,
        block_kv_dq=None if fused else block,
        use_fused_bwd_kernel=fused,
    )


def _narrowed(tables: Any, needed: Bool[Array, "queries keys"], axis: int) -> Any:
    """Splash's tables, of heads x query blocks x key blocks, with only the needed blocks left. It walks along `axis`.

    `block_mask` says whether a step computes, and `data_next` which block it fetches.
    """
    fetched = tables.data_next.astype(jnp.int32)
    runs = (tables.block_mask > 0) & jnp.take_along_axis(needed[None], fetched, axis)
    first = needed[None].argmax(axis, keepdims=True)
    fetched = jax.lax.cummax(jnp.where(runs, fetched, first), axis)  # an idle step keeps the block that is there
    return tables._replace(block_mask=tables.block_mask * runs, data_next=fetched.astype(tables.data_next.dtype))
