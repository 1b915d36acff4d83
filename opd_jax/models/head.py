"""The chunked head: tokens x vocabulary never exists in memory, and prompts and padding cost nothing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Shaped

from opd_jax.data.batch import Inputs
from opd_jax.kernels.attention import Rows, rows_for
from opd_jax.models.layers import Hidden, WholeSequences
from opd_jax.models.model import Model
from opd_jax.objectives.vocabulary import Logits
from opd_jax.parallel.devices import round_up, tiles
from opd_jax.parallel.mesh import ROW_AXES, constrain, row_shards
from opd_jax.parallel.products import project


def attention_rows(model: Model, inputs: Inputs) -> Rows:
    return rows_for(model.kernels, inputs, model.architecture.head_dim, {0, model.architecture.window})


def hidden_states(model: Model, inputs: Inputs, remat: bool = False) -> Hidden:
    return model.decoder(inputs.tokens, inputs.positions, WholeSequences(attention_rows(model, inputs)), remat)


def head_logits(hidden: Float[Array, "tokens width"], head: Shaped[Array, "vocab width"], dtype: str) -> Logits:
    return constrain(project(hidden, head, dtype), None, "vocab")


def map_chunks(
    function: Callable[[Any], tuple[Any, Any]], inputs: Any, mask: Bool[Array, "rows length"], total: Any = None
) -> tuple[Any, Any]:
    """Applies `function` to chunks of the masked-in positions of `inputs`, a pytree of "rows length ..." arrays.

    It returns a part to be added to `total`, and outputs for each position, which are zero where masked out.
    Chunks are filled up with zeros.
    """

    def run_shard(inputs: Any, mask: Array, start: Any) -> tuple[Any, Any]:
        size = min(mask.size, tiles().head)
        order = jnp.flatnonzero(mask, size=round_up(mask.size, size), fill_value=mask.size)
        flat = jax.tree.map(lambda x: x.reshape(mask.size, *x.shape[2:]), inputs)

        def step(index: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            at = jax.lax.dynamic_slice_in_dim(order, index * size, size)
            part, new = function(jax.tree.map(lambda x: x.at[at].get(mode="fill", fill_value=0), flat))
            outputs = jax.tree.map(lambda x, y: x.at[at].set(y, mode="drop"), state[1], new)
            return jax.tree.map(jnp.add, state[0], part), outputs

        _, new = jax.eval_shape(function, jax.tree.map(lambda x: x[:size], flat))
        blank = jax.tree.map(lambda x: jnp.zeros((mask.size, *x.shape[1:]), x.dtype), new)
        # XLA may put collectives in the loop, so every shard runs as many chunks as the fullest.
        chunks = jax.lax.pmax(-(-mask.sum() // size), ROW_AXES)
        sums, outputs = jax.lax.fori_loop(0, chunks, step, (jax.tree.map(lambda x: x[0], start), blank))
        sums = jax.tree.map(lambda x: x[None], sums)
        return sums, jax.tree.map(lambda x: x.reshape(*mask.shape, *x.shape[1:]), outputs)

    # Each row shard keeps its own sum. With only one shard, that is `total`, which is then updated in place.
    rows, shards = PartitionSpec(ROW_AXES), row_shards(jax.sharding.get_abstract_mesh())
    start = jax.tree.map(lambda x: x[None] if shards == 1 else jnp.zeros((shards, *x.shape)), total)
    sums, outputs = jax.shard_map(run_shard, in_specs=rows, out_specs=rows, axis_names=set(ROW_AXES), check_vma=False)(
        inputs, mask, start
    )
    return jax.tree.map(lambda x, parts: parts[0] if shards == 1 else x + parts.sum(0), total, sums), outputs
