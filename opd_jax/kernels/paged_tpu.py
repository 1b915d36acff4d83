"""Paged attention on a TPU, by JAX's kernel. Off the TPU, it runs in Pallas's interpreter."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pallas_tpu
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

from opd_jax.kernels import paged_plain
from opd_jax.kernels.shapes import Lengths, Pages, Queries, Tables
from opd_jax.parallel.devices import platform
from opd_jax.parallel.storage import from_storage

PAGES_PER_BLOCK = 4


def attend(queries: Queries, keys: Pages, values: Pages, tables: Tables, lengths: Lengths, window: int = 0) -> Queries:
    if window:  # the kernel has none, and a TPU runs the plain form's loop without the host
        return paged_plain.attend(queries, keys, values, tables, lengths, window)
    device = jax.sharding.get_abstract_mesh().abstract_device
    two_cores = device is not None and device.num_cores == 2 and len(queries) % 2 == 0
    with nullcontext() if platform() == "tpu" else pallas_tpu.force_tpu_interpret_mode():
        return paged_attention(
            queries.astype(jnp.float32),  # it accumulates in their dtype
            from_storage(keys),
            from_storage(values),
            lengths,
            tables,
            pages_per_compute_block=PAGES_PER_BLOCK,
            megacore_mode="batch" if two_cores else None,
        )
