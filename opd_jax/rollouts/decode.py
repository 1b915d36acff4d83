"""The sampler's programs: make a cache, prefill a chunk, start slots from a prompt, and decode some ticks.

Each is written for one copy of the model, and runs on all copies at once. Arrays have the copies as their first axis.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float32, Int, PRNGKeyArray

from opd_jax.kernels.paged import pages_read
from opd_jax.kernels.shapes import Positions, Tables
from opd_jax.models.head import head_logits
from opd_jax.models.layers import Hidden
from opd_jax.models.model import Model, model_jit
from opd_jax.objectives.divergences import pick
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.mesh import ROW_AXES, constrain, on_mesh, sharding
from opd_jax.rollouts.cache import Cache, Cached, KeysAndValues, Slot, Targets, empty_layer
from opd_jax.rollouts.draw import Drawing
from opd_jax.rollouts.ranges import int8_steps
from opd_jax.rollouts.shape import SamplerShape

PerSlot = Int[Array, " slots"]


class Chunk(NamedTuple):
    tokens: Int[Array, " chunk"]
    positions: Int[Array, " chunk"]  # -1 for padding
    table: Int[Array, " table"]
    slot: Slot


class Slots(NamedTuple):
    """A row for every slot, in order; or fewer rows, for the slots that `places` names."""

    places: PerSlot
    tokens: PerSlot  # the next input
    positions: PerSlot  # of that input
    budgets: PerSlot  # the most tokens to draw in this call; 0 for an idle slot
    # These decide the draw: the rollout's step and number, and the index of its next token.
    steps: PerSlot
    numbers: PerSlot
    indices: PerSlot
    tables: Tables


class Drawn(NamedTuple):
    tokens: Int[Array, "slots ticks"]
    logprobs: Float32[Array, "slots ticks"]  # with the stop tokens merged
    counts: PerSlot
    ticks: Int[Array, ""]
    pages_read: Int[Array, ""]  # by each attention layer


def abstract_cache(model: Model, shape: SamplerShape) -> Cache:
    """Shapes and shardings. `model` is a sampling copy, here and below."""

    def layer_of(kind: str) -> Any:
        layer = jax.eval_shape(lambda: empty_layer(model, kind, shape.slots, shape.pages, shape.page, shape.dtype))

        def with_copies(x: jax.ShapeDtypeStruct, axes: tuple[str | None, ...]) -> jax.ShapeDtypeStruct:
            size = (shape.copies, *x.shape)
            return jax.ShapeDtypeStruct(size, x.dtype, sharding=sharding(model.mesh, ("rows", *axes), size))

        return jax.tree.map(with_copies, layer, layer.axes())

    layers = {kind: layer_of(kind) for kind in set(model.architecture.block)}
    return [layers[kind] for kind in model.architecture.block]


def _placed(cache: Cache, model: Model, shape: SamplerShape) -> Cache:
    shardings = jax.tree.map(lambda x: x.sharding, abstract_cache(model, shape))
    return jax.lax.with_sharding_constraint(cache, shardings)


def _on_each_copy(function: Callable[..., Any], model: Model, shared: Any, *own: Any) -> Any:
    """Calls `function(model, shared, *own)` with each copy's part of `own`, and stacks the results."""

    def run(model: Model, shared: Any, own: Any) -> Any:
        results = function(model, shared, *jax.tree.map(lambda x: x[0], own))
        return jax.tree.map(lambda x: x[None], results)

    copies, whole = PartitionSpec(ROW_AXES), PartitionSpec()
    with on_mesh(model.mesh):
        return jax.shard_map(
            run, in_specs=(whole, whole, copies), out_specs=copies, axis_names=set(ROW_AXES), check_vma=False
        )(model, shared, own)


def _extend(
    model: Model, cache: Cache, tokens: Array, positions: Positions, tables: Tables, slot: Slot | None = None
) -> tuple[Hidden, Cache]:
    contexts = [Cached(layer, tables, model.kernels.paged, slot) for layer in cache]
    hidden, contexts = model.decoder.extend(tokens, positions, contexts)
    return hidden, [context.layer for context in contexts]


@functools.partial(model_jit, static_argnames=("shape", "vocabulary"))
def empty_cache(model: Model, shape: SamplerShape, vocabulary: Vocabulary) -> Cache:
    cache = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), abstract_cache(model, shape))
    if shape.dtype == "int8":
        found = _on_each_copy(lambda model, _: int8_steps(model, vocabulary.size), model, None)
        for place, (layer, steps) in enumerate(zip(cache, found, strict=True)):
            if isinstance(layer, KeysAndValues) and layer.steps:
                repeats = layer.steps[0].shape[1] // model.architecture.kv_heads
                cache[place] = layer._replace(
                    steps=jax.tree.map(functools.partial(jnp.repeat, repeats=repeats, axis=1), steps)
                )
    return _placed(cache, model, shape)


@functools.partial(model_jit, static_argnames="shape", donate_argnames="cache")
def prefill(cache: Cache, model: Model, chunk: Chunk, shape: SamplerShape) -> Cache:
    def run(model: Model, _: None, cache: Cache, chunk: Chunk) -> Cache:
        return _extend(model, cache, chunk.tokens[None], chunk.positions[None], chunk.table[None], chunk.slot)[1]

    return _placed(_on_each_copy(run, model, None, cache, chunk), model, shape)


@functools.partial(model_jit, static_argnames="shape", donate_argnames="cache")
def fork(
    cache: Cache, model: Model, page: Int[Array, " copies"], targets: Int[Array, "copies slots"], shape: SamplerShape
) -> Cache:
    def run(model: Model, _: None, cache: Cache, page: Int[Array, ""], targets: Targets) -> Cache:
        return [layer.forked(page, targets) for layer in cache]

    return _placed(_on_each_copy(run, model, None, cache, page, targets), model, shape)


@functools.partial(model_jit, static_argnames=("shape", "drawing"), donate_argnames="cache")
def decode(
    cache: Cache,
    model: Model,
    slots: Slots,
    seed: Int[Array, ""],
    patience: Int[Array, ""],
    shape: SamplerShape,
    drawing: Drawing,
) -> tuple[Cache, Drawn]:
    """Ticks until the budgets are spent or `patience` rollouts have ended. Every host gets all that was drawn."""
    whole = slots.places.shape[1] == shape.slots
    run = functools.partial(_decode_copy if whole else _decode_some, shape=shape, drawing=drawing)
    cache, drawn = _on_each_copy(run, model, (jax.random.key(seed), patience), cache, slots)
    everywhere = NamedSharding(model.mesh, PartitionSpec())
    return _placed(cache, model, shape), jax.lax.with_sharding_constraint(drawn, everywhere)


class _Loop(NamedTuple):
    cache: Cache
    drawn: Drawn
    tokens: PerSlot
    busy: Bool[Array, " slots"]
    going: Bool[Array, ""]


def _decode_some(
    model: Model, shared: tuple[PRNGKeyArray, Array], cache: Cache, slots: Slots, shape: SamplerShape, drawing: Drawing
) -> tuple[Cache, Drawn]:
    places = jnp.where(slots.budgets > 0, slots.places, -1)
    narrow, drawn = _decode_copy(model, shared, [layer.narrowed(places) for layer in cache], slots, shape, drawing)
    pairs: Any = zip(cache, narrow, strict=True)  # each of one kind
    return [layer.widened(part, places) for layer, part in pairs], drawn


def _decode_copy(
    model: Model, shared: tuple[PRNGKeyArray, Array], cache: Cache, slots: Slots, shape: SamplerShape, drawing: Drawing
) -> tuple[Cache, Drawn]:
    (key, patience), vocabulary = shared, drawing.vocabulary
    keys = jax.vmap(lambda step, number: jax.random.fold_in(jax.random.fold_in(key, step), number))(
        slots.steps, slots.numbers
    )

    def tick(loop: _Loop) -> _Loop:
        drawn = loop.drawn
        positions = jnp.where(loop.busy, slots.positions + drawn.ticks, -1)
        hidden, cache = _extend(model, loop.cache, loop.tokens[:, None], positions[:, None], slots.tables)

        # The head splits the vocabulary over the devices; drawing splits the slots, and so needs no collective.
        logits = constrain(head_logits(hidden[:, 0], model.head, model.dtype), "tokens")
        logprobs = drawing.logprobs(logits)
        tokens = jax.vmap(drawing.choose)(keys, slots.indices + drawn.ticks, logprobs)
        chosen = pick(drawing.logprobs(logits, merge_stops=True), vocabulary.merged_ids(tokens))
        tokens, chosen = constrain(tokens), constrain(chosen)

        drawn = Drawn(
            tokens=drawn.tokens.at[:, drawn.ticks].set(tokens),
            logprobs=drawn.logprobs.at[:, drawn.ticks].set(chosen),
            counts=drawn.counts + loop.busy,
            ticks=drawn.ticks + 1,
            pages_read=drawn.pages_read + pages_read(positions + 1, shape.page, model.kernels.paged),
        )
        busy = loop.busy & ~vocabulary.is_stop(tokens) & (drawn.counts < slots.budgets)
        ended = (slots.budgets > 0) & ~busy
        # All copies take the same number of ticks, since a collective that only some reach never returns.
        any_busy, all_ended = jax.lax.psum(jnp.stack([busy.sum(), ended.sum()]), ROW_AXES)
        return _Loop(cache, drawn, tokens, busy, (any_busy > 0) & (all_ended < patience))

    size, zero = (len(slots.tokens), shape.ticks), jnp.int32(0)
    nothing = Drawn(jnp.zeros(size, jnp.int32), jnp.zeros(size), jnp.zeros_like(slots.tokens), zero, zero)
    start = _Loop(cache, nothing, slots.tokens, slots.budgets > 0, jnp.bool(True))
    end = jax.lax.while_loop(lambda loop: loop.going, tick, start)
    return end.cache, end.drawn
