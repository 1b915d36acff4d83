"""The chunked head: tokens x vocabulary never exists in memory, and prompts and padding cost nothing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Shaped

from opd_jax.data.batch import Inputs
from opd_jax.models.attention import PackedRows
from opd_jax.models.kernels import KernelRows
from opd_jax.models.layers import Context, Hidden
from opd_jax.models.model import Model
from opd_jax.objectives.divergences import LogProbs
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.devices import round_up, tiles
from opd_jax.parallel.mesh import ROW_AXES, constrain
from opd_jax.parallel.products import project


def hidden_states(model: Model, inputs: Inputs, remat: bool = False) -> Hidden:
    rows: Context
    if model.attention == "blockwise":
        rows = PackedRows.of(inputs.segments, inputs.prefixes)
    else:
        rows = KernelRows(inputs.segments, inputs.prefixes, model.attention)
    return model.decoder(inputs.tokens, inputs.positions, rows, remat)


def head_logprobs(
    hidden: Float[Array, "tokens width"],
    head: Shaped[Array, "vocab width"],
    dtype: str,
    vocabulary: Vocabulary,
    temperature: float,
) -> LogProbs:
    return vocabulary.logprobs(constrain(project(hidden, head, dtype), None, "vocab"), temperature)


def map_chunks(
    function: Callable[[Any], tuple[Any, Any]], inputs: Any, mask: Bool[Array, "rows length"]
) -> tuple[Any, Any]:
    """Applies `function` to chunks of the masked-in positions of `inputs`, a pytree of "rows length ..." arrays.

    It returns a part to be summed over all chunks, and outputs for each position, which are zero where masked out.
    Chunks are filled up with zeros.
    """

    def run_shard(inputs: Any, mask: Array) -> tuple[Any, Any]:
        size = min(mask.size, tiles().head)
        order = jnp.flatnonzero(mask, size=round_up(mask.size, size), fill_value=mask.size)
        flat = jax.tree.map(lambda x: x.reshape(mask.size, *x.shape[2:]), inputs)

        def step(index: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            at = jax.lax.dynamic_slice_in_dim(order, index * size, size)
            part, new = function(jax.tree.map(lambda x: x.at[at].get(mode="fill", fill_value=0), flat))
            outputs = jax.tree.map(lambda x, y: x.at[at].set(y, mode="drop"), state[1], new)
            return jax.tree.map(jnp.add, state[0], part), outputs

        part, new = jax.eval_shape(function, jax.tree.map(lambda x: x[:size], flat))
        start = (
            jax.tree.map(jnp.zeros_like, part),
            jax.tree.map(lambda x: jnp.zeros((mask.size, *x.shape[1:]), x.dtype), new),
        )
        # XLA may put collectives in the loop, so every shard takes as many turns as the fullest.
        chunks = jax.lax.pmax(-(-mask.sum() // size), ROW_AXES)
        total, outputs = jax.lax.fori_loop(0, chunks, step, start)
        total = jax.tree.map(lambda x: x[None], total)
        return total, jax.tree.map(lambda x: x.reshape(*mask.shape, *x.shape[1:]), outputs)

    rows = PartitionSpec(ROW_AXES)
    totals, outputs = jax.shard_map(
        run_shard, in_specs=rows, out_specs=rows, axis_names=set(ROW_AXES), check_vma=False
    )(inputs, mask)
    return jax.tree.map(lambda x: x.sum(0), totals), outputs
