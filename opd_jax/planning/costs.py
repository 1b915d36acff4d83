"""Predicts a step's memory and time on each possible pair of meshes, and picks the fastest that fits.

`opd plan` and `opd train` both choose here. Every completion is taken to be as long as its limit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opd_jax.config import Config, MeshShape
from opd_jax.data.batch import Episode
from opd_jax.data.row_lengths import RowLengths, fitted_length
from opd_jax.kernels.table import best_kernels
from opd_jax.models.architecture import Architecture, Lora
from opd_jax.models.feed import layout_for
from opd_jax.models.flops import Work, flops
from opd_jax.models.model import Model, Weights, is_adapter
from opd_jax.models.placement import job_for, mesh_shapes
from opd_jax.parallel.chips import HOST_LINK, MEMORY_MARGIN, Chip
from opd_jax.parallel.devices import round_up, tiles
from opd_jax.parallel.exchange import ROUND_SHARE
from opd_jax.parallel.mesh import abstract_mesh, device_bytes_of, row_shards
from opd_jax.planning.footprint import gathered_shapes, updating_bytes
from opd_jax.rollouts.forecast import Demand, Forecast, best_sampler
from opd_jax.training.optimizer import abstract_state

# An expert's matrix serves few of a row's tokens, so rows are up to this many times as long if memory allows.
_EXPERT_ROWS = (4, 2)
_ROW_MARGIN = 1.15  # a longer row than needed must fit even if its memory is underestimated
# Offloading must save this many times its cost, since most rollouts end well before their limit.
_OFFLOAD_PAYBACK = 10


class Lengths(NamedTuple):
    """In tokens. `opd plan` takes them from the config's limits, and `opd train` from the data."""

    prompt: int  # the student's longest
    text: int  # the longest episode that is not sampled
    longest: int  # columns of the longest episode
    mean_prompt: float


class Roles(NamedTuple):
    student: Architecture
    teachers: list[Architecture]  # on the student's devices
    shared_base: int | None  # the teacher that is the model under the student's adapter

    @property
    def everyone(self) -> list[Architecture]:
        return [self.student, *self.teachers]


class Cast(NamedTuple):
    """A run's models, with shapes for weights."""

    student: Model
    teachers: list[Model]
    teachers_own: list[Weights]  # that they do not share with the student

    @property
    def largest_teacher(self) -> Model | None:
        return max(self.teachers, key=lambda model: device_bytes_of(model.weights), default=None)


@dataclass(frozen=True)
class Costs:
    mesh: MeshShape
    sampler: Forecast | None
    micro_tokens: int
    row_length: int  # the longest
    offload: bool  # whether the optimizer's state and the teachers wait in host memory while sampling
    resident: dict[str, int]  # bytes on each device, by part
    passing: dict[str, dict[str, int]]  # other parts, and 0 for those that are away, while sampling and while updating
    flops: dict[str, int]  # per step, by phase
    seconds: dict[str, float]  # likewise

    def bytes_while(self, phase: str) -> int:
        return sum((self.resident | self.passing[phase]).values())

    @property
    def fullest(self) -> str:
        return max(self.passing, key=self.bytes_while)

    @property
    def memory(self) -> dict[str, int]:
        """The parts of the peak."""
        return self.resident | self.passing[self.fullest]

    @property
    def peak(self) -> int:
        return sum(self.memory.values())


def usable_bytes(chip: Chip) -> float:
    return chip.memory * (1 - MEMORY_MARGIN)


def best_costs(config: Config, roles: Roles, lengths: Lengths, chip: Chip, devices: int, slices: int = 1) -> Costs:
    """The smallest, if none fits."""

    def rank(costs: Costs) -> tuple[float, float]:
        return max(0, costs.peak - usable_bytes(chip)), sum(costs.seconds.values())

    shapes = mesh_shapes(config.mesh, devices, roles.everyone, slices)
    return min((_costs(config, roles, lengths, chip, shape) for shape in shapes), key=rank)


def abstract_cast(config: Config, roles: Roles, mesh: Any) -> Cast:
    kernels = best_kernels(job_for(roles.everyone, config.dtype, config.attention, config.deterministic))

    def abstract(spec: Architecture, rank: int, in_full: bool = False) -> Model:
        model = Model({}, spec, None, config.dtype, mesh, kernels)
        if in_full:
            return model.with_weights(model.shapes("float32"))
        model = replace(model, frozen=model.shapes(config.dtype), lora=Lora(rank, 1, spec.matrices) if rank else None)
        return model.with_weights({name: x for name, x in model.shapes("float32").items() if is_adapter(name)})

    student = abstract(roles.student, config.lora.rank, in_full=not config.lora.rank)
    if config.teacher.ema:
        return Cast(student, [student], [student.trainable])
    teachers = [abstract(spec, 0) for spec in roles.teachers]
    apart = [model for index, model in enumerate(teachers) if not (student.lora and index == roles.shared_base)]
    return Cast(student, teachers, [model.weights for model in apart])


def resident_bytes(config: Config, cast: Cast) -> dict[str, int]:
    return {
        "weights": device_bytes_of(cast.student.weights),
        "optimizer": device_bytes_of(abstract_state(config.optimizer, cast.student.trainable)),
        "teacher": device_bytes_of(cast.teachers_own),
    }


def _costs(config: Config, roles: Roles, lengths: Lengths, chip: Chip, shape: MeshShape) -> Costs:
    mesh = abstract_mesh(**shape.model_dump())
    cast, batch = abstract_cast(config, roles, mesh), config.batch
    resident = resident_bytes(config, cast)
    free_bytes = usable_bytes(chip) - sum(resident.values())

    for micro_tokens in _micro_tokens(config, cast, lengths):
        length = RowLengths.of(lengths.longest, micro_tokens, cast.student.kernels.row_multiple).all[-1]
        passing = {"updating": updating_bytes(cast.student, cast.teachers, length, config.remat)}
        if _ROW_MARGIN * sum(passing["updating"].values()) <= free_bytes:
            break

    sampler, offload = None, False
    groups = math.ceil(batch.rollout_share * batch.prompts)
    if groups:
        prompt, samples = round_up(lengths.prompt, tiles().prefill), batch.samples_per_prompt
        demand = Demand(groups * samples, prompt, config.sampling.max_new_tokens, samples)
        sampler, offload = _sampler(config, cast.student, demand, chip, free_bytes, resident)
        passing["sampling"] = sampler.memory | ({"optimizer": 0, "teacher": 0} if offload else {})

    group = _episodes(batch.samples_per_prompt, lengths.prompt, config.sampling.max_new_tokens)
    sampled = Work.of(group).repeated(groups)
    work = sampled.plus(Work.of(_episodes(1, 1, lengths.text - 1)).repeated(batch.prompts - groups))
    counts = {
        "sample": flops(cast.student, sampled),
        "score": max((flops(teacher, work) for teacher in cast.teachers), default=0),
        "update": flops(cast.student, work, backward=True),
    }
    rows = max(1, work.tokens / length / config.optimizer.updates_per_batch)
    turns = math.ceil(rows / row_shards(mesh))  # in the last, some row shards may have nothing
    unevenness = turns * row_shards(mesh) / rows

    def seconds(models: Sequence[Model], count: float, passes: int) -> float:
        exchanges = [_exchange_seconds(model, length, chip) for model in models] or [(0.0, 0.0)]
        weights, activations = (passes * turns * config.optimizer.updates_per_batch * x for x in max(exchanges))
        return max(count * unevenness / mesh.size / chip.flops, weights) + activations

    again = flops(cast.student, work._replace(outputs=0)) if config.remat else 0
    times = {
        "sample": sampler.seconds if sampler else 0.0,
        "score": seconds(cast.teachers, counts["score"] / chip.rates.score, passes=1),
        "update": seconds([cast.student], (counts["update"] + again) / chip.rates.update, passes=3),
    }
    return Costs(shape, sampler, micro_tokens, length, offload, resident, passing, counts, times)


def _micro_tokens(config: Config, cast: Cast, lengths: Lengths) -> list[int]:
    """The choices for a row's usual length, best first."""
    batch, tile, models = config.batch, tiles().micro_batch, [cast.student, *cast.teachers]
    if batch.micro_tokens:
        return [batch.micro_tokens]
    completion, samples, prompt, longest_prompt = lengths.text, 1, 0.0, 0
    if batch.rollout_share:
        completion, samples = config.sampling.max_new_tokens, batch.samples_per_prompt
        prompt, longest_prompt = lengths.mean_prompt - 1, max(lengths.prompt, math.ceil(lengths.mean_prompt)) - 1
    tokens = max(prompt + samples * completion, lengths.text) * batch.prompts
    tokens /= config.optimizer.updates_per_batch * row_shards(cast.student.mesh)

    def near(target: int) -> int:
        even = tokens / math.ceil(tokens / target)  # so that a small batch's last row is not mostly padding
        sharing = samples if layout_for(models) == "shared" else 1
        return fitted_length(even, completion, prompt, longest_prompt, sharing, cast.student.kernels.row_multiple)

    longer = (
        _EXPERT_ROWS if cast.student.kernels.grouped != "plain" and any(x.architecture.experts for x in models) else ()
    )
    return [*(near(times * tile) for times in longer), near(tile), min(near(tile), tile)]


def _sampler(
    config: Config, student: Model, demand: Demand, chip: Chip, free_bytes: float, resident: dict[str, int]
) -> tuple[Forecast, bool]:
    """And whether to offload for it."""
    beside = best_sampler(student, config.sampling, demand, chip, free_bytes)
    idle = resident["optimizer"] + resident["teacher"]
    if not config.offload or not 0 < idle <= chip.host_memory or chip.platform == "cpu":
        return beside, False
    alone = best_sampler(student, config.sampling, demand, chip, free_bytes + idle)
    moving = (idle + resident["optimizer"] + resident["teacher"] * bool(config.teacher.ema)) / HOST_LINK
    if sum(beside.memory.values()) <= free_bytes and beside.seconds - alone.seconds < _OFFLOAD_PAYBACK * moving:
        return beside, False
    return alone._replace(seconds=alone.seconds + moving), True


def _episodes(samples: int, prompt: int, completion: int) -> list[Episode]:
    return [Episode(np.zeros(prompt, int), np.zeros(completion, int), False)] * samples


def _exchange_seconds(model: Model, length: int, chip: Chip) -> tuple[float, float]:
    """In one pass over a micro-batch: of weights, which hides behind arithmetic, and of activations, which does not."""
    spec, shape = model.architecture, model.mesh.shape
    fsdp, expert, tensor = shape["fsdp"], shape["expert"], shape["tensor"]
    experts, others = gathered_shapes(model, model.dtype)
    weights = chip.exchange_seconds(device_bytes_of(experts), fsdp, expert * tensor)
    weights += chip.exchange_seconds(device_bytes_of(others), fsdp * expert, tensor)
    per_layer = 4 * chip.exchange_seconds(length * model.exchanged_bytes, tensor)  # around attention, and the MLP
    return weights, spec.repeats * len(spec.block) * (per_layer + _routing_seconds(model, length, chip))


def _routing_seconds(model: Model, length: int, chip: Chip) -> float:
    """In one layer: for tokens to go to their experts and back, and to wait for the busiest shard."""
    spec, expert, tensor = model.architecture, model.mesh.shape["expert"], model.mesh.shape["tensor"]
    if not spec.experts or expert == 1:
        return 0.0
    # An expert's load is taken to vary by as much as its mean, so a shard with more of them is nearer the mean.
    excess = (spec.experts.total / expert) ** -0.5
    choices, rounds = length * spec.experts.active, math.ceil((1 + excess) / ROUND_SHARE)
    one_way = ROUND_SHARE * choices * spec.width * np.dtype(model.dtype).itemsize
    waiting = excess * choices * 6 * spec.width * spec.mlp_width / tensor / chip.flops
    return 2 * rounds * chip.all_to_all_seconds(one_way, expert, tensor) + waiting
