"""Attention over a row of a few whole sequences, by cuDNN's packed form. It is private to JAX, so imported late."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from opd_jax.kernels.shapes import Row

Offsets = Int[Array, " bounds"]  # each sequence's first column, then the row's length as often as needed


def workspace_bytes(sequences: int, length: int, heads: int, dim: int) -> int:
    """In the backward pass. Measured as 0.5 GiB for each sequence in a row of 16,384 with 32 heads of 128."""
    return 8 * sequences * length * heads * dim


def attend(queries: Row, keys: Row, values: Row, offsets: Offsets, window: int) -> Row:
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    if not _finds_shared_keys():
        keys, values = (jnp.repeat(x, queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    sizes = jnp.diff(offsets)
    sizes = jnp.where(sizes > 0, sizes, -1)[None]
    return cudnn.dot_product_attention(
        queries[None],
        keys[None],
        values[None],
        q_seqlen=sizes,
        kv_seqlen=sizes,
        q_offsets=offsets[None],
        kv_offsets=offsets[None],
        scale=queries.shape[-1] ** -0.5,
        mask_type=cudnn.MaskType.PADDING_CAUSAL,
        sliding_window_length=window or None,
    )[0]


@functools.cache
def _finds_shared_keys() -> bool:
    """JAX 0.10 scales the keys' offsets by the number of query heads, so with fewer key heads it reads past them."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    with jax.ensure_compile_time_eval(), jax.default_device(jax.local_devices()[0]):
        sizes, offsets = jnp.array([[1, 1]]), jnp.array([[0, 1, 2]])
        two_heads, one_head = np.zeros((1, 2, 2, 1)), np.zeros((1, 2, 1, 1))
        *_, key_offsets = cudnn._fix_seqlen_offsets(sizes, sizes, offsets, offsets, two_heads, one_head)
        return key_offsets.tolist() == offsets.tolist()
