"""Attention over packed rows, in the form that suits the device and the rows."""

import functools
from collections.abc import Collection
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct

from opd_jax.data.batch import Inputs
from opd_jax.kernels import attention_cudnn, attention_splash, attention_triton
from opd_jax.kernels.attention_blockwise import PackedRows
from opd_jax.kernels.shapes import Heads, KeyHeads, Positions
from opd_jax.kernels.spans import Spans
from opd_jax.kernels.table import Kernels
from opd_jax.parallel.mesh import local_partition, per_device

_FORMS = {"cudnn": attention_cudnn, "splash": attention_splash, "triton": attention_triton}


class Rows(Protocol):
    """Which tokens see which, laid out for one form. A pytree."""

    def attend(self, queries: Heads, keys: KeyHeads, values: KeyHeads, positions: Positions, window: int) -> Heads: ...


def rows_for(kernels: Kernels, inputs: Inputs, dim: int, windows: Collection[int]) -> Rows:
    """For heads of `dim`, and layers with any of `windows`. Rows that have `offsets` hold a few whole sequences."""
    if inputs.offsets is not None and kernels.long_attention:
        return _KernelRows(dict.fromkeys(windows, inputs.offsets), kernels.long_attention)
    if kernels.attention == "blockwise":
        return PackedRows.of(inputs.segments, inputs.prefixes)

    def prepare(segments: jax.Array, prefixes: jax.Array, window: int) -> Any:
        if kernels.attention == "splash":
            return attention_splash.prepare(segments, window)
        return attention_triton.prepare(Spans.of(segments, prefixes, window), dim)

    each_row = jax.vmap(prepare, (0, 0, None))
    prepared = {window: each_row(inputs.segments, inputs.prefixes, window) for window in windows}
    return _KernelRows(prepared, kernels.attention)


@struct.dataclass
class _KernelRows:
    prepared: dict[int, Any]  # for each window, with the rows as the first axis
    form: str = struct.field(pytree_node=False)

    def attend(self, queries: Heads, keys: KeyHeads, values: KeyHeads, positions: Positions, window: int) -> Heads:
        layout = local_partition(("rows", None, "heads"), queries.shape)
        if layout != local_partition(("rows", None, "heads"), keys.shape):  # fewer key heads than devices
            keys, values = (jnp.repeat(x, queries.shape[2] // x.shape[2], axis=2) for x in (keys, values))
        kernel = functools.partial(_FORMS[self.form].attend, window=window if window < queries.shape[1] else 0)

        def each_row(*arrays: Any) -> Heads:
            if self.form != "cudnn":
                return jax.vmap(kernel)(*arrays)
            return jnp.stack([kernel(*row) for row in zip(*arrays, strict=True)])  # its offsets cannot be batched

        by_row = local_partition(("rows",), queries.shape)
        on_each_device = per_device(each_row, (layout, layout, layout, by_row), layout)
        return on_each_device(queries, keys, values, self.prepared[window])
