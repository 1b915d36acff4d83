"""Predicts a step's memory and time on each possible pair of meshes, and picks the fastest that fits.

`opd plan` and `opd train` both choose here. Memory is planned for completions of full length, and so is time, unless
their lengths are given.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opd_jax.config import Config, MeshShape
from opd_jax.data.batch import Episode
from opd_jax.data.row_lengths import RowLengths, fitted_length
from opd_jax.models.feed import layout_for
from opd_jax.models.flops import Work, flops
from opd_jax.models.model import Model
from opd_jax.models.placement import mesh_shapes
from opd_jax.parallel.chips import HOST_LINK, MEMORY_MARGIN, Chip
from opd_jax.parallel.devices import round_up, tiles
from opd_jax.parallel.mesh import abstract_mesh, row_shards
from opd_jax.planning.abstract import AbstractModels, Architectures, abstract_models
from opd_jax.planning.exchanges import exchange_seconds
from opd_jax.planning.footprint import updating_bytes
from opd_jax.rollouts.forecast import Demand, Forecast, best_sampler
from opd_jax.training.optimizer import OptimizerSpec
from opd_jax.training.random_cut import draw_limits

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
    completions: tuple[int, ...] = ()  # a sample of their lengths, before any random cut


@dataclass(frozen=True)
class Costs:
    mesh: MeshShape
    sampler: Forecast | None
    micro_tokens: int
    row_length: int  # the longest
    offload: bool  # whether the optimizer's state and the teachers wait in host memory while sampling
    resident: dict[str, int]  # bytes on each device, by part
    by_phase: dict[str, dict[str, int]]  # what sampling and updating each add to those. An offloaded part is 0
    flops: dict[str, int]  # per step, by phase
    seconds: dict[str, float]  # likewise

    def bytes_while(self, phase: str) -> int:
        return sum((self.resident | self.by_phase[phase]).values())

    @property
    def fullest(self) -> str:
        return max(self.by_phase, key=self.bytes_while)

    @property
    def memory(self) -> dict[str, int]:
        """The parts of the peak."""
        return self.resident | self.by_phase[self.fullest]

    @property
    def peak(self) -> int:
        return sum(self.memory.values())


def usable_bytes(chip: Chip) -> float:
    return chip.memory * (1 - MEMORY_MARGIN)


def best_costs(
    config: Config,
    optimizer: OptimizerSpec,
    architectures: Architectures,
    lengths: Lengths,
    chip: Chip,
    devices: int,
    slices: int = 1,
) -> Costs:
    """The fastest that fits, or else the smallest."""

    def rank(costs: Costs) -> tuple[float, float]:
        return max(0, costs.peak - usable_bytes(chip)), sum(costs.seconds.values())

    shapes = mesh_shapes(config.mesh, devices, architectures.all, slices)
    return min((_costs(config, optimizer, architectures, lengths, chip, shape) for shape in shapes), key=rank)


def _costs(
    config: Config,
    optimizer: OptimizerSpec,
    architectures: Architectures,
    lengths: Lengths,
    chip: Chip,
    shape: MeshShape,
) -> Costs:
    mesh = abstract_mesh(**shape.model_dump())
    models, batch = abstract_models(config, architectures, mesh), config.batch
    resident = models.resident_bytes(optimizer)
    free_bytes = usable_bytes(chip) - sum(resident.values())

    for micro_tokens in _micro_tokens(config, models, lengths):
        length = RowLengths.of(lengths.longest, micro_tokens, models.student.kernels.row_multiple).all[-1]
        by_phase = {"updating": updating_bytes(models, length, config.remat)}
        if _ROW_MARGIN * sum(by_phase["updating"].values()) <= free_bytes:
            break

    sampler, offload, completions = None, False, _completions(config, lengths)
    groups = math.ceil(batch.rollout_share * batch.prompts)
    if groups:
        prompt, samples = round_up(lengths.prompt, tiles().prefill), batch.samples_per_prompt
        demand = Demand(
            groups * samples, prompt, config.sampling.max_new_tokens, samples, completions, config.sampling.carry_over
        )
        sampler, offload = _sampler(config, models.student, demand, chip, free_bytes, resident)
        by_phase["sampling"] = sampler.memory | ({"optimizer": 0, "teacher": 0} if offload else {})

    sampled = _mean_work(lengths.prompt, completions or (config.sampling.max_new_tokens,), batch.samples_per_prompt)
    sampled = sampled.repeated(groups)
    work = sampled.plus(_mean_work(1, (lengths.text - 1,), 1).repeated(batch.prompts - groups))
    counts = {
        "sample": flops(models.student, sampled),
        "score": max((flops(teacher, work) for teacher in models.teachers), default=0)
        + sum(flops(reference, work) for reference in models.references.values()),
        "update": flops(models.student, work, backward=True),
    }
    rows = max(1, work.tokens / length / config.optimizer.updates_per_batch)
    turns = math.ceil(rows / row_shards(mesh))  # in the last, some row shards may have nothing
    unevenness = turns * row_shards(mesh) / rows

    def seconds(exchanges: Sequence[tuple[float, float]], count: float, passes: int) -> float:
        """For so many FLOPs, and these models' exchanges in each pass."""
        weights, activations = passes * turns * config.optimizer.updates_per_batch * np.sum(exchanges, axis=0)
        return float(max(count * unevenness / mesh.size / chip.flops, weights) + activations)

    scoring = [max((exchange_seconds(model, length, chip) for model in models.teachers), default=(0.0, 0.0))]
    scoring += [exchange_seconds(model, length, chip) for model in models.references.values()]
    again = flops(models.student, work._replace(outputs=0)) if config.remat else 0
    times = {
        "sample": sampler.seconds if sampler else 0.0,
        "score": seconds(scoring, counts["score"] / chip.rates.score, passes=1),
        "update": seconds(
            [exchange_seconds(models.student, length, chip)], (counts["update"] + again) / chip.rates.update, passes=3
        ),
    }
    return Costs(shape, sampler, micro_tokens, length, offload, resident, by_phase, counts, times)


def _micro_tokens(config: Config, models: AbstractModels, lengths: Lengths) -> list[int]:
    """The choices for a row's usual length, best first."""
    batch, tile = config.batch, tiles().micro_batch
    if batch.micro_tokens:
        return [batch.micro_tokens]
    completion, samples, prompt, longest_prompt = lengths.text, 1, 0.0, 0
    if batch.rollout_share:
        completion, samples = config.sampling.max_new_tokens, batch.samples_per_prompt
        prompt, longest_prompt = lengths.mean_prompt - 1, max(lengths.prompt, math.ceil(lengths.mean_prompt)) - 1
    tokens = max(prompt + samples * completion, lengths.text) * batch.prompts
    tokens /= config.optimizer.updates_per_batch * row_shards(models.student.mesh)

    def near(target: int) -> int:
        even = tokens / math.ceil(tokens / target)  # so that a small batch's last row is not mostly padding
        sharing = samples if layout_for(models.all) == "shared" else 1
        return fitted_length(even, completion, prompt, longest_prompt, sharing, models.student.kernels.row_multiple)

    longer = (
        _EXPERT_ROWS
        if models.student.kernels.grouped != "plain" and any(x.architecture.experts for x in models.all)
        else ()
    )
    return [*(near(times * tile) for times in longer), near(tile), min(near(tile), tile)]


def _sampler(
    config: Config, student: Model, demand: Demand, chip: Chip, free_bytes: float, resident: dict[str, int]
) -> tuple[Forecast, bool]:
    """The sampler's forecast, and whether to offload the optimizer's state and the teachers to give it more room."""
    staying = best_sampler(student, config.sampling, demand, chip, free_bytes)
    idle = resident["optimizer"] + resident["teacher"]
    if not config.offload or not 0 < idle <= chip.host_memory or chip.platform == "cpu":
        return staying, False
    offloaded = best_sampler(student, config.sampling, demand, chip, free_bytes + idle)
    moving = (idle + resident["optimizer"] + resident["teacher"] * bool(config.teacher.ema)) / HOST_LINK
    if sum(staying.memory.values()) <= free_bytes and staying.seconds - offloaded.seconds < _OFFLOAD_PAYBACK * moving:
        return staying, False
    return offloaded._replace(seconds=offloaded.seconds + moving), True


def _completions(config: Config, lengths: Lengths) -> tuple[int, ...]:
    """A sample of the lengths that are sampled, or none if all reach the limit."""
    limit = config.sampling.max_new_tokens
    if not config.sampling.random_cut:
        return lengths.completions
    uncut = lengths.completions or (limit,) * 256
    return tuple(np.minimum(uncut, draw_limits(0, 0, len(uncut), limit)).tolist())


def _mean_work(prompt: int, completions: Sequence[int], samples: int) -> Work:
    """Of one group. Attention grows with the square of the length, so its part is that of the root mean square."""

    def work(length: float) -> Work:
        return Work.of([Episode(np.zeros(prompt, int), np.zeros(round(length), int), False)] * samples)

    linear, quadratic = work(float(np.mean(completions))), work(math.sqrt(np.mean(np.square(completions))))
    return quadratic._replace(tokens=linear.tokens, outputs=linear.outputs)
