"""What the layers keep of the sequences being sampled, one sequence per slot."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from opd_jax.models.architecture import FULL, LINEAR
from opd_jax.models.attention import RunningSoftmax, fold_heads, unfold_heads
from opd_jax.models.layers import Heads, Index, Memory, Positions
from opd_jax.models.model import Model
from opd_jax.parallel.devices import round_up, tiles
from opd_jax.parallel.mesh import constrain
from opd_jax.parallel.storage import rounded, storage_dtype, to_storage

_SHARE_OF_MEMORY = 0.2


def slot_bytes(model: Model, capacity: int) -> int:
    """On one device."""
    shapes, tensor = jax.eval_shape(lambda: Cache.empty(model, 1, capacity)), model.mesh.shape["tensor"]
    return sum(x.size * x.dtype.itemsize // (1 if x.shape[2] % tensor else tensor) for x in jax.tree.leaves(shapes))


def default_slots(model: Model, capacity: int, device_bytes: float) -> int:
    return max(1, int(min(_SHARE_OF_MEMORY * device_bytes // slot_bytes(model, capacity), tiles().slots)))


class Cache(NamedTuple):
    keys: Shaped[Array, "layers slots kv_heads capacity dim"]
    values: Shaped[Array, "layers slots kv_heads capacity dim"]
    memories: Memory | None  # of the recurrent layers, each with "layers slots" in front

    @classmethod
    def empty(cls, model: Model, slots: int, capacity: int) -> Self:
        spec = model.architecture
        shape = (spec.layers(FULL), slots, spec.kv_heads, round_up(capacity, tiles().cache), spec.head_dim)
        zeros = jnp.zeros(shape, storage_dtype(model.dtype))
        memories = spec.recurrence and Memory.blank(spec.recurrence, spec.layers(LINEAR), slots)
        return cls(zeros, zeros, memories).placed()

    def placed(self) -> Self:
        return jax.tree.map(lambda x: constrain(x, None, "rows", "heads"), self)

    def recall(self, layer: Index) -> Memory:
        return jax.tree.map(lambda x: x[layer], self.memories)

    def remember(self, layer: Index, memory: Memory) -> Self:
        return self._replace(memories=jax.tree.map(lambda x, new: x.at[layer].set(new), self.memories, memory))

    def with_slot(self, slot: Int[Array, ""], prompt: "Cache") -> "Cache":
        """Starts a slot from a cache of one prefilled prompt."""
        return jax.tree.map(lambda x, new: jax.lax.dynamic_update_slice_in_dim(x, new, slot, axis=1), self, prompt)

    def attend(
        self, queries: Heads, keys: Heads, values: Heads, positions: Positions, layer: Index
    ) -> tuple[Heads, "Cache"]:
        """Stores the new keys and values at their positions, then reads only the blocks that are filled."""
        _, slots, kv_heads, _, dim = self.keys.shape
        where = (layer, jnp.arange(slots)[:, None, None], jnp.arange(kv_heads), positions[..., None])
        dtype = "float32" if self.keys.dtype == jnp.float32 else "bfloat16"
        stored = [
            x.at[where].set(to_storage(new.astype(dtype))) for x, new in ((self.keys, keys), (self.values, values))
        ]
        folded, block = fold_heads(queries, kv_heads), tiles().cache

        def add_block(index: Array, running: RunningSoftmax) -> RunningSoftmax:
            corner, size = (layer, 0, 0, index * block, 0), (1, slots, kv_heads, block, dim)
            keys, values = (rounded(jax.lax.dynamic_slice(x, corner, size)[0], dtype, queries.dtype) for x in stored)
            return running.add(folded, keys, values, index * block + jnp.arange(block) <= positions[..., None])

        running = jax.lax.fori_loop(0, positions.max() // block + 1, add_block, RunningSoftmax.start(folded))
        return unfold_heads(running.result().astype(queries.dtype), queries.shape[1]), Cache(
            stored[0], stored[1], self.memories
        )
