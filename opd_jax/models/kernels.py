"""Attention over packed rows by a kernel: Splash on TPU and Triton on GPU. Both skip the blocks that nothing sees."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Bool, Int

from opd_jax.models.architecture import Architecture
from opd_jax.models.attention_gpu import WIDEST_HEAD, Row, flash_attention
from opd_jax.models.layers import COSTLY, Heads, KeyHeads, Memoryless, Positions
from opd_jax.models.spans import Spans
from opd_jax.parallel.devices import has_kernels, platform, tiles
from opd_jax.parallel.mesh import local_partition, per_device

Ids = Int[Array, " length"]
_TPU_LANES = 128


def best_kernels(architectures: Sequence[Architecture], dtype: str, attention: str = "auto") -> tuple[str, str]:
    """For packed rows, and for decoding."""
    if attention != "auto" or dtype != "bfloat16" or not has_kernels():
        return "blockwise", "plain"
    if platform() == "tpu":
        return "splash", "tpu"
    return "triton" if all(spec.head_dim <= WIDEST_HEAD for spec in architectures) else "blockwise", "gpu"


def _splash(queries: Row, keys: Row, values: Row, segments: Ids, prefixes: Ids, window: int) -> Row:
    """It cannot share a prompt. Off the TPU, it runs in Pallas's interpreter."""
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
    # Splash's own way to skip blocks at run time takes a mask of length x length, which is gigabytes for long rows.
    needed, _ = Spans.of(segments, prefixes, window).blocks(block, block)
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


def _triton(queries: Row, keys: Row, values: Row, segments: Ids, prefixes: Ids, window: int) -> Row:
    return flash_attention(queries, keys, values, Spans.of(segments, prefixes, window))


KERNELS: dict[str, Callable[..., Row]] = {"splash": _splash, "triton": _triton}


@functools.partial(jax.tree_util.register_dataclass, data_fields=["segments", "prefixes"], meta_fields=["kernel"])
@dataclass(frozen=True)
class KernelRows(Memoryless):
    segments: Int[Array, "rows length"]
    prefixes: Int[Array, "rows length"]
    kernel: str

    def attend(
        self, queries: Heads, keys: KeyHeads, values: KeyHeads, positions: Positions, window: int = 0
    ) -> tuple[Heads, Self]:
        layout = local_partition(("rows", None, "heads"), queries.shape)
        if layout != local_partition(("rows", None, "heads"), keys.shape):  # fewer key heads than devices
            keys, values = (jnp.repeat(x, queries.shape[2] // x.shape[2], axis=2) for x in (keys, values))
        by_row = local_partition(("rows",), self.segments.shape)
        kernel = jax.vmap(functools.partial(KERNELS[self.kernel], window=window if window < queries.shape[1] else 0))
        on_each_device = per_device(kernel, (layout, layout, layout, by_row, by_row), layout)
        return on_each_device(queries, keys, values, self.segments, self.prefixes), self
