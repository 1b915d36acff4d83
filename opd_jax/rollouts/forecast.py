"""Chooses the sampler's shape, by predicting the memory and time of each that is possible."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from opd_jax.config import Sampling
from opd_jax.errors import UserError
from opd_jax.kernels.paged import TABLE_MULTIPLE, stored_dim
from opd_jax.models.architecture import LINEAR
from opd_jax.models.flops import Work, flops
from opd_jax.models.model import Model
from opd_jax.models.placement import tensor_sizes
from opd_jax.parallel.chips import Chip
from opd_jax.parallel.devices import divide_up, on_cpu, round_up, tiles
from opd_jax.parallel.mesh import abstract_mesh, device_bytes_of
from opd_jax.rollouts.cache import Cache, Memories
from opd_jax.rollouts.decode import abstract_cache
from opd_jax.rollouts.shape import SamplerShape
from opd_jax.rollouts.weights import abstract_copy, lends_frozen

# Rollouts are taken to need a third of their limit on average, for the number of slots worth having.
_SLOTS_PER_FULL_ROLLOUT = 3
_FEWEST_SLOTS = 64
_TAIL_SHARE = 4  # of the slots, one in so many
_TAIL_FROM = 256  # new tokens; with fewer, a second program would not repay its compiling
_HEADROOM = 1 / 16
_STATE_PASSES = 3  # a recurrent layer's state is read for the key, then read and written
_INDEXABLE = 2**31 - 1  # numbers in one layer's keys, on a device: kernels may count them in 32 bits
_CPU_POOL_TOKENS = 1 << 16  # a CPU's memory is not ours to fill, and clearing it takes time


class Demand(NamedTuple):
    """The most that one call of the sampler asks for."""

    rollouts: int
    prompt: int  # tokens
    new_tokens: int
    samples: int = 1  # of each prompt
    lengths: tuple[int, ...] = ()  # a sample of the completions' lengths, in no order. By default all reach the limit
    carry_over: int = 0


class Counts(NamedTuple):
    """For one copy."""

    ticks: float
    cache_read: float  # tokens, by each attention layer
    chunks: float  # of prefill


class Forecast(NamedTuple):
    shape: SamplerShape
    memory: dict[str, int]  # bytes on each device, by part
    counts: Counts
    seconds: float


def best_sampler(model: Model, settings: Sampling, demand: Demand, chip: Chip, free_bytes: float) -> Forecast:
    """The fastest that fits `free_bytes` on each of the model's devices, or else the smallest. It needs no weights."""
    devices = model.mesh.size
    if devices % (settings.tensor or 1):
        raise UserError(f"sampling.tensor={settings.tensor} must divide the {devices} devices in use.")

    def rank(option: Forecast) -> tuple[float, float]:
        return max(0, sum(option.memory.values()) - free_bytes), option.seconds

    sizes = [settings.tensor] if settings.tensor else tensor_sizes(model.architecture, devices)
    return min((forecast(model, settings, demand, chip, free_bytes, tensor) for tensor in sizes), key=rank)


def forecast(model: Model, settings: Sampling, demand: Demand, chip: Chip, free_bytes: float, tensor: int) -> Forecast:
    copies, page = model.mesh.size // tensor, tiles().page
    copy = abstract_copy(model, abstract_mesh(data=copies, tensor=tensor))
    longest = divide_up(demand.prompt - 1 + demand.new_tokens, page)
    dtype = model.dtype if settings.cache_dtype == "auto" else settings.cache_dtype
    least = SamplerShape(
        copies, tensor, 1, longest + 1, page, round_up(longest, TABLE_MULTIPLE), tiles().prefill, dtype, 0
    )

    # Memory is linear in the slots and the pages.
    lent = model.frozen if lends_frozen(model) else {}
    base = sum(_memory(copy, least).values())
    per_page = sum(_memory(copy, least._replace(pages=least.pages + 1)).values()) - base
    per_slot = sum(_memory(copy, least._replace(slots=2)).values()) - base
    spare = max(0, free_bytes + device_bytes_of(lent) - base)

    page_size = (
        divide_up(copy.architecture.kv_heads, tensor)
        * page
        * stored_dim(copy.architecture.head_dim, copy.kernels.paged)
    )

    def pages_beside(slots: int) -> int:
        allowed = [least.pages + (spare - (slots - 1) * per_slot) // max(per_page, 1)]
        allowed.append(_INDEXABLE // page_size)
        if settings.cache_tokens:
            allowed.append(settings.cache_tokens // page)
        elif on_cpu():
            allowed.append(_CPU_POOL_TOKENS // page)
        return int(max(least.pages, min(allowed)))

    queued = divide_up(demand.rollouts * (1 + demand.carry_over), copies)
    affordable = 1 + int(spare / 2 // per_slot)
    worthwhile = max(_FEWEST_SLOTS, round_up(_SLOTS_PER_FULL_ROLLOUT * pages_beside(1) // longest, 32))
    slots = min(queued, affordable, settings.slots or min(worthwhile, tiles().slots))

    pages, enough = pages_beside(slots), (slots + 1) * longest + 1
    if pages >= enough:
        shape = least._replace(slots=slots, pages=enough)
    else:
        shape = least._replace(slots=slots, pages=pages, headroom=int(pages * _HEADROOM))
    if slots >= _FEWEST_SLOTS and demand.new_tokens >= _TAIL_FROM:
        shape = shape._replace(tail=slots // _TAIL_SHARE)
    counts = predict_counts(shape, demand)
    memory = _memory(copy, shape)
    # While the frozen weights move, before and after there is a cache, one stack of them is there twice.
    moving = max((device_bytes_of(x) for name, x in lent.items() if name.startswith("block.")), default=0)
    memory["sampler"] += max(0, moving - memory["cache"] - memory["decoding"]) - device_bytes_of(lent)
    return Forecast(shape, memory, counts, _seconds(copy, shape, demand, counts, chip))


def _memory(copy: Model, shape: SamplerShape) -> dict[str, int]:
    spec = copy.architecture
    logits = 4 * 3 * shape.slots * spec.vocab_rows // shape.tensor
    scores = 4 * 2 * shape.chunk * tiles().cached * spec.heads // shape.tensor
    if copy.kernels.paged == "triton":  # prefill lays a whole sequence out as a row
        scores = 2 * 2 * shape.table * shape.page * (spec.heads + 2 * spec.kv_heads) * spec.head_dim // shape.tensor
    inner = spec.mlp_width * (spec.experts.active if spec.experts else 1) // shape.tensor
    cache = abstract_cache(copy, shape)
    working = logits + scores + 4 * shape.chunk * (4 * spec.width + 2 * inner)
    return {
        "sampler": device_bytes_of(copy.weights),
        "cache": device_bytes_of(cache),
        "decoding": working + _state_bytes(cache),  # the loop may keep the states in a layout of its own
    }


def _state_bytes(cache: Cache) -> int:
    return device_bytes_of([layer for layer in cache if isinstance(layer, Memories)])


@functools.lru_cache(256)
def predict_counts(shape: SamplerShape, demand: Demand) -> Counts:
    """For an average step. A copy with a long queue is followed through only a part of it."""
    queued = divide_up(demand.rollouts, shape.copies)
    followed = min(queued, 16 * shape.slots)
    lengths = np.array(demand.lengths or [demand.new_tokens])
    # Once the later batches can fill the slots twice over, a longer lag changes little, and takes long to follow.
    demand = demand._replace(carry_over=min(demand.carry_over, divide_up(2 * shape.slots, followed)))
    steps = max(divide_up(len(lengths), followed), 1 + demand.carry_over)
    ticks, chunks = _follow(shape, demand, np.resize(lengths, (steps + 2 * demand.carry_over, followed)), steps)

    pages = np.cumsum(-(-(demand.prompt + np.arange(demand.new_tokens)) // shape.page))
    read = queued * shape.page * pages[lengths - 1].mean()
    return Counts(ticks * queued / followed, float(read), chunks * queued / followed)


def _follow(
    shape: SamplerShape, demand: Demand, lengths: Int[np.ndarray, "batches rollouts"], steps: int
) -> tuple[float, float]:
    """The ticks and chunks of prefill in each of the last `steps`. It advances in strides, and ignores pages' ids.

    With carrying over, a step here waits for its own batch. The real one takes the first groups, at a like pace.
    """
    stride = shape.ticks * divide_up(demand.new_tokens, 256 * shape.ticks)
    shared, size = (demand.prompt - 1) // shape.page, lengths.shape[1]
    ends, drawn, counts = lengths.ravel(), np.zeros(lengths.size, int), []
    for step in range(len(lengths) - demand.carry_over):
        queue = np.arange(step * size, (step + 1 + demand.carry_over) * size)
        queue = queue[drawn[queue] < ends[queue]]
        ticks, chunks, running = 0, 0.0, 0
        while len(queue) and queue[0] < (step + 1) * size:
            front = queue[: shape.slots]
            pages = -(-(demand.prompt - 1 + np.minimum(drawn[front] + stride, ends[front])) // shape.page)
            shares_prompt = np.diff(front // demand.samples, prepend=-1) == 0
            used = np.cumsum(pages - shared * shares_prompt)
            kept = min(running, int(np.sum(used <= shape.pages)))
            running = max(1, kept, int(np.sum(used <= shape.pages - shape.headroom)))

            admitted = front[kept:running]
            again = drawn[admitted][drawn[admitted] > 0]
            chunks += np.sum(admitted[drawn[admitted] == 0] % demand.samples == 0) * (demand.prompt - 1) / shape.chunk
            chunks += np.sum(np.ceil((demand.prompt + again) / shape.chunk))

            active = front[:running]
            ticks += min(stride, int(np.max(ends[active] - drawn[active])))
            drawn[active] += stride
            if (ended := np.flatnonzero(drawn[active] >= ends[active])).size:
                running, queue = running - len(ended), np.delete(queue, ended)
        counts.append((ticks, chunks))
    return tuple(np.mean(counts[-steps:], axis=0).tolist())


def _seconds(copy: Model, shape: SamplerShape, demand: Demand, counts: Counts, chip: Chip) -> float:
    work = Work(shape.chunk, shape.chunk * (demand.prompt + demand.new_tokens) // 4, 0)
    chunk = _pass_seconds(copy, work, chip, chip.rates.prefill)
    return counts.ticks * tick_seconds(copy, shape, counts.cache_read / counts.ticks, chip) + counts.chunks * chunk


def tick_seconds(copy: Model, shape: SamplerShape, cached: float, chip: Chip) -> float:
    """With so many tokens in the cache, over all slots."""
    rates, cache = chip.rates, abstract_cache(copy, shape._replace(pages=1))
    pools = [layer.pools for layer in cache if not isinstance(layer, Memories)]
    share = rates.int8_cache if shape.dtype == "int8" else rates.cache
    reading = cached * device_bytes_of(pools) / shape.page / share + _STATE_PASSES * _state_bytes(cache) / rates.cache
    return _pass_seconds(copy, Work(shape.slots, 0, shape.slots), chip, rates.score) + reading / chip.bandwidth


def _pass_seconds(copy: Model, work: Work, chip: Chip, share: float) -> float:
    """Products wait for memory, or for arithmetic at this share of the peak. Launches and collectives come on top."""
    spec, weights, tensor = copy.architecture, copy.weights, copy.mesh.shape["tensor"]
    unread = 0.0 if spec.tied_head else device_bytes_of(weights["embed_tokens.weight"])
    if spec.experts:
        experts = [x for name, x in weights.items() if ".experts." in name]
        unread += device_bytes_of(experts) * (1 - spec.experts.active / spec.experts.total) ** work.tokens
    reading = (device_bytes_of(weights) - unread) / chip.bandwidth / chip.rates.weights
    arithmetic = flops(copy, work) / tensor / chip.flops / share
    all_reduce = 2 * chip.exchange_seconds(work.tokens * copy.exchanged_bytes, tensor)
    logits = chip.exchange_seconds(4 * work.outputs * spec.vocab_rows / tensor, tensor)
    return (
        max(reading, arithmetic) + _launches(copy) * chip.rates.launch + (2 * len(spec.block) + 1) * all_reduce + logits
    )


def _launches(copy: Model) -> int:
    """Kernels in a tick, as counted in the programs whose rates were measured."""
    spec = copy.architecture
    each = 20 + 21 * bool(copy.lora) + 18 * bool(spec.experts)
    return 38 + each * len(spec.block) + 4 * spec.layers(LINEAR)
