"""The sampling step: an on-device loop that works through a queue of prompts in a fixed number of slots.

Each row shard of the mesh has its own queue and slots, and gives a finished rollout's slot to the next in line.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float32, Int, PRNGKeyArray

from opd_jax.config import Sampling
from opd_jax.models.model import Model, Weights, WeightShapes
from opd_jax.objectives.divergences import pick
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.devices import tiles
from opd_jax.parallel.mesh import ROW_AXES, constrain, on_mesh, row_shards
from opd_jax.parallel.products import project
from opd_jax.parallel.storage import storage_dtype, to_storage
from opd_jax.rollouts.cache import Cache
from opd_jax.rollouts.draw import draw, nucleus

# The loop returns to the host this often, so that a run can stop within seconds of a signal.
TICKS_PER_CALL = 256


class Queue(NamedTuple):
    prompts: Int[Array, "rollouts width"]
    prompt_lengths: Int[Array, " rollouts"]
    repeats: Bool[Array, " rollouts"]  # has the prompt of the rollout before it
    limits: Int[Array, " rollouts"]  # of new tokens; 0 for the unused entries at the end of a shard
    numbers: Int[Array, " rollouts"]  # which decide the random draws


class Rollouts(NamedTuple):
    tokens: Int[Array, "rollouts max_new_tokens"]
    logprobs: Float32[Array, "rollouts max_new_tokens"]  # with the stop tokens merged
    lengths: Int[Array, " rollouts"]
    started: Int[Array, " rollouts"]  # the tick at which each got its slot


class Decoding(NamedTuple):
    rollouts: Rollouts
    prefilled: Cache  # each shard's latest prompt
    cache: Cache
    admitted: Int[Array, " shards"]
    ticks: Int[Array, " shards"]
    busy: Bool[Array, " slots"]
    rollout: Int[Array, " slots"]
    token: Int[Array, " slots"]  # the next input


def sampling_targets(model: Model) -> WeightShapes:
    """The weights that sampling needs in another form: in the computation dtype, and not split over `fsdp`."""
    stored = storage_dtype(model.dtype)
    return {
        name: target
        for name, target in model.shapes(model.dtype, skip=ROW_AXES).items()
        if model.weights[name].dtype != stored or model.mesh.shape["fsdp"] > 1
    }


def sampling_copy(model: Model) -> Model:
    """Made once, so that nothing is gathered or converted for every token."""
    return model.with_weights(
        _converted(replace(model, weights={name: model.weights[name] for name in sampling_targets(model)}))
    )


@jax.jit
def _converted(model: Model) -> Weights:
    return model.constrain(
        {name: to_storage(x.astype(model.dtype)) for name, x in model.weights.items()}, skip=ROW_AXES
    )


@functools.partial(jax.jit, static_argnames="settings")
def start_decoding(model: Model, queue: Queue, settings: Sampling) -> Decoding:
    (size, width), shards = queue.prompts.shape, row_shards(model.mesh)
    slots = shards * settings.slots

    def zeros(*shape: int, dtype: type = jnp.int32) -> Array:
        return constrain(jnp.zeros(shape, dtype), "rows")

    with on_mesh(model.mesh):
        new = (size, settings.max_new_tokens)
        return Decoding(
            rollouts=Rollouts(zeros(*new), zeros(*new, dtype=jnp.float32), zeros(size), zeros(size)),
            prefilled=Cache.empty(model, shards, width),
            cache=Cache.empty(model, slots, width + settings.max_new_tokens),
            admitted=zeros(shards),
            ticks=zeros(shards),
            busy=zeros(slots, dtype=bool),
            rollout=zeros(slots),
            token=zeros(slots),
        )


@functools.partial(jax.jit, static_argnames=("vocabulary", "settings"), donate_argnames="state")
def decode(
    state: Decoding, model: Model, queue: Queue, key: PRNGKeyArray, vocabulary: Vocabulary, settings: Sampling
) -> tuple[Decoding, Bool[Array, ""]]:
    """Advances every slot by up to TICKS_PER_CALL tokens. Also returns whether all rollouts have ended."""
    rows, whole = PartitionSpec(ROW_AXES), PartitionSpec()
    layout = Decoding._make([rows] * len(state))._replace(
        **dict.fromkeys(("prefilled", "cache"), PartitionSpec(None, ROW_AXES))  # type: ignore[arg-type]
    )
    run = functools.partial(_decode_shard, vocabulary=vocabulary, settings=settings)
    with on_mesh(model.mesh):
        state = jax.shard_map(
            run, in_specs=(layout, whole, rows, whole), out_specs=layout, axis_names=set(ROW_AXES), check_vma=False
        )(state, model, queue, key)
        done = ~state.busy.any() & (state.admitted.sum() == jnp.count_nonzero(queue.limits))
        state = jax.tree.map(
            lambda x: x.placed() if isinstance(x, Cache) else constrain(x, "rows"),
            state,
            is_leaf=lambda x: isinstance(x, Cache),
        )
    return state, done


def _decode_shard(
    state: Decoding, model: Model, queue: Queue, key: PRNGKeyArray, vocabulary: Vocabulary, settings: Sampling
) -> Decoding:
    chunk, last_tick = tiles().prefill, state.ticks[0] + TICKS_PER_CALL

    def waiting(state: Decoding) -> Bool[Array, ""]:
        return state.admitted[0] < jnp.count_nonzero(queue.limits)

    def admit(state: Decoding) -> Decoding:
        """Gives a free slot to the next rollout. A prompt is computed once for all of its samples."""
        rollout, slot = state.admitted[0], jnp.argmin(state.busy)
        prompt, last = queue.prompts[rollout], queue.prompt_lengths[rollout] - 1

        def prefill(index: Array, cache: Cache) -> Cache:
            columns = index * chunk + jnp.arange(chunk)[None]
            return model(prompt[columns], jnp.where(columns < last, columns, -1), cache)[1]

        chunks = jnp.where(queue.repeats[rollout] & (rollout > 0), 0, -(-last // chunk))
        prefilled = jax.lax.fori_loop(0, chunks, prefill, state.prefilled)
        return state._replace(
            rollouts=state.rollouts._replace(started=state.rollouts.started.at[rollout].set(state.ticks[0])),
            prefilled=prefilled,
            cache=state.cache.with_slot(slot, prefilled),
            admitted=state.admitted + 1,
            busy=state.busy.at[slot].set(True),
            rollout=state.rollout.at[slot].set(rollout),
            token=state.token.at[slot].set(prompt[last]),
        )

    def choose(logprobs: Float32[Array, " vocab"], number: Array, index: Array) -> Int[Array, ""]:
        if settings.temperature == 0:
            return jnp.argmax(logprobs)
        if settings.top_p < 1:
            logprobs = nucleus(logprobs, settings.top_p)
        return draw(jax.random.fold_in(jax.random.fold_in(key, number), index), logprobs)

    def tick(state: Decoding) -> Decoding:
        state = jax.lax.while_loop(lambda state: ~state.busy.all() & waiting(state), admit, state)
        out, index = state.rollouts, state.rollouts.lengths[state.rollout]
        positions = jnp.where(state.busy, queue.prompt_lengths[state.rollout] - 1 + index, 0)
        hidden, cache = model(state.token[:, None], positions[:, None], state.cache)
        logits = constrain(project(hidden[:, 0], model.head, model.dtype), None, "vocab")
        logprobs = vocabulary.logprobs(logits, settings.temperature or 1.0)
        token = jax.vmap(choose)(logprobs, queue.numbers[state.rollout], index)
        logprob = pick(vocabulary.merge_stops(logprobs), vocabulary.merged_ids(token))

        row = jnp.where(state.busy, state.rollout, len(out.lengths))  # writes by idle slots fall off the end
        rollouts = out._replace(
            tokens=out.tokens.at[row, index].set(token, mode="drop"),
            logprobs=out.logprobs.at[row, index].set(logprob, mode="drop"),
            lengths=out.lengths.at[row].add(1, mode="drop"),
        )
        busy = state.busy & ~vocabulary.is_stop(token) & (index + 1 < queue.limits[state.rollout])
        return state._replace(rollouts=rollouts, cache=cache, ticks=state.ticks + 1, busy=busy, token=token)

    return jax.lax.while_loop(
        lambda state: (state.busy.any() | waiting(state)) & (state.ticks[0] < last_tick), tick, state
    )
