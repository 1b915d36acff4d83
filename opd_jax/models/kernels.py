"""The accelerators' own attention kernels: Splash on TPU and cuDNN on GPU. Neither can share a prompt."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Int

from opd_jax.models.architecture import Architecture
from opd_jax.models.layers import COSTLY, Heads, KeyHeads, Memoryless, Positions
from opd_jax.parallel.devices import has_kernels, platform, tiles
from opd_jax.parallel.mesh import local_partition, per_device

Segments = Int[Array, "rows length"]
_TPU_LANES = 128


def best_kernels(architectures: Sequence[Architecture], dtype: str, attention: str = "auto") -> tuple[str, str]:
    """For packed rows, and for decoding."""
    if attention != "auto" or dtype != "bfloat16" or not has_kernels():
        return "blockwise", "plain"
    if platform() == "tpu":
        return "splash", "tpu"
    cudnn_takes = all(spec.head_dim <= 128 and spec.head_dim % 8 == 0 for spec in architectures)
    return "cudnn" if cudnn_takes else "blockwise", "gpu"


def _splash(queries: Heads, keys: KeyHeads, values: KeyHeads, segments: Segments, window: int) -> Heads:
    """Packed rows. Off the TPU, it runs in Pallas's interpreter."""
    _, length, heads, dim = queries.shape
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks = dict.fromkeys((f"block_{name}" for name in names), math.gcd(length, tiles().attention))
    mask = splash.LocalMask((length, length), (window - 1, 0), 0) if window else splash.CausalMask((length, length))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**blocks),  # type: ignore[arg-type]
        residual_checkpoint_name=COSTLY,
        interpret=platform() != "tpu",
    )
    padding = ((0, 0), (0, 0), (0, 0), (0, -dim % _TPU_LANES))
    scaled = (queries.astype(jnp.float32) * dim**-0.5).astype(queries.dtype)
    arrays = (jnp.pad(x.swapaxes(1, 2), padding) for x in (scaled, keys, values))
    return jax.vmap(kernel)(*arrays, splash.SegmentIds(segments, segments))[..., :dim].swapaxes(1, 2)


def _cudnn(queries: Heads, keys: KeyHeads, values: KeyHeads, segments: Segments, window: int) -> Heads:
    """One sequence in each row. Rolled so that all its padding comes last, it needs only the causal mask."""
    first, roll = jnp.argmax(segments >= 0, axis=1), jax.vmap(functools.partial(jnp.roll, axis=0))
    implementation = "cudnn" if platform() == "gpu" else "xla"
    rolled = (roll(x, -first) for x in (queries, keys, values))
    options: dict[str, Any] = {
        "implementation": implementation,
        "local_window_size": (window - 1, 0) if window else None,
    }
    attended = jax.nn.dot_product_attention(*rolled, is_causal=True, **options)  # type: ignore[call-overload]
    return checkpoint_name(roll(attended, first), COSTLY)


KERNELS: dict[str, Callable[..., Heads]] = {"splash": _splash, "cudnn": _cudnn}


@functools.partial(jax.tree_util.register_dataclass, data_fields=["segments"], meta_fields=["kernel"])
@dataclass(frozen=True)
class KernelRows(Memoryless):
    segments: Segments
    kernel: str

    def attend(
        self, queries: Heads, keys: KeyHeads, values: KeyHeads, positions: Positions, window: int = 0
    ) -> tuple[Heads, Self]:
        layout = local_partition(("rows", None, "heads"), queries.shape)
        if layout != local_partition(("rows", None, "heads"), keys.shape):  # fewer key heads than devices
            keys, values = (jnp.repeat(x, queries.shape[2] // x.shape[2], axis=2) for x in (keys, values))
        layouts = (layout, layout, layout, local_partition(("rows",), self.segments.shape))
        kernel = functools.partial(KERNELS[self.kernel], window=window if window < queries.shape[1] else 0)
        return per_device(kernel, layouts, layout)(queries, keys, values, self.segments), self
