"""Predicts a step's memory and time on each possible pair of meshes, and picks the fastest that fits.

`opd plan` and `opd train` both choose here. Every completion is taken to be as long as its limit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opd_jax.config import Config, MeshShape
from opd_jax.data.batch import Episode, row_length
from opd_jax.models.architecture import Architecture, Lora
from opd_jax.models.flops import Work, flops
from opd_jax.models.kernels import best_kernels
from opd_jax.models.model import Model, Weights, is_adapter
from opd_jax.models.placement import mesh_shapes
from opd_jax.parallel.chips import MEMORY_MARGIN, Chip
from opd_jax.parallel.devices import round_up, tiles
from opd_jax.parallel.exchange import ROUND_SHARE
from opd_jax.parallel.mesh import abstract_mesh, device_bytes_of, row_shards
from opd_jax.rollouts.forecast import Demand, Forecast, best_sampler
from opd_jax.training.footprint import activation_bytes, gathered_shapes
from opd_jax.training.optimizer import abstract_state


class Lengths(NamedTuple):
    """In tokens. `opd plan` takes them from the config's limits, and `opd train` from the data."""

    prompt: int  # the student's longest
    text: int  # the longest episode that is not sampled
    longest: int  # columns of the longest episode
    group: float  # what one row of data brings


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
    row_length: int
    resident: dict[str, int]  # bytes on each device, by part
    passing: dict[str, dict[str, int]]  # more bytes, by part, while sampling and while updating
    flops: dict[str, int]  # per step, by phase
    seconds: dict[str, float]  # likewise, at the chip's peak rates

    @property
    def fullest(self) -> str:
        return max(self.passing, key=lambda phase: sum(self.passing[phase].values()))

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
    kernels = best_kernels(roles.everyone, config.dtype, config.attention)

    def abstract(spec: Architecture, rank: int, storage: str) -> Model:
        model = Model({}, spec, Lora(rank, 1, spec.matrices) if rank else None, config.dtype, mesh, *kernels)
        adapter = {name: x for name, x in model.shapes("float32").items() if is_adapter(name)}
        return model.with_weights(model.shapes(storage) | adapter)

    student = abstract(roles.student, config.lora.rank, config.dtype if config.lora.rank else "float32")
    if config.teacher.ema:
        return Cast(student, [student], [student.trainable])
    teachers = [abstract(spec, 0, config.dtype) for spec in roles.teachers]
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

    # By default, a small batch is split evenly, so that no micro-batch is mostly padding.
    tokens = lengths.group * batch.prompts / config.optimizer.updates_per_batch / row_shards(mesh)
    micro_tokens = batch.micro_tokens or math.ceil(tokens / math.ceil(tokens / tiles().micro_batch))
    length = row_length(lengths.longest, micro_tokens)
    activations = activation_bytes(cast.student, cast.teachers, length, config.remat)
    passing = {"updating": {"gradients": device_bytes_of(cast.student.trainable), "activations": activations}}

    sampler = None
    groups = math.ceil(batch.rollout_share * batch.prompts)
    if groups:
        prompt, samples = round_up(lengths.prompt, tiles().prefill), batch.samples_per_prompt
        demand = Demand(groups * samples, prompt, config.sampling.max_new_tokens, samples)
        free_bytes = usable_bytes(chip) - sum(resident.values())
        sampler = best_sampler(cast.student, config.sampling, demand, chip, free_bytes)
        passing["sampling"] = sampler.memory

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
        "score": seconds(cast.teachers, counts["score"], passes=1),
        "update": seconds([cast.student], counts["update"] + again, passes=3),
    }
    return Costs(shape, sampler, micro_tokens, length, resident, passing, counts, times)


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
