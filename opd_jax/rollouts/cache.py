"""What each layer of one copy keeps of the sequences being sampled, and how it is read and written."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float32, Int, Shaped

from opd_jax.kernels.paged import as_stored, attend_chunk, attend_tick, heads_in, stored_dim
from opd_jax.kernels.shapes import Heads, KeyHeads, Pools, Positions, Tables
from opd_jax.models.architecture import LINEAR, Architecture
from opd_jax.models.layers import Memory
from opd_jax.models.model import Model
from opd_jax.parallel.mesh import Axes, local_partition, per_device
from opd_jax.parallel.storage import storage_dtype, to_storage

Steps = Float32[Array, "kv_heads dim"]
Pool = Shaped[Array, "groups pages page *entry"]  # a group is one head, or on a TPU several
Entries = Shaped[Array, "groups tokens *entry"]
Slot = Int[Array, ""]  # negative for the latest prompt
Places = Int[Array, " rows"]  # a slot for each row; negative for an idle one
Targets = Int[Array, " slots"]  # a page for each slot; negative where there is nothing to do


class KeysAndValues(NamedTuple):
    """An attention layer's pool."""

    pools: Pools
    steps: tuple[Steps, Steps] | None  # what 1 means in int8 keys, and in values

    def axes(self) -> "KeysAndValues":
        return jax.tree.map(lambda _: ("heads",), self)

    def forked(self, page: Int[Array, ""], targets: Targets) -> Self:
        def copy(pages: Pool, page: Array, targets: Targets) -> Pool:
            source = _take(pages, page)
            return _put(pages, targets, jnp.repeat(source[:, None], len(targets), axis=1))

        heads, whole = local_partition(("heads",), self.pools[0].shape), PartitionSpec()
        run = per_device(copy, (heads, whole, whole), heads)
        return self._replace(pools=tuple(run(pool, page, targets) for pool in self.pools))

    def narrowed(self, places: Places) -> Self:
        return self  # pages belong to no slot

    def widened(self, narrow: Self, places: Places) -> Self:
        return narrow


class Memories(NamedTuple):
    """A recurrent layer's state in each slot, and after the latest prompt."""

    slots: Memory
    prompt: Memory

    def axes(self) -> "Memories":
        axes: tuple[Axes, Axes] = (None, None, "heads"), (None, "heads")
        return Memories(Memory._make(axes), Memory._make(axes))

    def forked(self, page: Int[Array, ""], targets: Targets) -> Self:
        def copy(slots: Array, prompt: Array) -> Array:
            return jnp.where(jnp.expand_dims(targets >= 0, range(1, slots.ndim)), prompt, slots)

        return self._replace(slots=jax.tree.map(copy, self.slots, self.prompt))

    def narrowed(self, places: Places) -> Self:
        return self._replace(slots=jax.tree.map(lambda slots: slots[jnp.maximum(places, 0)], self.slots))

    def widened(self, narrow: Self, places: Places) -> Self:
        def put(slots: Array, rows: Array) -> Array:
            return slots.at[places].set(rows, mode="drop", wrap_negative_indices=False)

        return self._replace(slots=jax.tree.map(put, self.slots, narrow.slots))


Cache = list[KeysAndValues | Memories]  # by layer


def stored_heads(spec: Architecture, tensor: int) -> int:
    """With fewer key heads than devices, each is stored on every device that has queries for it."""
    repeated = math.lcm(spec.kv_heads, tensor)
    return repeated if spec.heads % repeated == 0 else spec.kv_heads


def empty_layer(model: Model, kind: str, slots: int, pages: int, page: int, dtype: str) -> KeysAndValues | Memories:
    spec = model.architecture
    if kind == LINEAR:
        assert spec.recurrence
        return Memories(Memory.blank(spec.recurrence, slots), Memory.blank(spec.recurrence, 1))
    tensor, form = model.mesh.shape["tensor"], model.kernels.paged
    heads = stored_heads(spec, tensor)
    shards = 1 if heads % tensor else tensor
    zeros = jnp.zeros((heads // shards, pages, page, stored_dim(spec.head_dim, form)), storage_dtype(dtype))
    pools = tuple(jnp.repeat(pool, shards, axis=0) for pool in as_stored(form, zeros, zeros))
    ones = jnp.ones((heads, spec.head_dim))
    return KeysAndValues(pools, (ones, ones) if pools[0].dtype == jnp.int8 else None)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["layer", "tables", "slot"], meta_fields=["kernel"])
@dataclass(frozen=True)
class Cached:
    """A layer's context: in a tick, one token for every slot; in a prefill, a chunk for one."""

    layer: KeysAndValues | Memories
    tables: Tables
    kernel: str
    slot: Slot | None = None  # None in a tick

    def attend(
        self, queries: Heads, keys: KeyHeads, values: KeyHeads, positions: Positions, window: int = 0
    ) -> tuple[Heads, Self]:
        assert isinstance(self.layer, KeysAndValues)
        repeats = heads_in(self.layer.pools) // keys.shape[2]
        keys, values = jnp.repeat(keys, repeats, axis=2), jnp.repeat(values, repeats, axis=2)
        heads = local_partition((None, None, "heads"), keys.shape)
        pool = local_partition(("heads",), self.layer.pools[0].shape)
        whole = PartitionSpec()
        run = per_device(
            functools.partial(self._store_and_attend, window=window),
            (pool, heads, heads, heads, whole, whole),
            (heads, pool),
        )
        attended, layer = run(self.layer, queries, keys, values, self.tables, positions)
        return attended, replace(self, layer=layer)

    def _store_and_attend(
        self,
        layer: KeysAndValues,
        queries: Heads,
        keys: KeyHeads,
        values: KeyHeads,
        tables: Tables,
        positions: Positions,
        window: int,
    ) -> tuple[Heads, KeysAndValues]:
        dim, group = queries.shape[-1], queries.shape[2] // keys.shape[2]
        scaled = queries.astype(jnp.float32) * dim**-0.5
        if layer.steps:  # a channel's step is the same for all tokens, so it can be applied outside the kernel
            keys, values = _quantised(keys, layer.steps[0]), _quantised(values, layer.steps[1])
            scaled *= jnp.repeat(layer.steps[0], group, axis=0)

        def padded(x: Array) -> Array:
            return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, layer.pools[0].shape[-1] - dim)))

        def by_head(x: Array) -> Array:
            stored = padded(to_storage(x, like=layer.pools[0]))
            return stored.reshape(-1, *stored.shape[2:]).swapaxes(0, 1)

        write = _write_tick if self.slot is None else _write_chunk
        entries = as_stored(self.kernel, by_head(keys), by_head(values))
        pools = tuple(write(pool, new, tables, positions) for pool, new in zip(layer.pools, entries, strict=True))
        if self.slot is None:
            attended = attend_tick(self.kernel, padded(scaled), pools, tables, positions, window)
        else:
            attended = attend_chunk(self.kernel, padded(scaled).astype(queries.dtype), pools, tables, positions, window)
        attended = attended[..., :dim]
        if layer.steps:
            attended *= jnp.repeat(layer.steps[1], group, axis=0)
        return attended.astype(queries.dtype), layer._replace(pools=pools)

    def recall(self) -> Memory:
        assert isinstance(self.layer, Memories)
        if (slot := self.slot) is None:
            return self.layer.slots

        def pick(slots: Array, prompt: Array) -> Array:
            return jnp.where(slot < 0, prompt, jax.lax.dynamic_slice_in_dim(slots, jnp.maximum(slot, 0), 1))

        return jax.tree.map(pick, *self.layer)

    def remember(self, memory: Memory) -> Self:
        assert isinstance(self.layer, Memories)
        if (slot := self.slot) is None:
            return replace(self, layer=self.layer._replace(slots=memory))

        def put(slots: Array, new: Array) -> Array:
            return slots.at[slot].set(new[0], mode="drop", wrap_negative_indices=False)

        prompt = jax.tree.map(lambda old, new: jnp.where(slot < 0, new, old), self.layer.prompt, memory)
        return replace(self, layer=Memories(jax.tree.map(put, self.layer.slots, memory), prompt))


def _quantised(x: KeyHeads, steps: Steps) -> Int[Array, "rows length kv_heads dim"]:
    return jnp.clip(jnp.round(x / steps), -127, 127).astype(jnp.int8)


def _take(pages: Pool, page: Int[Array, ""]) -> Shaped[Array, "groups page *entry"]:
    """Were this read fused into the next write, XLA would copy the pool to keep them apart."""
    heads, size = pages.shape[:2]
    flat = pages.reshape(-1, *pages.shape[2:])
    return jax.lax.optimization_barrier(flat.at[jnp.arange(heads) * size + page].get(mode="clip"))


def _put(pool: Array, ids: Int[Array, " count"], new: Array) -> Array:
    """`pool[:, ids] = new`, skipping negative ids. XLA would transpose the pool to scatter on its second axis."""
    heads, size = pool.shape[:2]
    rows = jnp.where(ids < 0, heads * size, jnp.arange(heads)[:, None] * size + ids)
    return pool.reshape(-1, *pool.shape[2:]).at[rows].set(new, mode="drop").reshape(pool.shape)


def _write_tick(pages: Pool, new: Entries, tables: Tables, positions: Positions) -> Pool:
    heads, _, page, *entry = pages.shape
    ids = jnp.take_along_axis(tables, jnp.maximum(positions, 0) // page, axis=1)
    places = jnp.where(positions < 0, -1, ids * page + positions % page)
    return _put(pages.reshape(heads, -1, *entry), places[:, 0], new).reshape(pages.shape)


def _write_chunk(pages: Pool, new: Entries, tables: Tables, positions: Positions) -> Pool:
    """As whole pages. If the chunk starts within a page, the tokens before it are written back with it."""
    heads, _, page, *entry = pages.shape
    first, offset = jnp.divmod(jnp.maximum(positions[0, 0], 0), page)
    places = first + jnp.arange(new.shape[1] // page + 1)
    ids = jnp.where(places * page <= positions.max(), tables[0].at[places].get(mode="clip"), -1)
    before = _take(pages, jnp.maximum(ids[0], 0))
    run = jnp.pad(before, ((0, 0), (0, new.shape[1]), *[(0, 0)] * len(entry)))
    run = jax.lax.dynamic_update_slice_in_dim(run, new, offset, axis=1)
    return _put(pages, ids, run.reshape(heads, -1, page, *entry))
